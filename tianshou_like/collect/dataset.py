"""Recording what a policy does, as a dataset to learn from offline."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tianshou_like.collect.collector import Collector
from tianshou_like.collect.function_actor import FunctionActor
from tianshou_like.core.acting import Action, Actor, Column
from tianshou_like.core.errors import UsageError, check_count, check_flag
from tianshou_like.core.tree import Array
from tianshou_like.data import CachedReplayBuffer
from tianshou_like.envs.pool import EnvPool

__all__ = ["record_dataset"]


def record_dataset(
    policy: Any,
    envs: EnvPool,
    n_step: int,
    *,
    deterministic: bool = True,
    random: bool = False,
    seed: int = 0,
    **options: Any,
) -> CachedReplayBuffer:
    """A new buffer that holds exactly `n_step` steps of `policy`. The policy and its clock stay as they are.

    Args:
        policy: A Policy or another Actor, or a function from one observation to one action.
        envs: A pool from `make_envs`, whose seed decides the episodes.
        n_step: The steps, over all envs together.
        deterministic: Take the greedy actions, or else explore as in training.
        random: Take uniformly random legal actions in place of the policy's.
        seed: Seeds exploration and random actions.
        **options: Keywords of `CachedReplayBuffer`, such as `info_keys`. Floating observations are stored
            as float32, unless `obs_dtype` says otherwise.
    """
    n_step = check_count("n_step", n_step)
    if not isinstance(envs, EnvPool):
        raise UsageError(f"envs must come from make_envs, got {envs!r:.80}")
    if isinstance(policy, type) or not (hasattr(policy, "act") or callable(policy)):
        raise UsageError(f"policy must be a built Policy, another Actor or a function, got {policy!r:.80}")
    actor = policy if hasattr(policy, "act") else FunctionActor(policy, envs)
    player = _Player(actor, deterministic=check_flag("deterministic", deterministic))
    options = {"obs_dtype": "float32", "frame_stack": player.frame_stack} | options
    buffer = CachedReplayBuffer(n_step, envs.num_envs, **options)
    Collector(player, envs, buffer, seed=seed).collect(n_step=n_step, random=check_flag("random", random))
    buffer.cut()
    return buffer


class _Player:
    """Acts as `actor` does, without its extras, which only its own updates read, and without its clock."""

    on_policy = False

    def __init__(self, actor: Actor, *, deterministic: bool) -> None:
        self.observation_space = actor.observation_space
        self.action_space = actor.action_space
        self.seed = actor.seed
        self.frame_stack = getattr(actor, "frame_stack", 1)
        self.extra_columns: Mapping[str, Column] = {}
        self.state_columns = actor.state_columns
        self._actor = actor
        self._deterministic = deterministic

    def act(
        self,
        obs: Any,
        *,
        state: dict[str, Array] | None = None,
        mask: Array | None = None,
        rng: np.random.Generator | None = None,
    ) -> Action:
        act, state, _ = self._actor.act(obs, state=state, mask=mask, rng=None if self._deterministic else rng)
        return Action(act, state)
