"""Whole runs of `train`: seeds, spaces, masks, sources of envs, warm starts and refusals."""

import json
import os
from functools import partial

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import tianshou_like as tl
from tests.toy_envs import Counter, Masked
from tests.training.helpers import ALGORITHMS, ENVS, OFF_POLICY, at_step, rows, train, weights
from tianshou_like.experiments.presets import resolve
from tianshou_like.experiments.runs import rehearse


def run_and_keep(algorithm, **settings):
    """The result and the trainer."""
    kept = []
    return train(algorithm, callbacks=[at_step(0, kept.append)], **settings), kept[0]


class Shifted(gym.Env):
    """Observes its last action, out of -1, 0 and 1, and pays for -1."""

    observation_space = action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        assert action in (-1, 0, 1)
        return action, float(action == -1), False, False, {}


class Nested(Counter):
    """Observes nested spaces of every kind, and fills `info` with things that no array holds."""

    def __init__(self, **settings):
        super().__init__(7, **settings)
        parts = (spaces.Discrete(9, start=-1), spaces.MultiBinary(2), spaces.MultiDiscrete([2, 8]))
        self.observation_space = spaces.Dict(t=spaces.Box(0, 9, (1,), np.float64), rest=spaces.Tuple(parts))
        self.history = []

    def _show(self):
        self.history.append(self.t)
        rest = (self.t - 1, np.array([1, self.t % 2], np.int8), np.array([0, self.t]))
        junk = {"history": self.history, "name": "x" * self.t, "nothing": None, "code": lambda: 0}
        return {"t": np.array([self.t], np.float64), "rest": rest}, junk | {"cost": self.t / 2}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._show()

    def step(self, action):
        _, *result, _ = super().step(action)
        obs, info = self._show()
        return obs, *result, info


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.long
def test_the_seed_alone_decides_the_weights(algorithm, tmp_path):
    first = train(algorithm)
    assert first.policy.backend == "fused"
    again = train(algorithm, workers=2)
    assert (weights(again.policy), again.evaluations) == (weights(first.policy), first.evaluations)
    assert weights(train(algorithm, eval_every=None).policy) == weights(first.policy)
    often = train(algorithm, tmp_path, eval_every=30, checkpoint_every=130, log_every=1)
    assert weights(often.policy) == weights(first.policy)
    assert set(often.evaluations) > set(first.evaluations)
    assert weights(train(algorithm, seed=1).policy) != weights(first.policy)


def test_neighbouring_seeds_share_no_env_and_no_sample():
    trainers = [run_and_keep("dqn", seed=seed, total_steps=120)[1] for seed in (0, 1)]
    seeds = [seed for t in trainers for envs in (t.collector.envs, t.test_envs) for seed in envs.seeds]
    assert len(set(seeds)) == len(seeds) == 10
    assert len({tuple(t.collector.buffer.sample(30).env_id) for t in trainers}) == 2


def test_dropout_follows_the_seed_too():
    def run(global_seed):
        torch.manual_seed(global_seed)
        q_net = torch.nn.Sequential(torch.nn.Dropout(0.5), tl.MLP(4, (8,), 2, seed=0))
        return weights(train("dqn", q_net=q_net, total_steps=100).policy)

    assert run(1) == run(2)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("asynchronous", [False, True])
def test_either_collector_serves_every_policy(algorithm, asynchronous):
    result, trainer = run_and_keep(algorithm, workers=3, asynchronous=asynchronous, total_steps=203)
    assert type(trainer.collector) is (tl.AsyncCollector if asynchronous else tl.Collector)
    assert result.env_steps == trainer.collector.env_steps == 203
    assert result.updates == (48 if algorithm in OFF_POLICY else 2 * (2 * 10 + 1))
    assert trainer.collector.envs.closed
    assert trainer.test_envs.closed


@pytest.mark.parametrize("algorithm", OFF_POLICY)
def test_prioritised_n_step_replay(algorithm):
    batches = []

    def watch(trainer):
        update = trainer.policy.update
        trainer.policy.update = lambda batch: batches.append(batch) or update(batch)

    beta, action_space = tl.Schedule(0, 1, 400), None if algorithm == "dqn" else spaces.Box(-1, 1)
    settings = {"prioritized": True, "priority_beta": beta, "n_step": 3, "gamma": 0.5, "batch_size": 64}
    train(
        algorithm,
        env=partial(Counter, 5, action_space=action_space),
        callbacks=[at_step(0, watch)],
        **settings,
    )
    seen = {pair for batch in batches for pair in zip(batch.rew.tolist(), batch.discount.tolist())}
    assert seen == {(1.75, 0.125), (1.75, 0), (1.5, 0.25), (1.5, 0), (1, 0.5), (1, 0)}
    assert (batches[0].weight == 1).all()
    assert 0 < batches[-1].weight.min() < batches[1].weight.min() < batches[-1].weight.max() == 1


@pytest.mark.parametrize("algorithm", ["dqn", "ppo", "a2c"])
@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_discrete_from_minus_one(algorithm, backend):
    result = train(algorithm, env=Shifted, backend=backend, lr=0.02, gamma=0.5)
    assert [result.policy.predict(obs) for obs in (-1, 0, 1)] == [-1, -1, -1]
    assert result.evaluations[-1].return_mean == 23


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_nested_observations_and_junk_in_info(algorithm, tmp_path):
    env = partial(Nested, action_space=None if ENVS[algorithm] == "CartPole-v1" else spaces.Box(2, 5, (2,)))
    settings = {"total_steps": 120, "info_keys": ["cost"], "workers": int(algorithm in ("ppo", "sac"))}
    result = train(algorithm, tmp_path, env, **settings)
    assert [record.return_mean for record in result.evaluations] == [7, 7]
    obs = env().reset()[0]
    np.testing.assert_equal(tl.load_policy(tmp_path).predict(obs), result.policy.predict(obs))
    if algorithm in OFF_POLICY:
        steps = tl.import_dataset(tmp_path / "checkpoint.h5").transitions()
        assert steps.obs["t"].dtype == np.float32
        assert (steps.obs["rest"][0] + 1 == steps.obs["t"][:, 0]).all()
        assert (steps.info["cost"] == steps.obs_next["t"][:, 0] / 2).all()


@pytest.mark.parametrize("algorithm", ["dqn", "ppo", "a2c"])
@pytest.mark.parametrize(("where", "backend"), [("info", "fused"), ("obs", "fused"), ("info", "torch")])
def test_five_thousand_actions_of_which_three_are_legal(algorithm, where, backend, tmp_path):
    env = partial(Masked, where=where, start=-7)  # raises on an illegal action
    train(algorithm, tmp_path, env, total_steps=120, backend=backend, replay=True)
    result = tl.resume(tmp_path, env=env, total_steps=140)
    assert [record.return_mean for record in result.evaluations] == [5, 5, 5]
    last = rows(tmp_path / "progress.csv")[-1]
    if algorithm == "dqn":
        assert 0 < float(last["loss"]) < np.inf
    else:
        assert 0 < float(last["entropy"]) <= np.log(3) + 1e-5


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_vector_env_in_each_autoreset_mode(mode):
    def vector():
        return SyncVectorEnv([partial(Counter, 3)] * 2, autoreset_mode=mode)

    settings = {"num_envs": 1, "max_episode_steps": None, "total_steps": 101}
    result, trainer = run_and_keep("dqn", env=vector(), test_env=vector(), **settings)
    steps = trainer.collector.buffer.transitions()
    assert (len(steps), result.best.return_mean) == (101, 3)
    assert (steps.obs_next == steps.obs + 1).all()
    with pytest.warns(UserWarning, match="nothing is evaluated; give test_env"):
        result = train("ppo", env=vector(), eval_on_training=False, **settings)
    assert (result.env_steps, result.evaluations) == (101, ())
    assert train("ppo", env=vector(), **settings).best.return_mean == 3
    with pytest.raises(tl.UsageError, match="must be a multiple of 2"):
        train("ppo", env=vector(), eval_every=None, step_per_collect=21, **settings)
    with pytest.raises(tl.UsageError, match="test_env must be separate"):
        train("ppo", env=(both := vector()), test_env=both, **settings)


def test_a_list_of_envs_overrides_the_presets_number():
    env = [partial(Counter, 1), partial(Counter, 10)]
    assert tl.train("ppo", env, total_steps=20, progress=False).evaluations == (tl.EvalRecord(20, 5.5, 4.5),)


def test_a_spec_is_as_good_as_its_id():
    assert train("ppo", env=gym.spec("CartPole-v1")).evaluations == train("ppo").evaluations


def test_far_off_observations_give_the_same_actions_after_loading(tmp_path):
    def env():
        space = spaces.Box(900, 1100, (3,))
        return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda obs: obs + 1000, space)

    policy, obs = train("ppo", tmp_path, env).policy, np.array([1000, 1001, 999], np.float32)
    assert policy.obs_moments.count == 400  # no evaluation step is among them
    assert policy.obs_moments.mean == pytest.approx([1000] * 3, abs=5)
    assert tl.load_policy(tmp_path).predict(obs) == policy.predict(obs)


def test_without_a_run_directory_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert train("sac").run_dir is None
    rehearse("sac", "Pendulum-v1", buffer_size=10)
    assert not os.listdir()


def test_given_settings_beat_the_preset_which_beats_the_defaults(tmp_path):
    assert resolve(tl.SACPolicy, "Hopper-v4", {}).settings["alpha"] == 0.2
    assert resolve(tl.SACPolicy, "Pendulum-v1", {}).settings["alpha"] == "auto"
    tl.train(
        "SAC", "Pendulum-v1", total_steps=1e1, alpha=0.5, eval_every=None, run_dir=tmp_path, progress=False
    )
    record = json.loads((tmp_path / "settings.json").read_text())
    assert (record["train"]["settings"]["alpha"], record["total_steps"]) == (0.5, 10)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("sca", {}, "did you mean 'sac'"),
        ("ppo", {"env": "Cartpole-v1"}, "did you mean 'CartPole-v1'"),
        ("ppo", {"gama": 0.9}, "did you mean 'gamma'"),
        ("ppo", {"double": True}, "a setting of dqn, qrdqn, rainbow, not of PPOPolicy"),
        ("sac", {}, "SAC needs a bounded Box action space, not Discrete"),
        ("ppo", {"total_steps": 0}, "total_steps must be"),
        ("ppo", {"seed": -1}, "seed must be"),
        ("ppo", {"buffer_size": 10}, "does not fit a buffer of size 10"),
        ("ppo", {"hidden_sizes": (10**7, 10**7)}, "hidden_sizes.* more than this machine's"),
        ("ppo", {"num_envs": 10**12}, "num_envs.* more than this machine's"),
        ("dqn", {"buffer_size": 10**13}, "more than this machine's"),
        ("dqn", {"priority_alpha": 2}, "priority_alpha must be"),
        ("dqn", {"eval_episodes": 0}, "eval_episodes must be"),
        ("dqn", {"test_env": "Pendulum-v1"}, "test_envs have the observation_space"),
        ("dqn", {"warm_start": 5}, "warm_start must be a buffer or the path"),
        ("dqn", {"warm_start": __file__}, "not an HDF5 file"),
        ("ppo", {"warm_start": "data.h5"}, "on-policy, so it cannot learn from a warm_start"),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_bad_input_is_refused_in_one_line_before_anything_is_written(algorithm, settings, message, tmp_path):
    with pytest.raises(tl.UsageError, match=message) as caught:
        tl.train(algorithm, **{"env": "CartPole-v1", "run_dir": tmp_path / "run"} | settings)
    assert "\n" not in str(caught.value)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("num_envs", [1, 5])
def test_a_warm_start_with_any_number_of_envs(num_envs):
    source = run_and_keep("sac", total_steps=60)[1].collector.buffer
    result, trainer = run_and_keep("td3", warm_start=source, num_envs=num_envs, total_steps=20, start_steps=0)
    stored = trainer.collector.buffer.transitions()
    assert (result.env_steps, result.updates, len(stored), len(source)) == (20, 6, 80, 60)
    assert set(source.transitions().rew) < set(stored.rew)
    with pytest.raises(tl.UsageError, match="the stored steps have the shapes"):
        train("dqn", warm_start=source)


def test_a_warm_start_from_a_foreign_file_that_is_too_large(tmp_path):
    with h5py.File(tmp_path / "d4rl.hdf5", "w") as file:
        file["observations"] = file["next_observations"] = np.zeros((200, 3))
        file["actions"], file["rewards"] = np.zeros((200, 1)), np.arange(200.0)
        file["terminals"] = np.arange(200) % 10 == 9
    with pytest.warns(UserWarning, match="buffer_size=150 keeps only the newest of the 200 steps"):
        trainer = run_and_keep("sac", warm_start=tmp_path / "d4rl.hdf5", total_steps=1)[1]
    assert sorted(trainer.collector.buffer.transitions().rew)[1:] == list(range(50, 200))
