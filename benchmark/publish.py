"""Regenerate the figures and tables of docs/benchmark.md from the curves in results/ and published.toml."""

import argparse
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from publishing import protocol, scores
from publishing.pictures import small_png
from publishing.results import ATARI, BENCHMARK, PROTOCOL, PUBLISHED, cells_of, read_protocol
from run_mujoco import exit_with

from tianshou_like.core.errors import UsageError
from tianshou_like.core.files import replacing, write_text
from tianshou_like.studies import figures
from tianshou_like.studies.baselines import read_result
from tianshou_like.studies.curves import Cell
from tianshou_like.training.logs import read_text

BEGIN, END = "<!-- benchmark/publish.py writes {} from here -->", "<!-- to here -->"
Picture = Callable[[str, str, Callable[[Any], object]], str]  # draws, and returns the line that shows it


def main(argv: Sequence[str] | None = None) -> int:
    """Rewrite the generated parts of the page, and the figures beside it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=BENCHMARK / "results", metavar="DIR")
    parser.add_argument("--page", type=Path, default=BENCHMARK.parent / "docs/benchmark.md", metavar="FILE")
    args = parser.parse_args(argv)
    images = {}

    def picture(suffix: str, caption: str, draw: Callable[[Any], object]) -> str:
        name = f"{args.page.stem}-{suffix}.png"
        images[name] = small_png(draw)
        return f"![{caption}]({name})"

    text = read_text(args.page)
    parts = {
        "the time to score": score_blocks(args.results, picture),
        "the protocol's results": protocol_blocks(args.results, picture),
    }
    for name, blocks in parts.items():
        begin = BEGIN.format(name)
        before, _, rest = text.partition(begin)
        _, found, after = rest.partition(END)
        if not found:
            raise UsageError(f"{args.page} lacks the lines {begin} and {END}")
        text = "\n\n".join([before + begin, *blocks, END + after])

    for old in args.page.parent.iterdir():
        is_ours = re.fullmatch(rf"{re.escape(args.page.stem)}-(\d+|table|pong|fast)\.png", old.name)
        if is_ours and old.name not in images:
            old.unlink()
    for name, image in images.items():
        with replacing(args.page.parent / name) as temporary:
            temporary.write_bytes(image)
    write_text(args.page, text)
    print(*(block for blocks in parts.values() for block in blocks if block.startswith("**")), sep="\n")
    return 0


def score_blocks(results: Path, picture: Picture) -> list[str]:
    """The paragraphs on the preset "fast"."""
    races = scores.read_races(results)
    if not races:
        return ['No run of the preset "fast" has been recorded yet.']
    figure = picture("fast", "Evaluation returns against wall time", partial(scores.draw, races))
    times, returns = scores.times_table(races).markdown(), scores.returns_table(races).markdown()
    return [scores.headline(races), times, figure, "The whole runs:", returns]


def protocol_blocks(results: Path, picture: Picture) -> list[str]:
    """The paragraphs on the published settings, and what every run was made with."""
    found = read_protocol(results)
    short, full = cells_of(found, protocol.SHORT), cells_of(found, protocol.FULL)
    blocks = ["## SAC, TD3 and DDPG on nine envs", protocol.headline(short, len(protocol.SHORT))]
    if short:
        figure = picture("table", "Our curves in front of Tianshou's", partial(protocol.draw_short, short))
        blocks += [protocol.short_table(short).markdown(), figure]
    steps = PROTOCOL["total_steps"]
    blocks += [f"## Five algorithms at {steps:,} env steps", protocol.headline(full, len(protocol.FULL))]
    if full:
        caption = f"Evaluation returns over {steps:,} env steps"
        blocks.append(picture(str(steps), caption, partial(protocol.draw_full, full)))
        blocks.append("The hollow mark at a panel's right edge is Tianshou's peak for that algorithm.")
    by_path = {run.path: facts for run, facts in found.items()}
    for algorithm in PROTOCOL["algorithms"]:
        if own := [cell for cell in full if cell.variant == algorithm.upper()]:
            blocks += [f"### {algorithm.upper()}", protocol.full_table(own, by_path).markdown()]
            if algorithm in PUBLISHED["papers"]:
                blocks.append(f"Paper: {PUBLISHED['papers'][algorithm]}.")
    if games := [read_result(path) for path in sorted(results.glob(f"{ATARI}/*/*.csv"))]:
        cells = [Cell(run.env, f"{run.variant}, seed {run.seed}", (run,)) for run, _ in games]
        looks = figures.styles([cell.variant for cell in cells])
        figure = picture(
            "pong", "Evaluation returns on Pong", partial(figures.draw_curves, cells=cells, looks=looks)
        )
        blocks += ["## Pong", figure, protocol.game_table(games).markdown()]
    headers = [facts for race in scores.read_races(results) for facts in race.facts]
    headers += [*found.values(), *(facts for _, facts in games)]
    if headers:
        blocks += ["## Hardware", protocol.machines(headers).markdown()]
    return blocks


if __name__ == "__main__":
    exit_with(main)
