"""Runs of `train` that crashed some steps after their checkpoint: storing, opening and resuming them."""

import contextlib
import shutil
from pathlib import Path

import numpy as np

import tianshou_like as tl
from tests.formats import plugins
from tests.formats.envs import GOALS, NOISE, TEAM, Goals, Noise
from tests.formats.records import HERE, greedy_actions, numbers, policy_record, rows_record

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
OFFLINE = {
    "dataset": "data.h5",
    "total_updates": 18,
    "batch_size": 8,
    "hidden_sizes": (6,),
    "progress": False,
}
OFFLINE |= {"checkpoint_every": 10, "eval_every": 6, "eval_episodes": 2, "log_every": 4, "lr": 3e-3}
DISCRETE = {"act": "discrete"}
MASKS = {"act": "discrete", "masked": True}
ENSEMBLE = {**REPLAY, "update_per_step": 0.25, "actor_every": 2, "actor_q": "mean", "alpha": "auto"}
PLUGINS = plugins.__name__

# The algorithm, the env's keywords and the settings. The env is NOISE, unless the settings name another.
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
    "trpo": ("trpo", {}, ROLLOUTS),
    "qrdqn": ("qrdqn", MASKS, {**REPLAY, "n_quantiles": 5, "target_every": 4, "epsilon": 0.3}),
    "rainbow": ("rainbow", DISCRETE, {**REPLAY, "n_atoms": 7, "v_min": -5, "v_max": 5, "target_every": 4}),
    "discrete-sac": ("discrete_sac", MASKS, REPLAY),
    "tqc": ("tqc", {}, {**REPLAY, "n_quantiles": 5, "n_dropped": 1, "critic_hidden_sizes": (7,)}),
    "crossq": (
        "crossq",
        {},
        {**REPLAY, "critic_hidden_sizes": (7,), "renorm_warmup": 12, "optimizer_eps": 1e-2},
    ),
    "td7": (
        "td7",
        {},
        {**REPLAY, "embedding_size": 4, "target_every": 4, "judge_from": 5, "judge_episodes": 3},
    ),
    "redq": ("sac", {}, {**ENSEMBLE, "n_critics": 4, "n_target_critics": 2}),
    "droq": ("sac", {}, {**ENSEMBLE, "critic_dropout": 0.2, "critic_norm": "layer"}),
    "td3-normalized": ("td3", {}, {**REPLAY, "normalize_obs": True, "optimizer": "adamw"}),
    "dqn-normalized": (
        "dqn",
        {"obs": "nested", **DISCRETE},
        {**REPLAY, "normalize_obs": True, "epsilon": 0.3},
    ),
    "bc": ("bc", {}, OFFLINE),
    "td3-bc": ("td3_bc", {}, OFFLINE),
    "iql": ("iql", {}, OFFLINE),
    "cql": ("cql", {}, {**OFFLINE, "n_action_samples": 3}),
    "cql-discrete": ("cql", MASKS, OFFLINE),
    "sac-hindsight": ("sac", {}, {**REPLAY, "env": GOALS, "hindsight": True, "n_step": 2}),
    "dqn-hindsight": ("dqn", DISCRETE, {**REPLAY, "env": GOALS, "hindsight": "final", "epsilon": 0.3}),
    "ppo-team": ("ppo", MASKS, {**ROLLOUTS, "env": TEAM, "num_envs": 2, "replay": True}),
    "td3-team": ("td3", {}, {**REPLAY, "env": TEAM, "num_envs": 2, "replay": True, "n_step": 2}),
    "own-algorithm": (f"{PLUGINS}:Gentle", {}, {**REPLAY, "penalty": 0.5}),
    "own-encoder": ("sac", {}, {**REPLAY, "encoder": f"{PLUGINS}:Encoder", "share_encoder": True}),
    "own-network": ("dqn", DISCRETE, {**REPLAY, "q_net": f"{PLUGINS}:deep", "epsilon": 0.3}),
    "own-wrapper-and-callback": (
        "ppo",
        {},
        {**ROLLOUTS, "wrappers": [f"{PLUGINS}:Bonus"], "callbacks": [f"{PLUGINS}:RaiseBonus"]},
    ),
}

# What `load_policy` must be given, as a policy file holds no code.
OWN_CODE = {
    "own-algorithm": {"cls": plugins.Gentle},
    "own-encoder": {"encoder": plugins.Encoder},
    "own-network": {"q_net": plugins.deep},
}


class Crash(Exception):
    pass


def store(name):
    """Train in the current folder until a crash, and return the run's directory."""
    algorithm, env_kwargs, settings = RUNS[name]
    offline = "dataset" in settings
    settings = {"env": NOISE} | (settings if offline else SHARED | settings)
    settings["callbacks"] = [*settings.get("callbacks", ()), _thin_out_cnns, _crash]
    if offline:
        with tl.make_envs(NOISE, 2, seed=5, env_kwargs=env_kwargs) as envs:
            actor = tl.BCPolicy(envs.observation_space, envs.action_space, seed=0)
            tl.record_dataset(actor, envs, 90, random=True, seed=6).save_hdf5("data.h5")
    run = Path(name)
    with contextlib.suppress(Crash):
        tl.train(algorithm, settings.pop("env"), run_dir=run, env_kwargs=env_kwargs, **settings)
    (run / ".lock").unlink()
    if offline:
        shutil.move("data.h5", run)
    return run


def _crash(trainer):
    offline = trainer.env_steps == 0
    if trainer.updates >= 13 if offline else trainer.env_steps >= 130:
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
    (archive,) = HERE.glob(f"*/{name}.tar.xz")
    shutil.unpack_archive(archive, folder, filter="data")
    return Path(folder, name)


def load(run, backend):
    return tl.load_policy(run, backend=backend, **OWN_CODE.get(run.name, {}))


def opened(run, backend):
    """The record of what the stored policy does in an episode, and of the stored rows."""
    _, env_kwargs, settings = RUNS[run.name]
    env = Goals(**env_kwargs) if settings.get("env") == GOALS else Noise(**env_kwargs)
    return {"greedy_actions": greedy_actions(load(run, backend), env), "rows": rows_record(_steps(run))}


def resume(run, backend):
    """The record of finishing `run`."""
    moved = {"dataset": run / "data.h5"} if (run / "data.h5").exists() else {}
    result = tl.resume(run, backend=backend, trust=True, **moved)
    assert backend in ("auto", result.policy.backend)
    steps = _steps(run)
    return policy_record(result.policy) | {
        "updates": result.updates,
        "actions": numbers(steps.act),
        "episode_ends": np.flatnonzero(steps.terminated | steps.truncated).tolist(),
        "evaluated_at": [e.update if moved else e.env_step for e in result.evaluations],
        "returns": [evaluation.return_mean for evaluation in result.evaluations],
    }


def _steps(run):
    """The rows of the checkpoint, or of an offline run's dataset."""
    path = run / "data.h5" if (run / "data.h5").exists() else run / "checkpoint.h5"
    return tl.import_dataset(path).transitions()
