"""A Gymnasium vector env as a pool, in any of its three autoreset modes."""

import functools
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from tianshou_like.core.errors import UsageError
from tianshou_like.core.tree import Tree, tree_map
from tianshou_like.envs.changes import MissingAttribute, Outcome, Request
from tianshou_like.envs.claims import Claims
from tianshou_like.envs.episode import Origin
from tianshou_like.envs.faults import RETURNS, blame, layers, wrong_result
from tianshou_like.envs.masks import MASK, MASK_METHOD
from tianshou_like.envs.pool import EnvPool

__all__ = ["VectorAdapter"]

_NO_GUARD = nullcontext()


class VectorAdapter(EnvPool):
    """Steps all envs of a `VectorEnv` at once, and closes it when closed."""

    can_step_subset = False

    def __init__(self, env: VectorEnv[Any, Any, Any], **settings: Any) -> None:
        super().__init__(**settings)
        self._set_spaces(env.single_observation_space, env.single_action_space)
        self._env = env
        self._core: Any = env.unwrapped
        batch_size = getattr(self._core, "batch_size", None)
        if isinstance(batch_size, int) and 0 < batch_size < env.num_envs:
            raise UsageError(
                f"the vector env answers for batch_size={batch_size} of its {env.num_envs} envs at a time; "
                "leave batch_size out, or use workers with an AsyncCollector"
            )
        self._claims = Claims()
        members = self._core.envs if isinstance(self._core, SyncVectorEnv) else []
        try:
            for held in (self._core, *(member.unwrapped for member in members)):
                self._claims.add(held)
        except UsageError:
            self._claims.release()
            raise
        self._has_processes = isinstance(self._core, AsyncVectorEnv)
        self._mask_method = self._find_mask_method()
        self._stopping: set[int] = set()  # the envs whose running episode is the last that is needed
        self._unneeded: set[int] = set()
        # The attribute first: vector envs of one class of env can share one metadata dict.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        # Resetting just the finished envs keeps all in step. In next-step mode only these two classes
        # promise it: a native vector env may reset every env instead, and a wrapper may refuse.
        self._resets_by_mask = self._mode is AutoresetMode.DISABLED or (
            self._mode is AutoresetMode.NEXT_STEP and type(env) in (SyncVectorEnv, AsyncVectorEnv)
        )

    def _find_mask_method(self) -> Callable[[], Any] | None:
        for layer in layers(self._env):
            if hasattr(layer, MASK_METHOD):
                return getattr(layer, MASK_METHOD)
        if not isinstance(self._core, SyncVectorEnv | AsyncVectorEnv):
            return None
        has_it = self._core.call("has_wrapper_attr", MASK_METHOD)
        if any(has_it) and not all(has_it):
            raise UsageError(f"env {has_it.index(False)} has no {MASK_METHOD} method, unlike others")
        return functools.partial(self._core.call, MASK_METHOD) if all(has_it) else None

    def begin_reset(self, seed: int | None = None, **keywords: Any) -> None:
        self._stopping = set()
        self._unneeded = set(self.ids).difference(keywords.get("ids") or self.ids)
        super().begin_reset(seed, **keywords)

    def stop_after_episode(self, i: int) -> None:
        self._stopping.add(i)

    def send(self, ids: list[int]) -> None:
        # An env that is resetting ignores its action, which is still the one that ended its episode.
        obs, rew, terminated, truncated, info = self._call("step", self.board.act.copy())
        restarted = sorted(self.resetting)
        self._write_resets(restarted, obs, info)
        self._land_resets(restarted, {})
        ended = [i for i in ids if terminated[i] or truncated[i]]
        same_step = self._mode is AutoresetMode.SAME_STEP
        for i in ids:
            try:
                if same_step and (terminated[i] or truncated[i]):
                    own, own_info = _final_obs(info, i), self._info(info.get("final_info", info), i)
                else:
                    own, own_info = _row(obs, i), self._info(info, i)
                self.board.write_step(i, own, rew[i], terminated[i], truncated[i], own_info)
            except Exception as error:
                raise blame(f"env {i}", "step", error) from None
        if ended:
            self._unneeded.update(self._stopping.intersection(ended))
        if len(self._unneeded) == self.num_envs:  # until then, all have to step along
            self.board.last_episode[ended] = True
        elif ended and self._resets_by_mask:
            self._write_resets(ended, *self._call("reset", options={"reset_mask": np.isin(self.ids, ended)}))
        elif same_step:
            self._write_resets(ended, obs, info)
        else:
            self.resetting.update(ended)
        self._land_steps(ids, {})

    def _reset(self, origins: Mapping[int, Origin]) -> None:
        seeds = [origin.seed for origin in origins.values()]
        takes_list = isinstance(self._core, SyncVectorEnv | AsyncVectorEnv)
        keywords: dict[str, Any] = {"seed": seeds if takes_list else seeds[0]}
        if origins[0].options is not None:
            keywords["options"] = origins[0].options
        self._write_resets(self.ids, *self._call("reset", **keywords))
        self._land_resets(self.ids, {})

    def _perform(self, requests: Mapping[int, Sequence[Request]]) -> dict[int, list[Outcome]]:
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

    def _write_resets(self, ids: list[int], obs: Tree, info: Mapping[str, Any]) -> None:
        for i in ids:
            try:
                self.board.write_reset(i, _row(obs, i), self._info(info, i))
            except Exception as error:
                raise blame(f"env {i}", "reset", error) from None

    def _info(self, info: Mapping[str, Any], i: int) -> dict[str, Any]:
        """The wanted keys of env `i`. The array "_key" says which envs gave "key"."""
        keys = [key for key in (MASK, *self.board.info, *self.board.tallied) if key in info]
        return {key: info[key][i] for key in keys if f"_{key}" not in info or info[f"_{key}"][i]}

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            with self._undisturbed():
                result = getattr(self._env, method)(*args, **kwargs)
                masks = None if self._mask_method is None else self._mask_method()
        except Exception as error:
            raise blame("the vector env", method, error) from None
        if not (isinstance(result, tuple | list) and len(result) == len(RETURNS[method])):
            raise blame("the vector env", method, wrong_result(method, result))
        if not isinstance(result[-1], Mapping):
            raise UsageError("a vector env must return info as one dict; remove the DictInfoToList wrapper")
        return result if masks is None else (*result[:-1], {MASK: masks, **result[-1]})

    def _undisturbed(self) -> AbstractContextManager[None]:
        """An AsyncVectorEnv that is interrupted between a message and its answer never works again."""
        return _interrupt_held() if self._has_processes else _NO_GUARD

    def _close(self) -> None:
        self._claims.release()
        self._env.close()


@contextmanager
def _interrupt_held() -> Iterator[None]:
    """Let a first Ctrl-C take effect only after the block. A second one does at once."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held = []

    def hold(number: int, frame: Any) -> None:
        signal.signal(signal.SIGINT, handler)
        held.append(number)

    try:
        signal.signal(signal.SIGINT, hold)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, None)


def _row(obs: Tree, i: int) -> Tree:
    return tree_map(lambda array: array[i], obs)


def _final_obs(info: Mapping[str, Any], i: int) -> Tree:
    if "final_obs" not in info:
        raise UsageError("a vector env in same-step mode must give info['final_obs'] when an episode ends")
    return _row(info["final_obs"], i)
