"""Config and sweep files, as people write and save them."""

import pytest

from tianshou_like import UsageError
from tianshou_like.studies.config import as_toml, read_config
from tianshou_like.studies.grid import parse_seeds, read_sweep
from tianshou_like.studies.jobs import Job

CLEAN = 'algorithms = ["sac"]\nenvs = ["Pendulum-v1"]\nseeds = [0, 1]\ntotal_steps = 1000000\n'
HEAD = 'algorithms = ["ppo"]\nenvs = ["CartPole-v1"]\n'


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "file.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\xa0").encode(),
        CLEAN.replace("1000000", "1e6"),
        CLEAN.replace("1000000", "1_000_000"),
        CLEAN.replace("sac", "SAC"),
        CLEAN.replace('["sac"]', '["sac", "SAC"]'),
        CLEAN.replace('["sac"]', '"sac"'),
        CLEAN.replace("[0, 1]", '"0-1"'),
        CLEAN.replace("total_steps", "total-steps"),
    ],
)
def test_every_spelling_of_a_sweep_gives_the_same_jobs(saved, content):
    wanted = [Job("sac", "Pendulum-v1", seed, {"total_steps": 1_000_000}, "sac") for seed in (0, 1)]
    assert repr(read_sweep(saved(content))) == repr(wanted)  # repr tells 1e6 from 1000000


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "cp1252"])
def test_another_encoding_is_named_and_the_file_stays(saved, encoding):
    content = f"# café\n{CLEAN}".encode(encoding)
    path = saved(content)
    with pytest.raises(UsageError, match=r"is not UTF-8 text.*save it as UTF-8"):
        read_sweep(path)
    assert path.read_bytes() == content


def test_a_written_config_reads_back(saved):
    config = {"eval_every": None, "lr": {"start": 1e-3, "end": 0, "horizon": 9}, "hidden_sizes": [8, 8]}
    config["env_kwargs"] = {"a b": 'é\xa0"\x7f', "g": 2.0}
    config["wrappers"] = ["my:A", {"path": "my:B", "kwargs": {"mode": "none"}}]
    assert read_config(saved(as_toml(config))) == config
    with pytest.raises(UsageError, match="g=None cannot be written"):
        as_toml({"env_kwargs": {"g": None}})


def test_a_grid_is_every_combination(saved):
    jobs = read_sweep(saved(HEAD + "[grid]\nlr = [1e-3, 3e-4]\nhidden_sizes = [[8], [8, 8]]"))
    assert [str(job.folder) for job in jobs] == [
        "CartPole-v1/ppo+hidden_sizes=8+lr=0.001/seed0",
        "CartPole-v1/ppo+hidden_sizes=8,8+lr=0.001/seed0",
        "CartPole-v1/ppo+hidden_sizes=8+lr=0.0003/seed0",
        "CartPole-v1/ppo+hidden_sizes=8,8+lr=0.0003/seed0",
    ]
    assert jobs[3].settings == {"lr": 3e-4, "hidden_sizes": [8, 8]}


def test_parts_run_in_order_and_override_the_top(saved):
    parts = """gamma = 0.9
        grid.lr = [0.1, 0.2]
        [[part]]
        name = "fixed"
        lr = 0.5
        [[part]]
        algorithms = ["a2c"]
        grid.gamma = [0.8]"""
    assert [(job.variant, job.settings) for job in read_sweep(saved(HEAD + parts))] == [
        ("ppo fixed", {"gamma": 0.9, "lr": 0.5}),
        ("a2c gamma=0.8 lr=0.1", {"gamma": 0.8, "lr": 0.1}),
        ("a2c gamma=0.8 lr=0.2", {"gamma": 0.8, "lr": 0.2}),
    ]


def test_no_name_leads_out_of_the_sweeps_folder_or_into_anothers():
    names = ["..", ".", "../up", "/etc", "a/b", "a_b", "a:b", "a b", "a+b", "x" * 300, "x" * 301, "-r", "\0"]
    folders = [Job("ppo", name, 0, {}, name).folder for name in names]
    assert len(set(folders)) == len(names)
    for folder in folders:
        assert len(folder.parts) == 3
        assert all(part[0] not in "./-" and len(part) < 255 for part in folder.parts)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEAD + "totl_steps = 5", "unknown key 'totl_steps'; did you mean 'total_steps'"),
        (HEAD + "seed = 5", "did you mean 'seeds'"),
        (HEAD + "[grid]\ngama = [0.9]", "did you mean 'gamma'"),
        (HEAD + "seeds = 5", r"a list such as \[0, 1, 2\]"),
        (HEAD + 'seeds = "4-1"', "must ascend"),
        (HEAD + "seeds = [-1]", "a seed must be a whole number"),
        (HEAD + "seeds = []", "seeds is empty"),
        (HEAD + "[grid]\ntotal_steps = 5", r"belongs above \[grid\]"),
        (HEAD + "lr = 1\n[grid]\nlr = [2]", "both fixed and on the grid"),
        (HEAD + "[part]\nlr = 1", "double brackets"),
        (HEAD + "[[part]]\nlr = 1\n[[part]]\nlr = 2", "give one of them a name"),
        (HEAD + 'run_dir = "x"', "--out"),
        (HEAD + "lr = 0,001", "not valid TOML.*'lr = 0,001'"),
        (HEAD.encode() + b"# caf\xe9", "is not UTF-8 text"),
        (HEAD.replace("ppo", "pppo"), "did you mean 'ppo'"),
        ("", "no algorithms are given"),
        (HEAD + "total_steps = 50.000", "total_steps = 50.000 is ambiguous; write 50_000 or 50"),
        (HEAD + "grid.eval-every = [500, 1.000]", "1.000 is ambiguous"),
        (HEAD + "lr = { start = 1.000, end = 0, horizon = 100.000 }", "horizon = 100.000 is ambiguous"),
        (HEAD + "env_kwargs = { g = 1 }\ngrid.env_kwargs.g = [2]", "env_kwargs.g is both fixed and on"),
        (HEAD + "grid.env_kwargs.g = 2", "takes a list of values for each setting, got env_kwargs.g = 2"),
    ],
)
def test_a_bad_sweep_file_is_refused_by_name_and_cause(saved, content, message):
    with pytest.raises(UsageError, match=rf"file\.toml.*{message}"):
        read_sweep(saved(content))


def test_a_config_leaves_the_envs_own_arguments_alone(saved):
    config = read_config(saved('eval_every = "None"\nbuffer_size = 1e3\nenv_kwargs = {g = 1e1, x = "none"}'))
    assert repr(config) == "{'eval_every': None, 'buffer_size': 1000, 'env_kwargs': {'g': 10.0, 'x': 'none'}}"


@pytest.mark.parametrize(
    "lines",
    [
        f"seeds = {['0-99999'] * 20}",
        '[[part]]\nseeds = "0-99999"\n' * 3,
        "[grid]\n" + "".join(f"{key} = {[*range(50)]}\n" for key in ("lr", "gamma", "repeat")),
    ],
    ids=["seeds", "parts", "grid"],
)
def test_the_limit_on_runs_holds_for_the_whole_file_before_any_job_is_made(saved, lines, monkeypatch):
    monkeypatch.delattr("tianshou_like.studies.grid.Job")
    with pytest.raises(UsageError, match="100,000"):
        read_sweep(saved(HEAD + lines))


@pytest.mark.parametrize("key", ["env_kwargs.g", '"env_kwargs.g"', "env-kwargs.g"])
def test_a_grid_on_one_key_of_env_kwargs_makes_other_envs_and_keeps_the_other_keys(saved, key):
    jobs = read_sweep(saved(HEAD + f'env_kwargs = {{ m = "none" }}\n[grid]\n{key} = [1.0, 2.5]\nlr = [0.1]'))
    assert [str(job.folder) for job in jobs] == [f"CartPole-v1+g={g}/ppo+lr=0.1/seed0" for g in (1.0, 2.5)]
    assert repr(jobs[0].settings) == "{'env_kwargs': {'m': 'none', 'g': 1.0}, 'lr': 0.1}"


def test_a_part_overrides_the_top_in_one_key_of_env_kwargs(saved):
    parts = """grid.env_kwargs.g = [1, 2]
        [[part]]
        env_kwargs.g = 3
        [[part]]
        env_kwargs.m = 4"""
    found = [job.settings["env_kwargs"] for job in read_sweep(saved(HEAD + parts))]
    assert found == [{"g": 3}, {"m": 4, "g": 1}, {"m": 4, "g": 2}]


def test_ranges_of_seeds_include_their_end():
    assert parse_seeds("0-2, 7") == parse_seeds([0, "1-2", 7]) == [0, 1, 2, 7]
