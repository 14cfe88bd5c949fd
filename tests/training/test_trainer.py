"""The loop's counts, logs, evaluations and refusals, on a Trainer composed by hand."""

import json
import signal
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import tianshou_like as tl
from tests.toy_envs import Counter
from tests.training.helpers import at_step, compose, rows, steps_in, weights

TEN = partial(Counter, 10)


class Spy(tl.Policy):
    """Takes action 0, keeps its batches, and reports the env step as its metric."""

    def __init__(self, observation_space, action_space, **settings):
        super().__init__(observation_space, action_space, **settings)
        self.batches = []

    def act(self, obs, *, state=None, mask=None, rng=None):
        return tl.Action(np.zeros(len(obs), np.int64))

    def update(self, batch, **options):
        self.batches.append(batch)
        return tl.Update({"clock": self.env_steps})


class RolloutSpy(Spy):
    on_policy = True


def scripted(*lengths):
    """Test envs whose k-th evaluation, of two episodes, has the return `lengths[k]`."""

    class Scripted(Counter):
        evaluations = 0

        def reset(self, *, seed=None, options=None):
            if seed is not None:
                self.length, self.evaluations = lengths[self.evaluations], self.evaluations + 1
            return super().reset(seed=seed)

    return {"test_env": Scripted, "eval_episodes": 2}


def test_a_quarter_update_a_step_with_evaluation_counted_apart(tmp_path):
    trainer = compose(TEN, num_envs=4, test_env=TEN, update_per_step=0.25, eval_every=300, run_dir=tmp_path)
    result = trainer.run(1000)
    assert (result.env_steps, result.updates, len(trainer.collector.buffer)) == (1000, 250, 1000)
    assert result.policy.optimizers["Q"].steps == 250
    (row,) = rows(tmp_path / "progress.csv")
    wanted = {"env_step": 1000, "updates": 250, "episodes": 100, "return_mean": 10, "length_mean": 10}
    assert {name: float(row[name]) for name in wanted} == wanted
    assert result.evaluations == tuple(tl.EvalRecord(step, 10, 0) for step in (300, 600, 900, 1000))
    assert (tmp_path / "eval.csv").read_text().startswith("env_step,return_mean,return_std\n300,10.0,0.0\n")


@pytest.mark.parametrize(
    ("rate", "step_per_collect", "start_steps", "updates"),
    [
        (0.1, 1, 0, 100),
        (1 / 3, 7, 0, 333),
        (2.5, 3, 0, 2500),
        (0.7, 9, 101, 629),
        (1, 4, 5000, 0),
        (0, 4, 0, 0),
    ],
)
def test_fractions_of_updates_carry_over(rate, step_per_collect, start_steps, updates):
    settings = {"update_per_step": rate, "step_per_collect": step_per_collect, "start_steps": start_steps}
    trainer = compose(TEN, Spy, num_envs=4, **settings)
    trainer.run(411)
    result = trainer.run(1000)
    assert (result.env_steps, result.updates, len(result.policy.batches)) == (1000, updates, updates)


def test_exactly_the_first_steps_are_random():
    trainer = compose(TEN, Spy, step_per_collect=8, start_steps=50)
    trainer.run(100)
    act = trainer.collector.buffer.transitions().act
    assert (set(act[:50]), set(act[50:])) == ({0, 1}, {0})


def test_only_the_last_rollout_is_shortened_and_each_is_used_once():
    result = compose(Counter, RolloutSpy, step_per_collect=32).run(70)
    seen = [batch.obs[:, 0].tolist() for batch in result.policy.batches]
    assert seen == [list(range(32)), list(range(32, 64)), list(range(64, 70))]


def test_ppo_counts_gradient_steps():
    result = compose(TEN, tl.PPOPolicy, num_envs=3, step_per_collect=65, batch_size=64, repeat=3).run(140)
    assert result.updates == 3 * (2 + 2 + 1)


def test_what_is_due_happens_at_the_next_boundary_and_logs_the_true_step(tmp_path):
    settings = {"step_per_collect": 32, "eval_every": 50, "log_every": 60, "run_dir": tmp_path}
    compose(partial(Counter, 100), RolloutSpy, test_env=TEN, **settings).run(200)
    assert steps_in(tmp_path / "eval.csv") == [64, 128, 160, 200]
    logged = [(row["env_step"], row["clock"], row["return_mean"]) for row in rows(tmp_path / "progress.csv")]
    assert logged == [
        ("64", "48.0", ""),
        ("128", "112.0", "100.0"),
        ("192", "176.0", ""),
        ("200", "200.0", "100.0"),
    ]


def test_schedules_follow_env_steps_and_may_outlast_the_run(tmp_path):
    policy = {"lr": tl.Schedule(0.01, 0, 400), "epsilon": tl.Schedule(1, 0, 100)}
    trainer = compose(TEN, policy=policy, log_every=100, run_dir=tmp_path)
    trainer.run(200)
    assert [float(row["lr"]) for row in rows(tmp_path / "progress.csv")] == pytest.approx([0.0075, 0.005])
    assert trainer.metrics["epsilon"] == 0


def test_best_and_last_policy(tmp_path):
    seen = {}
    callbacks = [lambda trainer: seen.update({trainer.env_steps: weights(trainer.policy)})]
    result = compose(TEN, **scripted(3, 9, 4), eval_every=20, callbacks=callbacks, run_dir=tmp_path).run(60)
    assert (result.best, result.run_dir) == (tl.EvalRecord(40, 9, 0), tmp_path)
    assert weights(tl.load_policy(tmp_path / "best_policy.h5")) == seen[40] != seen[60]
    assert weights(tl.load_policy(tmp_path)) == seen[60]
    record = json.loads((tmp_path / "settings.json").read_text())
    assert record["settings"]["trainer"]["update_per_step"] == 0.25
    assert record["versions"]["torch"].startswith(torch.__version__.split("+")[0])


def test_a_target_return_ends_the_run_for_good():
    trainer = compose(TEN, **scripted(3, 8, 9), eval_every=20, target_return=8)
    assert trainer.run(1000).env_steps == 40
    with pytest.warns(UserWarning, match="reached its target_return at step 40"):
        assert trainer.run(2000).env_steps == 40


def test_a_callback_stops_the_run_and_a_later_call_goes_on():
    trainer = compose(TEN, callbacks=[at_step(10, tl.Trainer.stop)])
    assert [trainer.run(100).env_steps, trainer.run(100).env_steps] == [12, 100]
    with pytest.raises(tl.UsageError, match="already at 100; got 50"):
        trainer.run(50)


def test_the_bar_shows_steps_speed_and_returns(capsys):
    compose(TEN, test_env=partial(Counter, 7), progress=True).run(100)
    out, err = capsys.readouterr()
    last = err.split("\r")[-1]
    assert out == ""
    assert all(text in last for text in ("100/100", "step/s", "eval=7.0", "return=10.0"))


def test_a_run_leaves_the_process_as_it_was(tmp_path):
    def snapshot():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()  # noqa: NPY002
        return torch.get_num_threads(), handlers, generators

    before, during = snapshot(), []
    callbacks = [lambda trainer: during.append((torch.get_num_threads(), torch.rand(1).item()))]
    compose(TEN, threads=before[0] + 1, callbacks=callbacks, run_dir=tmp_path).run(4)
    assert (snapshot(), during[0][0]) == (before, before[0] + 1)


@pytest.mark.parametrize(("beta", "wanted"), [(None, [0.55, 0.7, 0.85, 1]), (0.3, [0.3] * 4)])
def test_beta_anneals_to_one_over_the_run(beta, wanted):
    trainer = compose(TEN, buffer={"prioritized": True}, priority_beta=beta)
    buffer, betas = trainer.collector.buffer, []
    sample = buffer.sample
    buffer.sample = lambda rows, **options: betas.append(options["beta"]) or sample(rows, **options)
    trainer.run(16)
    assert betas == pytest.approx(wanted)


def test_priorities_need_a_policy_that_gives_them():
    with pytest.raises(tl.UsageError, match="Spy returns no priorities"):
        compose(TEN, Spy, buffer={"prioritized": True}).run(10)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"step_per_collect": 0}, "step_per_collect must be a whole number of at least 1"),
        ({"update_per_step": -1}, "update_per_step must be a finite number at least 0"),
        ({"batch_size": 2.5}, "batch_size must be"),
        ({"repeat": 2}, "repeat does not apply to DQNPolicy"),
        ({"priority_beta": 0.5}, "needs a prioritised buffer"),
        ({"target_return": 1}, "target_return needs evaluations"),
        ({"callbacks": print}, "callbacks must be a list"),
        ({"resume": "no"}, "resume must be True or False"),
        ({"resume": True, "run_dir": None}, "needs the run_dir"),
        ({"run_dir": ""}, "run_dir must be the path of a directory"),
        ({"run_dir": __file__}, "is a file"),
        ({"test_env": partial(Counter, action_space=Box(-1, 1))}, "test_envs have the action_space Box"),
        ({"cls": tl.PPOPolicy, "step_per_collect": 2049}, "does not fit a buffer of size 2048"),
        ({"cls": tl.PPOPolicy, "start_steps": 5}, "start_steps does not apply to PPOPolicy"),
        ({"cls": tl.A2CPolicy, "buffer": {"prioritized": True}}, "no use for a prioritised buffer"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(settings, message, tmp_path):
    with pytest.raises(tl.UsageError, match=message):
        compose(TEN, **{"run_dir": tmp_path / "run"} | settings)
    assert not list(tmp_path.iterdir())


def test_parts_that_do_not_belong_together_are_refused():
    one, other = compose(TEN), compose(TEN)
    for parts, test_envs, message in [
        ((one.collector, one.policy), None, "policy must be a Policy"),
        ((one.policy, one.collector.envs), None, "collector must be a Collector"),
        ((one.policy, other.collector), None, "acts with another policy"),
        ((one.policy, one.collector), one.collector.envs, "must be separate"),
        ((one.policy, one.collector), "CartPole-v1", "must come from make_envs"),
    ]:
        with pytest.raises(tl.UsageError, match=message):
            tl.Trainer(*parts, test_envs=test_envs)
