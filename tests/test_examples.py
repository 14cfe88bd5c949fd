"""The examples, and the Python blocks of the README and the docs, run as a user would run them."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from tianshou_like.cli import main

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

# What each example prints, and the least that the number in it may be.
PRINTS = {
    "compose": (r"return (\d+) after \d+ env steps on fused", 475),
    "async_collection": (r"202 steps, by env \[51 51 50 50\]\nAsyncCollector stored (202) steps", 202),
    "save_and_load_buffer": (r"1000 steps, equal: True\nobservations: \(1000, 3\)\n(100) updates", 100),
    "custom_env": (r"arrived in (\d+) of 100", 90),
    "custom_network": (r"backend fused, the same action for (\d+) of 100", 100),
    "goals": (r"arrived in (\d+) of 100", 90),
    "many_agents": (r"fetched in (\d+) of 100", 90),
    "taxi": (r"DQN \d+\.\d, PPO (\d+)", 1),
    "new_algorithm": (r"return (\d+) after \d+ env steps\nbackend fused", 200),
    "offline": (r"return (\d+) after 2000 updates", 200),
    "tqc": (r"return (-\d+), backend fused", -400),  # random actions earn about -1,200
}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize("name", PRINTS)
def test_an_example_does_what_it_says(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    (pattern, least), printed = PRINTS[name], capsys.readouterr().out
    assert (found := re.search(pattern, printed)), printed
    assert int(found[1]) >= least


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text()) and p != TUTORIAL], ids=lambda p: p.name
)
def test_the_python_blocks_of_a_page_run_in_order(page):
    text, names = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback shows the page's line
        exec(compile(padding + block[1], str(page), "exec"), names)
    assert "tl" in names


def test_the_tutorial_works_as_written(capsys):
    for language, text in re.findall(
        r"^```(\w+)\n(.*?)^```$", TUTORIAL.read_text(), re.MULTILINE | re.DOTALL
    ):
        if name := re.match(r"# (\w+\.\w+)\n", text):
            Path(name[1]).write_text(text)
        elif language == "sh":
            assert {main(shlex.split(line)[1:]) for line in text.splitlines()} == {0}
        else:
            exec(text, {})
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
