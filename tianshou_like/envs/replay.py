"""Saving running episodes without pickle: an env's seed and generator, and the actions since its reset."""

from collections.abc import Mapping

import numpy as np

from tianshou_like.core.acting import Column
from tianshou_like.core.errors import DivergenceError, EnvError
from tianshou_like.core.state import State
from tianshou_like.envs.pool import MAX_REPLAY_STEPS, EnvPool

__all__ = ["restore", "snapshot"]

_OFF = "replay is off (it is on for registered ids, and for factories with replay=True)"


def snapshot(pool: EnvPool) -> State:
    """The running episodes of `pool` up to their last `advance`, or why they cannot be replayed.

    It asks nothing of the envs, so it neither disturbs nor waits for them.
    """
    if not pool.replay:
        return {"obstacle": _OFF}
    if pool.resetting:
        return {"obstacle": f"env {min(pool.resetting)} was being reset"}
    episodes, act = [], pool.board.act
    for i, episode in enumerate(pool.episodes):
        if episode.actions is None:
            return {"obstacle": f"the episode of env {i} was longer than {MAX_REPLAY_STEPS:,} steps"}
        actions = np.frombuffer(bytes(episode.actions), act.dtype).reshape(-1, *act.shape[1:])
        episodes.append({"seed": pool.seeds[i], "rng": episode.rng, "act": actions, "return": episode.total})
    return {"episodes": episodes, "obs": [array.copy() for array in pool.board.now.arrays]}


def restore(pool: EnvPool, state: State, info: Mapping[str, Column]) -> str | None:
    """Bring `pool` to where `snapshot` saw it, with the keys `info`. Returns what prevented it, or None."""
    if "obstacle" in state or not pool.replay:
        return state.get("obstacle", _OFF)
    episodes = state["episodes"]
    try:
        pool.begin_reset(info=info, origins=[(episode["seed"], episode["rng"]) for episode in episodes])
        pool.wait()
        pool.started.clear()
        for t in range(max(len(episode["act"]) for episode in episodes)):
            ids = [i for i in pool.ids if t < len(episodes[i]["act"])]
            for i in ids:
                pool.board.act[i] = episodes[i]["act"][t]
            pool.send(ids)
            pool.wait()
            if pool.started or pool.advance(ids):
                return "an episode ended early in the replay"
    except (EnvError, DivergenceError) as error:
        return f"the replay failed: {str(error).splitlines()[0]}"
    for i, episode in enumerate(episodes):
        same = all(np.array_equal(now[i], then[i]) for now, then in zip(pool.board.now.arrays, state["obs"]))
        if not same or pool.episodes[i].total != episode["return"]:
            return f"env {i} did not repeat its episode in the replay"
    return None
