"""`batched=True` against Gymnasium's own envs, which are the reference for every number here."""

import sys
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest

import tianshou_like as tl
from tests.collect.fakes import assert_same_rows
from tianshou_like.core.acting import Column
from tianshou_like.core.errors import UsageError
from tianshou_like.core.hdf5 import read_state, write_state
from tianshou_like.envs import make_envs

mujoco = pytest.importorskip("mujoco")
pytest.importorskip("mujoco.batch")
pytestmark = pytest.mark.filterwarnings("ignore:.*out of date", "ignore:.*settotalmass")

NAMES = (
    *("Ant", "HalfCheetah", "Hopper", "Humanoid", "InvertedDoublePendulum", "InvertedPendulum"),
    *("Reacher", "Swimmer", "Walker2d"),
)
IDS = [f"{name}-v{version}" for name in NAMES for version in (4, 5)]

MOVING = {
    "ctrl_cost_weight": 0.3,
    "reset_noise_scale": 0.05,
    "exclude_current_positions_from_observation": False,
}
FASTER = MOVING | {"forward_reward_weight": 1.7}
FALLING = {"healthy_reward": 2.5, "terminate_when_unhealthy": False}
PLANAR = FASTER | FALLING | {"healthy_z_range": (0.9, 1.22), "healthy_angle_range": (-0.3, 0.1)}
FORCES = {"contact_cost_weight": 0.01, "contact_force_range": (-2.0, 30.0), "healthy_z_range": (0.5, 0.7)}
KEYWORDS = [
    ("Ant-v4", MOVING | FALLING | FORCES | {"use_contact_forces": True}),
    ("Ant-v5", FASTER | FALLING | FORCES | {"main_body": "aux_1", "frame_skip": 3}),
    ("Ant-v5", {"include_cfrc_ext_in_observation": False, "healthy_z_range": (0.5, 0.8)}),
    ("HalfCheetah-v4", FASTER),
    ("HalfCheetah-v5", FASTER | {"frame_skip": 9}),
    ("Hopper-v4", PLANAR),
    ("Hopper-v5", FASTER | {"healthy_state_range": (-2.0, 3.0)}),
    ("Humanoid-v4", FASTER | FALLING),
    ("Humanoid-v5", FASTER | FALLING | {"contact_cost_weight": 1e-4, "contact_cost_range": (0.1, 2.0)}),
    ("Humanoid-v5", {"include_cinert_in_observation": False, "include_cfrc_ext_in_observation": False}),
    ("Humanoid-v5", {"include_cvel_in_observation": False, "include_qfrc_actuator_in_observation": False}),
    ("InvertedDoublePendulum-v5", {"healthy_reward": 3.0, "reset_noise_scale": 0.02, "frame_skip": 2}),
    ("InvertedPendulum-v5", {"reset_noise_scale": 0.1, "frame_skip": 1}),
    ("Reacher-v5", {"reward_dist_weight": 2.5, "reward_control_weight": 0.3}),
    ("Swimmer-v4", FASTER),
    ("Swimmer-v5", FASTER),
    ("Walker2d-v4", PLANAR),
    ("Walker2d-v5", PLANAR),
    ("Walker2d-v5", {"xml_file": "walker2d.xml"}),
]


def play(envs, info, n_round):
    """All that `envs` put on the board, round by round. Every fourth round leaves an env out."""
    rng, space, played = np.random.default_rng(0), envs.action_space, []
    with envs:
        envs.begin_reset(info=info)
        board = envs.board
        for t in range(n_round):
            ids = [i for i in envs.ids if t % 4 or i != t % envs.num_envs]
            board.act[:] = rng.uniform(space.low, space.high, board.act.shape)
            envs.send(ids)
            step = {"obs": board.now.tree, "obs_next": board.next.tree, "rew": board.rew, **board.info}
            step |= {"terminated": board.terminated, "truncated": board.truncated}
            played.append({key: value[ids] for key, value in step.items()})
            envs.advance(ids)
    return {key: np.concatenate([step[key] for step in played]) for key in played[0]}


def compare(name, threads, n_round=130, max_episode_steps=40, num_envs=3, **env_kwargs):
    """Check batched envs against plain ones, with every key of `info`, and return the steps."""
    with gym.make(name, disable_env_checker=True, **env_kwargs) as env:
        env.reset(seed=0)
        info = {
            key: Column(np.shape(value), "float64")
            for key, value in env.step(env.action_space.low)[4].items()
        }
    settings = {"seed": 3, "max_episode_steps": max_episode_steps, "env_kwargs": env_kwargs}
    expected = play(make_envs(name, num_envs, **settings), info, n_round)
    for count in threads:
        envs = make_envs(name, num_envs, batched=True, threads=count, **settings)
        assert (envs.observation_space, envs.action_space) == (env.observation_space, env.action_space)
        for key, values in play(envs, info, n_round).items():
            np.testing.assert_allclose(values, expected[key], rtol=0, atol=1e-9, err_msg=key)
    return expected


@pytest.mark.parametrize("name", IDS)
def test_the_steps_are_those_of_the_plain_envs(name):
    steps = compare(name, threads=(1, 2))
    assert (steps["terminated"] | steps["truncated"]).sum() >= 6
    assert steps["terminated"].any() or name.startswith(("HalfCheetah", "Reacher", "Swimmer"))


@pytest.mark.parametrize(("name", "env_kwargs"), KEYWORDS)
def test_keyword_arguments_act_as_in_the_plain_envs(name, env_kwargs):
    compare(name, threads=(2,), n_round=80, **env_kwargs)


@pytest.mark.parametrize("name", ["Ant-v4", "HalfCheetah-v5", "Walker2d-v5"])
def test_every_part_of_a_tumbling_body_meets_the_floor_as_in_the_plain_envs(name):
    endless = {} if "Cheetah" in name else {"terminate_when_unhealthy": False}
    compare(name, threads=(1,), n_round=300, max_episode_steps=60, reset_noise_scale=1.5, **endless)


def test_a_model_whose_bodies_fall_asleep(tmp_path):
    assets = Path(gym.__file__).parent / "envs/mujoco/assets"
    box = '<body pos="0 3 0.1"><freejoint/><geom type="box" size=".1 .1 .1" conaffinity="1"/></body>'
    text = (assets / "half_cheetah.xml").read_text().replace("</worldbody>", box + "</worldbody>")
    sleep = '<option sleep_tolerance="0.5"><flag sleep="enable"/></option>'
    (tmp_path / "model.xml").write_text(text.replace("<worldbody>", sleep + "<worldbody>"))
    steps = compare("HalfCheetah-v5", threads=(1,), xml_file=str(tmp_path / "model.xml"))
    assert 0 < (steps["obs_next"][:, -6:] == 0).all(axis=1).mean() < 1


@pytest.mark.parametrize(("limit", "lengths"), [(None, {50}), (70, {70}), (-1, set())])
def test_time_limits(limit, lengths):
    with make_envs("Reacher-v5", 2, seed=0, batched=True, max_episode_steps=limit) as envs:
        assert set(collector_on(envs, info_keys=()).collect(n_step=300).lengths) == lengths


def test_an_id_that_a_user_registered_keeps_its_keywords_and_limit(monkeypatch):
    entry_point = gym.spec("Hopper-v5").entry_point
    spec = gym.envs.registration.EnvSpec("Own-v0", entry_point, max_episode_steps=9, kwargs=PLANAR)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert compare(spec.id, threads=(1,), n_round=40, max_episode_steps=None)["truncated"].sum() == 12


def collector_on(envs, seed=0, info_keys=("x_velocity",)):
    policy = tl.PPOPolicy(envs.observation_space, envs.action_space, seed=0)
    return tl.Collector(
        policy, envs, tl.CachedReplayBuffer(2000, envs.num_envs, info_keys=info_keys), seed=seed
    )


def test_counts_are_exact_and_the_buffer_is_that_of_the_plain_envs():
    collectors = [
        collector_on(make_envs("Hopper-v5", 5, seed=0, batched=batched)) for batched in (False, True)
    ]
    for collector in collectors:
        collector.log_info(["reward_ctrl:sum"])
    for count in ({"n_step": 3}, {"n_step": 131}, {"n_episode": 7}, {"n_step": 44}, {"n_episode": 2}):
        plain, batched = (collector.collect(**count) for collector in collectors)
        assert {name: getattr(batched, name) for name in count} == count
        assert batched.returns.tolist() == plain.returns.tolist()
        np.testing.assert_equal(batched.info, plain.info)
    assert_same_rows(*(collector.buffer for collector in collectors))


def test_evaluations_are_those_of_the_plain_envs():
    found = []
    for batched in (False, True):
        with make_envs("Walker2d-v5", 4, batched=batched, max_episode_steps=150) as envs:
            policy = tl.PPOPolicy(envs.observation_space, envs.action_space, seed=0)
            found.append([tl.evaluate(policy, envs, n_episode=n, seed=5).returns.tolist() for n in (2, 7, 2)])
    assert found[0] == found[1]


@pytest.mark.filterwarnings("error:the running episodes")
@pytest.mark.parametrize(
    ("name", "begun", "resumed"),
    [
        ("Hopper-v5", True, True),
        ("Ant-v5", True, True),
        ("Hopper-v4", False, True),
        ("Hopper-v4", True, False),
    ],
)
def test_resume_is_exact_also_between_batched_and_plain_envs(tmp_path, name, begun, resumed):
    def build(batched, seed):
        return collector_on(make_envs(name, 3, seed=seed, batched=batched, max_episode_steps=30), seed)

    steady, stopped = build(begun, 0), build(begun, 0)
    for n_step in (7, 130, 50):
        steady.collect(n_step=n_step)
        stopped.collect(n_step=n_step)
        with h5py.File(tmp_path / "state.h5", "w") as file:
            stopped.buffer.write_to(file.create_group("buffer"))
            write_state(file.create_group("collector"), stopped.get_state())
            stopped = build(resumed, 99)
            stopped.buffer.restore_from(file["buffer"])
            stopped.set_state(read_state(file["collector"]))
    assert steady.collect(n_step=200).returns.tolist() == stopped.collect(n_step=200).returns.tolist()
    assert_same_rows(steady.buffer, stopped.buffer)


def test_the_profiling_timer_goes_on_working_for_other_simulations():
    with gym.make("Hopper-v5") as env, make_envs("Hopper-v5", 2, batched=True) as envs:
        collector_on(envs).collect(n_step=4)
        mujoco.mj_step(env.unwrapped.model, env.unwrapped.data)
        assert env.unwrapped.data.timer[mujoco.mjtTimer.mjTIMER_STEP].duration > 0


@pytest.mark.parametrize(
    ("env", "settings", "named"),
    [
        ("Hopper-v5", {"wrappers": [gym.wrappers.ClipAction]}, "wrappers"),
        ("Hopper-v5", {"workers": 2}, "workers"),
        ("Hopper-v5", {"env_kwargs": {"render_mode": "rgb_array"}}, "render_mode"),
        ("Pusher-v5", {}, "Pusher-v5, only with the v4 and v5 ids of Ant, "),
        ("CartPole-v1", {}, "CartPole-v1"),
        (lambda: gym.make("Hopper-v5"), {}, "<function"),
        (["Hopper-v5", "Hopper-v4"], {}, r"\['Hopper-v5'"),
    ],
)
def test_what_cannot_be_batched_is_refused_by_name(env, settings, named):
    with pytest.raises(UsageError, match=f"batched=True cannot be used with {named}.*give batched=False"):
        make_envs(env, batched=True, **settings)
    make_envs(env, batched=False, **settings).close()


def test_other_refusals(monkeypatch):
    with pytest.raises(UsageError, match="threads cannot be used without batched=True"):
        make_envs("Hopper-v5", threads=2)
    with pytest.raises(UsageError, match=r"Hopper-v5 refuses env_kwargs.*gravity"):
        make_envs("Hopper-v5", batched=True, env_kwargs={"gravity": 3})
    with pytest.raises(UsageError, match="batched=True cannot be used with 'envpool:Hopper-v5'"):
        make_envs("envpool:Hopper-v5", batched=True)
    with make_envs("Hopper-v5", 2, batched=True) as envs:
        with pytest.raises(UsageError, match="set_attr cannot be used with batched=True"):
            envs.set_attr("_healthy_reward", 0.0)
        with pytest.raises(UsageError, match="options cannot be used with batched=True"):
            envs.reset(options={"height": 1})
    monkeypatch.setitem(sys.modules, "mujoco.batch", None)
    with pytest.raises(UsageError, match=r"MuJoCo [\d.]+, which has no mujoco.batch"):
        make_envs("Hopper-v5", batched=True)
