"""The collectors: `Collector` steps envs in lockstep, and `AsyncCollector` does not wait for slow ones."""

import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tianshou_like.collect.on_device import DeviceStepper, check_can_collect, device_stepper, needs_host
from tianshou_like.collect.past import PastCopies
from tianshou_like.collect.stepper import Stepper, among, check_actor, quotas, take
from tianshou_like.core import interrupts
from tianshou_like.core.acting import Actor, Column
from tianshou_like.core.errors import DivergenceError, UsageError, check_count
from tianshou_like.core.hdf5 import State
from tianshou_like.core.seeding import derive_seed, generator
from tianshou_like.core.spaces import Array
from tianshou_like.data import Batch, CachedReplayBuffer
from tianshou_like.envs.board import LIFE_LOST
from tianshou_like.envs.episodes import ENV, LENGTH, MISSED, RETURN, board_columns, check_log_info
from tianshou_like.envs.local import LocalPool
from tianshou_like.envs.pool import EnvPool, Ids
from tianshou_like.envs.snapshot import restore, snapshot
from tianshou_like.envs.team_pool import TeamPool, teams_of

_NO_RETURNS, _NO_LENGTHS = np.empty(0, np.float64), np.empty(0, np.int64)

# Which collector's episodes are running in each buffer. Another's env 0 must not continue them.
_WRITERS: "weakref.WeakKeyDictionary[CachedReplayBuffer, object]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class CollectResult:
    """What one call of `collect` stored.

    In PettingZoo envs a step is one agent's, a return is the whole team's, and a length counts rounds.

    Args:
        n_step: The number of steps.
        n_episode: The number of episodes that ended.
        returns: The sum of raw rewards of each, including steps from earlier calls. Empty if none ended.
        lengths: The number of steps of each.
        info: For each name given to `Collector.log_info`, its value in each. Without keys if none ended.
        is_whole: Whether each was played from its start. A simulator's first episodes may begin midway.
    """

    n_step: int
    n_episode: int
    returns: Array
    lengths: Array
    info: dict[str, Array] = field(default_factory=dict)
    is_whole: Array = field(default_factory=lambda: np.empty(0, bool))


class Collector:
    """Acts in envs with a policy, and stores an exact number of steps or episodes in a buffer.

    Attributes:
        env_steps: The steps stored so far.
        n_episode: The episodes that have ended so far.
        rollout_multiple: Counts of steps that are multiples of this leave no step held back, but for
            part of a round of a PettingZoo env.

    Args:
        policy: What chooses the actions.
        envs: A pool from `make_envs`.
        buffer: Where the steps go. It needs the same `num_envs` as the pool.
        seed: Seeds exploration, random actions, and a buffer that has no seed. By default the policy's.
    """

    _waits_for_all = True

    def __init__(
        self, policy: Actor, envs: EnvPool, buffer: CachedReplayBuffer, *, seed: int | None = None
    ) -> None:
        check_actor(policy, envs)
        self._stepper = Stepper(policy, envs)
        if not isinstance(buffer, CachedReplayBuffer):
            raise UsageError(f"buffer must be a CachedReplayBuffer, got {buffer!r:.80}")
        if buffer.num_envs != envs.num_envs:
            raise UsageError(
                f"the buffer has num_envs={buffer.num_envs}, but there are {envs.num_envs} envs; "
                f"build it with num_envs={envs.num_envs}, or call its resized(num_envs={envs.num_envs})"
            )
        if (frames := getattr(policy, "frame_stack", buffer.frame_stack)) != buffer.frame_stack:
            raise UsageError(
                f"the policy has frame_stack={frames}, but the buffer has frame_stack={buffer.frame_stack}; "
                "give both the same"
            )
        if policy.on_policy and not envs.can_pause:
            raise UsageError(
                "an on-policy learner cannot use an asynchronous envpool, whose steps would be under way "
                "during an update; leave its batch_size out"
            )
        if buffer.device is not None:
            check_can_collect(policy, envs, buffer.device, is_async=not self._waits_for_all)
        seed = policy.seed if seed is None else check_count("seed", seed, 0)
        spaces = envs.observation_space, envs.action_space
        info_keys = getattr(policy, "info_keys", None)
        buffer.bind(
            *spaces, columns=policy.extra_columns, info_keys=info_keys, seed=derive_seed(seed, "buffer")
        )
        self.policy, self.envs, self.buffer = policy, envs, buffer
        self.env_steps = self.n_episode = 0
        self.rollout_multiple = 1 if envs.can_step_subset else envs.num_envs
        # Only off-policy steps in workers may be under way during an update, and so be sent beyond the count.
        sends_ahead = bool(envs.workers) and not (self._waits_for_all or policy.on_policy)
        self._sends_only_the_count = envs.can_step_subset and not sends_ahead
        self._rng = generator(seed, "collector")
        self._past = PastCopies(policy, envs) if isinstance(envs, TeamPool) and envs.opened.has_past else None
        self._cursor = 0
        self._used = False
        self._token = object()  # stands for this collector where a reference would keep it alive
        self._rows = Batch()
        self._columns: object = None
        self._on_device: DeviceStepper | None = None  # in the stepper's place, for a simulator there
        self._ended: list[Array] = []  # the totals of the episodes that end in this call
        self._logged: tuple[str, ...] = ()
        self._cached_result = CollectResult(0, 0, _NO_RETURNS, _NO_LENGTHS)
        self._uncounted = 0  # len(buffer) - env_steps when the latest call began

    def collect(
        self, n_step: int | None = None, n_episode: int | None = None, random: bool = False
    ) -> CollectResult:
        """Store exactly `n_step` steps, or the steps up to the end of exactly `n_episode` episodes.

        The clock of the policy's schedules then advances by the steps that were stored.

        Args:
            n_step: The number of steps, over all envs together.
            n_episode: The number of episodes, which are shared out among the envs beforehand.
            random: Whether to take uniformly random legal actions in place of the policy's.
        """
        if (n_step is None) == (n_episode is None):
            raise UsageError(f"give exactly one of n_step and n_episode, got {n_step} and {n_episode}")
        count = check_count("n_episode", n_episode) if n_step is None else check_count("n_step", n_step)
        envs, before = self.envs, self.env_steps
        if self._past:
            self._past.update(before)
        if self._on_device and self._on_device.store.device != self.buffer.device:  # the buffer has moved
            envs.owner = None
        if envs.owner is not self._token:
            # The run's first seed would repeat its episodes, and so would what an evaluation left.
            seed = derive_seed(envs.root_seed, "afresh", self.env_steps) if self._used else None
            self._begin(seed, envs.unplayed_options)
            self._wait()
        # Set again only if this call finishes, so that the one after an error starts new episodes.
        envs.owner = None
        if envs.started:  # a worker was restarted during `call` or `set_attr`
            self.buffer.cut(self._stepper.take_started())
        if _WRITERS.get(self.buffer) is not self._token:
            self._cut_all()
        if self.buffer.columns is not self._columns:
            self._bind()  # not before a reset, which shows whether there are masks
        ended = self._ended
        ended.clear()
        self._uncounted = len(self.buffer) - before
        try:
            if self._on_device:
                self._collect_on_device(self._on_device, n_step, random)
            elif n_step is None:
                self._collect_episodes(count, random)
            else:
                self._collect_steps(count, random)
        finally:
            if advance_clock := getattr(self.policy, "__advance_clock__", None):
                advance_clock(self.env_steps - before)
        envs.owner = self._token
        if not ended:
            # Building a frozen result is slow beside a fast env's step, so an equal one is used again.
            if self._cached_result.n_step != self.env_steps - before or self._cached_result.info:
                self._cached_result = CollectResult(self.env_steps - before, 0, _NO_RETURNS, _NO_LENGTHS)
            return self._cached_result
        episodes = ended[0] if len(ended) == 1 else np.concatenate(ended)
        returns, lengths = episodes[:, RETURN].copy(), episodes[:, LENGTH].astype(np.int64)
        info = teams_of(envs).totals.logged_info(episodes, self._logged) if self._logged else {}
        is_whole = episodes[:, MISSED] == 0
        return CollectResult(self.env_steps - before, len(episodes), returns, lengths, info, is_whole)

    def log_info(self, names: Sequence[str]) -> None:
        """Report values of `info` for each episode from now on. A change of keys cuts running episodes.

        Args:
            names: As for `evaluate`'s `log_info`.
        """
        before, self._logged = self._info(), check_log_info(names)
        if self._info() != before and self.envs.owner is self._token:
            self.envs.owner = None

    def reset(self, *, options: dict[str, Any] | None = None) -> None:
        """Start a new episode in every env. Running episodes are cut, and stay in the buffer.

        Args:
            options: Passed to each env's `reset`.
        """
        if self._past:
            self._past.update(self.env_steps)
        self._begin(None, self.envs.unplayed_options if options is None else options)
        self._wait(everything=True)
        self.envs.owner = self._token

    def get_state(self) -> State:
        """All that `set_state` needs, as plain data. The envs are neither touched nor waited for."""
        running = {"obstacle": "the envs had failed, or were being used by something else"}
        state = {
            "num_envs": self.envs.num_envs,
            "env_steps": self.env_steps,
            "n_episode": self.n_episode,
            "cursor": self._cursor,
            "used": self._used,
            "rng": self._rng.bit_generator.state,
            "policy_state": {key: array.copy() for key, array in self._stepper.state.items()},
            "running": snapshot(self.envs) if self.envs.owner is self._token else running,
            "changes": self.envs.get_changes(),
        }
        if isinstance(self.envs, TeamPool):
            state["held"] = self._stepper.get_held()
        if self._past:
            state["past"] = self._past.get_state()
        return state

    def set_state(self, state: State) -> None:
        """Carry on from `state`, a result of `get_state`, with the buffer already restored.

        Running episodes are restored by replay. Where that cannot be done they are cut, with a warning.
        The envs receive again what `call` and `set_attr` had changed.
        """
        if state["num_envs"] != self.envs.num_envs:
            raise UsageError(f"the state is that of {state['num_envs']} envs, not of {self.envs.num_envs}")
        own = self._stepper.state
        saved, expected = ({key: a.shape[1:] for key, a in d.items()} for d in (state["policy_state"], own))
        if saved != expected:
            raise UsageError(f"the saved policy state has the shapes {saved}, but this policy's {expected}")
        self.env_steps, self.n_episode = state["env_steps"], state["n_episode"]
        self._cursor, self._used = state["cursor"], state["used"]
        self._rng.bit_generator.state = state["rng"]
        self.envs.owner = None
        if self._past and "past" in state:
            self._past.set_state(state["past"])
        changes = state.get("changes", [])
        if not self._used:
            self.envs.apply_changes(changes)
            return
        if obstacle := restore(self.envs, state["running"], changes, self._info()):
            self._cut_all()
            warnings.warn(
                f"the running episodes were cut, and the run goes on with new ones: {obstacle}", stacklevel=2
            )
            return
        for key, array in own.items():
            array[...] = state["policy_state"][key]
        if "held" in state:
            self._stepper.set_held(state["held"])
        self._bind()
        self.envs.owner = _WRITERS[self.buffer] = self._token

    def _collect_steps(self, remaining: int, random: bool) -> None:
        envs = self.envs
        if type(envs) is LocalPool:  # its envs are always ready, and answer at once
            n_round, remaining = divmod(remaining, len(envs.ids))
            for _ in range(n_round):
                self._stepper.act(envs.ids, self._rng, random)
                self._store(envs.ids)
        while remaining:
            if not len(envs.stepped):
                ids = envs.ready()
                room = remaining - len(envs.stepping)
                if room < len(ids) and self._sends_only_the_count:
                    ids = self._next_in_turn(ids, room) if room > 0 else []
                self._stepper.act(ids, self._rng, random)
                self._wait()
            # Steps beyond the count stay on the board for the next call.
            if len(ids := envs.stepped[:remaining]):  # none, if the envs were only being reset
                remaining -= len(ids)
                self._store(ids)

    def _collect_on_device(self, stepper: DeviceStepper, remaining: int | None, random: bool) -> None:
        if remaining is None:
            raise needs_host("collect(n_episode=), unlike n_step,", self.buffer.device)
        num_envs = self.envs.num_envs
        while remaining:
            steps = stepper.take(min(remaining, max(self.buffer.size, num_envs)), self._rng, random)
            remaining -= (count := len(steps))
            for name in self.buffer.columns.keys() - vars(steps).keys():
                setattr(steps, name, stepper.store.upload(self._rows[name][:1].repeat(count, 0)))
            try:
                self._store_from_device(stepper, steps)
            except DivergenceError:  # a NaN spreads, so find the step that it began with
                for start in range(0, count, num_envs):
                    self._store_from_device(stepper, steps[start : start + num_envs])

    def _store_from_device(self, stepper: DeviceStepper, steps: Batch) -> None:
        with interrupts.postponed():  # so that the counts are those of the stored steps
            self.buffer.add(steps)
            ended = stepper.count_episodes(steps)
            self.env_steps += len(steps)
            self.n_episode += sum(map(len, ended))
            self._ended += ended

    def _collect_episodes(self, n_episode: int, random: bool) -> None:
        envs, dropped = self.envs, False
        size = self.envs.team_size
        left = quotas(n_episode, envs.num_envs // size, self._cursor // size)
        self._cursor = (self._cursor + n_episode * size) % envs.num_envs
        while n_episode:
            if len(ids := among(envs.stepped, left, size)):
                seen = len(self._ended)
                self._store(ids)
                if len(self._ended) > seen:
                    left[self._ended[-1][:, ENV].astype(np.intp)] -= 1
                    n_episode -= len(self._ended[-1])
                continue
            if envs.can_step_subset:
                ids = among(envs.ready(), left, size)
            else:  # envs that have met their quota must step along, unrecorded
                if len(envs.stepped):
                    self._stepper.advance(envs.stepped)
                    dropped = True
                ids = envs.ready()
            self._stepper.act(ids, self._rng, random)
            self._wait()
        if dropped:
            self.reset()

    def _next_in_turn(self, ids: list[int], count: int) -> list[int]:
        """The first `count` of `ids` from the cursor on, with their teammates. The cursor moves past them."""
        chosen = ([i for i in ids if i >= self._cursor] + ids)[:count]
        size = self.envs.team_size
        self._cursor = (chosen[-1] // size + 1) * size % self.envs.num_envs
        if size == 1:
            return sorted(chosen)
        teams = {i // size for i in chosen}
        return [i for i in ids if i // size in teams]

    def _wait(self, everything: bool = False) -> None:
        self.envs.wait(everything or self._waits_for_all)
        if self.envs.started:
            self.buffer.cut(self._stepper.take_started())

    def _store(self, ids: Ids) -> None:
        """Add the steps of `ids` to the buffer, and move their envs on."""
        env_steps, n_episode = self.env_steps, self.n_episode
        try:
            if ids is self.envs.ids or len(ids) == self.envs.num_envs:
                self.buffer.add(self._rows)
            else:
                self.buffer.add(Batch(**take(vars(self._rows), np.asarray(ids, np.intp))))
            self.env_steps += len(ids)
            ended = self._stepper.advance(ids)
            if ended is not None:
                self._ended.append(ended)
                self.n_episode += len(ended)
        except BaseException as error:
            # An interrupt can come between the buffer's taking the steps and their being counted.
            if self.env_steps > env_steps or len(self.buffer) > self._uncounted + env_steps:
                self.env_steps = env_steps + len(ids)
                self.n_episode = n_episode + self.envs.count_endings(ids)
            elif isinstance(error, DivergenceError):
                self.envs.check(ids)  # says the same in terms of the env's episode
            raise

    def _begin(self, seed: int | None, options: dict[str, Any] | None) -> None:
        self.envs.owner = None
        self._used = True
        self._columns = self._on_device = None
        self._cut_all()
        self.envs.begin_reset(seed, info=self._info(), options=options)

    def _cut_all(self) -> None:
        self.buffer.cut()
        _WRITERS[self.buffer] = self._token

    def _info(self) -> dict[str, Column]:
        lives = {LIFE_LOST: Column((), "bool")} if LIFE_LOST in self.buffer.columns else {}
        return {**self.buffer.info_keys, **lives, **board_columns(self._logged)}

    def _bind(self) -> None:
        """Gather the arrays of all envs in one batch, so that storing a step builds nothing."""
        envs, buffer, board = self.envs, self.buffer, self.envs.board
        extras = dict(self._stepper.extras)
        if envs.masked:
            extras.update(mask=board.now.mask, mask_next=board.next.mask)
        if LIFE_LOST in buffer.columns and LIFE_LOST in board.info:
            extras[LIFE_LOST] = board.info[LIFE_LOST]
        columns = {name: Column(array.shape[1:], array.dtype) for name, array in extras.items()}
        if not columns.items() <= buffer.columns.items():
            buffer.bind(envs.observation_space, envs.action_space, columns=columns)
        # Columns that nothing here fills, such as those of the policy that a loaded buffer came from.
        for name, (shape, dtype) in buffer.columns.items():
            blank = name in ("mask", "mask_next") or (np.nan if np.dtype(dtype).kind == "f" else 0)
            extras.setdefault(name, np.full((envs.num_envs, *shape), blank, dtype))
        self._rows = Batch(
            obs=board.now.tree,
            act=board.actions,
            rew=board.rew,
            terminated=board.terminated,
            truncated=board.truncated,
            obs_next=board.next.tree,
            env_id=np.arange(envs.num_envs, dtype=np.int64),
            **extras,
        )
        if buffer.info_keys:
            self._rows.info = {key: board.info[key] for key in buffer.info_keys}
        self._on_device = self._on_device or device_stepper(self._stepper, buffer)
        self._columns = buffer.columns


class AsyncCollector(Collector):
    """Acts for whichever envs are ready. Counts stay exact, but which env fills them depends on timing.

    It takes the arguments of `Collector`, and on a pool without workers does just what that does.
    """

    _waits_for_all = False
