"""The verbs that work on one run, as a user types them."""

import json
import subprocess
import sys
from pathlib import Path

import minari
import numpy as np
import onnxruntime
import pytest

import tianshou_like as tl
from tests.collect.test_video import watch
from tests.training.helpers import rows, steps_in, weights
from tianshou_like.cli import main

FLAGS = (
    "--hidden-sizes 8,8 --num-envs 2 --step-per-collect 20 --eval-every 100 --eval-episodes 2 --no-progress"
)
SETTINGS = {"hidden_sizes": [8, 8], "num_envs": 2, "step_per_collect": 20, "eval_every": 100}
SETTINGS |= {"eval_episodes": 2, "progress": False}
EXTRAS = (
    "distributed",
    "dask",
    "tensorboard",
    "imageio_ffmpeg",
    "pygame",
    "onnx",
    "onnxruntime",
    "matplotlib",
)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def run(capsys):
    """Runs a command line that must succeed, and returns what it printed."""

    def run(line):
        assert main(line.split()) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return run


def test_train_and_resume_do_what_the_functions_do(run):
    output = run(f"train PPO CartPole-v1 --total-steps 1e2 --seed 3 --lr 1e-2:0:1k --repeat 2 {FLAGS}")
    [folder] = Path("runs").iterdir()
    assert folder.name.startswith("ppo-CartPole-v1-seed3-")
    assert f"run directory: {folder}" in output
    assert "200 env steps and 20 updates" in run(f"resume {folder} --total-steps 200")

    lr = tl.Schedule(1e-2, 0, 1000)
    result = tl.train("ppo", "CartPole-v1", total_steps=200, seed=3, lr=lr, repeat=2, **SETTINGS)
    assert weights(tl.load_policy(folder)) == weights(result.policy)
    returns = [float(row["return_mean"]) for row in rows(folder / "eval.csv")]
    assert returns == [record.return_mean for record in result.evaluations]


def test_settings_lists_flags_that_train_takes_back(run):
    listed = dict(line.split(None, 1) for line in run("settings dqn CartPole-v1 --gamma 0.5").splitlines())
    assert (listed["--gamma"], listed["--eval-episodes"], listed["--tensorboard"]) == ("0.5", "10", "false")
    flags = [f"{flag}={value}" for flag, value in (listed | {"--total-steps": "8"}).items()]
    assert main(["train", "dqn", "CartPole-v1", "--run-dir", "r", *flags]) == 0
    assert tl.load_policy("r").gamma == 0.5


def test_eval_scores_the_last_or_the_best_policy_on_the_runs_env(run):
    run(f"train a2c Pendulum-v1 --total-steps 300 --run-dir r --max-episode-steps 9 --lr 0.1 {FLAGS}")

    def expected(path, limit=9, **options):
        with tl.make_envs("Pendulum-v1", 3, seed=7, max_episode_steps=limit) as envs:
            scores = tl.evaluate(tl.load_policy(path), envs, 3, **options)
        score = f"{scores.mean:.2f} +- {scores.std:.2f}"
        return f"Pendulum-v1: return {score} over 3 episodes, mean length {limit}.0\n"

    tl.A2CPolicy(
        *(getattr(tl.load_policy("r"), name) for name in ("observation_space", "action_space"))
    ).save("r/best_policy.h5")
    assert run("eval r --episodes 3 --seed 7") == expected("r") != expected("r/best_policy.h5")
    assert run("eval r --episodes 3 --seed 7 --best") == expected("r/best_policy.h5")
    assert run("eval r --episodes 3 --seed 7 --stochastic") == expected("r", deterministic=False)
    assert run("eval r/policy.h5 --episodes 3 --seed 7 --env Pendulum-v1") == expected("r", 9)


def test_info_keys_tensorboard_and_video_from_the_command_line(run):
    env = 'tests.training.test_logging:Game --env-kwargs {"length":3}'
    run(f"train a2c {env} --total-steps 100 --run-dir r --log-info won,cost:sum {FLAGS}")
    assert run("eval r").endswith("mean length 3.0, won 1, cost:sum 6\n")
    assert run("eval r --log-info cost:max").endswith("mean length 3.0, cost:max 5\n")
    run("resume r --tensorboard")
    assert len(list(Path("r").glob("*tfevents*"))) == 1
    assert steps_in("r/eval.csv") == [100]

    output = run("eval r --env tests.collect.test_video:Glowing --video v/a.mp4 --fps 12")
    assert "return 3.00 +- 0.00 over 1 episode," in output
    frames, fps = watch("v/a.mp4")
    assert (len(frames), fps) == (4, 12)


def test_export_gives_a_mask_input_to_a_run_whose_env_had_masks(run):
    run(f"train a2c Taxi-v4 --total-steps 40 --run-dir r --max-episode-steps 5 {FLAGS}")
    ports = ["input   obs: int64 [batch]", "input   mask: bool [batch, 6]", "output  action: int64 [batch]"]
    assert run("export r a.onnx").splitlines()[1:] == ports
    assert run("export r b.onnx --no-mask --best").splitlines()[1:] == ports[::2]
    session, policy = (
        onnxruntime.InferenceSession("a.onnx", providers=["CPUExecutionProvider"]),
        tl.load_policy("r"),
    )
    obs, mask = np.arange(50), np.tile([True, False, False, True, False, True], (50, 1))
    [actions] = session.run(None, {"obs": obs, "mask": mask})
    assert actions.tolist() == [policy.predict(one, mask=mask[0]) for one in obs]


def test_minari_builds_the_env_of_an_exported_run(run):
    paid = '{"path":"tests.cli.own_code:Paid","kwargs":{"wage":3.0}}'
    flags = '--total-steps 20 --eval-every none --max-episode-steps 6 --env-kwargs {"g":2.5}'
    run(f"train sac Pendulum-v1 --run-dir r --wrappers {paid} {flags}")
    run("buffer export r paid-v0")
    env = minari.MinariDataset("paid-v0/data").recover_environment()
    env.reset(seed=0)
    steps = [env.step(np.zeros(1, np.float32)) for _ in range(6)]
    assert [(step[1], step[3]) for step in steps] == [(3, False)] * 5 + [(3, True)]
    assert env.unwrapped.g == 2.5


def test_a_run_whose_env_cannot_be_named_is_exported_without_it(capsys):
    wrappers = [lambda env: env]
    tl.train("sac", "Pendulum-v1", total_steps=20, eval_every=None, wrappers=wrappers, run_dir="r")
    assert main(["buffer", "export", "r", "bare-v0"]) == 0
    assert "does not name its env: the run was given env_kwargs or wrappers" in capsys.readouterr().err
    dataset = minari.MinariDataset("bare-v0/data")
    assert (dataset.total_steps, dataset.env_spec) == (20, None)


def test_a_runs_buffer_is_described_exported_and_imported(run):
    run("train dqn CartPole-v1 --total-steps 60 --run-dir r --max-episode-steps 6 --eval-every none")
    described = run("buffer info r")
    assert "60" in described
    assert "Discrete(2)" in described
    assert run("buffer export r minari") == "wrote 60 steps to minari\n"
    assert run("buffer import minari b.h5") == "wrote 60 steps to b.h5\n"
    before, after = (tl.import_dataset(path).transitions() for path in ("r/checkpoint.h5", "b.h5"))
    for name in ("obs", "act", "rew", "terminated", "truncated", "obs_next"):
        np.testing.assert_array_equal(getattr(after, name), getattr(before, name))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian ppo CartPole-v1", "did you mean 'train'"),
        ("train pop CartPole-v1", "did you mean 'ppo'"),
        ("train ppo CartPol-v1", "did you mean 'CartPole-v1'"),
        ("settings ppo CartPol-v1", "did you mean 'CartPole-v1'"),
        ("train ppo CartPole-v1 --gama 0.9", "did you mean 'gamma'"),
        ("train ppo CartPole-v1 --tau 0.1", "'tau' is a setting of"),
        ("train ppo CartPole-v1 --gamma high", "gamma must be"),
        ("train ppo CartPole-v1 --env-kwargs {g}", "is not valid JSON"),
        ("train ppo CartPole-v1 --log-info", "log_info must be a list"),
        ("train sac CartPole-v1", "Discrete(2)"),
        ("train ppo CartPole-v1 --run-dir taken.mp4", "is a file"),
        ("resume .", "holds no run"),
        ("eval nowhere", "nowhere does not exist"),
        ("eval taken.mp4", "taken.mp4"),
        ("eval p.h5", "give --env"),
        ("eval p.h5 --best", "--best needs a run directory"),
        ("eval p.h5 --env Acrobot-v1", "the policy's observation_space is"),
        ("eval p.h5 --episode 3", "did you mean '--episodes'"),
        ("eval p.h5 --fps 3", "--fps needs --video"),
        ("eval p.h5 --env CartPole-v1 --video taken.mp4", "taken.mp4 exists already"),
        ("export p.h5 taken.mp4", "taken.mp4 exists already"),
        ("export p.h5 policy", "must end in .onnx"),
        ("buffer import p.h5 taken.mp4", "taken.mp4 exists already"),
        ("buffer info taken.mp4", "taken.mp4"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(capsys, line, message):
    Path("taken.mp4").write_text("mine")
    with tl.make_envs("CartPole-v1") as envs:
        tl.A2CPolicy(envs.observation_space, envs.action_space).save("p.h5")
    assert main(line.split()) == 2
    [error] = capsys.readouterr().err.splitlines()
    assert error.startswith("error: ")
    assert message in error
    assert sorted(path.name for path in Path().iterdir()) == ["p.h5", "taken.mp4"]
    assert Path("taken.mp4").read_text() == "mine"


def without(modules, lines):
    """The exit status of each command line, and all output, in a Python that cannot import `modules`."""
    script = f"""
import sys
sys.modules.update(dict.fromkeys({modules!r}))
from tianshou_like.cli import main
def status(line):
    try:
        return main(line.split())
    except SystemExit as stop:
        return stop.code
print([status(line) for line in {lines!r}])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1]), done.stdout + done.stderr


def test_help_needs_neither_torch_nor_numba():
    verbs = [
        "",
        "train",
        "settings",
        "resume",
        "eval",
        "export",
        "sweep",
        "report",
        "check",
        "tune",
        "buffer info",
    ]
    statuses, output = without(("torch", "numba"), [*(f"{verb} --help" for verb in verbs), "--version"])
    assert statuses == [0] * (len(verbs) + 1)
    assert output.count("usage: tianshou-like") == len(verbs)


def test_without_extras_each_verb_says_what_to_install_and_the_rest_works():
    Path("s.toml").write_text(
        'algorithms = ["a2c"]\nenvs = ["CartPole-v1"]\ntotal_steps = 40\nbackend = "torch"'
    )
    train = f"train a2c CartPole-v1 --total-steps 40 --backend torch {FLAGS}"
    working = [f"{train} --run-dir r", "resume r --total-steps 60", "eval r", "sweep s.toml"]
    needing = {
        "dask": "sweep s.toml --scheduler 127.0.0.1:1",
        "tensorboard": f"{train} --run-dir t --tensorboard",
        "video": "eval r --video a.mp4",
        "onnx": "export r a.onnx",
        "plot": "report r",
    }
    statuses, output = without(EXTRAS, [*working, *needing.values()])
    assert statuses == [0] * len(working) + [2] * len(needing)
    for extra in needing:
        assert f"pip install '.[{extra}]'" in output
    assert sorted(path.name for path in Path().iterdir()) == ["r", "runs", "s.toml"]


def test_eval_keeps_the_time_limit_for_the_runs_own_id(tmp_path, capsys):
    tl.train("dqn", "MountainCar-v0", total_steps=4, max_episode_steps=7, eval_every=None, run_dir=tmp_path)
    assert main(["eval", str(tmp_path), "--env", "MountainCar-v0"]) == 0
    assert "return -7.00" in capsys.readouterr().out
