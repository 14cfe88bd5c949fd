"""Hindsight Experience Replay (Andrychowicz et al. 2017), as a way of sampling."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt
from gymnasium import Space
from gymnasium.spaces import Dict

from tianshou_like.core.errors import DivergenceError, UsageError, check_choice, check_number, unknown
from tianshou_like.core.hdf5 import State
from tianshou_like.core.spaces import Array, Tree
from tianshou_like.data.batch import Batch
from tianshou_like.data.samplers import BufferView, Sampler

STRATEGIES = ("future", "final", "episode")
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_FINDINGS = ("_n_studied", "_pays_more", "_nearest_survival", "_arrivals")
_ROUNDING = 1e-5  # of a reward that is computed from goals stored as float32
_STUDIED_AT_ONCE = 4096
_PROBED_STEPS = 64
_ENOUGH_ARRIVALS = 5  # to tell arrivals from falls that happened near the goal
_ENOUGH_STEPS = 32  # to tell a scaled reward from a coincidence


class Hindsight(Sampler):
    """Samples steps as if their goal had been one that their episode achieved. What is stored stays as it is.

    Args:
        compute_reward: The env's function of (achieved_goal, desired_goal, info). It is given whole batches
            if it answers those as it does single steps. `info` holds the buffer's `info_keys`. Whatever
            else a step was paid, such as a penalty for a crash, it keeps under any goal.
        compute_terminated: Likewise, whether a step ends its episode. With None, arrivals end
            an episode once the stored steps show that real ones do.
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
        self._n_studied = 0  # of the steps ever added
        self._pays_more = False  # whether steps are paid anything besides what compute_reward gives
        # Without compute_terminated: how near to its goal any step came and went on, and nearer endings.
        self._nearest_survival, self._arrivals = -np.inf, np.zeros(0)

    def check_spaces(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        """Refuse observations without an achieved and a desired goal of one shape."""
        check_goals(observation_space)
        self._n_studied = 0  # this may be another buffer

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

    def get_state(self) -> State:
        """What the stored steps have shown of the env."""
        return {name: getattr(self, name) for name in _FINDINGS}

    def set_state(self, state: State) -> None:
        """Carry on from `state`, which is empty in older files."""
        vars(self).update({name: state[name] for name in _FINDINGS if name in state})

    def _outcomes(self, view: BufferView, rows: Array, goals: Array) -> tuple[Array, Array]:
        """The reward of each step, and whether it terminates, under its goal in `goals`."""
        achieved, info = _achieved(view, rows)
        stored = view.take(rows, "terminated")
        rew, terminated = self._reward(achieved, goals, info), self._ends(achieved, goals, info)
        has_found_more = self._study_new_steps(view)
        paid = rew
        if self._pays_more:
            _, own, rest = self._own_outcomes(view, rows, achieved, info)
            if has_found_more:
                _check_independent(rest, own)
            paid = rew + rest
        if terminated is None:
            if not self._arrivals_end():
                return paid, stored
            terminated = rew - self._best(achieved, goals, info) >= self._arrivals[0]
        (ended,) = (stored > terminated).nonzero()
        if len(ended):
            # An ending that the step's own goal does not explain, such as a fall, stays under any goal.
            achieved, info = _achieved(view, rows[ended])
            own_goals, own, _ = self._own_outcomes(view, rows[ended], achieved, info)
            is_explained = self._ends(achieved, own_goals, info)
            if is_explained is None:
                is_explained = own - self._best(achieved, own_goals, info) >= self._arrivals[0]
            terminated[ended] = ~is_explained
        return paid, terminated

    def _study_new_steps(self, view: BufferView) -> bool:
        """Compare new steps with the functions, and return whether any was paid more than `compute_reward`.

        Older steps prove nothing, as a curriculum may have changed the functions since.
        """
        if view.n_added == self._n_studied:
            return False
        new_rows, has_found_more = view.newest(max(view.n_added - self._n_studied, 0)), False
        for start in range(0, len(new_rows), _STUDIED_AT_ONCE):
            rows = new_rows[start : start + _STUDIED_AT_ONCE]
            achieved, info = _achieved(view, rows)
            own_goals, own, rest = self._own_outcomes(view, rows, achieved, info)
            if rest.any():
                if self._compute_reward.missed_keys:
                    raise _NotKept(min(self._compute_reward.missed_keys))
                _check_independent(rest, own)
                self._pays_more = has_found_more = True
            if self._compute_terminated is None:
                # Nearness is a step's reward, less that of being exactly at the goal.
                nearness, ended = own - self._best(achieved, own_goals, info), view.take(rows, "terminated")
                self._nearest_survival = float(nearness[~ended].max(initial=self._nearest_survival))
                if len(self._arrivals) or ended.any():
                    endings = np.union1d(self._arrivals, nearness[ended])
                    self._arrivals = endings[endings > self._nearest_survival][:_ENOUGH_ARRIVALS]
        self._n_studied = view.n_added
        return has_found_more

    def _arrivals_end(self) -> bool:
        """Whether a step has ended exactly at its goal, or several did nearer to it than any that went on."""
        is_shown = len(self._arrivals) == _ENOUGH_ARRIVALS or 0 in self._arrivals
        return is_shown and self._nearest_survival > -np.inf

    def _own_outcomes(
        self, view: BufferView, rows: Array, achieved: Array, info: dict[str, Array]
    ) -> tuple[Array, Array, Array]:
        """Each step's own goal, the reward for that, and the rest of what the step was paid."""
        goals, paid = view.take(rows, "obs_next", DESIRED), view.take(rows, "rew")
        own = self._reward(achieved, goals, info)
        if (own != paid).any() and (goals != (earlier_goals := view.take(rows, "obs", DESIRED))).any():
            # The goal changed during a step, which was paid for the one that explains more.
            earlier = self._reward(achieved, earlier_goals, info)
            is_earlier = abs(paid - earlier) < abs(paid - own)
            own[is_earlier], goals[is_earlier] = earlier[is_earlier], earlier_goals[is_earlier]
        rest = paid - own
        return goals, own, rest * (abs(rest) > _ROUNDING * (1 + abs(paid)))

    def _best(self, achieved: Array, goals: Array, info: dict[str, Array]) -> Array:
        """The reward of each step if its goal were exactly what it achieved."""
        return self._compute_reward(achieved, achieved.astype(goals.dtype), info)

    def _ends(self, achieved: Array, goals: Array, info: dict[str, Array]) -> Array | None:
        if self._compute_terminated is None:
            return None
        try:
            return self._compute_terminated(achieved, goals, info)
        except NotImplementedError:  # as inherited from an abstract goal env
            self._compute_terminated = None
            return None

    def _reward(self, achieved: Array, goals: Array, info: dict[str, Array]) -> Array:
        rew = self._compute_reward(achieved, goals, info)
        if not np.isfinite(rew).all():
            step = np.isfinite(rew).argmin()
            raise DivergenceError(
                f"compute_reward gave {rew[step]} for the achieved goal {achieved[step]}, the desired goal "
                f"{goals[step]} and the info { {key: values[step] for key, values in info.items()} }"
            )
        return rew


def _achieved(view: BufferView, rows: Array) -> tuple[Array, dict[str, Array]]:
    """The achieved goals and the info of `rows`."""
    return view.take(rows, "obs_next", ACHIEVED), view.take(rows, "info") if "info" in view else {}


def _check_independent(rest: Array, own: Array) -> None:
    """Refuse steps whose reward for the goal, `own`, decides the `rest` of what they were paid."""
    both_vary = len(own) >= _ENOUGH_STEPS and np.ptp(rest) > 1e-3 * np.ptp(own) > 0
    if both_vary and abs(np.corrcoef(rest, own)[0, 1]) > 0.999:
        step = abs(rest).argmax()
        raise UsageError(
            f"a step was paid {own[step] + rest[step]:g} where compute_reward gives {own[step]:g}, and such "
            "differences follow the goal; compute_reward must return all of the reward that depends on the "
            "goal, with any scale or bonus"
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
        self.missed_keys: set[str] = set()  # what it looked for in `info`, and did without

    def __call__(self, achieved: Array, desired: Array, info: dict[str, Array]) -> Array:
        """One result for each step. There is at least one step."""
        if self._takes_batches is None:
            self._takes_batches = self._probe(achieved, desired, info)
        call = self._together if self._takes_batches else self._one_by_one
        try:
            return call(achieved, desired, info)
        except (UsageError, NotImplementedError):
            raise
        except Exception as error:
            raise UsageError(
                f"{self._name} raised {error!r} for goals of {achieved.dtype}{list(achieved.shape[1:])}; a "
                f"wrapper that changes the goals needs a {self._name} of its own"
            ) from error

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
        results = self._function(achieved.copy(), desired.copy(), _Info(info, self.missed_keys))
        return self._checked(results, len(achieved))

    def _one_by_one(self, achieved: Array, desired: Array, info: dict[str, Array]) -> Array:
        steps = list(zip(*info.values())) or [()] * len(achieved)
        infos = [_Info(zip(info, values), self.missed_keys) for values in steps]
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
    """The values of `info` that the buffer kept. Asking for another raises, or with `get` is noted."""

    def __init__(self, values: Any, missed_keys: set[str]) -> None:
        super().__init__(values)
        self._missed_keys = missed_keys

    def __missing__(self, key: str) -> NoReturn:
        raise _NotKept(key)

    def get(self, key: str, default: Any = None, /) -> Any:
        if key not in self:
            self._missed_keys.add(key)
        return super().get(key, default)


class _NotKept(UsageError, KeyError):
    """Also a KeyError, which the function may be prepared for."""

    def __str__(self) -> str:
        key = self.args[0]
        return f"hindsight needs info[{key!r}], which the buffer does not keep; add {key!r} to info_keys"
