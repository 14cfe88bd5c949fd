"""A policy and a buffer that a loop of the user's own saved: storing and opening them."""

from pathlib import Path

import tianshou_like as tl
from tests.formats.envs import NOISE, Noise
from tests.formats.records import greedy_actions, numbers, policy_record, rows_record

ENV_KWARGS = {"obs": "nested", "act": "discrete", "masked": True}
ASSIGNED = {
    "lr": tl.Schedule(5e-3, 1e-3, 100),
    "gamma": 0.8,
    "tau": 0.3,
    "double": True,
    "max_grad_norm": 0.05,
}


def store():
    """Save both in a new folder, in mid-episode and after the buffer has wrapped. Return the folder."""
    folder = Path("files")
    folder.mkdir()
    with tl.make_envs(NOISE, 3, seed=1, env_kwargs=ENV_KWARGS) as envs:
        policy = tl.DQNPolicy(envs.observation_space, envs.action_space, hidden_sizes=(6,), seed=0)
        buffer = tl.CachedReplayBuffer(50, 3, seed=2, prioritized=True)
        tl.Collector(policy, envs, buffer, seed=3).collect(n_step=80)
    _learn(policy, buffer)
    for name, value in ASSIGNED.items():
        setattr(policy, name, value)
    policy.save(folder / "policy.h5")
    buffer.save_hdf5(folder / "buffer.h5", compression="gzip")
    return folder


def opened(folder, backend):
    """The record of what the two hold, and of learning on from them."""
    policy = tl.load_policy(folder / "policy.h5", backend=backend)
    assert {name: policy.settings[name] for name in ASSIGNED} == ASSIGNED
    buffer = tl.CachedReplayBuffer.load_hdf5(folder / "buffer.h5")
    record = {
        "greedy_actions": greedy_actions(policy, Noise(**ENV_KWARGS)),
        "rows": rows_record(buffer.transitions()),
        "next_sample": rows_record(buffer.sample(8)),
        "priorities": _learn(policy, buffer),
    }
    return record | policy_record(policy)


def _learn(policy, buffer):
    for _ in range(3):
        batch = buffer.sample(16, n_step=2, gamma=policy.gamma)
        priorities = policy.update(batch).priorities
        buffer.update_priorities(batch, priorities)
    return numbers(priorities)
