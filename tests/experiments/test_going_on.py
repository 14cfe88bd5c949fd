"""Going on from a run: fine-tuning, and resuming with new values."""

import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

import tianshou_like as tl
from tests.training.helpers import assert_same_run, at_step, compose, contents, rows, steps_in, train, weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:this run goes on without")
EVEN = {"eval_every": 100, "log_every": 100}  # so that an extended run has no extra row


def record_of(run):
    return json.loads((run / "settings.json").read_text())


def crash_at(step):
    return at_step(step, lambda trainer: 1 / 0)


class Peek(tl.Callback):
    def on_start(self, trainer):
        self.state = trainer.policy.get_state()
        self.collect, self.random = trainer.collector.collect, []
        trainer.collector.collect = self.watch

    def watch(self, n_step, random):
        self.random.append(random)
        return self.collect(n_step=n_step, random=random)


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_init_from_takes_weights_and_normalisers_and_nothing_else(algorithm, tmp_path):
    source = train(algorithm, tmp_path / "source", total_steps=100).policy
    peek = Peek()
    settings = {"hidden_sizes": (8,), "total_steps": 20, "lr": 0.25e-3, "eval_every": None, "progress": False}
    env = "CartPole-v1" if algorithm == "ppo" else "Pendulum-v1"
    run = tmp_path / "run"
    result = tl.train(
        algorithm, env, init_from=tmp_path / "source", run_dir=run, callbacks=[peek], **settings
    )
    np.testing.assert_equal(peek.state["weights"], source.get_state()["weights"])
    assert {optimizer["steps"] for optimizer in peek.state["optimizers"].values()} == {0}
    assert (peek.state["env_steps"], result.policy.env_steps, result.policy.lr) == (0, 20, 0.25e-3)
    assert (any(peek.random), result.updates) == (False, 10 if algorithm == "ppo" else 20)
    (tmp_path / "source" / "policy.h5").unlink()
    assert weights(tl.resume(run).policy) == weights(result.policy)


def test_a_fine_tuning_run_without_a_checkpoint_starts_from_its_source_again(tmp_path):
    source = train("dqn", tmp_path / "source", total_steps=100).run_dir
    train("dqn", tmp_path / "whole", init_from=source, total_steps=120)
    with pytest.raises(ZeroDivisionError):
        train("dqn", tmp_path / "run", init_from=source, total_steps=120, callbacks=[crash_at(60)])
    tl.resume(tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_new_values_act_as_if_assigned_there_and_outlive_a_crash(tmp_path):
    changes = {"lr": 0.02, "epsilon": 0.5, "batch_size": 5, "update_per_step": 0.75, "eval_every": 50}

    def assign(trainer):
        for name, value in changes.items():
            setattr(trainer.policy if name in ("lr", "epsilon") else trainer, name, value)

    whole, run = tmp_path / "whole", tmp_path / "run"
    settings = EVEN | {"update_per_step": 1 / 7}
    train("dqn", whole, callbacks=[at_step(200, assign)], **settings)
    train("dqn", run, total_steps=200, **settings)
    with pytest.raises(ZeroDivisionError):
        tl.resume(run, total_steps=400, workers=2, callbacks=[crash_at(260)], **changes)
    result = tl.resume(run)
    assert (result.updates, steps_in(run / "eval.csv")) == (22 + 150, [100, 200, 252, 300, 352, 400])
    assert weights(result.policy) == weights(tl.load_policy(whole))

    record = record_of(run)
    [change] = record["changes"]
    assert (change["env_step"], change["to"], change["from"]["batch_size"]) == (
        200,
        changes | {"workers": 2},
        8,
    )
    assert record["train"]["settings"]["lr"] == record["settings"]["policy"]["lr"] == 0.02
    tl.resume(run, **changes)
    assert record_of(run) == record


def test_what_a_callback_assigned_outlives_a_resume_unless_that_gives_a_new_value(tmp_path):
    def assign(trainer):
        trainer.batch_size = 3
        trainer.policy.lr = 0.5e-3

    train("dqn", tmp_path, total_steps=60, callbacks=[at_step(50, assign)])
    seen = []
    look = [lambda trainer: seen.append((trainer.batch_size, trainer.policy.lr))]
    tl.resume(tmp_path, total_steps=64, callbacks=look)
    tl.resume(tmp_path, total_steps=68, callbacks=look, lr=0.25e-3)
    tl.resume(tmp_path, total_steps=72, callbacks=look, batch_size=8)
    tl.resume(tmp_path, total_steps=76, callbacks=look)
    assert seen == [(3, 0.5e-3), (3, 0.25e-3), (8, 0.25e-3), (8, 0.25e-3)]


def test_a_spent_rate_is_refused_before_any_step_and_a_new_one_moves_the_weights(tmp_path):
    with pytest.warns(UserWarning, match="lr is 0 from env step 30 on, so 10 of the next 40 steps"):
        first = train("ppo", tmp_path, total_steps=40, lr=tl.Schedule(1e-3, 0, 30), normalize_obs=False)
    before = weights(first.policy)
    with pytest.raises(tl.UsageError, match="lr reached 0 at env step 30"):
        tl.resume(tmp_path, total_steps=120)
    assert record_of(tmp_path)["total_steps"] == 40
    result = tl.resume(tmp_path, total_steps=120, lr=tl.Schedule(1e-3, 0, 140))
    assert weights(result.policy)["actor.layers.0.bias"] != before["actor.layers.0.bias"]
    assert float(rows(tmp_path / "progress.csv")[-1]["lr"]) == pytest.approx(1e-3 / 7)


def test_evaluation_and_logging_are_switched_on_later(tmp_path):
    env = "tests.training.test_logging:Game"
    settings = {"env_kwargs": {"length": 3}, "eval_every": None, "replay": True}
    train("dqn", tmp_path, env, total_steps=20, **settings)
    result = tl.resume(tmp_path, total_steps=40, eval_every=10, log_info=["cost:sum"], snapshot_every=20)
    assert result.evaluations == tuple(tl.EvalRecord(step, 3, 0, {"cost:sum": 6}) for step in (32, 40))
    assert (rows(tmp_path / "progress.csv")[-1]["info/cost:sum"], list(result.snapshots)) == ("6.0", [40])
    assert tl.resume(tmp_path, total_steps=44, test_env_kwargs={"length": 4}).best.return_mean == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_sizes": (9,), "num_envs": 2}, "hidden_sizes and num_envs cannot change.*init_from"),
        ({"seed": 1}, "seed cannot change"),
        ({"encoder": "torch.nn:Identity"}, "encoder cannot change"),
        ({"cache_size": 7}, "cache_size cannot change"),
        ({"preset": "mujoco"}, "preset cannot change"),
        ({"wrappers": ["gymnasium.wrappers:FlattenObservation"]}, "wrappers cannot change"),
        ({"lr": -1}, "lr must be"),
        ({"eval_evry": 5}, "did you mean 'eval_every'"),
        ({"lr": 0.1, "total_steps": 4}, "already at 8"),
    ],
)
def test_a_change_that_is_refused_leaves_the_run_as_it_is(changes, message, tmp_path):
    train("dqn", tmp_path, total_steps=8)
    before = contents(tmp_path)
    with pytest.raises(tl.UsageError, match=message):
        tl.resume(tmp_path, **changes)
    assert contents(tmp_path) == before
    assert tl.resume(tmp_path, hidden_sizes=(8,), seed=0, preset="classic").env_steps == 8


def test_a_trainer_composed_by_hand_takes_the_changes_that_it_is_told_of(tmp_path):
    def script(total_steps, lr, **settings):
        return compose("CartPole-v1", run_dir=tmp_path, resume=True, policy={"lr": lr}, **settings).run(
            total_steps
        )

    script(8, 0.5e-3)
    assert script(16, 0.25e-3, may_change=["lr"]).policy.lr == script(24, 0.25e-3).policy.lr == 0.25e-3
    assert record_of(tmp_path)["changes"] == [{"env_step": 8, "from": {"lr": 0.5e-3}, "to": {"lr": 0.25e-3}}]
    with pytest.raises(tl.UsageError, match="hidden_sizes cannot change"):
        script(32, 0.25e-3, may_change=["hidden_sizes"])


class Rescaled(tl.DQNPolicy):
    scale: float = tl.setting(2.0, "Newer than the runs below.", fixed=True, formerly=1.0)


def test_a_setting_that_is_newer_than_a_run_has_its_former_value(tmp_path):
    tl.train(Rescaled, "CartPole-v1", total_steps=4, scale=1.0, eval_every=None, run_dir=tmp_path)
    record = json.loads((tmp_path / "settings.json").read_text())
    del record["settings"]["policy"]["scale"], record["train"]["settings"]["scale"]
    record["train"]["chosen"].remove("scale")
    (tmp_path / "settings.json").write_text(json.dumps(record))
    assert tl.resume(tmp_path, total_steps=8, trust=True).policy.scale == 1
    assert tl.resume(tmp_path, total_steps=12, scale=1.0).policy.scale == 1
    with pytest.raises(tl.UsageError, match="scale cannot change"):
        tl.resume(tmp_path, total_steps=16, scale=2.0)


def test_a_loaded_policy_whose_rate_is_spent_needs_a_new_one(tmp_path):
    train("dqn", tmp_path, total_steps=60, lr=tl.Schedule(1e-3, 0, 60))
    policy = tl.load_policy(tmp_path)
    before = weights(policy)
    collector = tl.Collector(policy, tl.make_envs("CartPole-v1", seed=0), tl.CachedReplayBuffer(100))
    trainer = tl.Trainer(policy, collector, start_steps=8, progress=False)
    with pytest.raises(tl.UsageError, match=r"lr reached 0 at env step 60.*assign policy\.lr"):
        trainer.run(40)
    policy.lr = 1e-3
    trainer.run(40)
    assert weights(policy)["q_net.layers.0.bias"] != before["q_net.layers.0.bias"]


def test_the_best_policy_starts_afresh_on_another_test_env(tmp_path):
    settings = {"env_kwargs": {"length": 9}, "replay": True, "eval_every": 20, "total_steps": 40}
    train("dqn", tmp_path, "tests.toy_envs:Counter", **settings)
    with pytest.raises(ZeroDivisionError):  # a kill before the next checkpoint must not undo it
        tl.resume(tmp_path, total_steps=80, test_env_kwargs={"length": 2}, callbacks=[crash_at(64)])
    result = tl.resume(tmp_path)
    assert [record.return_mean for record in result.evaluations] == [9, 9, 2, 2]
    assert (result.best.env_step, result.best.return_mean) == (80, 2)
    assert tl.load_policy(tmp_path / "best_policy.h5").env_steps == 80
    assert tl.load_policy(tmp_path / "best_policy_until_000000040.h5").env_steps == 40
    assert tl.resume(tmp_path, total_steps=100).best.env_step == 100
    assert len(list(tmp_path.glob("best_policy_until*"))) == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_offline_run_goes_on_though_its_data_are_now_read_in_another_key_order(tmp_path):
    def dataset(keys):
        space = Dict([(key, Box(-9, 9, (1,))) for key in keys])
        buffer = tl.CachedReplayBuffer(8, observation_space=space, action_space=Box(-1, 1, (1,)))
        values = np.arange(8, dtype=np.float32)[:, None]
        obs = {"a": values, "b": -values / 2}
        ends = {"terminated": np.ones(8, bool), "truncated": np.zeros(8, bool)}
        buffer.add(tl.Batch(obs=obs, act=values / 8, rew=values[:, 0], obs_next=obs, **ends))
        return buffer

    small = {"hidden_sizes": (4,), "batch_size": 4, "progress": False}
    whole = tl.train("bc", dataset=dataset("ab"), total_updates=6, **small)
    tl.train("bc", dataset=dataset("ab"), total_updates=3, run_dir=tmp_path, **small)
    assert weights(tl.resume(tmp_path, dataset=dataset("ba"), total_updates=6).policy) == weights(
        whole.policy
    )
