"""`train` with hindsight, and with a buffer or a sampler of the user's own."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import tianshou_like as tl
from tests.experiments.goal_code import Bonus, Counting, Line
from tianshou_like.cli import main
from tianshou_like.policy import ALGORITHMS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CODE = "tests.experiments.goal_code"
SMALL = {
    "preset": "plain",
    "total_steps": 40,
    "start_steps": 20,
    "batch_size": 8,
    "hidden_sizes": [8],
    "backend": "torch",
    "eval_every": None,
    "progress": False,
}
OFFLINE = SMALL | {"total_steps": None, "start_steps": None, "total_updates": 10}


def dataset(continuous=False):
    return train("sac" if continuous else "dqn", env_kwargs={"continuous": continuous}, start_steps=40)


def train(algorithm="dqn", env=Line, callbacks=(), **settings):
    """The run's buffer."""
    seen = []
    tl.train(algorithm, env, callbacks=[*callbacks, seen.append], **SMALL | settings)
    return seen[0].collector.buffer


def assert_relabelled(buffer, *, prize=1.0, count=80):
    batch = buffer.sample(100)
    achieved, desired = (
        batch.obs_next[key].reshape(100, -1)[:, -1] for key in ("achieved_goal", "desired_goal")
    )
    assert (desired != 50).sum() == count
    assert batch.terminated.tolist() == (achieved == desired).tolist()
    assert batch.rew.tolist() == (prize * batch.terminated).tolist()
    assert batch.terminated.any() == bool(count)


@pytest.mark.parametrize("algorithm", [name for name, cls in ALGORITHMS.items() if not cls.on_policy])
def test_every_replay_algorithm_learns_from_new_goals(algorithm, monkeypatch):
    cls, batches = ALGORITHMS[algorithm], []
    update = cls.update
    monkeypatch.setattr(cls, "update", lambda self, batch: batches.append(batch) or update(self, batch))
    try:
        cls(Line.observation_space, Line().action_space, hidden_sizes=[8], backend="torch")
        continuous = False
    except tl.UsageError:
        continuous = True
    settings = {"hindsight": True, "env_kwargs": {"continuous": continuous}}
    if getattr(cls, "offline_only", False):
        tl.train(algorithm, Line, dataset=dataset(continuous), **settings | OFFLINE)
    else:
        assert_relabelled(train(algorithm, **settings))
    assert any(batch.rew.any() for batch in batches)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_envs": 3, "workers": 2, "asynchronous": True},
        {"env": [Line, Line], "workers": 1},
        {"frame_stack": 2, "n_step": 3, "prioritized": True, "buffer_size": 16, "hindsight": "episode"},
    ],
)
def test_hindsight_asks_an_env_built_like_the_runs(settings):
    assert_relabelled(train(**{"hindsight": True, "env_kwargs": {"prize": 3.0}} | settings), prize=3)


@pytest.mark.parametrize("vector", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_hindsight_asks_an_env_like_a_vector_envs_first(vector):
    envs = vector([Line, Line])
    envs.set_attr("prize", 3.0)
    assert_relabelled(train(env=envs, hindsight=True), prize=3)
    with pytest.raises(tl.UsageError, match="cannot follow a ClipReward"):
        train(env=gym.wrappers.vector.ClipReward(vector([Line]), 0, 1), hindsight=True)


def test_sampling_leaves_the_training_env_alone_and_each_env_closes_its_own_handle():
    class Restless(Line):
        opened, closed = [], []

        def __init__(self):
            super().__init__()
            self.goal, self.handle = np.float32([50]), len(self.opened)
            self.opened.append(self.handle)

        def compute_terminated(self, *args):
            self.goal += 1
            return super().compute_terminated(*args)

        def observe(self):
            return super().observe() | {"desired_goal": self.goal.copy()}

        def close(self):
            self.closed.append(self.handle)

    assert set(train(env=Restless, hindsight=True).transitions().obs["desired_goal"][:, 0]) == {50}
    assert sorted(Restless.closed) == Restless.opened


@pytest.mark.parametrize("radius", [0.5, 1.5, -1.0])
def test_an_env_that_ends_by_its_reward_is_asked_before_any_step_has_arrived(radius):
    class Parking(gym.Wrapper):
        def __init__(self):
            self.line = Line()  # hidden, as it has a compute_terminated
            super().__init__(NoRewards())
            self.env.render_mode = "human"  # which a wrapper shows, and cannot set

        def compute_reward(self, achieved_goal, desired_goal, info):
            return -abs(achieved_goal - desired_goal)[..., 0]

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return self.line.reset(seed=seed)

        def step(self, action):
            obs, _, _, truncated, info = self.line.step(action)
            reward = self.compute_reward(obs["achieved_goal"], obs["desired_goal"], info)
            return obs, reward, reward > -radius, truncated, info

    batch = train(env=Parking, hindsight=True).sample(100)
    assert {0, -1, -2} <= set(batch.rew)
    assert batch.terminated.tolist() == (batch.rew > -radius).tolist()


class Tenfold(gym.Wrapper):
    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, 10 * reward, *rest


class Fined(gym.Wrapper):
    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward - 10 * action, *rest


def in_halves(env):
    return gym.wrappers.TransformObservation(env, lambda obs: {k: x / 2 for k, x in obs.items()}, None)


def test_a_reward_wrapper_applies_to_new_goals_and_a_fine_stays():
    tripled = partial(gym.wrappers.TransformReward, func=lambda reward: 3 * float(reward))
    batch = train(hindsight=True, wrappers=[tripled, Fined]).sample(100)
    assert batch.terminated.any()
    assert batch.rew.tolist() == (3 * batch.terminated - 10 * batch.act).tolist()


@pytest.mark.parametrize(("wrapper", "what"), [(Tenfold, "reward"), (in_halves, "achieved_goal")])
def test_a_wrapper_that_hindsight_cannot_follow_is_refused_before_training(wrapper, what):
    with pytest.raises(tl.UsageError, match=f"changes the {what}.*compute_reward of its own"):
        train(hindsight=True, wrappers=[wrapper], callbacks=[pytest.fail])


def test_a_wrappers_compute_reward_comes_before_the_envs():
    class Mended(Tenfold):
        def compute_reward(self, *args):
            return 10 * self.env.compute_reward(*args)

    assert_relabelled(train(hindsight=True, wrappers=[Mended]), prize=10)


def curriculum(trainer):
    if trainer.env_steps == 24:
        trainer.collector.envs.set_attr("prize", 3.0)
    if trainer.env_steps in (28, 36):
        trainer.collector.envs.call("double_prize")


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_rewards_follow_a_curriculum(workers, replay):
    assert_relabelled(train(hindsight=True, workers=workers, replay=replay, callbacks=[curriculum]), prize=12)


@pytest.mark.parametrize(
    "settings",
    [
        {"hindsight": True, "n_step": 2, "prioritized": True, "priority_beta": 0.5, "workers": 1},
        {"sampler": {"path": f"{CODE}:Counting", "kwargs": {"unit": 0.5}}, "buffer": Bonus},
        {"sampler": Counting, "buffer": {"path": f"{CODE}:Bonus", "kwargs": {"bonus": -7.0}}},
    ],
)
def test_a_resumed_run_has_the_weights_of_an_unbroken_one(settings, tmp_path):
    settings = SMALL | {"replay": True, "num_envs": 2, "buffer_size": 20, "cache_size": 3} | settings
    whole = tl.train("dqn", Line, **settings | {"total_steps": 60}).policy
    tl.train("dqn", Line, run_dir=tmp_path, **settings)
    resumed = tl.resume(tmp_path, total_steps=60).policy
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("settings", [{"hindsight": True, "frame_stack": 2}, {"sampler": Counting}])
def test_a_run_on_a_dataset_samples_as_asked_and_resumes_exactly(settings, tmp_path):
    path, run_dir = tmp_path / "data.h5", tmp_path / "run"
    dataset().save_hdf5(path)
    settings = OFFLINE | settings | {"dataset": path}
    whole = tl.train("dqn", Line, **settings).policy
    tl.train("dqn", Line, run_dir=run_dir, **settings | {"total_updates": 4})
    resumed = tl.resume(run_dir, total_updates=10).policy
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    plain = tl.train("dqn", Line, **settings | {"hindsight": None, "sampler": None}).policy
    assert not all(map(torch.equal, plain.parameters(), whole.parameters()))


def test_a_dataset_is_standardised_by_goals_like_those_that_are_learned_from():
    data = dataset()
    settings = OFFLINE | {"hindsight": True, "hindsight_share": 1.0, "normalize_obs": True}
    policy = tl.train("dqn", Line, dataset=data, **settings).policy
    assert policy.obs_moments.mean[1] == pytest.approx(data.transitions().obs_next["achieved_goal"].mean())
    assert data.sampler is None


def test_a_dataset_needs_an_env_for_hindsight_and_takes_no_other_buffer():
    with pytest.raises(tl.UsageError, match="hindsight needs an env"):
        tl.train("dqn", None, dataset=dataset(), hindsight=True, **OFFLINE)
    with pytest.raises(tl.UsageError, match="buffer does not apply"):
        tl.train("dqn", Line, dataset=dataset(), buffer=Bonus, **OFFLINE)


def test_objects_are_used_as_they_are_and_resume_asks_for_them(tmp_path):
    buffer, sampler = Bonus(30, bonus=2.0), Counting()
    tl.train("dqn", Line, buffer=buffer, sampler=sampler, replay=True, run_dir=tmp_path, **SMALL)
    assert sampler.calls == 5
    assert set(buffer.sample(4).rew) == {2 + 6}
    with pytest.raises(tl.UsageError, match="pass buffer= and sampler="):
        tl.resume(tmp_path, total_steps=60)
    buffer = Bonus(30, bonus=2.0)
    tl.resume(tmp_path, total_steps=60, buffer=buffer, sampler=Counting())
    assert set(buffer.sample(4).rew) == {2 + 11}


def test_a_buffers_class_gets_the_runs_settings_and_its_warm_start():
    buffer = train(buffer=f"{CODE}:Bonus", buffer_size=500, prioritized=True, warm_start=train())
    assert (type(buffer), buffer.size, buffer.prioritized, len(buffer)) == (Bonus, 500, True, 80)


def test_a_later_run_does_not_inherit_hindsight():
    buffer = train(buffer=tl.CachedReplayBuffer(200), hindsight=True)
    assert_relabelled(train(warm_start=buffer), count=0)
    assert_relabelled(train(buffer=buffer, hindsight=True, hindsight_share=0.5), count=50)
    assert_relabelled(train(buffer=buffer), count=0)


def test_the_command_line_takes_hindsight(tmp_path):
    flags = "--hindsight final --total-steps 30 --start-steps 20 --eval-every none --backend torch"
    assert main(["train", "dqn", f"{CODE}:Line", *flags.split(), "--run-dir", str(tmp_path), "--replay"]) == 0
    seen = []
    tl.resume(tmp_path, total_steps=40, callbacks=[seen.append], progress=False)
    assert seen[0].collector.buffer.sampler.strategy == "final"


class NoRewards(gym.Env):
    observation_space, action_space = Line.observation_space, Line().action_space


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hindsight": True, "env": "CartPole-v1"}, "Dict observations with 'achieved_goal'"),
        ({"hindsight": True, "env": NoRewards}, "compute_reward.*NoRewards lacks"),
        ({"hindsight": True, "algorithm": "ppo", "start_steps": None}, "hindsight does not apply to PPO"),
        ({"hindsight": "last"}, "one of future, final, episode"),
        ({"hindsight_share": 0.5}, "needs hindsight=True"),
        ({"hindsight": True, "sampler": Counting}, "only one of the two"),
        (
            {"hindsight": True, "buffer": tl.CachedReplayBuffer(9, sampler=Counting())},
            "already has a Counting",
        ),
        ({"sampler": "recent"}, r"sampler must be a tl\.Sampler"),
        ({"sampler": f"{CODE}:Line"}, r"should build a tl\.Sampler, but gave"),
        ({"buffer": Counting}, "cannot be called with the keywords"),
        ({"buffer": {"path": f"{CODE}:Bonus", "kwargs": {"size": 5}}}, "give the setting buffer_size"),
        ({"buffer": tl.CachedReplayBuffer(9), "prioritized": True}, "prioritized=True does not apply"),
        (
            {"buffer": tl.CachedReplayBuffer(9), "warm_start": tl.CachedReplayBuffer(9)},
            "leave warm_start out",
        ),
        (
            {
                "buffer": tl.CachedReplayBuffer(4096, sampler=Counting()),
                "algorithm": "ppo",
                "start_steps": None,
            },
            "no use for a sampler",
        ),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(tl.UsageError, match=message):
        train(**settings)


def test_the_default_buffer_holds_a_warm_start_of_any_size(monkeypatch):
    monkeypatch.setattr("tianshou_like.experiments.buffers._SIZE", 50)
    assert len(train(warm_start=train(buffer_size=100, total_steps=90))) == 90 + 40
