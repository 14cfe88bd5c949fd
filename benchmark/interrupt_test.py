"""Send SIGINT at random moments of collecting and updating, and check that the same collector goes on.

Each interrupt must come out as KeyboardInterrupt. After it, a collect must store exactly its steps, every
stored step must be one that the env took, and an update must leave the weights finite.
"""

import argparse
import collections
import multiprocessing
import os
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import tianshou_like as tl

NUM_ENVS = 4
PATIENCE_SECONDS = 5
# The algorithm, then the options of the policy, the pool and the buffer.
CASES: dict[str, tuple[Any, dict[str, Any], dict[str, Any], dict[str, Any]]] = {
    "sac": (tl.SACPolicy, {}, {}, {}),
    "td3-workers": (tl.TD3Policy, {}, {"workers": 2}, {}),
    "dqn-frames": (tl.DQNPolicy, {"frame_stack": 3}, {}, {"frame_stack": 3, "prioritized": True}),
    "ppo": (tl.PPOPolicy, {}, {}, {"store_obs_next": False}),
    "ppo-lstm": (tl.PPOPolicy, {"recurrent": "lstm", "recurrent_size": 16}, {}, {}),
}


class Tally(gym.Env):
    """Shows a number for its episode, its count of steps and its last action, and pays that count."""

    observation_space = gym.spaces.Box(-1, 10, (3,))

    def __init__(self, discrete: bool) -> None:
        self.action_space = gym.spaces.Discrete(2) if discrete else gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.episode = self.np_random.random()
        self.count = 0
        return np.array([self.episode, 0, 0], np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.count += 1
        obs = np.array([self.episode, self.count, np.ravel(action)[0]], np.float32)
        return obs, float(self.count), self.count >= 1 + 8 * self.episode, False, {}


def build(case: str) -> tl.Collector:
    """A collector for one of CASES."""
    algorithm, policy_options, pool_options, buffer_options = CASES[case]
    discrete = algorithm in (tl.DQNPolicy, tl.PPOPolicy)
    envs = tl.make_envs(lambda: Tally(discrete), NUM_ENVS, seed=0, **pool_options)
    policy = algorithm(envs.observation_space, envs.action_space, hidden_sizes=(32, 32), **policy_options)
    return tl.Collector(policy, envs, tl.CachedReplayBuffer(5000, NUM_ENVS, **buffer_options))


def collect_and_update(collector: tl.Collector) -> None:
    """One round of a user's own loop."""
    policy, buffer = collector.policy, collector.buffer
    if policy.on_policy:
        collector.collect(n_step=64)
        policy.update(buffer.transitions())
        buffer.clear()
        return
    collector.collect(n_step=2 * NUM_ENVS)
    batch = buffer.sample(32, gamma=policy.gamma)
    update = policy.update(batch)
    if buffer.prioritized:
        buffer.update_priorities(batch, update.priorities)


def check_goes_on(collector: tl.Collector) -> None:
    """Raise unless the collector and its policy still work."""
    assert collector.collect(n_step=37).n_step == 37
    rows = collector.buffer.transitions()
    obs, obs_next = (stack.reshape(len(rows), -1)[:, -3:] for stack in (rows.obs, rows.obs_next))
    expected = np.column_stack([obs[:, 0], obs[:, 1] + 1, rows.act.ravel()]).astype(np.float32)
    np.testing.assert_array_equal(obs_next, expected, "a step that the env never took")
    np.testing.assert_array_equal(rows.rew, obs_next[:, 1], "another step's reward")
    linked = np.flatnonzero(~rows.last)
    np.testing.assert_array_equal(obs[linked + 1], obs_next[linked], "a link across a gap")
    collect_and_update(collector)
    assert all(weight.isfinite().all() for weight in collector.policy.parameters())


def interrupt_after(delays: Connection, process_id: int) -> None:
    """Runs in another process, so that the signal can arrive inside a kernel."""
    while True:
        time.sleep(delays.recv())
        os.kill(process_id, signal.SIGINT)


def trial(collector: tl.Collector, delays: Connection, delay: float) -> str:
    """Interrupt the loop after `delay` seconds, and say in which subpackage it was."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    try:
        delays.send(delay)
        while time.monotonic() < deadline:
            collect_and_update(collector)
    except KeyboardInterrupt as interrupt:
        files = [Path(frame.filename) for frame in traceback.extract_tb(interrupt.__traceback__)]
    else:
        raise AssertionError("the interrupt was lost")
    check_goes_on(collector)
    package = Path(tl.__file__).parent
    ours = [file.relative_to(package).parts[0] for file in files if file.is_relative_to(package)]
    return ours[-1] if ours else "the loop"


def main(argv: list[str] | None = None) -> int:
    """Run the trials, and return 1 if any failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interrupts", type=int, default=200)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    receiver, delays = multiprocessing.Pipe(duplex=False)
    multiprocessing.Process(target=interrupt_after, args=(receiver, os.getpid()), daemon=True).start()
    rng, places, failed = np.random.default_rng(args.seed), collections.Counter[str](), 0
    all_delays = rng.uniform(0.001, 0.03, args.interrupts)
    for case, own_delays in zip(args.cases, np.array_split(all_delays, len(args.cases))):
        collector = build(case)
        check_goes_on(collector)  # loads the kernels
        for delay in own_delays:
            try:
                places[trial(collector, delays, delay)] += 1
            except Exception:
                failed += 1
                print(f"{case}: {traceback.format_exc()}")
                torch.set_grad_enabled(True)  # so that one failure does not cause the next
                collector.envs.close()
                collector = build(case)
        collector.envs.close()
    print(f"interrupted in {', '.join(f'{place} {n}' for place, n in places.most_common())}")
    print(f"{places.total()} came out as KeyboardInterrupt and went on, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
