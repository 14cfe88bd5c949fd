"""Judging a policy by its training episodes, to keep the best one (Fujimoto et al. 2023)."""

import math

from tianshou_like.core.state import State
from tianshou_like.core.tree import Array

EASING = 0.1
"""The share by which the bar drops when a verdict starts to take more episodes."""


class Judge:
    """Passes a policy whose worst episode is at least as good as that of the best policy so far.

    Attributes:
        bar: The worst return of the best policy.
        has_verdict: Whether the present policy has passed or failed.
    """

    def __init__(self) -> None:
        self.bar = -math.inf
        self.has_verdict = False
        self._worst = math.inf
        self._heard = 0
        self._needed = 1

    @property
    def has_best(self) -> bool:
        """Whether any policy has passed."""
        return self.bar > -math.inf

    def passes(self, returns: Array, n_episode: int) -> bool:
        """Hear more `returns`. The policy passes with `n_episode` in all, and fails at the first bad one."""
        if n_episode > self._needed and self.has_best:  # the worst of more episodes is worse
            self.bar -= EASING * abs(self.bar)
        self._needed = n_episode
        self._heard += len(returns)
        self._worst = min(self._worst, float(min(returns)))
        has_failed = self._worst < self.bar
        self.has_verdict = has_failed or self._heard >= n_episode
        if has_failed or not self.has_verdict:
            return False
        self.bar = self._worst
        return True

    def reopen(self) -> None:
        """Begin on a new policy."""
        self.has_verdict = False
        self._worst = math.inf
        self._heard = 0

    def get_state(self) -> State:
        """All that has been heard, as plain data."""
        return dict(vars(self))

    def set_state(self, state: State) -> None:
        """Take over a result of `get_state`."""
        vars(self).update({name: state[name] for name in vars(self)})
