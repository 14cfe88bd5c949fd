"""The pool over a Gymnasium vector env of arrays or tensors. Nothing in it loops over the envs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import count
from operator import itemgetter
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from tianshou_like.core import interrupts
from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Array, Tree, tree_leaves, tree_map
from tianshou_like.envs.changes import MissingAttribute, Outcome, Outcomes, Request, Requests
from tianshou_like.envs.episodes import MISSED, Origin
from tianshou_like.envs.faults import blame, check_result, layers
from tianshou_like.envs.local import Claims
from tianshou_like.envs.masks import MASK, MASK_METHOD
from tianshou_like.envs.pool import EnvPool, Ids
from tianshou_like.envs.tensors import as_tree, is_tensor, like, to_host, without_gradients

FINAL_KEYS = ("final_obs", "final_observation")  # the second is ManiSkill's, and Gymnasium's before 1.1


class VectorAdapter(EnvPool):
    """Steps all envs of a `VectorEnv` at once, and closes it when closed. Its `Ids` are arrays."""

    can_step_subset = False
    is_simulator = True

    def __init__(self, env: Any, **settings: Any) -> None:
        super().__init__(**settings)
        self._env = env
        self._core = getattr(env, "unwrapped", env)
        self._has_separate_envs = isinstance(self._core, SyncVectorEnv | AsyncVectorEnv)
        observation_space, action_space = self._find_spaces()
        self._set_spaces(observation_space, _bounded(action_space, self.action_bound))
        self._has_chosen_bounds = self.action_space is not action_space
        batch_size = getattr(self._core, "batch_size", None)
        if isinstance(batch_size, int) and 0 < batch_size < self.num_envs:
            raise UsageError(
                f"the vector env answers for batch_size={batch_size} of its {self.num_envs} envs at a time; "
                "leave batch_size out, or use workers with an AsyncCollector"
            )
        members = self._core.envs if isinstance(self._core, SyncVectorEnv) else []
        self._claims = Claims(self._core, *(member.unwrapped for member in members))
        self._mask_method = self._find_mask_method()
        self._example: Any = None  # an array of its observations, to give actions in the same kind
        self._is_restarting = np.zeros(self.num_envs, bool)  # whether its next step is only a reset
        self._is_stopping = np.zeros(self.num_envs, bool)  # whether its episode is the last that is needed
        self._is_needed = np.ones(self.num_envs, bool)
        # Vector envs may share a metadata dict. ale-py's even writes its mode into that of their base class.
        metadata = getattr(env, "metadata", {})
        declared = None if metadata is VectorEnv.metadata else metadata.get("autoreset_mode")
        mode = getattr(self._core, "autoreset_mode", declared)
        self._mode = None if mode is None else AutoresetMode(mode)
        self._is_mode_guessed = False

    def _find_spaces(self) -> tuple[Space[Any], Space[Any]]:
        if not hasattr(self._env, "single_observation_space"):
            raise UsageError(
                f"{type(self._env).__name__} has no single_observation_space, which a vector env needs. In "
                "place of SuperSuit's vector envs, give num_envs and a factory of the PettingZoo parallel env"
            )
        return self._env.single_observation_space, self._env.single_action_space

    def _find_mask_method(self) -> Callable[[], Any] | None:
        for layer in layers(self._env):
            if hasattr(layer, MASK_METHOD):
                return getattr(layer, MASK_METHOD)
        if not self._has_separate_envs:
            return None
        has_it = self._core.call("has_wrapper_attr", MASK_METHOD)
        if any(has_it) and not all(has_it):
            raise UsageError(f"env {has_it.index(False)} has no {MASK_METHOD} method, unlike others")
        return functools.partial(self._core.call, MASK_METHOD) if all(has_it) else None

    @property
    def autoreset_mode(self) -> AutoresetMode | None:
        """When the env resets an ended episode; None while that is not known."""
        return self._mode

    @property
    def device(self) -> Any:
        """Where a simulator's tensors lie, or before its first reset where it says they do; or None."""
        if self._has_separate_envs or not (self._example is None or is_tensor(self._example)):
            return None
        return getattr(self._core if self._example is None else self._example, "device", None)

    @property
    def may_lack_final_obs(self) -> bool:
        return self._mode in (None, AutoresetMode.SAME_STEP) and not self._has_separate_envs

    def caveats(self) -> list[str]:
        """What a run should say about these envs as it starts."""
        bounds = f"the unbounded actions are kept within action_bound={self.action_bound}"
        endings = "a time-out without a final observation bootstraps from the observation before it"
        return [bounds] * self._has_chosen_bounds + [endings] * self.may_lack_final_obs

    def begin_reset(self, seed: int | None = None, **keywords: Any) -> None:
        self._is_restarting[:] = self._is_stopping[:] = self._is_needed[:] = False
        self._is_needed[keywords.get("ids") or ...] = True
        super().begin_reset(seed, **keywords)

    def time_limit(self) -> int | None:
        return getattr(self._core, "max_episode_steps", None) or super().time_limit()

    def stop_after_episode(self, i: int) -> None:
        self._is_stopping[i] = True

    def ready(self) -> Array:
        is_ready = ~self._is_restarting
        is_ready[self.stepped] = False
        return np.flatnonzero(is_ready)

    def send(self, ids: Ids) -> None:
        board = self.board
        # An env that is restarting ignores its action, which is still the one that ended its episode.
        actions = tree_map(lambda array: like(self._example, array.copy()), board.actions)
        obs, *outcome, info = self._call("step", actions)
        rew, terminated, truncated = map(np.ravel, outcome)
        has_ended = np.logical_or(terminated, truncated)
        rows = board.all_rows if len(ids) == self.num_envs else ids
        if len(ids) < self.num_envs:
            self._take_restarts(obs, np.logical_or(rew, has_ended), info)
        ended = rows[has_ended[rows]]
        if len(ended) and self._mode is None:
            self._guess_mode(info)
        is_same_step = self._mode is AutoresetMode.SAME_STEP and len(ended) > 0
        if not (self.masked or board.info or board.tallied):
            rows = board.all_rows  # which is quicker, and nothing reads the other rows
        elif is_same_step:
            rows = rows[~has_ended[rows]]
        self._write("step", rows, info, obs, rew, terminated, truncated)
        if is_same_step:
            self._write_endings(ended, info, rew, terminated, truncated)
        if len(ended):
            self._restart(ended, has_ended, obs, info)
        self.stepped = ids

    def _guess_mode(self, info: Mapping[str, Any]) -> None:
        """For an env that declares none: Gymnasium's default, but tensor simulators reset within the step."""
        is_same_step = is_tensor(self._example) or any(key in info for key in FINAL_KEYS)
        self._mode = AutoresetMode.SAME_STEP if is_same_step else AutoresetMode.NEXT_STEP
        self._is_mode_guessed = True

    def _write_endings(self, ended: Array, info: Mapping[str, Any], *outcome: Array) -> None:
        """Write the last steps of episodes that were reset within the step."""
        key = next((key for key in FINAL_KEYS if info.get(key) is not None), None)
        has_final = np.broadcast_to(info.get(f"_{key}", key is not None), self.num_envs)[ended].astype(bool)
        final_info = info.get("final_info", info)
        if key is not None:
            self._write("step", ended[has_final], final_info, info[key], *outcome)
        # Where the final observation is lost, the step's own stands in: never that of the next episode.
        self._write("step", ended[~has_final], final_info, self.board.now.tree, *outcome)

    def _restart(self, ended: Array, has_ended: Array, obs: Tree, info: Mapping[str, Any]) -> None:
        """Get the first observations of the envs that have just ended, or note that those come next."""
        is_whole = self.totals.running[ended, MISSED] == 0
        self._is_needed[ended[self._is_stopping[ended] & is_whole]] = False
        if not self._is_needed.any():  # until then, all have to step along
            self.board.last_episode[ended] = True
        elif self._mode is AutoresetMode.SAME_STEP:
            self._write("reset", ended, info, obs)
        # Resetting just the finished envs keeps all in step. In next-step mode only these two classes
        # promise it: a native vector env may reset every env instead, and a wrapper may refuse.
        elif self._mode is AutoresetMode.DISABLED or type(self._env) in (SyncVectorEnv, AsyncVectorEnv):
            obs, info = self._call("reset", options={"reset_mask": has_ended})
            self._write("reset", ended, info, obs)
        else:
            self._is_restarting[ended] = True

    def _take_restarts(self, obs: Tree, is_eventful: Array, info: Mapping[str, Any]) -> None:
        """Begin the episodes of the envs whose step was only a reset."""
        rows = np.flatnonzero(self._is_restarting)
        if self._is_mode_guessed and is_eventful[rows].any():
            raise UsageError(
                "the vector env does not say when it resets an env, and it is not in the next step; give it "
                "a dict of its own, such as metadata = {'autoreset_mode': AutoresetMode.SAME_STEP}"
            )
        self._is_restarting[rows] = False
        self._write("reset", rows, info, obs)
        self._begin_episodes(rows)

    def _follow_endings(self, ended: Array) -> None:
        ids = ended.astype(np.intp)
        if len(starting := ids[~(self.board.last_episode[ids] | self._is_restarting[ids])]):
            self._begin_episodes(starting)

    def _reset(self, origins: Mapping[int, Origin]) -> None:
        seeds = [origin.seed for origin in origins.values()]
        keywords: dict[str, Any] = {"seed": seeds if self._has_separate_envs else seeds[0]}
        if origins[0].options is not None:
            keywords["options"] = origins[0].options
        obs, info = self._call("reset", **keywords)
        self.metrics.clear()  # those of a reset are about episodes that no collector played
        self._write("reset", self.board.all_rows, info, obs)
        self._land_resets(self.ids, {})

    def _perform(self, requests: Requests) -> Outcomes:
        if not (hasattr(self._core, "call") and hasattr(self._core, "set_attr")):
            raise UsageError(
                f"call, get_attr and set_attr cannot be used with {type(self._core).__name__}, which holds "
                "no separate envs; use its own attributes, or give make_envs an id"
            )
        if len({tuple(map(str, own)) for own in requests.values()}) > 1:
            raise UsageError("the envs of a vector env can only be changed together")
        outcomes = [self._perform_on_all(alike) for alike in zip(*requests.values())]
        return {i: [each[i] for each in outcomes] for i in self.ids}

    def _perform_on_all(self, requests: Sequence[Request]) -> list[Outcome]:
        kind, name, args, kwargs = requests[0]
        try:
            with self._undisturbed():
                # Asked first, because any error ends the worker of an AsyncVectorEnv.
                exists = self._core.call("has_wrapper_attr", name)
                if kind == "set":
                    self._core.set_attr(name, [request.args[0] for request in requests])
                    return [Outcome(existed, changed=True) for existed in exists]
                if all(exists):
                    return [Outcome(value, changed=True) for value in self._core.call(name, *args, **kwargs)]
            failure: Exception = MissingAttribute(f"env {exists.index(False)}: unknown attribute {name!r}")
        except Exception as error:
            failure = blame("the vector env", str(requests[0]), error)
        return [Outcome(error=failure)] * self.num_envs

    def _write(self, method: str, rows: Array, info: Mapping[str, Any], *values: Tree) -> None:
        """Put these rows of what a "reset" or "step" returned on the board."""
        if not len(rows):
            return
        wanted = {}
        for key in info.keys() & {MASK, *self.board.info, *self.board.tallied}:
            value = info[key]
            given = np.asarray(info[f"_{key}"])[rows] if f"_{key}" in info else np.bool_(value is not None)
            if given.all():
                is_for_all = np.isscalar(value) or getattr(value, "ndim", None) == 0
                value = np.full(self.num_envs, value) if is_for_all else value
                wanted[key] = list(value) if isinstance(value, tuple) else value
            elif given.any():  # only some of the envs gave it
                self._write(method, rows[given], info, *values)
                self._write(method, rows[~given], info, *values)
                return
        write: Any = self.board.write_reset if method == "reset" else self.board.write_step
        values = (*values, wanted)
        arrays = tree_leaves(values)
        if wrong := {len(one) for one in arrays if hasattr(one, "__len__")} - {self.num_envs}:
            raise UsageError(f"{method} must give a row for each of {self.num_envs} envs, got {wrong.pop()}")
        if all(isinstance(array, np.ndarray) and array.dtype != object for array in arrays):
            with suppress(UsageError):  # the loop below names the env that is at fault
                is_all = rows is self.board.all_rows
                write(rows, *(values if is_all else tree_map(lambda array: array.take(rows, 0), values)))
                return
        for i in rows.tolist():
            try:
                write(i, *tree_map(itemgetter(i), values))
            except Exception as error:
                raise blame(f"env {i}", method, error) from None

    def call_env(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """The result of a "reset" or "step", in the env's own arrays or tensors."""
        try:
            with self._undisturbed():
                *values, info = check_result(method, self._invoke(method, *args, **kwargs))
                masks = {} if self._mask_method is None else {MASK: self._mask_method()}
        except Exception as error:
            raise blame("the vector env", method, error, self._env) from None
        if not isinstance(info, Mapping | None):
            raise UsageError("a vector env must return info as one dict; remove the DictInfoToList wrapper")
        if self._example is None:
            self._example = tree_leaves(as_tree(values[0]))[0]
        return *values, {**masks, **(info or {})}

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """The same in NumPy, with only the needed parts of its info."""
        *values, info = self.call_env(method, *args, **kwargs)
        if self._has_separate_envs and isinstance(self._example, np.ndarray):
            return *values, info
        needed = {MASK, "log", "final_info", *FINAL_KEYS, *self.board.info, *self.board.tallied}
        *values, info = to_host((*values, {k: v for k, v in info.items() if str(k).lstrip("_") in needed}))
        if isinstance(info.get("log"), dict):
            self.add_metrics(info["log"])
        return *values, info

    def _invoke(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call the env. A subclass translates to and from another interface here."""
        return getattr(self._env, method)(*args, **kwargs)

    def add_metrics(self, log: Mapping[str, Any]) -> None:
        """Count the numbers in a step's `extras["log"]`, which lie on the host, into `metrics`."""
        for name, value in log.items():
            array = np.asarray(value)
            if array.dtype.kind in "biuf" and array.size and np.isfinite(mean := array.mean(dtype=float)):
                total, n_value = self.metrics.get(name, (0.0, 0))
                self.metrics[name] = total + float(mean), n_value + 1

    def _undisturbed(self) -> AbstractContextManager[None]:
        """Hold a first Ctrl-C back: an AsyncVectorEnv that is interrupted in mid-call never works again."""
        if not isinstance(self._core, AsyncVectorEnv):
            return without_gradients()
        earlier_interrupts = count()

        def raise_if_repeated() -> None:
            if next(earlier_interrupts):
                raise KeyboardInterrupt

        return interrupts.postponed(raise_if_repeated)

    def _close(self) -> None:
        self._claims.release()
        if self.closes_simulator and hasattr(self._env, "close"):
            self._env.close()


def _bounded(space: Any, bound: float | None) -> Space[Any]:
    """`space`, with `bound` on both sides of each action that has no bound of its own."""
    if not (bound and isinstance(space, Box)):
        return space
    if not (is_free := ~(space.bounded_below | space.bounded_above)).any():
        return space
    low, high = np.where(is_free, -bound, space.low), np.where(is_free, bound, space.high)
    return Box(low.astype(space.dtype), high.astype(space.dtype), dtype=space.dtype)
