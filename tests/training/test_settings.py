"""Assigning a trainer's settings and parts, and the policy's clock under a trainer."""

from functools import partial

import pytest

import tianshou_like as tl
from tests.toy_envs import Counter
from tests.training.helpers import at_step, compose, rows, steps_in
from tests.training.test_trainer import TEN, RolloutSpy, Spy
from tianshou_like.core.settings import settings_of


def assign(step, **values):
    return at_step(step, lambda trainer: [setattr(trainer, name, value) for name, value in values.items()])


def test_assigned_settings_take_effect_from_the_next_collect(tmp_path):
    callbacks = [assign(4, batch_size=5, update_per_step=0.5, step_per_collect=2, log_every=6, eval_every=5)]
    trainer = compose(TEN, Spy, test_env=TEN, callbacks=callbacks, run_dir=tmp_path)
    trainer.batch_size = 3
    result = trainer.run(14)
    assert [len(batch) for batch in result.policy.batches] == [3] * 4 + [5] * 5
    assert (steps_in(tmp_path / "progress.csv"), steps_in(tmp_path / "eval.csv")) == (
        [6, 12, 14],
        [6, 10, 14],
    )
    trainer.batch_size = None
    assert trainer.batch_size == 256
    trainer.batch_size = 7
    assert (len(trainer.run(16).policy.batches[-1]), trainer.batch_size) == (7, 7)


def test_assigned_parts_take_effect():
    trainer = compose(TEN, Spy, eval_every=2)
    other = tl.Collector(trainer.policy, tl.make_envs(TEN), tl.CachedReplayBuffer(100))
    first = trainer.collector
    trainer.callbacks = [assign(3, collector=other, test_envs=tl.make_envs(partial(Counter, 7)))]
    assert trainer.run(5).evaluations == (tl.EvalRecord(4, 7, 0), tl.EvalRecord(5, 7, 0))
    assert (len(first.buffer), len(other.buffer)) == (3, 2)
    trainer.policy = compose(TEN, Spy).policy
    with pytest.raises(tl.UsageError, match="acts with another policy"):
        trainer.run(6)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("batch_size", 0, "batch_size must be"),
        ("step_per_collect", None, "step_per_collect must be"),
        ("repeat", 2, "repeat does not apply"),
        ("snapshot_every", 5, "snapshot_every needs a run_dir"),
        ("run_dir", "elsewhere", "run_dir cannot change"),
        ("tensorboard", True, "tensorboard cannot be changed"),
        ("threads", 2, "threads cannot change during"),
        ("total_steps", 99, "total_steps cannot change during"),
        ("loggers", [], "loggers cannot change during"),
        ("test_envs", "CartPole-v1", "must come from make_envs"),
    ],
)
def test_any_other_assignment_is_refused_by_name(name, value, message):
    trainer = compose(TEN, Spy, callbacks=[assign(2, **{name: value})])
    before = settings_of(trainer)
    with pytest.raises(tl.UsageError, match=message):
        trainer.run(10)
    assert (settings_of(trainer), trainer.run(10).updates) == (before, 10)


@pytest.mark.parametrize("name", ["batch_size", "repeat"])
def test_an_update_that_takes_no_minibatch_settings(name, tmp_path):
    class Whole(RolloutSpy):
        def update(self, batch):
            return super().update(batch)

    with pytest.raises(tl.UsageError, match=f"^{name} cannot be used with Whole"):
        tl.train(Whole, TEN, run_dir=tmp_path / "run", **{name: 2})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("start_steps", "random"), [(None, False), (1000, True)])
def test_a_loaded_policys_schedules_go_on_under_a_new_trainer(start_steps, random, tmp_path):
    first = compose(TEN, policy={"epsilon": tl.Schedule(1, 0, 20), "lr": tl.Schedule(1e-3, 0, 2000)})
    first.run(40).policy.save(tmp_path / "p.h5")
    policy = tl.load_policy(tmp_path / "p.h5")
    collector = tl.Collector(policy, tl.make_envs(TEN, seed=0), tl.CachedReplayBuffer(2000))
    wanted = [policy.predict([t % 10]) for t in range(1000)]
    trainer = tl.Trainer(policy, collector, start_steps=start_steps, run_dir=tmp_path / "run", progress=False)
    result = trainer.run(1004)
    assert (result.env_steps, policy.env_steps, trainer.metrics["epsilon"]) == (1004, 1044, 0)
    assert float(rows(tmp_path / "run" / "progress.csv")[0]["lr"]) == pytest.approx(0.48e-3)
    assert (collector.buffer.transitions().act[:1000].tolist() != wanted) == random


def test_a_callback_may_move_the_clock():
    rewind = at_step(2, lambda trainer: trainer.policy.set_clock(100))
    trainer = compose(TEN, Spy, callbacks=[rewind])
    assert (trainer.run(5).env_steps, trainer.metrics["clock"]) == (5, 103)
