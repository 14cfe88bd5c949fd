"""The hooks of callbacks and loggers, recorded values, snapshots, and a result's plot."""

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import tianshou_like as tl
from tests.experiments import user_code
from tests.training.helpers import at_step, compose, rows, train, weights
from tests.training.test_logging import Notebook, scalars, tables
from tests.training.test_trainer import TEN, RolloutSpy, Spy, scripted


class Diary(tl.Callback):
    def __init__(self):
        self.events = []

    def on_start(self, trainer):
        self.events.append(("start", trainer.env_steps))

    def on_collect(self, trainer, result):
        self.events.append(("collect", result.n_step, trainer.updates))

    def on_rollout(self, trainer, batch):
        self.events.append(("rollout", batch.obs[:, 0].tolist(), trainer.updates))
        batch.rew += 1

    def before_evaluation(self, trainer):
        self.events.append(("before", len(trainer.evaluations)))

    def on_evaluation(self, trainer, record):
        self.events.append(("evaluation", record.env_step))
        trainer.record("half", record.return_mean / 2)

    def __call__(self, trainer):
        self.events.append(("call", trainer.updates))

    def on_end(self, trainer):
        self.events.append(("end", len(trainer.evaluations)))
        trainer.record("final", 1)


def test_the_order_of_the_hooks(tmp_path):
    diary = Diary()
    settings = {"step_per_collect": 3, "eval_every": 3, "log_every": 1, "run_dir": tmp_path}
    result = compose(TEN, RolloutSpy, test_env=TEN, callbacks=[diary], **settings).run(5)
    assert diary.events == [
        ("start", 0),
        *(("collect", 3, 0), ("rollout", [0, 1, 2], 0), ("before", 0), ("evaluation", 3), ("call", 1)),
        *(("collect", 2, 1), ("rollout", [3, 4], 1), ("call", 2)),
        *(("before", 1), ("evaluation", 5), ("end", 2)),
    ]
    assert [batch.rew.tolist() for batch in result.policy.batches] == [[2, 2, 2], [2, 2]]
    assert [row["half"] for row in rows(tmp_path / "eval.csv")] == ["5.0", "5.0"]
    assert [row["final"] for row in rows(tmp_path / "progress.csv")] == ["", "1.0"]


def test_a_function_or_an_object_that_is_no_callback_has_no_hooks():
    class Own:
        def __call__(self, trainer):
            calls.append(trainer.env_steps)

        def on_start(self):
            raise AssertionError

    calls, logger = [], Notebook()
    look = [Own(), lambda trainer: calls.append(len(logger.calls))]
    compose(TEN, Spy, callbacks=look, loggers=[logger], log_every=2).run(2)
    assert calls == [1, 1, 2, 1]  # a row waits for what the callbacks of its step record


@pytest.mark.parametrize(("step_per_collect", "means"), [(1, [2.5, 6.5]), (4, [4, 8])])
def test_a_recorded_value_reaches_every_log_in_the_row_of_its_step(step_per_collect, means, tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    notebook = Notebook()
    callbacks = [lambda trainer: trainer.record("My/step", torch.tensor([trainer.env_steps]))]
    settings = {
        "log_every": 4,
        "step_per_collect": step_per_collect,
        "tensorboard": True,
        "run_dir": tmp_path,
    }
    compose(TEN, Spy, callbacks=callbacks, loggers=[notebook], **settings).run(8)
    wanted = list(zip((4, 8), means))
    logged = [(step, row["train/My/step"]) for step, row in notebook.calls[1:-1] if "train/My/step" in row]
    assert tables(tmp_path)["train/My/step"] == logged == wanted
    assert scalars(EventAccumulator(str(tmp_path))) == tables(tmp_path)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("=1+1", 1, "a name of letters"),
        ("a\nb", 1, "a name of letters"),
        ("Return_Mean", 1, "already have a column"),
        ("clock", 1, "already have a column"),
        ("x", "1", "one number for 'x'"),
        ("x", np.zeros(2), "one number for 'x'"),
    ],
)
def test_what_no_log_can_hold_is_refused(name, value, message):
    with pytest.raises(tl.UsageError, match=message):
        compose(TEN, Spy, callbacks=[lambda trainer: trainer.record(name, value)]).run(2)


def test_a_logger_receives_the_settings_and_the_directory(tmp_path):
    class Keeper(tl.Logger):
        def set_run(self, settings, run_dir):
            self.settings, self.run_dir = settings, run_dir

    keeper = Keeper()
    train("dqn", tmp_path, total_steps=4, loggers=[keeper], seed=3)
    wanted = {"algorithm": "dqn", "env": "CartPole-v1", "seed": 3, "total_steps": 4, "hidden_sizes": [8]}
    assert ({name: keeper.settings[name] for name in wanted}, keeper.run_dir) == (wanted, tmp_path)
    compose(TEN, loggers=[keeper]).run(4)
    assert (keeper.settings["batch_size"], keeper.settings["gamma"], keeper.run_dir) == (8, 0.99, None)


@pytest.mark.filterwarnings("ignore:this run goes on without")
def test_snapshots_hold_the_policy_of_their_step_and_a_resume_undoes_the_later_ones(tmp_path):
    seen = {}
    callbacks = [lambda trainer: seen.update({trainer.env_steps: weights(trainer.policy)})]
    with pytest.raises(ZeroDivisionError):
        train("dqn", tmp_path, snapshot_every=50, callbacks=[*callbacks, at_step(180, lambda _: 1 / 0)])
    assert (tmp_path / "snapshot_000000152.h5").exists()
    assert list(tl.resume(tmp_path, total_steps=120).snapshots) == [52, 100]
    snapshots = tl.resume(tmp_path, total_steps=160).snapshots
    assert {step: weights(tl.load_policy(path)) for step, path in snapshots.items()} == {
        step: seen[step] for step in (52, 100, 152)
    }


def test_a_result_plots_its_curve():
    result = compose(TEN, Spy, **scripted(3, 9), eval_every=2).run(4)
    ax = result.plot(Figure().subplots(), label="mine")
    assert ax.lines[0].get_xydata().tolist() == [[2, 3], [4, 9]]
    assert [text.get_text() for text in ax.get_legend().texts] == ["mine"]
    with pytest.raises(tl.UsageError, match="no evaluations to plot"):
        compose(TEN, Spy).run(2).plot()


def test_a_trainer_takes_import_paths(tmp_path):
    plugged = {"callbacks": [f"{user_code.__name__}:Tally"], "loggers": [f"{user_code.__name__}:StepsToFile"]}
    compose(TEN, Spy, run_dir=tmp_path, **plugged).run(3)
    assert (rows(tmp_path / "progress.csv")[0]["calls"], (tmp_path / "steps.txt").read_text()) == (
        "2.0",
        "3 ",
    )


class Curious(tl.Callback):
    """Trains a network of its own."""

    def __init__(self):
        self.net = torch.nn.Linear(2, 1)
        self.optimizer = torch.optim.Adam(self.net.parameters())
        self.others = (
            torch.tensor(1.5, dtype=torch.bfloat16),
            torch.zeros(0, 3),
            torch.tensor([[True, False]]).T,
        )

    def __call__(self, trainer):
        self.net(torch.ones(2)).backward()
        self.optimizer.step()

    def get_state(self):
        return {"net": self.net.state_dict(), "optimizer": self.optimizer.state_dict(), "others": self.others}

    def set_state(self, state):
        self.net.load_state_dict(state["net"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.others = state["others"]


@pytest.mark.filterwarnings("ignore:this run goes on without")
def test_a_state_of_tensors_is_saved_and_a_resume_asks_for_its_callback(tmp_path):
    first, second = Curious(), Curious()
    second.others = None
    train("dqn", tmp_path, total_steps=8, callbacks=[first])
    with pytest.raises(tl.UsageError, match=r"saved the state of Curious.*callbacks=None"):
        tl.resume(tmp_path, total_steps=16)
    tl.resume(tmp_path, callbacks=[second])
    for get in (
        lambda c: c.net.state_dict(),
        lambda c: c.optimizer.state_dict()["state"],
        lambda c: c.others,
    ):
        torch.testing.assert_close(get(second), get(first), rtol=0, atol=0)
    assert tl.resume(tmp_path, total_steps=16, callbacks=None).env_steps == 16
    assert tl.resume(tmp_path, total_steps=24).env_steps == 24


@pytest.mark.parametrize("from_step", [0, 8])
def test_a_state_that_cannot_be_saved_costs_no_work(from_step, tmp_path):
    class Hoarder(tl.Callback):
        steps = 0

        def __call__(self, trainer):
            self.steps = trainer.env_steps

        def get_state(self):
            return {"seen": [object()] if self.steps >= from_step else []}

    hoarder = Hoarder()
    with pytest.raises(tl.UsageError, match=r"Hoarder\.get_state: cannot save a object"):
        train("dqn", tmp_path, total_steps=16, callbacks=[hoarder])
    assert (tl.load_policy(tmp_path).env_steps if from_step else hoarder.steps) == 2 * from_step


def test_a_callback_that_would_never_be_called_is_refused():
    class OnRollout(tl.Callback):
        def on_rollout(self, trainer, batch):
            raise AssertionError

    class Mended(OnRollout):
        def __call__(self, trainer):
            trainer.stop()

    with pytest.raises(tl.UsageError, match=r"OnRollout has only on_rollout.*define __call__"):
        train("dqn", callbacks=[OnRollout()])
    assert train("dqn", callbacks=[Mended()]).env_steps == 4
