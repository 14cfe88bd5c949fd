"""A stranger's run imports and calls nothing without trust, and no secret leaves a run directory."""

import json
import shutil
import stat

import gymnasium as gym
import pytest

import tianshou_like as tl
from tests.toy_envs import Counter
from tests.training.helpers import at_step, compose, train
from tianshou_like.cli import main
from tianshou_like.core import hdf5

pytestmark = pytest.mark.filterwarnings("ignore:this run goes on without")
CALLS = []
SPY = f"{__name__}:spy"
KEY = "hunter2"


def spy(*args, **kwargs):
    CALLS.append(args)
    return gym.make("CartPole-v1")


class Own(tl.DQNPolicy):
    pass


class Remote(Counter):
    def __init__(self, api_key=None, url=None):
        assert (api_key, url) == (KEY, f"sim://me:{KEY}@host")
        super().__init__(5)


@pytest.fixture(autouse=True)
def _fresh(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CALLS.clear()


@pytest.fixture
def become_stranger(tmp_path, monkeypatch):
    return lambda: monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "stranger"))


def edit(run, change):
    record = json.loads((run / "settings.json").read_text())
    change(record)
    (run / "settings.json").write_text(json.dumps(record))


@pytest.mark.parametrize(
    "command",
    [
        "eval run",
        "eval run/policy.h5",
        "eval run --video film.mp4",
        "resume run",
        "collect run out.h5 --steps 5",
        "buffer export run out-v0",
    ],
)
def test_an_edited_run_calls_nothing(command, tmp_path, capsys):
    train("dqn", "run", total_steps=8)
    edit(tmp_path / "run", lambda record: record["train"].update(env=SPY))
    assert main(command.split()) == 2
    assert f"'{SPY}'. If you trust its author, pass trust=True or --trust" in capsys.readouterr().err
    assert (CALLS, [path.name for path in tmp_path.iterdir()]) == ([], ["run"])


@pytest.mark.parametrize(
    "settings",
    [
        {"wrappers": [SPY]},
        {"callbacks": SPY},
        {"loggers": [{"path": SPY, "kwargs": {}}]},
        {"test_env": f"{__name__}:CartPole-v1"},
        {"test_env": ["envpool:make"]},
        {"sampler": SPY},
        {"buffer": SPY},
        {"q_net": SPY},
        {"activation": SPY},
        {"env_kwargs": {"xml_file": "/etc/robot.xml"}},
        {"test_env_kwargs": {"env_id": SPY}},
    ],
    ids=str,
)
def test_every_setting_that_names_code_needs_trust(settings, tmp_path):
    def change(record):
        record["train"]["settings"] |= settings
        record["settings"]["policy"] |= dict.fromkeys(settings)  # as if the policy's constructor chose them

    train("dqn", "run", total_steps=8)
    edit(tmp_path / "run", change)
    with pytest.raises(tl.UsageError, match="trust=True"):
        tl.resume("run", total_steps=16)
    assert CALLS == []


def test_an_own_run_needs_no_trust_and_a_strangers_needs_it_once(become_stranger):
    train(Own, "made", SPY, total_steps=8, replay=True)
    shutil.move("made", "run")
    assert tl.resume("run", total_steps=16).env_steps == 16
    assert main(["eval", "run"]) == 0
    become_stranger()
    assert main(["export", "run", "model.onnx"]) == 2
    assert tl.train(Own, "CartPole-v1", total_steps=4, hidden_sizes=(8,), init_from="run").env_steps == 4
    assert main(["eval", "run", "--trust"]) == 0
    assert tl.resume("run", total_steps=24).env_steps == 24
    assert main(["eval", "run"]) == 0


def test_a_strangers_run_of_built_in_parts_needs_no_trust(become_stranger):
    train("dqn", "run", "FrozenLake-v1", total_steps=8, env_kwargs={"map_name": "4x4"}, log_info=["prob:sum"])
    become_stranger()
    assert main(["eval", "run"]) == 0
    tl.resume("run", total_steps=16, callbacks=["tianshou_like:Callback"])
    assert tl.resume("run", total_steps=24).env_steps == 24


def test_going_on_with_an_env_of_ones_own_does_not_sign_the_strangers(become_stranger):
    train("dqn", "run", SPY, total_steps=8, replay=True)
    become_stranger()
    CALLS.clear()
    assert main(["eval", "run", "--env", "CartPole-v1"]) == 0
    tl.resume("run", total_steps=16, env="CartPole-v1")
    assert (main(["eval", "run"]), CALLS) == (2, [])


def test_a_strangers_checkpoint_calls_no_method_of_the_env(become_stranger):
    train("dqn", "run", total_steps=8, callbacks=[at_step(0, lambda t: t.collector.envs.call("__str__"))])
    become_stranger()
    with pytest.raises(tl.UsageError, match=r"'env\.__str__'"):
        tl.resume("run", total_steps=16)
    assert tl.resume("run", total_steps=16, trust=True).env_steps == 16


def test_a_checkpoint_cannot_bring_in_callbacks():
    compose("CartPole-v1", run_dir="run").run(8)
    with hdf5.open_file("run/checkpoint.h5", "checkpoint", 1) as old:
        saved = hdf5.read_state(old)
        saved["began_with"]["trainer"]["callbacks"], saved["plan"]["callbacks"] = [], [SPY]
        with hdf5.create_file("edited.h5", "checkpoint", 1) as new:
            hdf5.write_state(new, saved)
            old.copy("buffer", new)
    shutil.move("edited.h5", "run/checkpoint.h5")
    assert compose("CartPole-v1", run_dir="run", resume=True).run(16).env_steps == 16
    assert CALLS == []


def test_a_run_composed_by_hand_is_evaluated_with_its_class(become_stranger, capsys):
    compose("CartPole-v1", Own, run_dir="run").run(8)
    flags = ["--env", "CartPole-v1", "--episodes", "1"]
    assert main(["eval", "run", *flags]) == 0
    become_stranger()
    assert main(["eval", "run", *flags]) == 2
    shutil.copy("run/policy.h5", "alone.h5")
    assert main(["eval", "alone.h5", *flags]) == 2
    assert capsys.readouterr().err.endswith("give --algorithm module:Class\n")
    assert main(["eval", "alone.h5", *flags, "--algorithm", f"{__name__}:Own"]) == 0


def test_no_secret_leaves_the_run_directory(tmp_path, capsys, monkeypatch):
    class Keeper(tl.Logger):
        def set_run(self, settings, run_dir):
            print(settings)

        def log(self, env_step, values):
            pass

    monkeypatch.setitem(
        gym.registry, "Remote-v0", gym.envs.registration.EnvSpec("Remote-v0", f"{__name__}:Remote")
    )
    kwargs = {"api_key": KEY, "url": f"sim://me:{KEY}@host"}
    train("dqn", "run", "Remote-v0", total_steps=8, env_kwargs=kwargs, loggers=[Keeper()])
    tl.resume("run", total_steps=16, loggers=[Keeper()])
    assert main(["eval", "run", "--json"]) == 0
    assert main(["eval", "run", "--env", "CartPole-v1", "--env-kwargs", json.dumps(kwargs)]) == 2
    assert main(["settings", "dqn", "Remote-v0", "--env-kwargs", json.dumps(kwargs)]) == 0
    assert main(["collect", "run", "data.h5", "--steps", "5"]) == 0
    assert main(["buffer", "export", "run", "remote-v0"]) == 0
    with pytest.raises(tl.UsageError) as caught:
        train("dqn", env_kwargs=kwargs)
    shown = "".join(capsys.readouterr()) + str(caught.value) + str(caught.value.__cause__)
    assert "'api_key': '***', 'url': 'sim://me:***@host'" in shown
    assert KEY not in shown
    holders = [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    assert holders == [tmp_path / "run/settings.json"]
    assert stat.S_IMODE(holders[0].stat().st_mode) == 0o600
    assert "Remote-v0" in (tmp_path / "remote-v0/data/metadata.json").read_text()
