"""Collecting from a simulator whose observations and actions stay on the buffer's device."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from tianshou_like.collect.stepper import Stepper
from tianshou_like.core.acting import Actor
from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Array, Tree, assemble, tree_map
from tianshou_like.data import Batch
from tianshou_like.data.buffer import CachedReplayBuffer, store_of
from tianshou_like.envs.masks import random_actions
from tianshou_like.envs.pool import EnvPool
from tianshou_like.envs.vector import FINAL_KEYS, VectorAdapter

_OUTCOME = ("rew", "terminated", "truncated")


def check_can_collect(policy: Actor, envs: EnvPool, device: Any, *, is_async: bool) -> None:
    """Refuse what cannot collect into a buffer on `device`."""
    if is_async:
        raise needs_host("asynchronous collection", device)
    if isinstance(envs, VectorAdapter) and envs.autoreset_mode is AutoresetMode.NEXT_STEP:
        raise needs_host("a vector env that resets in the next step", device)
    if not getattr(policy, "takes_tensors", False):
        raise needs_host(f"{type(policy).__name__} does not declare takes_tensors = True, so it", device)


def device_stepper(stepper: Stepper, buffer: CachedReplayBuffer) -> "DeviceStepper | None":
    """What takes over if the envs are a simulator on the buffer's device. Other envs' steps are uploaded."""
    envs = stepper.envs
    if buffer.device is None or not isinstance(envs, VectorAdapter) or envs.device != buffer.device:
        return None
    return None if len(envs.stepped) else DeviceStepper(stepper.policy, envs, store_of(buffer), stepper.state)


def needs_host(obstacle: str, device: Any) -> UsageError:
    """The error for a buffer on `device` that cannot serve."""
    return UsageError(f"{obstacle} needs a buffer on the host; leave out its device={str(device)!r}")


class DeviceStepper:
    """Steps all envs without waiting for the device, and hands the steps over in one batch.

    Args:
        policy: What chooses the actions.
        envs: The simulator, with its present observations on the board.
        store: The buffer's `TensorStore`.
        state: The policy's state for each env.
    """

    def __init__(self, policy: Actor, envs: VectorAdapter, store: Any, state: dict[str, Array]) -> None:
        if envs.masked or envs.board.info or envs.board.tallied or envs.action_space.shape is None:
            raise needs_host("a simulator with nested actions, masks, info_keys or log_info", store.device)
        self.policy, self.envs, self.store = policy, envs, store
        self._obs, self._state = tree_map(store.upload, (envs.board.now.tree, state))
        self._env_id = np.arange(envs.num_envs)
        self._held: list[Tree] = []  # the rest of a step of all envs, beyond the last count
        self._n_held = 0
        self._logs: list[Tree] = []

    def take(self, count: int, rng: np.random.Generator, random: bool) -> Batch:
        """The next `count` steps. Rewards and flags have come to the host, in one copy."""
        num_envs = self.envs.num_envs
        n_round = -((self._n_held - count) // num_envs)
        steps = self.store.join(self._held + [self._step(rng, random) for _ in range(n_round)])
        env_id = (np.arange(count) - self._n_held) % num_envs
        self._n_held += n_round * num_envs - count
        self._held = [tree_map(lambda column: column[count:].clone(), steps)] if self._n_held else []
        steps = tree_map(lambda column: column[:count], steps)
        outcome, logs = self.store.download(({name: steps[name] for name in _OUTCOME}, tuple(self._logs)))
        self._logs.clear()
        for log in logs:
            self.envs.add_metrics(log)
        return Batch(**steps | outcome, env_id=env_id)

    def count_episodes(self, steps: Batch) -> list[Array]:
        """Add a result of `take` to the envs' totals, and return those of the episodes that it ends."""
        board, env_id, ended = self.envs.board, steps.env_id, []
        for rows in np.split(np.arange(len(env_id)), np.flatnonzero(env_id == 0)):
            for name in _OUTCOME:
                getattr(board, name)[env_id[rows]] = steps[name][rows]
            ended.append(self.envs.totals.add(env_id[rows]))
        return [totals for totals in ended if totals is not None]

    def _step(self, rng: np.random.Generator, random: bool) -> dict[str, Tree]:
        obs, envs = self._obs, self.envs
        act, state, extras = self._act(rng, random)
        # A NaN is only found when the steps are stored, so the simulator gets a 0 for it.
        after, values, info = self._call("step", act.nan_to_num(0, 0, 0))
        outcome = {name: _copy(value).reshape(-1) for name, value in zip(_OUTCOME, values)}
        ended = outcome["terminated"].logical_or(outcome["truncated"])
        if envs.autoreset_mode is AutoresetMode.DISABLED:  # the host has to say which envs to reset
            obs_next = self._obs = after
            if (reset_mask := self.store.download(ended)).any():
                self._obs = _where(ended, self._call("reset", options={"reset_mask": reset_mask})[0], after)
        else:
            # Where the final observation is lost, the step's own stands in, as on the host.
            final = obs
            if key := next((key for key in FINAL_KEYS if info.get(key) is not None), None):
                final = _where(self.store.upload(info.get(f"_{key}", ended)), self._observed(info[key]), obs)
            obs_next, self._obs = _where(ended, final, after), after
        self._state = tree_map(lambda part: part.masked_fill(_along(ended, part), 0), state)
        return {"obs": obs, "act": act, "obs_next": obs_next, **outcome, **extras}

    def _act(self, rng: np.random.Generator, random: bool) -> tuple[Any, ...]:
        """The actions, the next state and the extras, as tensors that nothing else changes."""
        policy, num_envs = self.policy, self.envs.num_envs
        act = state = extras = None
        if self._state or not random:  # a policy with a state watches the random steps too
            obs = tree_map(_copy, self._obs)
            act, state, extras = policy.act(
                obs, state=self._state or None, mask=None, rng=None if random else rng
            )
        if random:
            act = random_actions(self.envs.action_space, num_envs, rng, None)
            extras = {
                name: np.full((num_envs, *shape), np.nan if np.dtype(dtype).kind == "f" else 0, dtype)
                for name, (shape, dtype) in policy.extra_columns.items()
            }
        act = self.store.upload(act, self.envs.action_space.dtype)
        return tree_map(lambda part: _copy(self.store.upload(part)), (act, state or {}, extras or {}))

    def _call(self, method: str, *args: Any, **kwargs: Any) -> tuple[Tree, list[Any], Any]:
        """A copy of the observations that a "step" or "reset" gives, its other values, and its info."""
        obs, *others, info = self.envs.call_env(method, *args, **kwargs)
        if isinstance(info.get("log"), dict):
            self._logs.append(tree_map(_copy, info["log"]))
        return tree_map(_copy, self._observed(obs)), others, info

    def _observed(self, obs: Any) -> Tree:
        """The parts of `obs` that its space has."""
        parts = [self.store.upload(leaf.pick(obs)) for leaf in self.envs.board.now.leaves]
        return assemble(self.envs.observation_space, parts)


def _copy(value: Any) -> Any:
    """A simulator may overwrite the tensors that it has returned."""
    return value.clone() if hasattr(value, "clone") else value


def _along(flags: Any, rows: Any) -> Any:
    """One flag an env, in a shape that broadcasts over `rows`."""
    return flags.reshape(-1, *[1] * (rows.ndim - 1))


def _where(flags: Any, chosen: Tree, others: Tree) -> Tree:
    return tree_map(lambda one, other: one.where(_along(flags.bool(), one), other), chosen, others)
