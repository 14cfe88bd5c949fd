"""The examples, and the code blocks of the README and the docs, run as a user would run them."""

import ast
import doctest
import re
import runpy
import sys
import tomllib
from pathlib import Path

import gymnasium as gym
import pytest

from tests import commands

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
PAGES_WITH_CODE = [
    page for page in PAGES if {language for language, _ in BLOCK.findall(page.read_text())} - {"", "text"}
]

# What each example prints, and the least that the number in it may be.
PRINTS = {
    "compose": (r"return (\d+) after \d+ env steps on fused", 475),
    "async_collection": (r"202 steps, by env \[51 51 50 50\]\nAsyncCollector stored (202) steps", 202),
    "save_and_load_buffer": (r"1000 steps, equal: True\nobservations: \(1000, 3\)\n(100) updates", 100),
    "cost_sac": (r"weight (\d+)\.\d+, backend fused", 1),
    "custom_env": (r"arrived in (\d+) of 100", 90),
    "custom_network": (r"backend fused, the same action for (\d+) of 100", 100),
    "goals": (r"arrived in (\d+) of 100", 90),
    "many_agents": (r"fetched in (\d+) of 100", 90),
    "memory": (r"Without memory 0\.[3-6]\d, with a GRU (\d)\.00", 1),
    "self_play": (r"won (\d+) of 100", 80),  # random play wins 58
    "nested_actions": (r"(\d+)% of the best return", 85),
    "simulator": (r"12 torques, return (\d+) of at most 100", 58),  # it starts at about 45
    "taxi": (r"DQN \d+\.\d, PPO (\d+)", 1),
    "new_algorithm": (r"return (\d+) after \d+ env steps\nbackend fused", 200),
    "offline": (r"return (\d+) after 2000 updates", 200),
    "tqc": (r"return (-\d+), backend fused", -400),  # random actions earn about -1,200
}

MY_PARTS = """
import gymnasium as gym

class Delay(gym.Wrapper): ...

class Curriculum(tl.Callback): ...
"""
POINT_MAZE = """
import gymnasium as gym
from tests.formats.envs import Goals

class PointMaze(Goals):
    def _info(self):
        return {"success": False}

gym.register("PointMaze_Open-v3", PointMaze)
"""


def definitions(page):
    """The imports and classes of the first Python block of `page`."""
    code = next(code for language, code in BLOCK.findall(page.read_text()) if language == "python")
    kept = [
        node for node in ast.parse(code).body if isinstance(node, ast.Import | ast.ImportFrom | ast.ClassDef)
    ]
    return "\n".join(map(ast.unparse, kept))


# What a page takes for granted: the reader's own files, other people's packages, and earlier runs.
GIVEN_FILES = {
    "agents.md": {"mpe2/simple_spread_v4.py": "from tests.team_envs import Shifts as parallel_env"},
    "goals.md": {"gymnasium_robotics.py": POINT_MAZE},
    "recipes.md": {"my.py": definitions(ROOT / "docs/recipes.md")},
    "settings.md": {"my.py": (ROOT / "examples/tqc.py").read_text() + MY_PARTS},
}
GIVEN_RUNS = {
    "offline.md": {"sac": "sac HalfCheetah-v5"},
    "sweeps.md": dict.fromkeys(("a", "b", "other"), "a2c Pendulum-v1"),
}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    """Work in a fresh folder, and afterwards forget the modules and envs that it defined."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in [path.stem for path in tmp_path.glob("*.py")] + ["mpe2", "mpe2.simple_spread_v4"]:
        sys.modules.pop(name, None)
    for name in ("Heater-v0", "PointMaze_Open-v3"):
        gym.registry.pop(name, None)


@pytest.fixture
def offline_trackers(tmp_path, monkeypatch):
    switches = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    switches |= {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")}
    switches |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
    for name, value in switches.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()


def run_page(page, *, short=True):
    """Run the blocks of `page` in order. One that begins with a comment such as `# my.py` is that file."""
    text, names = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        language, code = block.groups()
        if file := re.match(r"# (\w+\.\w+)\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            padding = "\n" * text.count("\n", 0, block.start(2))  # so that a traceback shows the page's line
            exec(compile(padding + code, str(page), "exec"), names)
        elif language in ("sh", "console"):
            commands.run(code, short=short)
        elif language == "toml":
            tomllib.loads(code)
        elif language == "pycon":  # a session that needs a cluster
            for example in doctest.DocTestParser().get_examples(code):
                ast.parse(example.source)
        else:
            assert language in ("", "text"), f"no test knows how to run a block of {language}"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] if name == "taxi" else []) for name in PRINTS]
)
def test_an_example_does_what_it_says(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    (pattern, least), printed = PRINTS[name], capsys.readouterr().out
    assert (found := re.search(pattern, printed)), printed
    assert int(found[1]) >= least


@pytest.mark.usefixtures("offline_trackers")
@pytest.mark.parametrize("page", [p for p in PAGES_WITH_CODE if p != TUTORIAL], ids=lambda page: page.name)
def test_the_blocks_of_a_page_run_in_order(page):
    for name, text in GIVEN_FILES.get(page.name, {}).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    for name, arguments in GIVEN_RUNS.get(page.name, {}).items():
        commands.run(f"tianshou-like train {arguments} --run-dir runs/{name}")
    run_page(page)


@pytest.mark.parametrize(
    "command",
    [
        "frobnicate runs",
        "make nothing",
        'make bench ARGS="--no-such-flag"',
        "python benchmark/run_mujoco.py --sweep no_such_file.toml",
        "pip install '.[nothing]'",
        "tianshou-like eval runs/missing",
        "tianshou-like train ppo CartPole-v1 --no-such-setting 1",
    ],
)
def test_a_wrong_command_on_a_page_fails(command):
    with pytest.raises((AssertionError, SystemExit)):
        commands.run(command)


def test_the_tutorial_works_as_written(capsys):
    run_page(TUTORIAL, short=False)
    assert float(re.search(r"100 episodes.*is_success (\S+)", capsys.readouterr().out)[1]) > 0.9
    assert "too few seeds" in Path("report/index.html").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text())
    ):
        target = page.parent / path if path else page
        text = target.read_text() if anchor and target.is_file() else ""
        titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
        if not target.exists() or (anchor and anchor not in anchors):
            broken.append(f"{path}#{anchor}")
    assert broken == []
