"""Saving running episodes without pickle: an env's seed and generator, and the actions since its reset."""

import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tianshou_like.core.acting import Column
from tianshou_like.core.errors import DivergenceError, EnvError
from tianshou_like.core.hdf5 import State
from tianshou_like.core.spaces import Array
from tianshou_like.envs.changes import BEFORE_RESET, Request, is_plain, private_copy
from tianshou_like.envs.episodes import MAX_REPLAY_STEPS, RETURN, Origin
from tianshou_like.envs.pool import EnvPool
from tianshou_like.envs.team_pool import TeamPool

_Timelines = dict[int, deque[tuple[int, Request]]]
_OFF = "replay is off (it is on for registered ids, and for factories with replay=True)"


def snapshot(pool: EnvPool) -> State:
    """The running episodes of `pool` up to their last `advance`, or why they cannot be replayed.

    It asks nothing of the envs, so it neither disturbs nor waits for them.
    """
    if not isinstance(pool, TeamPool):
        return _snapshot(pool, pool.started, held=())
    # Some rows of a team's round may be stored already, so that round has to be played again as it was.
    started = [i // pool.team_size for i in pool.started]
    return _snapshot(pool.teams, started, held=pool.teams.stepped) | {"held_rows": list(pool.stepped)}


def _snapshot(pool: EnvPool, started: list[int], held: Collection[int]) -> State:
    if not pool.replay:
        return {"obstacle": "a batched simulator's state cannot be saved" if pool.is_simulator else _OFF}
    if pool.resetting or started:
        return {"obstacle": f"env {min(pool.resetting or started)} was being reset"}
    episodes = []
    act = pool.board.act
    for i, episode in enumerate(pool.episodes):
        if episode.actions is None:
            return {"obstacle": f"the episode of env {i} was longer than {MAX_REPLAY_STEPS:,} steps"}
        if not is_plain(episode.options):
            return {"obstacle": f"the options that env {i} was reset with are not plain data"}
        rng, n_reset = episode.start
        origin = {
            "seed": pool.seeds[i],
            "rng": rng,
            "n_reset": n_reset,
            "options": private_copy(episode.options),
        }
        actions = np.frombuffer(bytes(episode.actions), act.dtype).reshape(-1, *act.shape[1:])
        episodes.append(origin | {"act": actions, "return": float(pool.totals.running[i, RETURN])})
        if i in held:
            obs_next = [array[i].copy() for array in pool.board.next.arrays]
            episodes[-1]["held"] = {"act": act[i].copy(), "obs_next": obs_next}
    return {"episodes": episodes, "obs": [array.copy() for array in pool.board.now.arrays]}


def restore(pool: EnvPool, state: State, changes: Sequence[State], info: Mapping[str, Column]) -> str | None:
    """Bring `pool` to where `snapshot` saw it. Returns what prevented it, or None.

    `changes`, from `get_changes`, are made even if the episodes cannot be restored. `info` has the keys to
    put on the board.
    """
    if isinstance(pool, TeamPool):
        obstacle = restore(pool.teams, state, changes, pool.team_info(info))
        pool.carry_on(held=[] if obstacle else list(state["held_rows"]))
        return obstacle
    pending = {i: deque(timeline) for i, timeline in pool.missing_changes(changes).items()}
    obstacle = _replay(pool, state, pending, info)
    _make_changes(pool, pending, until=math.inf)
    return obstacle


def _make_changes(pool: EnvPool, pending: _Timelines, *, until: float) -> None:
    """Make the pending changes that were first made up to this step of the episode."""
    due: dict[int, list[Request]] = {i: [] for i in pending}
    for i, timeline in pending.items():
        while timeline and timeline[0][0] <= until:
            due[i].append(timeline.popleft()[1])
    pool.repeat(due)


def _replay(pool: EnvPool, state: State, pending: _Timelines, info: Mapping[str, Column]) -> str | None:
    if "obstacle" in state or not pool.replay:
        return state.get("obstacle", _OFF)
    episodes = state["episodes"]
    try:
        _make_changes(pool, pending, until=BEFORE_RESET)
        pool.begin_reset(info=info, origins=[_origin(episode) for episode in episodes])
        pool.wait()
        pool.started.clear()
        actions = [_actions(episode) for episode in episodes]
        for t in range(max(map(len, actions))):
            _make_changes(pool, pending, until=t)
            ids = [i for i in pool.ids if t < len(actions[i])]
            for i in ids:
                pool.board.act[i] = actions[i][t]
            pool.send(ids)
            pool.wait()
            not_held = [i for i in ids if t < len(episodes[i]["act"])]
            if pool.started or pool.advance(not_held) is not None:
                return "an episode ended early in the replay"
    except (EnvError, DivergenceError) as error:
        return f"the replay failed: {str(error).splitlines()[0]}"
    for i, episode in enumerate(episodes):
        same = all(np.array_equal(now[i], then[i]) for now, then in zip(pool.board.now.arrays, state["obs"]))
        if "held" in episode:
            pairs = zip(pool.board.next.arrays, episode["held"]["obs_next"])
            same = same and all(np.array_equal(now[i], then) for now, then in pairs)
        if not same or pool.totals.running[i, RETURN] != episode["return"]:
            return f"env {i} did not repeat its episode in the replay"
    return None


def _actions(episode: State) -> list[Array]:
    """The episode's actions, and last that of a step which is to be left on the board."""
    return [*episode["act"], episode["held"]["act"]] if "held" in episode else list(episode["act"])


def _origin(episode: State) -> Origin:
    """The earliest checkpoints have neither "n_reset" nor "options"."""
    n_reset = episode.get("n_reset", int(episode["rng"] is not None))
    return Origin(episode["seed"], (episode["rng"], n_reset), episode.get("options"))
