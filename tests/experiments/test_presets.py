"""Which preset a run gets, its schedules, and the envs that it evaluates on."""

import ast
import dataclasses
import json
import os
import re
from functools import partial

import gymnasium as gym
import pytest

import tianshou_like as tl
from tests.experiments.user_code import Scaled, five
from tests.toy_envs import Counter
from tests.training.helpers import at_step, train
from tests.training.test_trainer import Spy
from tianshou_like.experiments import presets
from tianshou_like.experiments.runs import announcing, rehearse
from tianshou_like.experiments.settings import defaults

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def resolve(cls, env, given):
    return presets.resolve(cls, env, given).settings


@pytest.mark.parametrize(
    ("cls", "env", "total_steps", "horizon"),
    [
        (tl.PPOPolicy, "Hopper-v5", 10**6, 3 * 10**6),
        (tl.PPOPolicy, "Hopper-v5", 1e7, 10**7),
        (tl.A2CPolicy, "Hopper-v5", 10**7, 10**7),
        (tl.PPOPolicy, "ALE/Pong-v5", 4 * 10**7, 4 * 10**7),
        (tl.DQNPolicy, "CartPole-v1", 10**6, 10**6),
        (tl.DiscreteSACPolicy, "CartPole-v1", 10**6, 50_000),  # it ends above 0
    ],
)
def test_a_presets_rate_lasts_as_long_as_the_budget(cls, env, total_steps, horizon):
    assert resolve(cls, env, {"total_steps": total_steps})["lr"]["horizon"] == horizon
    own = tl.Schedule(1e-3, 0, 50)
    assert resolve(cls, env, {"total_steps": total_steps, "lr": own})["lr"] == own


def test_a_presets_rate_stretches_when_a_run_is_extended_and_so_does_one_that_ends_with_the_run(
    tmp_path, monkeypatch
):
    preset = {"classic": {"a2c": {"lr": {"start": 0.5, "end": 0, "horizon": 30}, "step_per_collect": 10}}}
    monkeypatch.setattr("tianshou_like.experiments.presets._presets", lambda: preset)
    tl.train("a2c", "CartPole-v1", total_steps=20, eval_every=None, run_dir=tmp_path, progress=False)
    assert [tl.resume(tmp_path, total_steps=n).policy.lr.horizon for n in (30, 50, 60)] == [30, 50, 60]
    tl.resume(tmp_path, total_steps=70, lr=tl.Schedule(0.5, 0, 70))
    assert tl.resume(tmp_path, total_steps=80).policy.lr == tl.Schedule(0.5, 0, 80)
    tl.resume(tmp_path, total_steps=90, lr=tl.Schedule(0.5, 0, 100))
    with pytest.warns(UserWarning, match="lr is 0 from env step 100 on, so 10 of the next 20 steps"):
        tl.resume(tmp_path, total_steps=110)


def test_a_preset_is_chosen_by_name():
    assert resolve(tl.SACPolicy, five, {"preset": "mujoco"})["start_steps"] == 10_000
    assert resolve(tl.SACPolicy, "Hopper-v5", {"wrappers": [Scaled]})["start_steps"] == 10_000
    assert resolve(tl.PPOPolicy, five, {"preset": "atari"})["frame_stack"] == 4
    plain = {"preset": "plain", "recurrent": "gru"}
    assert resolve(tl.PPOPolicy, "Hopper-v5", plain) == defaults(tl.PPOPolicy) | plain
    with pytest.raises(tl.UsageError, match="did you mean 'mujoco'"):
        resolve(tl.SACPolicy, five, {"preset": "mujocco"})


def test_a_policy_with_a_setting_that_train_also_has_is_refused():
    class Own(Spy):
        def __init__(self, observation_space, action_space, *, preset="a", **settings):
            super().__init__(observation_space, action_space, **settings)

    with pytest.raises(tl.UsageError, match="Own has a setting 'preset', which is also one of train"):
        tl.train(Own, five)


def recorded(run, algorithm, env, **settings):
    """What a short run records of its preset and its settings."""
    tl.train(algorithm, env, total_steps=4, eval_every=None, progress=False, run_dir=run, **settings)
    recipe = json.loads((run / "settings.json").read_text())["train"]
    return recipe["settings"] | {"preset": recipe["preset"]}


def test_a_factory_gets_the_preset_of_the_env_that_it_builds(tmp_path):
    def robot():
        return Scaled(gym.make("InvertedPendulum-v5"))

    by_id = recorded(tmp_path / "id", "a2c", "InvertedPendulum-v5")
    assert by_id["preset"] == "mujoco"
    assert recorded(tmp_path / "factory", "a2c", robot, replay=by_id["replay"]) == by_id
    assert recorded(tmp_path / "workers", "a2c", robot, num_envs=1, workers=1)["preset"] == "mujoco"
    assert recorded(tmp_path / "vector", "a2c", gym.vector.SyncVectorEnv([robot]))["preset"] == "mujoco"
    assert recorded(tmp_path / "asked", "a2c", robot, preset="classic")["preset"] == "classic"


def test_a_factory_of_a_game_gets_the_atari_preset_as_far_as_it_fits(tmp_path):
    def stacked():
        game = gym.make("ale_py:ALE/Pong-v5", obs_type="grayscale")
        return gym.wrappers.FrameStackObservation(game, 4)

    found = recorded(tmp_path / "frames", "dqn", stacked, num_envs=1, buffer_size=8)
    assert (found["preset"], found["reward_clip"], found["frame_stack"]) == ("atari", 1, 1)
    ram = partial(gym.make, "ale_py:ALE/Pong-v5", obs_type="ram")
    assert recorded(tmp_path / "ram", "a2c", ram, num_envs=1)["preset"] == "classic"


def test_a_subclass_keeps_its_own_defaults_under_an_inherited_preset(tmp_path):
    class Own(tl.SACPolicy):
        alpha = 0.05
        defaults = dataclasses.replace(tl.SACPolicy.defaults, start_steps=7)

        def __init__(self, observation_space, action_space, *, lr=3e-4, **settings):
            super().__init__(observation_space, action_space, lr=lr, **settings)

    found = recorded(tmp_path / "own", Own, "Pendulum-v1", preset="mujoco")
    assert (found["lr"], found["alpha"], found["start_steps"]) == (3e-4, 0.05, 7)
    found = recorded(tmp_path / "given", Own, "Pendulum-v1", lr=1e-2)
    assert (found["lr"], found["batch_size"]) == (1e-2, resolve(tl.SACPolicy, five, {})["batch_size"])


@pytest.mark.parametrize(
    ("name", "env"), [("c51", "CartPole-v1"), ("REDQ", "Pendulum-v1"), ("droq", "Pendulum-v1")]
)
def test_a_published_variant_is_answered_with_settings_that_work(name, env):
    with pytest.raises(tl.UsageError, match="is the algorithm") as caught:
        rehearse(name, env)
    algorithm, listed = re.fullmatch(
        r".* algorithm (\w+) with these settings: (.*)", str(caught.value)
    ).groups()
    settings = {key: ast.literal_eval(value) for key, value in re.findall(r"(\w+)=([^,]+)", listed)}
    rehearse(algorithm, env, eval_every=None, **settings)


def test_another_algorithms_setting_is_answered_with_algorithms_that_take_it():
    with pytest.raises(tl.UsageError, match="'recurrent' is a setting of") as caught:
        rehearse("crossq", "Pendulum-v1", recurrent="lstm")
    for name in re.search(r"setting of (.*), not of", str(caught.value))[1].split(", "):
        rehearse(name, "Pendulum-v1", recurrent="lstm", eval_every=None)
    with pytest.raises(tl.UsageError, match="no algorithm takes this value of it on this env"):
        rehearse("sac", "Pendulum-v1", dueling=True)


@pytest.mark.parametrize("source", ["id", "object", "dataset"])
def test_the_algorithms_that_are_named_for_a_memory_serve_this_env_or_dataset(source):
    buffer = tl.CachedReplayBuffer(10)
    with tl.make_envs("CartPole-v1") as envs:
        tl.Collector(tl.DQNPolicy(envs.observation_space, envs.action_space), envs, buffer).collect(10)
    env = {"id": "CartPole-v1", "object": gym.make_vec("CartPole-v1", 2), "dataset": None}[source]
    given = {"recurrent": "gru", "burn_in": 3, "eval_every": None} | ({} if env else {"dataset": buffer})
    with pytest.raises(tl.UsageError, match="is a setting of") as caught:
        rehearse("ppo" if env else "bc", env, **given)
    names = re.search(r"setting of (.*), not of", str(caught.value))[1].split(", ")
    assert set(names) == {"discrete_sac", "dqn", "qrdqn", "rainbow"}
    for name in names:
        rehearse(name, env, **given)


def test_a_default_batch_holds_eight_windows_of_a_recurrent_policy():
    def batch_size(cls, **given):
        return resolve(cls, five, {"recurrent": "gru", **given})["batch_size"]

    assert batch_size(tl.DQNPolicy, preset="atari") == batch_size(tl.SACPolicy) == 8 * 32
    assert batch_size(tl.SACPolicy, seq_len=100) == 800
    assert batch_size(tl.SACPolicy, seq_len=2) == 128
    assert batch_size(tl.SACPolicy, batch_size=5) == 5
    assert batch_size(tl.PPOPolicy, seq_len=100) == 256


def test_train_begins_with_the_preset_and_the_backend(capsys):
    train("dqn", total_steps=4, progress=False)
    assert capsys.readouterr() == ("", "")
    train("dqn", total_steps=4, progress=True)
    assert capsys.readouterr().err.startswith("training dqn with preset classic, backend fused\n")
    with announcing():
        train("dqn", total_steps=4)
    assert capsys.readouterr() == ("", "training dqn with preset classic, backend fused\n")
    with announcing():
        policy = train("dqn", total_steps=4, preset="mujoco", backend="torch").policy
    line = "training dqn with preset plain (mujoco has no settings for dqn), backend torch"
    assert capsys.readouterr().err == f"{line} ({policy.backend_reason})\n"


def test_each_env_gets_its_own_keywords(tmp_path):
    def score(**settings):
        return train("dqn", env=five, env_kwargs={"length": 3}, total_steps=4, **settings).best.return_mean

    assert score() == score(test_env=five) == 3
    assert score(test_env=lambda: Counter(6)) == 6
    assert score(test_env_kwargs={"length": 7}, run_dir=tmp_path, replay=True) == 7
    assert tl.resume(tmp_path, total_steps=8).evaluations[-1].return_mean == 7
    other = partial(Counter, length=8)
    assert score(test_env=other, test_env_kwargs={}) == 8
    with pytest.warns(UserWarning, match="test_env is built without them; give test_env_kwargs"):
        assert score(test_env=other) == 8


def test_an_older_run_keeps_giving_its_keywords_to_its_test_env(tmp_path):
    settings = {"env_kwargs": {"length": 3}, "test_env": "tests.toy_envs:Counter", "replay": True}
    train("dqn", tmp_path, five, total_steps=4, test_env_kwargs={"length": 3}, **settings)
    record = json.loads((tmp_path / "settings.json").read_text())
    del record["train"]["chosen"], record["train"]["settings"]["test_env_kwargs"]
    (tmp_path / "settings.json").write_text(json.dumps(record))
    assert tl.resume(tmp_path, total_steps=8, trust=True).evaluations[-1].return_mean == 3


class OnePerProcess(Counter):
    processes = frozenset()

    def __init__(self):
        assert os.getpid() not in OnePerProcess.processes, "this process has a simulator already"
        OnePerProcess.processes |= {os.getpid()}
        super().__init__(5)


def test_a_simulator_that_allows_one_instance_a_process():
    kept = []
    settings = {"num_envs": 2, "workers": 2, "eval_num_envs": 2, "eval_episodes": 5, "total_steps": 60}
    result = train("dqn", env=OnePerProcess, callbacks=[at_step(0, kept.append)], **settings)
    assert (result.evaluations, kept[0].test_envs.num_envs) == ((tl.EvalRecord(60, 5, 0),), 2)
    assert not OnePerProcess.processes
    with pytest.raises(tl.UsageError, match="eval_num_envs is 1, but 2 envs were given"):
        train("dqn", env=five, test_env=[five, five], eval_num_envs=1)


def test_one_env_cannot_both_train_and_evaluate():
    env = Counter(5)
    with pytest.raises(tl.UsageError, match=r"same env|already"):
        train("dqn", env=lambda: env, num_envs=1, eval_episodes=1)
    assert train("dqn", env=lambda: env, num_envs=1, eval_every=None, total_steps=8).env_steps == 8
