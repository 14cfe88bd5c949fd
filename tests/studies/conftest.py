"""Made-up run directories."""

import json

import pytest

from tianshou_like.studies.curves import find_runs, group


@pytest.fixture
def add(tmp_path):
    def add_run(curve, *, seed=0, name="ppo", env="A", total=100, **settings):
        path = tmp_path / "runs" / str(len(list(tmp_path.glob("runs/*"))))
        path.mkdir(parents=True)
        record = {"format": "tianshou_like.run", "format_version": 1, "total_steps": total}
        record["settings"] = {"policy": {"class": "PPOPolicy"}}
        record["train"] = {"env": env, "seed": seed, "settings": settings}
        (path / "settings.json").write_text(json.dumps(record))
        (path / "job.json").write_text(json.dumps({"variant": name}))
        rows = "".join(f"{step},{value},0\n" for step, value in curve.items())
        (path / "eval.csv").write_text("env_step,return_mean,return_std\n" + rows)
        (path / "progress.csv").write_text(f"env_step,wall_time\n{total},{total / 10}\n")
        return path

    return add_run


@pytest.fixture
def load(tmp_path):
    def load_cells():
        runs, notes = find_runs([tmp_path / "runs"])
        cells, more = group(runs)
        return cells, " ".join(notes + more)

    return load_cells
