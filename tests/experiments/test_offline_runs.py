"""Runs that learn from a dataset, on a clock of updates."""

import functools
import json
import shutil
import types

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch

import tianshou_like as tl
from tests.toy_envs import Bar, Counter, Masked
from tests.training.helpers import rows, state_in, weights
from tianshou_like.policy import ALGORITHMS
from tianshou_like.training.logs import read_log

PENDULUM, CARTPOLE = "Pendulum-v1", "CartPole-v1"
TINY = {"hidden_sizes": (8,), "batch_size": 8, "progress": False, "total_updates": 30}
EVALUATED = {"max_episode_steps": 5, "eval_every": 10, "eval_episodes": 1, "log_every": 10}


def record(env, n_step=120, seed=0, **options):
    with tl.make_envs(env, 2, seed=seed, max_episode_steps=25) as envs:
        return tl.record_dataset(lambda obs: None, envs, n_step, random=True, seed=seed, **options)


def train(algorithm, env, dataset, **changes):
    return tl.train(algorithm, env, dataset=dataset, **TINY | (EVALUATED if env else {}) | changes)


def write_d4rl(path, steps, **changes):
    arrays = {"observations": steps.obs, "next_observations": steps.obs_next, "actions": steps.act}
    arrays |= {"rewards": steps.rew, "terminals": steps.terminated, "timeouts": steps.truncated}
    with h5py.File(path, "w") as file:
        file.update(arrays | changes)
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "pendulum.h5"
    record(PENDULUM).save_hdf5(path)
    return path


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return train(
        "td3", PENDULUM, data, run_dir=tmp_path_factory.mktemp("run"), snapshot_every=20, tensorboard=True
    )


class Rows(tl.Logger):
    def __init__(self):
        self.rows = []

    def set_run(self, settings, run_dir):
        self.settings = settings

    def log(self, env_step, values):
        self.rows.append((env_step, values))


def test_the_files_and_the_result_count_updates(run):
    assert (run.updates, run.env_steps, run.policy.env_steps) == (30, 0, 30)
    assert [(record.update, record.env_step) for record in run.evaluations] == [(10, 0), (20, 0), (30, 0)]
    assert list(run.snapshots) == [20]
    assert list(rows(run.run_dir / "eval.csv")[0]) == ["update", "return_mean", "return_std"]
    progress = read_log(run.run_dir / "progress.csv")
    assert [row["update"] for row in progress] == [10, 20, 30]
    assert list(progress[0])[:3] == ["update", "wall_time", "updates_per_second"]
    assert not [name for name in progress[0] if "step" in name or "episode" in name]
    settings = json.loads((run.run_dir / "settings.json").read_text())
    assert settings["total_updates"] == 30
    assert "total_steps" not in json.dumps(settings)


def test_tensorboard_holds_the_same_updates_after_a_resume(run, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_dir = shutil.copytree(run.run_dir, tmp_path / "run")
    tl.resume(run_dir, total_updates=35)
    events = EventAccumulator(str(run_dir)).Reload().Scalars("train/update")
    assert [(event.step, event.value) for event in events] == [(n, n) for n in (10, 20, 30, 35)]


def test_schedules_callbacks_loggers_and_the_bar_follow_the_updates(data, capsys):
    seen, logger = [], Rows()

    def watch(trainer):
        seen.append((trainer.updates, trainer.policy.now(trainer.policy.lr)))
        if trainer.updates == 25:
            trainer.stop()

    lr = tl.Schedule(0.04, 0.0, 40)
    result = train("td3", PENDULUM, data, lr=lr, callbacks=[watch], loggers=[logger], progress=True)
    np.testing.assert_allclose(seen, [(n, 0.04 - n / 1000) for n in range(1, 26)])
    assert result.updates == 25
    assert [(step, row["eval/update"]) for step, row in logger.rows if "eval/update" in row] == [
        (n, n) for n in (10, 20, 25)
    ]
    assert (logger.settings["clock"], logger.settings["total_updates"]) == ("update", 30)
    assert "update/s" in capsys.readouterr().err


def test_it_learns_the_values_that_the_data_imply():
    with tl.make_envs(lambda: Counter(2)) as envs:
        dataset = tl.record_dataset(lambda obs: 0, envs, 60, random=True)
    settings = {"total_updates": 600, "lr": 0.01, "gamma": 0.5, "n_step": 1, "target_every": 20}
    policy = train("dqn", None, dataset, **settings).policy
    np.testing.assert_allclose(policy.predict_q(np.array([[0.0], [1.0]])), [[1.5, 1.5], [1, 1]], atol=0.02)


@pytest.mark.parametrize("name", [name for name, cls in ALGORITHMS.items() if not cls.on_policy])
def test_every_replay_algorithm_runs_offline(name, data):
    try:
        ALGORITHMS[name](gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(-1, 1, (1,)), hidden_sizes=(8,))
    except tl.UsageError:
        data = record(CARTPOLE)
    result = train(name, None, data, total_updates=3, backend="torch")
    assert (result.updates, result.evaluations) == (3, ())
    assert any(np.any(optimizer.steps) for optimizer in result.policy.optimizers.values())


@pytest.mark.parametrize("changes", [{}, {"prioritized": True, "n_step": 3, "normalize_obs": True}])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(data, tmp_path, changes):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train("sac", PENDULUM, data, run_dir=whole, **changes)

    def fail(trainer):
        if trainer.updates == 24:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train("sac", PENDULUM, data, run_dir=broken, checkpoint_every=13, callbacks=[fail], **changes)
    with pytest.warns(UserWarning, match="without the callbacks"):
        assert tl.resume(broken).updates == 30
    for name in ("policy.h5", "best_policy.h5"):
        np.testing.assert_equal(state_in(whole / name)["state"], state_in(broken / name)["state"])
    assert (whole / "eval.csv").read_bytes() == (broken / "eval.csv").read_bytes()
    losses = [[row["critic_loss"] for row in rows(run / "progress.csv")] for run in (whole, broken)]
    assert losses[0] == losses[1]


def test_a_checkpoint_refers_to_the_data_and_refuses_other_data(data, tmp_path):
    path, run_dir = shutil.copy(data, tmp_path / "data.h5"), tmp_path / "run"
    train("td3", None, path, run_dir=run_dir, total_updates=10)
    with pytest.raises(tl.FileFormatError, match="only refers to its dataset"):
        tl.import_dataset(run_dir / "checkpoint.h5")
    edited = tl.import_dataset(path)
    edited.relabel_rewards(edited.transitions().rew + (np.arange(120) == 77))
    edited.save_hdf5(path)
    with pytest.raises(tl.UsageError, match="the dataset has changed"):
        tl.resume(run_dir, total_updates=20)
    with pytest.raises(tl.UsageError, match="give total_updates"):
        tl.resume(run_dir, total_steps=20)
    tl.resume(run_dir, total_updates=20, dataset=data)  # the same steps, in another place
    assert weights(tl.resume(run_dir, total_updates=30).policy) == weights(train("td3", None, data).policy)
    (change,) = json.loads((run_dir / "settings.json").read_text())["changes"]
    assert change == {"update": 10, "from": {"dataset": str(path)}, "to": {"dataset": str(data)}}
    for name in ("checkpoint.h5", "policy.h5"):  # as if it had been killed before its first checkpoint
        (run_dir / name).unlink()
    with pytest.raises(tl.UsageError, match="the dataset has changed"):
        tl.resume(run_dir, dataset=path)


def test_a_buffer_that_is_given_stays_as_it_is(data, tmp_path):
    dataset = tl.import_dataset(data)
    first = train("td3", None, dataset, prioritized=True, run_dir=tmp_path)
    assert weights(first.policy) == weights(train("td3", None, dataset, prioritized=True).policy)
    assert weights(first.policy) == weights(train("td3", None, data, prioritized=True).policy)
    np.testing.assert_equal(vars(dataset.sample(5)), vars(tl.import_dataset(data).sample(5)))
    with pytest.raises(tl.UsageError, match="pass dataset="):
        tl.resume(tmp_path)
    assert tl.resume(tmp_path, dataset=dataset, total_updates=31).updates == 31


def test_a_trainer_takes_a_buffer_in_the_place_of_a_collector(data, tmp_path):
    def build(**options):
        dataset = tl.import_dataset(data)
        policy = tl.TD3Policy(dataset.observation_space, dataset.action_space, hidden_sizes=(8,), seed=0)
        return tl.Trainer(policy, dataset, batch_size=8, progress=False, **options)

    build(run_dir=tmp_path).run(total_updates=7)
    resumed = build(run_dir=tmp_path, resume=True)
    assert weights(resumed.run(total_updates=20).policy) == weights(build().run(20).policy)
    assert (len(resumed.dataset), resumed.collector) == (120, None)
    with pytest.raises(tl.UsageError, match="dataset cannot change"):
        resumed.dataset = tl.import_dataset(data)
    with pytest.raises(tl.UsageError, match="update_per_step does not apply"):
        resumed.update_per_step = 2


def test_observations_are_standardised_by_the_whole_dataset_once(data, tmp_path, monkeypatch):
    monkeypatch.setattr("tianshou_like.data.storage._CHUNK_BYTES", 1000)
    obs = tl.import_dataset(data).transitions().obs.astype(np.float64)
    train("td3", None, data, normalize_obs=True, run_dir=tmp_path)
    again = train("td3", None, record(PENDULUM, seed=1), normalize_obs=True, init_from=tmp_path).policy
    for policy in (tl.load_policy(tmp_path), again):
        assert policy.obs_moments.count == 120
        np.testing.assert_allclose(
            policy.inputs(policy.features(obs)), (obs - obs.mean(0)) / obs.std(0), atol=1e-5
        )

    tiny = {"hidden_sizes": (8,), "batch_size": 8, "progress": False, "eval_every": None}
    tuned = tl.train("td3", PENDULUM, total_steps=5, lr=0, normalize_obs=True, init_from=tmp_path, **tiny)
    assert tuned.policy.obs_moments.count == 120 + 5 * 8
    actors = [policy.actor.state_dict().values() for policy in (tuned.policy, tl.load_policy(tmp_path))]
    assert all(map(torch.equal, *actors))


def test_the_env_supplies_the_bounds_that_a_file_lacks(data, tmp_path):
    steps = tl.import_dataset(data).transitions()
    path = write_d4rl(tmp_path / "d4rl.h5", steps)
    assert train("td3", PENDULUM, path, eval_every=None).policy.action_space == gym.spaces.Box(-2, 2, (1,))
    with pytest.warns(UserWarning, match="states no bounds for act"):
        space = train("td3", None, path).policy.action_space
    assert space.high == -space.low == abs(steps.act).max()


@pytest.mark.filterwarnings("ignore:.*left out")
def test_a_file_without_next_observations_is_held_as_compactly(data, tmp_path):
    path = write_d4rl(tmp_path / "d4rl.h5", tl.import_dataset(data).transitions())
    with h5py.File(path, "r+") as file:
        del file["next_observations"]
    seen = []
    train("td3", PENDULUM, path, total_updates=1, run_dir=tmp_path / "run", callbacks=[seen.append])
    imported = tl.import_dataset(path)
    assert (seen[0].dataset.store_obs_next, imported.store_obs_next) == (False, True)
    np.testing.assert_equal(vars(seen[0].dataset.transitions()), vars(imported.transitions()))
    assert tl.resume(tmp_path / "run", dataset=imported, callbacks=[seen.append]).updates == 1


def test_a_dataset_that_does_not_fit_is_refused_by_field(data, tmp_path):
    steps = tl.import_dataset(data).transitions()
    poles = record(CARTPOLE).transitions()
    bound = np.float32([3])
    rescaled = functools.partial(gym.wrappers.RescaleAction, min_action=-bound, max_action=bound)
    for algorithm, env, dataset, changes, fault in [
        ("td3", "MountainCarContinuous-v0", data, {}, r"obs has the shape \(3,\)"),
        ("td3", PENDULUM, data, {"wrappers": [rescaled]}, r"act is Box\(-2"),
        ("td3", PENDULUM, (steps, {"actions": np.full((120, 1), 2.5)}), {}, "act holds 2.5"),
        ("td3", PENDULUM, (steps, {"actions": np.ones(120, int)}), {}, "act holds integers"),
        ("dqn", CARTPOLE, (poles, {"actions": np.full(120, 2)}), {}, "act holds 2,"),
        ("dqn", CARTPOLE, (poles, {"actions": np.full(120, 0.5)}), {}, "act holds fractions"),
        ("dqn", lambda: Masked(n=8, where="obs"), record(CARTPOLE), {}, r"the env has obs\['action_mask'\]"),
    ]:
        if isinstance(dataset, tuple):
            dataset = write_d4rl(tmp_path / "other.h5", dataset[0], **dataset[1])
        with pytest.raises(tl.UsageError, match=f"does not fit the env.*{fault}"):
            train(algorithm, env, dataset, **changes)


class Cloner(tl.TD3Policy):
    offline_only = True


class Remembering(tl.TD3Policy):
    extra_columns = types.MappingProxyType({"log_prob": tl.Column()})


def test_what_does_not_apply_is_refused(data):
    for algorithm, env, settings, message in [
        ("ppo", PENDULUM, {"dataset": data}, "on-policy, so it cannot learn from a dataset"),
        (Cloner, PENDULUM, {}, "learns only from a dataset"),
        (Remembering, None, {"dataset": data}, "has no column 'log_prob'"),
        ("td3", None, {}, "give an env to train on"),
        ("td3", PENDULUM, {"total_updates": 5}, "total_updates is for a run that begins with a dataset"),
        ("td3", PENDULUM, {"dataset": data, "total_steps": 5}, "give total_updates"),
        ("td3", PENDULUM, {"dataset": data, "buffer_size": 5}, "buffer_size does not apply"),
        ("td3", None, {"dataset": data, "wrappers": ["a:B"]}, "wrappers needs an env"),
        ("td3", None, {"dataset": data, "target_return": 0}, "target_return needs evaluations"),
        ("td3", None, {"dataset": 3}, "dataset must be a buffer or the path"),
        ("td3", None, {"dataset": tl.CachedReplayBuffer(5)}, "holds no steps"),
    ]:
        with pytest.raises(tl.UsageError, match=message):
            tl.train(algorithm, env, **settings)


def test_frames_are_stacked_as_they_would_have_been_recorded(tmp_path):
    with tl.make_envs(Bar, seed=0) as envs:
        policy = tl.DQNPolicy(envs.observation_space, envs.action_space, frame_stack=2)
        stacks = tl.record_dataset(policy, envs, 31, random=True)
    with tl.make_envs(Bar, seed=0) as envs:
        frames = tl.record_dataset(lambda obs: 0, envs, 31, random=True)
    seen = []
    train("dqn", None, frames, frame_stack=2, total_updates=1, callbacks=[seen.append])
    np.testing.assert_equal(vars(seen[0].dataset.transitions()), vars(stacks.transitions()))
    with pytest.raises(tl.UsageError, match="the dataset has frame_stack=2"):
        train("dqn", None, stacks)

    stacks.save_hdf5(tmp_path / "stacks.h5")
    train("dqn", None, stacks, frame_stack=2, total_updates=1, run_dir=tmp_path / "run")
    assert tl.resume(tmp_path / "run", dataset=tmp_path / "stacks.h5", total_updates=2).updates == 2


def test_no_axis_holds_both_updates_and_env_steps(run, tmp_path):
    tiny = {"hidden_sizes": (8,), "progress": False, **EVALUATED}
    online = tl.train("td3", PENDULUM, total_steps=20, run_dir=tmp_path / "online", **tiny)
    report = tl.report([run.run_dir, online.run_dir], out=tmp_path / "report", format="svg")
    scored = [(row.env, row.env_steps, row.updates) for row in report.returns]
    assert scored == [(PENDULUM, 20, None), (f"{PENDULUM} (offline)", 0, 30)]
    assert not report.improvements
    assert [row["updates"] for row in rows(tmp_path / "report/returns.csv")] == ["", "30"]
    figure = (tmp_path / "report/curves.svg").read_text()
    assert figure.count("<!-- Updates -->") == figure.count("<!-- Env steps -->") == 1

    from matplotlib.figure import Figure

    axes = run.plot(Figure().subplots())
    assert (axes.get_xlabel(), list(axes.lines[0].get_xdata())) == ("updates", [10, 20, 30])
    with pytest.raises(tl.UsageError, match="use other axes"):
        online.plot(axes)
