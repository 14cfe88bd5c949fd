"""Scoring a policy on a fixed number of episodes."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from tianshou_like.collect.stepper import Stepper, check_actor, quotas
from tianshou_like.core.acting import Action, Actor, Column
from tianshou_like.core.errors import UsageError, check_count, check_flag
from tianshou_like.core.seeding import derive_seed, generator
from tianshou_like.core.spaces import Array, assemble, leaves, tree_leaves, tree_map
from tianshou_like.envs.board import put_action
from tianshou_like.envs.episodes import ENV, LENGTH, MISSED, RETURN, board_columns, check_log_info
from tianshou_like.envs.generators import seeded_process
from tianshou_like.envs.make import borrow_envs, is_simulator
from tianshou_like.envs.opponents import takes_mask
from tianshou_like.envs.pool import EnvPool
from tianshou_like.envs.team_env import REWARD_OF
from tianshou_like.envs.team_pool import TeamPool, teams_of

_MAX_STEPS = 30_000  # of an episode, unless the envs have a longer time limit


@dataclass(frozen=True)
class Evaluation:
    """The episodes of one evaluation, ordered by env and then by time.

    In PettingZoo envs a return is the sum over all agents but the opponents, and a length counts rounds.

    Args:
        returns: The sum of raw rewards of each episode.
        lengths: The number of steps of each.
        n_capped: How many were stopped at `max_steps`, and count with what they had earned by then.
        info: For each name in `log_info`, its value in each episode; NaN where no step gave the key.
        agent_returns: For each agent of a PettingZoo env, its part of each return; NaN where it never acted.
    """

    returns: Array
    lengths: Array
    n_capped: int = 0
    info: dict[str, Array] = field(default_factory=dict)
    agent_returns: dict[Any, Array] = field(default_factory=dict, kw_only=True)

    @property
    def mean(self) -> float:
        """The mean return."""
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        """The standard deviation of the returns."""
        return float(self.returns.std())

    @property
    def info_means(self) -> dict[str, float]:
        """The mean of each entry of `info` over the episodes that have a value, if any has."""
        return {name: float(np.nanmean(v)) for name, v in self.info.items() if not np.isnan(v).all()}


def evaluate(
    policy: Actor | Callable[..., Any],
    envs: Any,
    n_episode: int = 10,
    *,
    deterministic: bool = True,
    seed: int | None = None,
    max_steps: int | None = None,
    log_info: Sequence[str] = (),
    max_episode_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    opponents: Any = None,
) -> Evaluation:
    """Reset `envs` and play `n_episode` episodes, shared out evenly among them beforehand.

    Args:
        policy: The policy to score, or a function from one observation to one action. A function with a
            parameter named `mask` is also given the action mask, or None.
        envs: A pool from `make_envs`, best one that no collector uses. Or anything that `make_envs`
            takes, which gets the seed 0. An env or a simulator that you built is left open, and an env that
            is in training is copied.
        n_episode: The number of episodes.
        deterministic: Whether to take the greedy action. Otherwise the policy explores as in training.
        seed: Seeds the envs and any exploration. None takes the pool's seed, so that a call repeats exactly.
        max_steps: An episode is stopped after this many steps, with a warning. None means 30,000, or the
            envs' time limit if that is longer.
        log_info: Keys of `info` to report for each episode: "key" for the last value that its steps gave,
            or "key:sum", "key:mean" or "key:max" over those values.
        max_episode_steps: As for `make_envs`, if the envs are built here.
        env_kwargs: Likewise.
        wrappers: Likewise.
        opponents: Likewise.
    """
    n_episode = check_count("n_episode", n_episode)
    max_steps = None if max_steps is None else check_count("max_steps", max_steps)
    seed = None if seed is None else check_count("seed", seed, 0)
    log_info = check_log_info(log_info)
    if isinstance(policy, EnvPool | str):
        raise UsageError(f"evaluate takes a policy and then the envs, but the policy is {policy!r:.80}")
    if _is_function(policy) and not check_flag("deterministic", deterministic):
        raise UsageError("deterministic=False needs a policy; a plain function has only one way to act")
    building: dict[str, Any] = {
        "max_episode_steps": max_episode_steps,
        "env_kwargs": env_kwargs,
        "wrappers": wrappers,
        "opponents": opponents,
    }
    with ExitStack() as stack:
        if not isinstance(envs, EnvPool):
            actions = getattr(policy, "action_space", None)
            if is_simulator(envs) and isinstance(actions, Box) and actions.is_bounded():
                building["action_bound"] = float(abs(actions.high).max()) or None  # as it was trained with
            envs = stack.enter_context(borrow_envs(envs, seed=0, replay=False, **building))
        elif given := [name for name, value in building.items() if value]:
            raise UsageError(
                f"{given[0]} cannot be used with envs that are already built; give it to make_envs"
            )
        stepper = Stepper(PlayOnly(policy, envs, deterministic=deterministic), envs)
        seed = envs.root_seed if seed is None else seed
        # Whatever draws from np.random or torch here repeats, and leaves the caller's streams where they are.
        with seeded_process(derive_seed(seed, "evaluation")):
            return _play(stepper, n_episode, seed, max_steps, log_info)


def _play(
    stepper: Stepper, n_episode: int, seed: int, cap: int | None, log_info: Sequence[str]
) -> Evaluation:
    rng = generator(seed, "evaluation")
    envs, size = stepper.envs, stepper.envs.team_size
    teams = teams_of(envs)  # episodes are counted by env, however many agents each has
    agents = envs.agents if isinstance(envs, TeamPool) else ()
    reward_keys = {agent: f"{REWARD_OF}{k}" for k, agent in enumerate(agents)}
    columns = board_columns([*log_info, *reward_keys.values()])
    left = quotas(n_episode, teams.num_envs).tolist()
    played: list[list[Array]] = [[] for _ in left]
    playing: set[int] = set()
    n_capped = n_round = 0
    max_steps = cap or _MAX_STEPS

    def record(i: int, episode: Array) -> None:
        played[i].append(episode)
        left[i] -= 1
        if left[i] == 1:
            teams.stop_after_episode(i)
        elif not left[i]:
            playing.remove(i)

    while playing or any(left):
        if not playing:
            # Not every pool can reset one env, so a capped env sits out until the others are done.
            own_seed = derive_seed(seed, "capped", n_capped) if n_capped else seed
            needed = [i for i in teams.ids if left[i]]
            envs.begin_reset(own_seed, info=columns, ids=needed)
            playing.update(needed)
            for i in needed:
                if left[i] == 1:
                    teams.stop_after_episode(i)
        elif envs.can_step_subset:
            stepper.act([i for i in envs.ready() if i // size in playing], rng)
        else:
            stepper.act(envs.ready(), rng)
        envs.wait()
        if envs.started:
            stepper.take_started()
        envs.check(envs.stepped)
        ended = stepper.advance(envs.stepped)
        if ended is not None:
            for episode in ended[(ended[:, ENV] < n_episode) & (ended[:, MISSED] == 0)]:
                if int(episode[ENV]) in playing:
                    record(int(episode[ENV]), episode)
        n_round += 1
        if cap is None and n_round == _MAX_STEPS:
            max_steps = max(_MAX_STEPS, teams.time_limit() or 0)
        if n_round >= max_steps:  # no episode can be that long sooner
            for i in [i for i in playing if teams.length(i) >= max_steps]:
                record(i, teams.totals.running[i].copy())  # its env may have to step along
                playing.discard(i)
                n_capped += 1
    if n_capped:
        warnings.warn(
            f"{n_capped} of {n_episode} evaluation episodes hit the cap of {max_steps:,} steps and were "
            "stopped; give train or make_envs a max_episode_steps, or evaluate a larger max_steps",
            stacklevel=3,
        )
    episodes = np.array([episode for own in played for episode in own])
    returns, lengths = episodes[:, RETURN].copy(), episodes[:, LENGTH].astype(np.int64)
    by_agent = {agent: teams.totals.summary(episodes, key, "sum") for agent, key in reward_keys.items()}
    return Evaluation(
        returns, lengths, n_capped, teams.totals.logged_info(episodes, log_info), agent_returns=by_agent
    )


def _is_function(policy: Any) -> bool:
    return callable(policy) and not hasattr(policy, "act")


class PlayOnly:
    """A policy or a plain function as an `Actor` that has no extras and no clock, which only training needs.

    A function is given one observation, and its action mask if it has a parameter named `mask`. With
    `deterministic`, a policy takes greedy actions even when it is handed a generator.
    """

    on_policy = False

    def __init__(self, policy: Any, envs: EnvPool, *, deterministic: bool) -> None:
        self._is_function = _is_function(policy)
        check_actor(policy, envs, is_function=self._is_function)
        self.observation_space, self.action_space = envs.observation_space, envs.action_space
        self.seed = 0  # unused, as its callers bring their own
        self.frame_stack = getattr(policy, "frame_stack", 1)
        self.extra_columns: Mapping[str, Column] = {}
        self.state_columns: Mapping[str, Column] = {} if self._is_function else policy.state_columns
        self._policy = policy
        self._deterministic = check_flag("deterministic", deterministic)
        self._takes_mask = self._is_function and takes_mask(policy)

    def act(self, obs: Any, *, state: Any = None, mask: Array | None = None, rng: Any = None) -> Action:
        """As `Actor.act`."""
        if not self._is_function:
            rng = None if self._deterministic else rng
            act, state, _ = self._policy.act(obs, state=state, mask=mask, rng=rng)
            return Action(act, state)
        parts, rows = leaves(self.action_space), len(tree_leaves(obs)[0])
        actions = assemble(self.action_space, [np.empty((rows, *leaf.shape), leaf.dtype) for leaf in parts])
        for row in range(rows):
            keywords = {"mask": None if mask is None else mask[row]} if self._takes_mask else {}
            action = self._policy(tree_map(itemgetter(row), obs), **keywords)
            put_action(parts, actions, row, action, "the function's action")
        return Action(actions)
