"""The half of a policy that collectors and evaluation see."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
from gymnasium import Space

from tianshou_like.core.spaces import Array, Tree


@dataclass(frozen=True)
class Column:
    """The layout of one extra value per step. It unpacks as `shape, dtype`.

    Args:
        shape: The shape of one step's value; () for a number.
        dtype: How it is stored.
        summed: Whether a sample holds its discounted sum over `n_step` steps, as it does for the reward.
    """

    shape: tuple[int, ...] = ()
    dtype: npt.DTypeLike = "float32"
    summed: bool = False

    def __iter__(self) -> Iterator[Any]:
        return iter((self.shape, self.dtype))

    def as_tuple(self) -> tuple[Any, ...]:
        """Its arguments, as files hold them."""
        return (*self, True) if self.summed else tuple(self)


class Action(NamedTuple):
    """What a policy decides for a batch of observations.

    Args:
        act: One action a row, as the env takes it. For a Dict or Tuple, a dict or tuple of such arrays.
        state: The state to hand back with each row's next observation, or None for a policy without one.
        extras: One array for each of the policy's `extra_columns`, to store beside the step.
    """

    act: Tree
    state: dict[str, Array] | None = None
    extras: dict[str, Array] | None = None


class Actor(Protocol):
    """Anything that a collector or `evaluate` can act with. It needs neither torch nor a base class.

    If it has a method `__advance_clock__(n_step)`, a collector calls that after each `collect`.

    Attributes:
        observation_space: The space of one env.
        action_space: The space of one env.
        seed: A collector's seed, unless that is given one.
    """

    observation_space: Space[Any]
    action_space: Space[Any]
    seed: int

    @property
    def on_policy(self) -> bool:
        """Whether it learns only from steps taken with its current weights."""

    @property
    def extra_columns(self) -> Mapping[str, Column]:
        """The extras that `act` returns while exploring."""

    @property
    def state_columns(self) -> Mapping[str, Column]:
        """The state kept for each env, which is all zeros at the start of an episode."""

    def act(
        self,
        obs: Any,
        *,
        state: dict[str, Array] | None = None,
        mask: Array | None = None,
        rng: np.random.Generator | None = None,
    ) -> Action:
        """Choose actions for a batch of raw observations: exploring with `rng`, greedily without.

        Args:
            obs: One observation a row.
            state: Each row's `state_columns`, or None if there are none.
            mask: One row of flags for each observation, or None: the legal choices of a Discrete action,
                or those of each discrete part of any other action in turn.
            rng: What to explore with.
        """
