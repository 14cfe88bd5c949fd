"""A run that is killed, stopped or extended ends as one that never was. The signals are real."""

import json
import os
import shutil
import signal
import warnings
from functools import partial

import gymnasium as gym
import pytest
import torch
from torch import nn

import tianshou_like as tl
from tests.toy_envs import Counter
from tests.training.helpers import (
    ALGORITHMS,
    assert_same_run,
    at_step,
    checkpoint_step,
    compose,
    contents,
    in_child,
    rewrite_state,
    signal_at,
    steps_in,
    train,
    weights,
)

KILLED = -signal.SIGKILL
pytestmark = pytest.mark.filterwarnings("error:the running episodes were cut")


@pytest.fixture
def whole(tmp_path):
    return tmp_path / "whole"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        *((algorithm, {"backend": "torch"}) for algorithm in ALGORITHMS),
        ("sac", {"env": "Hopper-v5", "max_episode_steps": None}),
        ("ppo", {"env": "Hopper-v5", "max_episode_steps": None}),
        ("ppo", {"workers": 2}),
        ("ddpg", {"noise": "ou"}),
        ("td3", {"noise": "ou", "prioritized": True, "n_step": 3, "cache_size": 5}),
        ("dqn", {"prioritized": True, "n_step": 3, "double": True, "dueling": True, "target_every": 7}),
        ("ppo", {"recurrent": "lstm", "recurrent_size": 4, "seq_len": 3}),
        ("a2c", {"recurrent": "gru", "recurrent_size": 4, "backend": "torch"}),
        ("dqn", {"recurrent": "lstm", "seq_len": 3, "burn_in": 2, "prioritized": True, "n_step": 2}),
        ("sac", {"recurrent": "gru", "seq_len": 3, "burn_in": 1, "buffer_size": 90}),
        ("td3", {"recurrent": "gru", "seq_len": 2, "burn_in": 0, "noise": "ou"}),
        ("ppo", {"env": "Taxi-v4"}),
        ("dqn", {"env": "Taxi-v4", "n_step": 2}),
        ("ppo", {"env": "tests.toy_envs:Bar", "frame_stack": 2, "replay": True}),
        ("dqn", {"env": "tests.toy_envs:Bar", "frame_stack": 3, "replay": True}),
        ("sac", {"start_steps": 250, "env_kwargs": {"g": 2.0}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
@pytest.mark.long
def test_killed_twice_and_resumed(algorithm, settings, whole, run):
    wanted = train(algorithm, whole, callbacks=[signal_at(1000)], **settings)  # the same code, but no kill
    assert in_child(lambda: train(algorithm, run, callbacks=[signal_at(190)], **settings)) == KILLED
    assert checkpoint_step(run) in (100, 104)
    assert steps_in(run / "eval.csv")[-1] >= 180  # rows from after the checkpoint, to be undone
    assert in_child(lambda: tl.resume(run, callbacks=[signal_at(370)])) == KILLED
    result = tl.resume(run, callbacks=[signal_at(1000)])
    assert (result.env_steps, result.updates, result.evaluations) == (400, wanted.updates, wanted.evaluations)
    assert_same_run(run, whole)
    assert (run / "settings.json").read_text() == (whole / "settings.json").read_text()


@pytest.mark.parametrize("step", [0, 150])
def test_killed_before_the_first_checkpoint(step, whole, run):
    train("sac", whole)
    assert in_child(lambda: train("sac", run, checkpoint_every=300, callbacks=[signal_at(step)])) == KILLED
    assert not (run / "checkpoint.h5").exists()
    tl.resume(run)
    assert_same_run(run, whole)


@pytest.mark.parametrize("name", ["checkpoint.h5", "policy.h5", "best_policy.h5", "progress.csv"])
def test_killed_in_a_save(name, whole, run):
    def arm(trainer):
        rename = os.replace
        os.replace = lambda a, b: os.kill(os.getpid(), signal.SIGKILL) if b.name == name else rename(a, b)

    settings = {"start_steps": 200, "env": partial(Counter, 7), "replay": True}  # every evaluation is a best
    train("dqn", whole, **settings)
    assert in_child(lambda: train("dqn", run, callbacks=[at_step(150, arm)], **settings)) == KILLED
    assert len(list(run.glob(f".{name}.*.tmp"))) == 1
    assert tl.load_policy(run).env_steps in (100, 200)
    with (run / "eval.csv").open("a") as file:
        file.write("1")  # half of a row
    tl.resume(run, env=settings["env"])
    assert_same_run(run, whole)


def noisy_net(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.ReLU(), nn.Linear(8, 2))


def test_a_custom_module_with_dropout(whole, run):
    train("dqn", whole, q_net=noisy_net(0))
    assert in_child(lambda: train("dqn", run, q_net=noisy_net(0), callbacks=[signal_at(250)])) == KILLED
    with pytest.raises(tl.UsageError, match=r"pass policy= to tl\.resume"):
        tl.resume(run)
    settings = json.loads((run / "settings.json").read_text())["settings"]["policy"]
    env = gym.make("CartPole-v1")
    shared = {name: settings[name] for name in ("hidden_sizes", "lr", "n_step", "target_every")}
    build = partial(tl.DQNPolicy, env.observation_space, env.action_space, q_net=noisy_net(1), **shared)
    with pytest.raises(tl.UsageError, match=r"began with the policy's gamma=0.99, and cannot go on with 0.5"):
        tl.resume(run, policy=build(gamma=0.5))
    tl.resume(run, policy=build())
    assert_same_run(run, whole)


@pytest.mark.parametrize("cls", [tl.DQNPolicy, tl.PPOPolicy])
def test_a_trainer_composed_by_hand(cls, whole, run):
    def script(run_dir, *callbacks):
        def halve(trainer):
            trainer.policy.lr /= 2 if trainer.env_steps == 60 else 1

        settings = {"step_per_collect": 20, "eval_every": 90, "checkpoint_every": 100, "resume": True}
        settings |= {"num_envs": 3, "test_env": "CartPole-v1", "callbacks": [halve, *callbacks]}
        return compose("CartPole-v1", cls, run_dir=run_dir, **settings).run(400)

    wanted = script(whole)
    assert in_child(lambda: script(run, signal_at(250))) == KILLED
    with pytest.raises(tl.UsageError, match=r"composed by hand.*Trainer\(..., resume=True\)"):
        tl.resume(run)
    assert script(run).policy.lr == wanted.policy.lr
    assert_same_run(run, whole)


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_finished_run_is_extended(algorithm, whole, run):
    settings = {"eval_every": 100, "log_every": 50, "checkpoint_every": None}
    train(algorithm, whole, **settings)
    train(algorithm, run, total_steps=200, **settings)
    before = contents(run)
    with pytest.raises(tl.UsageError, match="already at 200; got 100"):
        tl.resume(run, total_steps=100)
    assert contents(run) == before
    assert tl.resume(run).env_steps == 200
    assert in_child(lambda: tl.resume(run, total_steps=400, callbacks=[signal_at(350)])) == KILLED
    moved = run.rename(run.with_name("moved"))
    assert tl.resume(moved).env_steps == 400
    assert_same_run(moved, whole)


def test_a_warm_start_outlives_its_source(whole, run, tmp_path):
    class Costly(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"cost": 1.0}

    env, source = lambda: Costly(gym.make("Pendulum-v1")), tmp_path / "source"
    train("ddpg", source, env, total_steps=100, info_keys=["cost"])
    settings = {"warm_start": source / "checkpoint.h5", "num_envs": 2, "env": env, "replay": True}
    train("sac", whole, **settings)
    assert in_child(lambda: train("sac", run, callbacks=[signal_at(50)], **settings)) == KILLED
    shutil.rmtree(source)
    tl.resume(run, env=env)
    assert_same_run(run, whole)


def test_without_replay_the_episodes_are_cut_with_one_warning(run):
    env = partial(Counter, 1000)
    train("dqn", run, env, total_steps=30, num_envs=1, max_episode_steps=None, eval_every=None)
    with pytest.raises(tl.UsageError, match=r"pass env= to tl\.resume"):
        tl.resume(run)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        tl.resume(run, env=env, total_steps=50)
    assert [str(warning.message)[:29] for warning in said] == ["the running episodes were cut"]
    episodes = tl.import_dataset(run / "checkpoint.h5").episodes()
    assert [episode.obs[:, 0].tolist() for episode in episodes] == [list(range(30)), list(range(20))]


def test_an_asynchronous_run_resumes_with_exact_counts(run):
    settings = {"workers": 3, "asynchronous": True}
    assert in_child(lambda: train("sac", run, callbacks=[signal_at(250)], **settings)) == KILLED
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # an env may have been in its reset at the checkpoint
        result = tl.resume(run)
    assert (result.env_steps, result.updates) == (400, 108)
    assert steps_in(run / "eval.csv") == [92, 180, 272, 360, 400]


def shaped(shape, label):
    assert (shape, label) == ((2, [3]), {"$tuple": 1})
    return Counter(5)


def test_env_arguments_come_back_with_their_types(run):
    env_kwargs = {"shape": (2, [3]), "label": {"$tuple": 1}}
    train("dqn", run, "tests.experiments.test_resume:shaped", env_kwargs=env_kwargs, replay=True)
    assert tl.resume(run, total_steps=404).evaluations[-1] == tl.EvalRecord(404, 5, 0)


def test_a_changed_preset_does_not_reach_a_run(whole, run, monkeypatch):
    train("dqn", whole, eval_every=100, log_every=100)
    train("dqn", run, eval_every=100, log_every=100, total_steps=200)
    monkeypatch.setattr(
        "tianshou_like.experiments.presets._presets", lambda: {"classic": {"dqn": {"tau": 0.1}}}
    )
    tl.resume(run, total_steps=400)
    assert_same_run(run, whole)


def test_a_changed_default_does_not_reach_a_run_and_the_policy_is_built_once(whole, run):
    built = []

    def algorithm(default_gamma):
        class Own(tl.DQNPolicy):
            gamma: float = tl.setting(default_gamma)

            def __init__(self, observation_space, action_space, **settings):
                super().__init__(observation_space, action_space, double=False, **settings)
                self.lr *= 2
                built.append(self.gamma)

        return Own

    settings = {"preset": "plain", "hidden_sizes": (8,), "start_steps": 20, "progress": False}
    settings |= {"eval_every": 100, "log_every": 100, "eval_episodes": 1}
    tl.train(algorithm(0.5), "CartPole-v1", run_dir=whole, total_steps=200, **settings)
    tl.train(algorithm(0.5), "CartPole-v1", run_dir=run, total_steps=100, **settings)
    tl.resume(run, algorithm=algorithm(0.9), total_steps=200)
    assert built == [0.5] * 3
    assert weights(tl.resume(run, algorithm=algorithm(0.9)).policy) == weights(
        tl.resume(whole, algorithm=algorithm(0.5)).policy
    )


def edit_settings(run, change):
    record = json.loads((run / "settings.json").read_text())
    change(record)
    (run / "settings.json").write_text(json.dumps(record))


def flat(**values):
    return lambda run: edit_settings(run, lambda record: record["train"]["settings"].update(values))


def top(**values):
    return lambda run: edit_settings(run, lambda record: record.update(values))


def in_checkpoint(change):
    return lambda run: rewrite_state(run / "checkpoint.h5", change)


def swap_checkpoint(run):
    train("dqn", run.with_name("other"), total_steps=100, seed=1)
    shutil.copy(run.with_name("other") / "checkpoint.h5", run)


DAMAGE = {
    "holds no run": lambda run: (run / "settings.json").unlink(),
    "settings.json is damaged: Expecting": lambda run: os.truncate(run / "settings.json", 2),
    "settings.json is damaged: maximum recursion": lambda run: (run / "settings.json").write_text(
        "[" * 10**5
    ),
    "a foreign file": lambda run: (run / "settings.json").write_text("{}"),
    "newer run format 2": top(format_version=2),
    "'total_steps' is missing or of the wrong type": top(total_steps="many"),
    "lacks the policy's settings": top(settings={}),
    "'train' lacks its settings": top(train={}),
    "settings.json is damaged: 'train' lacks": top(train=[]),
    "hidden_sizes.* more than this machine's": flat(hidden_sizes=[10**7, 10**7]),
    "num_envs.* more than this machine's": flat(num_envs=10**12),
    "began with the policy's gamma=0.99": flat(gamma=0.5),
    "began with the run's max_episode_steps=23": flat(max_episode_steps=5),
    "began with the run's seed=1": swap_checkpoint,
    "checkpoint.h5 is missing": lambda run: (run / "checkpoint.h5").unlink(),
    "checkpoint.h5 is cut off": lambda run: os.truncate(run / "checkpoint.h5", 5000),
    "holds a policy, not a checkpoint": lambda run: shutil.copy(run / "policy.h5", run / "checkpoint.h5"),
    "checkpoint.h5 is damaged: it lacks 'rng'": in_checkpoint(lambda state: state["collector"].pop("rng")),
    "the trainer's env_steps is -5": in_checkpoint(lambda state: state["trainer"].update(env_steps=-5)),
    "the trainer's owed is 1000000": in_checkpoint(lambda state: state["trainer"].update(owed=10**6)),
    "mend or delete progress.csv": lambda run: (run / "progress.csv").write_text("env_step\nabc\n"),
}


@pytest.fixture(scope="module")
def sound_run(tmp_path_factory):
    return train("dqn", tmp_path_factory.mktemp("sound"), total_steps=100).run_dir


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_run_is_refused_and_left_as_it_is(message, sound_run, run):
    shutil.copytree(sound_run, run)
    DAMAGE[message](run)
    before = contents(run)
    with pytest.raises(tl.UsageError, match=message):
        tl.resume(run)
    assert contents(run) == before


def test_other_versions_are_pointed_out(run):
    train("ppo", run, total_steps=20)
    edit_settings(run, lambda record: record["versions"].update(numpy="0.1"))
    with pytest.warns(UserWarning, match="began with other versions.*'numpy': '0.1'"):
        assert tl.resume(run, total_steps=40).env_steps == 40
