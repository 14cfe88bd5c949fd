"""Tiny runs, child processes to kill, and comparing what two runs left behind."""

import csv
import multiprocessing
import os
import signal
import time
from pathlib import Path

import cloudpickle
import h5py
import numpy as np
import torch

import tianshou_like as tl
from tianshou_like.core import hdf5
from tianshou_like.core.hdf5 import read_state, write_state
from tianshou_like.experiments.settings import policy_class

ON_POLICY, OFF_POLICY = ("a2c", "ppo"), ("ddpg", "dqn", "sac", "td3")
ALGORITHMS = ON_POLICY + OFF_POLICY
ENVS = dict.fromkeys(ALGORITHMS, "Pendulum-v1") | dict.fromkeys(("a2c", "dqn", "ppo"), "CartPole-v1")


def tiny(algorithm, **changes):
    """Settings of `train` for a few hundredths of a second, in which the ring wraps and episodes end."""
    settings = {"total_steps": 400, "hidden_sizes": (8,), "num_envs": 3, "max_episode_steps": 23}
    settings |= {"eval_every": 90, "eval_episodes": 2, "log_every": 70, "checkpoint_every": 100}
    if policy_class(algorithm).on_policy:
        settings |= {"step_per_collect": 20, "batch_size": 10, "repeat": 2}
    else:
        settings |= {"step_per_collect": 4, "update_per_step": 0.3, "batch_size": 8, "start_steps": 40}
        settings |= {"buffer_size": 150}
    return settings | {"lr": tl.Schedule(3e-3, 1e-3, 500), "progress": False} | changes


def train(algorithm, run_dir=None, env=None, **changes):
    env = ENVS[algorithm] if env is None else env
    return tl.train(algorithm, env, run_dir=run_dir, **tiny(algorithm, **changes))


def compose(env, cls=tl.DQNPolicy, *, num_envs=1, test_env=None, policy=None, buffer=None, **settings):
    """A Trainer put together by hand. `policy` and `buffer` hold keywords for those parts."""
    envs = tl.make_envs(env, num_envs, seed=0, replay=True)
    policy = cls(
        envs.observation_space, envs.action_space, **{"hidden_sizes": (8,), "seed": 0} | (policy or {})
    )
    collector = tl.Collector(policy, envs, tl.CachedReplayBuffer(2048, num_envs, **(buffer or {})))
    test_envs = test_env and tl.make_envs(test_env, 2, seed=1)
    usual = {"progress": False, "batch_size": 8} | ({} if policy.on_policy else {"start_steps": 0})
    return tl.Trainer(policy, collector, test_envs=test_envs, **usual | settings)


def at_step(step, action):
    """A callback that calls `action(trainer)` once, at the first boundary from `step` on."""
    done = []

    def callback(trainer):
        if trainer.env_steps >= step and not done:
            done.append(True)
            action(trainer)

    return callback


def signal_at(step, number=signal.SIGKILL):
    return at_step(step, lambda trainer: os.kill(os.getpid(), number))


def start(function):
    """Call `function` in a process that leads a process group of its own."""
    # A fork skips the seconds that importing torch takes, but autograd does not survive one beside a GPU.
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
    process = context.Process(target=_child, args=(cloudpickle.dumps(function),))
    process.start()
    return process


def _child(function):
    os.setpgid(0, 0)
    try:
        cloudpickle.loads(function)()
    except KeyboardInterrupt:
        os._exit(130)


def finish(process):
    """The exit code of `process`."""
    process.join(120)
    process.kill()
    return process.exitcode


def in_child(function):
    return finish(start(function))


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def steps_in(path):
    return [int(row["env_step"]) for row in rows(path)]


def state_in(path):
    with hdf5.open_file(path) as file:
        return read_state(file)


def rewrite_state(path, change):
    """Let `change` edit the state in a policy file or a checkpoint, and give it valid checksums again."""
    state = state_in(path)
    change(state)
    with h5py.File(path, "r+") as file:
        del file["state"], file["arrays"]
        write_state(file, state)


def checkpoint_step(run_dir):
    return state_in(Path(run_dir, "checkpoint.h5"))["trainer"]["env_steps"]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def weights(policy):
    return {name: array.tobytes() for name, array in policy.get_state()["weights"].items()}


def assert_same_run(first, second):
    """Both policies with their optimisers and generators, the buffer, and the logs apart from times."""
    for name in ("policy.h5", "best_policy.h5"):
        np.testing.assert_equal(state_in(first / name)["state"], state_in(second / name)["state"])
    steps = [vars(tl.import_dataset(run / "checkpoint.h5").transitions()) for run in (first, second)]
    np.testing.assert_equal(*steps)
    assert (first / "eval.csv").read_bytes() == (second / "eval.csv").read_bytes()
    untimed = {"wall_time": None, "steps_per_second": None}
    logs = [[list((row | untimed).items()) for row in rows(run / "progress.csv")] for run in (first, second)]
    assert logs[0] == logs[1] != []
    assert sorted(os.listdir(first)) == sorted(os.listdir(second))
