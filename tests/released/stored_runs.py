"""Runs of `train` that stopped some steps after their checkpoint, and resuming them."""

import shutil
import tarfile
from pathlib import Path

import numpy as np

import tianshou_like as tl
from tests.released.envs import NOISE
from tests.released.records import numbers, policy_record

ARCHIVES = Path(__file__).with_name("stored")
SHARED = {
    "total_steps": 180,
    "checkpoint_every": 100,
    "eval_every": 60,
    "eval_episodes": 2,
    "log_every": 40,
    "num_envs": 3,
    "hidden_sizes": (6,),
    "lr": tl.Schedule(3e-3, 1e-3, 200),
    "progress": False,
}
ROLLOUTS = {"step_per_collect": 20, "batch_size": 10, "repeat": 2}
REPLAY = {
    "step_per_collect": 4,
    "update_per_step": 0.15,
    "batch_size": 8,
    "start_steps": 40,
    "buffer_size": 90,
}
CNN = {"optimizer_eps": 1e-3}

# The algorithm, the env's keywords and the settings.
RUNS = {
    "a2c": ("a2c", {"act": "multi-discrete"}, {"step_per_collect": 20}),
    "ppo": ("ppo", {}, ROLLOUTS),
    "dqn": ("dqn", {"act": "discrete", "masked": True}, {**REPLAY, "target_every": 4, "epsilon": 0.3}),
    "ddpg": ("ddpg", {}, {**REPLAY, "noise": "ou"}),
    "td3": ("td3", {}, REPLAY),
    "sac": ("sac", {}, REPLAY),
    "ppo-lstm": ("ppo", {}, {**ROLLOUTS, "recurrent": "lstm", "recurrent_size": 4}),
    "a2c-gru": (
        "a2c",
        {"act": "discrete"},
        {"step_per_collect": 20, "recurrent": "gru", "recurrent_size": 4},
    ),
    "ppo-frames": ("ppo", {"obs": "nested", "act": "discrete"}, {**ROLLOUTS, "frame_stack": 3}),
    "td3-frames": ("td3", {}, {**REPLAY, "frame_stack": 2}),
    "dqn-prioritized": (
        "dqn",
        {"act": "discrete"},
        {**REPLAY, "prioritized": True, "double": True, "dueling": True, "epsilon": tl.Schedule(1, 0, 150)},
    ),
    "sac-prioritized-layer-norm": ("sac", {}, {**REPLAY, "prioritized": True, "n_step": 2, "norm": "layer"}),
    "ppo-cnn": ("ppo", {"obs": "image", "act": "discrete"}, {**ROLLOUTS, **CNN, "frame_stack": 2}),
    "dqn-cnn": (
        "dqn",
        {"obs": "image", "act": "discrete"},
        {**REPLAY, **CNN, "frame_stack": 2, "epsilon": 0.3},
    ),
}


class Crash(Exception):
    pass


def store(name, folder):
    """Train in `folder` until a crash, and archive what that leaves."""
    algorithm, env_kwargs, settings = RUNS[name]
    run = Path(folder, name)
    try:
        tl.train(
            algorithm,
            NOISE,
            run_dir=run,
            env_kwargs=env_kwargs,
            callbacks=[_thin_out_cnns, _crash],
            **SHARED | settings,
        )
    except Crash:
        (run / ".lock").unlink()
    with tarfile.open(ARCHIVES / f"{name}.tar.xz", "w:xz") as archive:
        archive.add(run, name)


def _crash(trainer):
    if trainer.env_steps >= 130:
        raise Crash


def _thin_out_cnns(trainer):
    """Leave 8 units in each layer of a CNN. The rest stay zero, as do their moments, and so compress."""
    if trainer.env_steps > 20:
        return
    state = trainer.policy.get_state()
    arrays = list(state["weights"].items())
    for optimizer in state["optimizers"].values():
        arrays += [(name, moment) for name, pair in optimizer["moments"].items() for moment in pair]
    for name, array in arrays:
        if ".towers." in name:
            array[8:] = 0
    trainer.policy.set_state(state)


def unpack(name, folder):
    shutil.unpack_archive(ARCHIVES / f"{name}.tar.xz", folder, filter="data")
    return Path(folder, name)


def resume(run, backend):
    """The record of finishing `run`."""
    policy = None if backend == "auto" else tl.load_policy(run, backend=backend)
    result = tl.resume(run, policy=policy)
    assert backend in ("auto", result.policy.backend)
    steps = tl.import_dataset(run / "checkpoint.h5").transitions()
    return policy_record(result.policy) | {
        "updates": result.updates,
        "actions": numbers(steps.act),
        "episode_ends": np.flatnonzero(steps.terminated | steps.truncated).tolist(),
        "evaluated_at": [evaluation.env_step for evaluation in result.evaluations],
        "returns": [evaluation.return_mean for evaluation in result.evaluations],
    }
