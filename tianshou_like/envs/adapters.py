"""Pools over envs that another library batches: Gymnasium's vector envs, and envpool."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import count
from operator import itemgetter
from typing import Any, Self

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from tianshou_like.core import interrupts
from tianshou_like.core.errors import EnvError, UsageError, require, unknown
from tianshou_like.core.spaces import Array, Tree, tree_leaves, tree_map
from tianshou_like.envs.changes import MissingAttribute, Outcome, Outcomes, Request, Requests
from tianshou_like.envs.episodes import Origin
from tianshou_like.envs.faults import blame, check_result, layers
from tianshou_like.envs.local import Claims
from tianshou_like.envs.masks import MASK, MASK_METHOD
from tianshou_like.envs.pool import NO_LIMIT, EnvPool, env_seed


class VectorAdapter(EnvPool):
    """Steps all envs of a `VectorEnv` at once, and closes it when closed."""

    can_step_subset = False

    def __init__(self, env: VectorEnv[Any, Any, Any], **settings: Any) -> None:
        if not hasattr(env, "single_observation_space"):
            raise UsageError(
                f"{type(env).__name__} has no single_observation_space, which a vector env needs. In place "
                "of SuperSuit's vector envs, give a factory of the PettingZoo parallel env, and num_envs"
            )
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
        members = self._core.envs if isinstance(self._core, SyncVectorEnv) else []
        self._claims = Claims(self._core, *(member.unwrapped for member in members))
        self._mask_method = self._find_mask_method()
        self._stopping: set[int] = set()  # the envs whose running episode is the last that is needed
        self._unneeded: set[int] = set()
        # Prefer the attribute, since vector envs of one env class may share their metadata dict.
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

    def time_limit(self) -> int | None:
        return getattr(self._core, "max_episode_steps", None) or super().time_limit()

    def stop_after_episode(self, i: int) -> None:
        self._stopping.add(i)

    def send(self, ids: list[int]) -> None:
        # An env that is resetting ignores its action, which is still the one that ended its episode.
        obs, rew, terminated, truncated, info = self._call("step", self.board.act.copy())
        if restarted := sorted(self.resetting):
            self._write("reset", np.array(restarted), info, obs)
            self._land_resets(restarted, {})
        rows = self._all_rows if len(ids) == self.num_envs else np.array(ids, np.intp)
        has_ended = np.logical_or(terminated, truncated).ravel()
        ended = rows[has_ended[rows]]
        same_step = self._mode is AutoresetMode.SAME_STEP
        if same_step and len(ended):
            if "final_obs" not in info:
                raise UsageError("a vector env in same-step mode must give info['final_obs'] at an ending")
            final_info = info.get("final_info", info)
            self._write("step", ended, final_info, info["final_obs"], rew, terminated, truncated)
            rows = rows[~has_ended[rows]]
        self._write("step", rows, info, obs, rew, terminated, truncated)
        if len(ended):
            self._unneeded.update(self._stopping.intersection(ended.tolist()))
            if len(self._unneeded) == self.num_envs:  # until then, all have to step along
                self.board.last_episode[ended] = True
            elif self._resets_by_mask:
                obs, info = self._call("reset", options={"reset_mask": has_ended})
                self._write("reset", ended, info, obs)
            elif same_step:
                self._write("reset", ended, info, obs)
            else:
                self.resetting.update(ended.tolist())
        self.stepped += ids

    def _reset(self, origins: Mapping[int, Origin]) -> None:
        seeds = [origin.seed for origin in origins.values()]
        takes_list = isinstance(self._core, SyncVectorEnv | AsyncVectorEnv)
        keywords: dict[str, Any] = {"seed": seeds if takes_list else seeds[0]}
        if origins[0].options is not None:
            keywords["options"] = origins[0].options
        obs, info = self._call("reset", **keywords)
        self._write("reset", self._all_rows, info, obs)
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
            given = np.asarray(info[f"_{key}"])[rows] if f"_{key}" in info else np.True_  # by which envs
            value = info[key]
            if value is None:
                continue
            if given.all():
                is_for_all = np.isscalar(value) or getattr(value, "ndim", None) == 0
                wanted[key] = np.full(self.num_envs, value) if is_for_all else value
                wanted[key] = list(value) if isinstance(value, tuple) else wanted[key]
            elif given.any():
                self._write(method, rows[given], info, *values)
                self._write(method, rows[~given], info, *values)
                return
        write: Any = self.board.write_reset if method == "reset" else self.board.write_step
        values = (*values, wanted)
        if all(isinstance(leaf, np.ndarray) and leaf.dtype != object for leaf in tree_leaves(values)):
            with suppress(UsageError, IndexError):  # the loop below names the env that is at fault
                write(rows, *tree_map(lambda array: array.take(rows, 0), values))
                return
        for i in rows.tolist():
            try:
                write(i, *tree_map(itemgetter(i), values))
            except Exception as error:
                raise blame(f"env {i}", method, error) from None

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            with self._undisturbed():
                result = check_result(method, getattr(self._env, method)(*args, **kwargs))
                masks = None if self._mask_method is None else self._mask_method()
        except Exception as error:
            raise blame("the vector env", method, error, self._env) from None
        if result[-1] is None:
            result = (*result[:-1], {})
        if not isinstance(result[-1], Mapping):
            raise UsageError("a vector env must return info as one dict; remove the DictInfoToList wrapper")
        return result if masks is None else (*result[:-1], {MASK: masks, **result[-1]})

    def _undisturbed(self) -> AbstractContextManager[None]:
        """Hold a first Ctrl-C back: an AsyncVectorEnv that is interrupted in mid-call never works again."""
        if not isinstance(self._core, AsyncVectorEnv):
            return nullcontext()
        earlier_interrupts = count()

        def raise_if_repeated() -> None:
            if next(earlier_interrupts):
                raise KeyboardInterrupt

        return interrupts.postponed(raise_if_repeated)

    def _close(self) -> None:
        self._claims.release()
        self._env.close()


def is_envpool(env: object) -> bool:
    """Whether `env` is an envpool pool, found out without importing envpool."""
    return any(base.__name__ == "EnvPoolMixin" for base in type(env).__mro__)


class EnvpoolAdapter(EnvPool):
    """With a `batch_size` of all its envs, envpool steps any subset. With a smaller one it is asynchronous.

    It then answers only in whole batches, so every ready env must be sent on, and some are always under way.
    A pool from `envpool.make_gymnasium` keeps the seeds that it was made with.
    """

    def __init__(self, env: Any, **settings: Any) -> None:
        if not hasattr(env, "single_action_space") or env.config.get("max_num_players", 1) != 1:
            raise UsageError("an envpool pool must have one player and come from envpool.make_gymnasium")
        super().__init__(**settings)
        self._set_spaces(env.observation_space, env.action_space)
        self._claims = Claims(env)
        self._env = env
        self._rebuild: Callable[..., Any] | None = None
        self._batch_size = env.config["batch_size"] or self.num_envs
        self.can_step_subset = self.can_pause = self._batch_size == self.num_envs
        self._ended: list[int] = []  # waiting for the action that resets them
        self._under_way: set[int] = set()
        self._in_mid_call = False  # left True by an interrupt, after which `recv` might wait for ever

    @classmethod
    def from_id(cls, name: str, **settings: Any) -> Self:
        """Build the pool, and build it again for each seeded reset, since envpool cannot be reseeded."""
        envpool = require("envpool", "envpool")
        if name not in envpool.list_all_envs():
            raise unknown("envpool env", name, envpool.list_all_envs())
        limit = settings["max_episode_steps"]
        if limit == NO_LIMIT:
            raise UsageError("max_episode_steps=-1 cannot be used with envpool; give a large limit")
        options = ({"max_episode_steps": limit} if limit else {}) | dict(settings["env_kwargs"] or {})
        try:
            rebuild = functools.partial(
                envpool.make_gymnasium, name, num_envs=settings["num_envs"], **options
            )
            pool = cls(rebuild(), **settings)
        except (TypeError, ValueError, AssertionError) as error:
            raise UsageError(f"envpool cannot build {name} with {options}: {error!r}") from error
        pool._rebuild = rebuild
        pool._claims.release()  # nobody else has it, and a claim would keep its threads alive
        return pool

    def begin_reset(self, seed: int | None = None, **keywords: Any) -> None:
        if keywords.get("options"):
            raise UsageError("options cannot be used with envpool, whose resets take none; give env_kwargs")
        super().begin_reset(seed, **keywords)

    def time_limit(self) -> int | None:
        return self._env.config["max_episode_steps"]

    def send(self, ids: list[int]) -> None:
        self._in_mid_call = True
        self.stepping.update(ids)
        if to_send := ids + self._ended:
            rows = np.array(to_send, np.int32)
            self._env.send(self.board.act.take(rows, 0), rows)
            self._under_way.update(to_send)
        self._ended = []
        self._receive()
        if self.can_pause and self._ended:
            obs, info = self._env.reset(np.array(self._ended, np.int32))
            self._write(self.board.write_reset, info["env_id"], None, obs, info)
            self.resetting, self._ended = set(), []
        self._in_mid_call = False

    def _take_batch(self) -> Any:
        result = self._env.recv()
        self._under_way.difference_update(result[-1]["env_id"].tolist())
        return result

    def _receive(self) -> None:
        obs, rew, terminated, truncated, info = self._take_batch()
        rows, keep = info["env_id"], None
        if self.resetting and (fresh := np.isin(rows, list(self.resetting))).any():
            self._write(self.board.write_reset, rows, fresh, obs, info)
            self._land_resets(rows[fresh].tolist(), {})
            keep = ~fresh
        ids = self._write(self.board.write_step, rows, keep, obs, rew, terminated, truncated, info)
        self._ended = rows[terminated | truncated].tolist()
        self.resetting.update(self._ended)
        self.stepping.difference_update(ids)
        self.stepped += sorted(ids)

    def _write(self, write: Callable[..., None], rows: Array, keep: Array | None, *values: Tree) -> list[int]:
        """Put the part `keep` of a batch, whose last value is its info, on the board."""
        if keep is not None:
            rows, values = rows[keep], tree_map(lambda array: array[keep], values)
        try:
            if len(rows):
                write(rows, *values)
        except UsageError as error:
            raise blame("envpool", "its result", error) from None
        return rows.tolist()

    def _settle(self) -> None:
        self._ended = []
        if not self._in_mid_call:
            self._drain()
        elif self._rebuild is None:
            raise EnvError("this envpool pool was interrupted in mid-step and cannot go on; make a new one")

    def _reset(self, origins: Mapping[int, Origin]) -> None:
        seed = origins[0].seed
        if seed is None and self._in_mid_call:
            seed = self.seeds[0] = env_seed(self.seeds[0], "restart")
        self._in_mid_call = True
        if seed is not None and self._rebuild is not None:
            self._env.close()
            self._env = self._rebuild(seed=seed // 2)  # it adds the env's index, within 31 bits
        self._env.async_reset()
        self._under_way.update(self.ids)
        self._drain()
        self._land_resets(self.ids, {})

    def _drain(self) -> None:
        """Take all that is under way as first observations. Further resets fill up the last batch."""
        self._in_mid_call = True
        while self._under_way:
            short = 0 if self.can_pause else self._batch_size - len(self._under_way)
            if short > 0:
                idle = np.array([i for i in self.ids if i not in self._under_way][:short], np.int32)
                obs, info = self._env.reset(idle)
                self._under_way.clear()
            else:
                obs, *_, info = self._take_batch()
            self._write(self.board.write_reset, info["env_id"], None, obs, info)
        self._in_mid_call = False

    def _perform(self, requests: Requests) -> Outcomes:
        raise UsageError("call, get_attr and set_attr cannot be used with envpool, whose envs are in C++")

    def _close(self) -> None:
        self._claims.release()
        self._env.close()
        self._env = None  # its threads end when it is freed
