"""Hindsight Experience Replay (Andrychowicz et al. 2017), as a way of sampling."""

import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt
from gymnasium import Space
from gymnasium.spaces import Dict

from tianshou_like.core.errors import DivergenceError, UsageError, check_choice, check_number, unknown
from tianshou_like.core.spaces import Array, Tree
from tianshou_like.data.batch import Batch
from tianshou_like.data.samplers import BufferView, Sampler

STRATEGIES = ("future", "final", "episode")
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_PROBED_STEPS = 64


class Hindsight(Sampler):
    """Samples steps as if their goal had been one that their episode achieved. What is stored stays as it is.

    Args:
        compute_reward: The env's function of (achieved_goal, desired_goal, info). It is given whole batches
            if it answers those as it does single steps. `info` holds the buffer's `info_keys`.
        compute_terminated: Likewise, whether a step ends its episode. With None, steps keep their flags.
        strategy: Whose achieved goal a step gets. "future": its own or a later step's, "final": the last
            step's, "episode": any step's. Only the stored steps of its episode count.
        share: The fraction of each batch that gets new goals. These rows come first.
    """

    def __init__(
        self,
        compute_reward: Callable[..., Any],
        compute_terminated: Callable[..., Any] | None = None,
        *,
        strategy: str = "future",
        share: float = 0.8,
    ) -> None:
        self.strategy = check_choice("hindsight strategy", strategy, STRATEGIES)
        self.share = check_number("the hindsight share", share, 0, 1)
        self._compute_reward = GoalFunction("compute_reward", compute_reward, np.float32)
        self._compute_terminated = None
        if compute_terminated is not None:
            self._compute_terminated = GoalFunction("compute_terminated", compute_terminated, bool)
        self._has_checked_rewards = False
        self._has_warned_of_endings = False

    def check_spaces(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        """Refuse observations without an achieved and a desired goal of one shape."""
        check_goals(observation_space)

    def sample(self, view: BufferView, batch_size: int) -> Batch:
        """Rows drawn as usual, the first of them with new goals, and the rewards and endings for those."""
        rows = view.draw(batch_size)
        count = int(self.share * batch_size + view.rng.random())  # rounded at random, to be right on average
        if not count:
            return view.read(rows)
        goals = view.take(self.goal_rows(view, rows[:count]), "obs_next", ACHIEVED)

        # Every step of an n-step sum is judged against the new goal.
        windows = view.windows(rows[:count])
        step_goals = goals if view.n_step == 1 else goals.repeat(windows.shape[1], 0)
        rew, terminated = self._outcomes(view, windows.ravel(), step_goals)
        batch = view.read(rows, rew=rew.reshape(windows.shape), terminated=terminated.reshape(windows.shape))

        is_stacked = batch.obs[DESIRED].ndim > goals.ndim
        for obs in (batch.obs, batch.obs_next):
            obs[DESIRED][:count] = goals[:, None] if is_stacked else goals
        return batch

    def goal_rows(self, view: BufferView, rows: Array) -> Array:
        """The row that achieves the new goal of each of `rows`. Override it for another strategy."""
        if self.strategy == "future":
            return view.pick(rows)
        if self.strategy == "episode":
            return view.pick(rows, earlier=True)
        if self.strategy == "final":
            return view.shift(rows, len(view))
        raise unknown("hindsight strategy", self.strategy, STRATEGIES)

    def typical_obs(self, steps: Batch) -> Tree:
        """Replace the same share of goals as samples do, since the stored goals may all be equal."""
        count = round(self.share * len(steps))
        steps.obs[DESIRED][:count] = steps.obs_next[ACHIEVED][:count]
        return steps.obs

    def _outcomes(self, view: BufferView, rows: Array, goals: Array) -> tuple[Array, Array]:
        """The reward of each step, and whether it terminates, under its goal in `goals`."""
        achieved = view.take(rows, "obs_next", ACHIEVED)
        info = view.take(rows, "info") if "info" in view else {}
        rew = self._compute_reward(achieved, goals, info)
        if not np.isfinite(rew).all():
            step = np.isfinite(rew).argmin()
            raise DivergenceError(
                f"compute_reward gave {rew[step]} for the achieved goal {achieved[step]}, the desired goal "
                f"{goals[step]} and the info { {key: values[step] for key, values in info.items()} }"
            )
        if not self._has_checked_rewards:
            self._check_stored_rewards(view, rows, achieved, info)
        return rew, self._endings(view, rows, achieved, goals, info)

    def _endings(
        self, view: BufferView, rows: Array, achieved: Array, goals: Array, info: dict[str, Array]
    ) -> Array:
        stored = view.take(rows, "terminated")
        if self._compute_terminated is None:
            if not self._has_warned_of_endings and stored.any():
                self._has_warned_of_endings = True
                warnings.warn(
                    "episodes terminate, but there is no compute_terminated, so a step with a new goal keeps "
                    "its flag; that is wrong if reaching the goal ends an episode",
                    stacklevel=2,
                )
            return stored
        try:
            terminated = self._compute_terminated(achieved, goals, info)
        except NotImplementedError:  # as inherited from an abstract goal env
            self._compute_terminated = None
            return self._endings(view, rows, achieved, goals, info)
        (ended,) = (stored > terminated).nonzero()
        if len(ended):
            # An ending that the step's own goal does not explain, such as a fall, stays under any goal.
            own_goals = view.take(rows[ended], "obs_next", DESIRED)
            own_info = {key: values[ended] for key, values in info.items()}
            is_explained = self._compute_terminated(achieved.take(ended, 0), own_goals, own_info)
            terminated[ended[~is_explained]] = True
        return terminated

    def _check_stored_rewards(
        self, view: BufferView, rows: Array, achieved: Array, info: dict[str, Array]
    ) -> None:
        """Warn if steps were paid otherwise than `compute_reward` says, as a batch would mix the two."""
        self._has_checked_rewards = True
        paid = view.take(rows, "rew")
        differs = np.ones(len(rows), bool)
        for side in ("obs", "obs_next"):  # the goal may change during a step
            computed = self._compute_reward(achieved, view.take(rows, side, DESIRED), info)
            differs &= ~np.isclose(computed, paid, rtol=1e-3, atol=1e-3)
        if differs.any():
            step = differs.argmax()
            warnings.warn(
                f"a step was paid {paid[step]:g}, but compute_reward gives {computed[step]:g} for it, so "
                "hindsight mixes two kinds of reward; a wrapper that changes rewards or goals needs a "
                "compute_reward of its own",
                stacklevel=2,
            )


def check_goals(space: Space[Any]) -> None:
    """Refuse an observation space in which the achieved goal cannot stand in for the desired one."""
    if not (isinstance(space, Dict) and {ACHIEVED, DESIRED} <= space.keys()):
        raise UsageError(f"hindsight needs Dict observations with {ACHIEVED!r} and {DESIRED!r}, got {space}")
    achieved, desired = space[ACHIEVED], space[DESIRED]
    if achieved.dtype is None or desired.dtype is None or achieved.shape != desired.shape:
        raise UsageError(
            f"hindsight needs each goal to be one array of one shape, got {achieved} and {desired}"
        )
    if not (desired.dtype.kind == "f" or np.can_cast(achieved.dtype, desired.dtype)):
        raise UsageError(
            f"the {DESIRED} is {desired.dtype}, which cannot hold every {ACHIEVED} of {achieved.dtype}; "
            "give both one dtype"
        )


class GoalFunction:
    """A function of one step's achieved goal, desired goal and info, applied to each step of a batch.

    Many such functions also take a whole batch, which is far faster. Others accept one and give a wrong
    answer, such as one distance for all steps. So the first call tries both ways, and compares them.

    Args:
        name: What to call it in errors.
        function: The function.
        dtype: That of the results.
    """

    def __init__(self, name: str, function: Callable[..., Any], dtype: npt.DTypeLike) -> None:
        if not callable(function):
            raise UsageError(
                f"{name} must be a function of (achieved_goal, desired_goal, info), got {function!r:.80}"
            )
        self._name = name
        self._function = function
        self._dtype = dtype
        self._takes_batches: bool | None = None

    def __call__(self, achieved: Array, desired: Array, info: dict[str, Array]) -> Array:
        """One result for each step. There is at least one step."""
        if self._takes_batches is None:
            self._takes_batches = self._probe(achieved, desired, info)
        call = self._together if self._takes_batches else self._one_by_one
        return call(achieved, desired, info)

    def _probe(self, achieved: Array, desired: Array, info: dict[str, Array]) -> bool:
        count = _PROBED_STEPS
        while count in achieved.shape[1:]:  # else a result along the wrong axis could pass
            count += 1
        steps = np.arange(count) % len(achieved)
        arguments = achieved[steps], desired[steps], {key: values[steps] for key, values in info.items()}
        try:
            together = self._together(*arguments)
        except Exception:  # a real fault is raised again when the steps come one by one
            return False
        try:
            one_by_one = self._one_by_one(*arguments)
        except Exception:  # it was written for batches alone
            return True
        return np.allclose(together, one_by_one, rtol=1e-4, atol=1e-6)

    def _together(self, achieved: Array, desired: Array, info: dict[str, Array]) -> Array:
        # Copies, since the function may compute in place.
        return self._checked(self._function(achieved.copy(), desired.copy(), _Info(info)), len(achieved))

    def _one_by_one(self, achieved: Array, desired: Array, info: dict[str, Array]) -> Array:
        infos = [_Info(zip(info, values)) for values in zip(*info.values())] or [_Info()] * len(achieved)
        return self._checked(list(map(self._function, achieved.copy(), desired.copy(), infos)), len(achieved))

    def _checked(self, results: Any, count: int) -> Array:
        array = np.asarray(results)
        if array.dtype.kind not in "biuf" or array.shape not in ((count,), (count, 1)):
            raise UsageError(
                f"{self._name} must return one number for a step; for {count} steps it gave "
                f"{array.dtype}{list(array.shape)}"
            )
        return array.astype(self._dtype).ravel()


class _Info(dict[str, Any]):
    """The values of `info` that the buffer kept. Asking for another raises, or with `get` warns."""

    def __missing__(self, key: str) -> NoReturn:
        raise _NotKept(_advice(key))

    def get(self, key: str, default: Any = None, /) -> Any:
        if key not in self:
            warnings.warn(_advice(key), stacklevel=2)
        return super().get(key, default)


class _NotKept(UsageError, KeyError):
    """Also a KeyError, which the function may be prepared for."""

    __str__ = UsageError.__str__


def _advice(key: str) -> str:
    return f"hindsight needs info[{key!r}], which the buffer does not keep; add {key!r} to info_keys"
