"""What the keys of other libraries' files mean, and which env a Minari dataset comes from."""

import json
from itertools import pairwise

import gymnasium as gym
import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from tests.data.steps import NUMBER, counting, each_row_once, make, seen
from tests.data.test_datasets import d4rl, episodes, minari_episode, tianshou, write
from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.data import CachedReplayBuffer, export_minari, import_dataset

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


def two_episodes(**changes):
    """The env ends the first after 2, and a time limit the second after 102."""
    t = np.array([0, 1, 2, 100, 101, 102], np.float32)
    arrays = {"observations": t[:, None], "actions": t[:, None] / 128, "rewards": t, "terminals": t == 2}
    return arrays | {"episode_terminals": np.isin(t, [2, 102]).astype(np.float32)} | changes


def test_rewards_paid_only_on_terminal_steps_are_kept(path):
    goal = np.array([0, 0, 1, 1, 0, 1], np.float32)
    buffer = import_dataset(write(path, two_episodes(rewards=goal, terminals=goal, episode_terminals=None)))
    assert episodes(buffer) == [(0, [0, 1, 2]), (0, [100]), (0, [101, 102])]
    rows = each_row_once(buffer, n_step=3, gamma=0.5)
    assert (rows.rew.tolist(), rows.discount.tolist()) == ([0.25, 0.5, 1, 1, 0.5, 1], [0] * 6)


def test_d3rlpys_episodes_end_at_its_episode_terminals(path):
    arrays = two_episodes(terminals=np.zeros(6), discrete_action=False, version="1.0")
    with pytest.warns(UserWarning, match="left out 2 of 6 rows.*to supply one$"):
        buffer = import_dataset(write(path, arrays))
    assert episodes(buffer) == [(0, [0, 1]), (0, [100, 101])]
    assert buffer.transitions().obs_next[:, 0].tolist() == [1, 2, 101, 102]

    with pytest.warns(UserWarning, match="left out 1 of 6 rows"):
        rows = import_dataset(write(path, two_episodes())).transitions()
    assert (seen(rows), rows.rew[rows.terminated].tolist()) == ([0, 1, 2, 100, 101], [2])
    assert not rows.truncated.any()


def test_before_d3rlpy_1_1_a_reward_and_a_flag_belong_to_the_step_before(path):
    arrays = two_episodes(discrete_action=False, create_mask=False, mask_size=1)
    rows = import_dataset(write(path, arrays)).transitions()
    assert seen(rows) == (128 * rows.act[:, 0]).tolist() == [0, 1, 100, 101]
    assert rows.rew.tolist() == rows.obs_next[:, 0].tolist() == [1, 2, 101, 102]
    assert (rows.terminated.tolist(), rows.truncated.tolist()) == ([0, 1, 0, 0], [0, 0, 0, 1])
    with pytest.warns(UserWarning, match="has no 'version'"):
        import_dataset(write(path, two_episodes(discrete_action=False)))


@pytest.mark.parametrize(("discrete", "space"), [(True, Discrete(3)), (False, Box(-np.inf, np.inf, (1,)))])
@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_d3rlpy_says_whether_actions_are_discrete(path, discrete, space, dtype):
    actions = (np.arange(7) % 3).astype(dtype)[:, None]
    buffer = import_dataset(write(path, d4rl(actions=actions, discrete_action=discrete)))
    assert (buffer.action_space, buffer.transitions().act.ravel().tolist()) == (space, [0, 1, 2, 0, 1, 2, 0])


def test_other_names_for_time_limits_are_read_and_unknown_flags_are_pointed_out(path):
    arrays = d4rl(timeouts=None)
    flags = arrays["rewards"] == 12
    rows = import_dataset(write(path, arrays | {"truncations": flags})).transitions()
    assert rows.rew[rows.truncated].tolist() == [12]
    with pytest.warns(UserWarning, match="flags 'resets' are not read"):
        import_dataset(write(path, arrays | {"resets": flags}))
    with pytest.warns(UserWarning, match="'next_obs' is not read"):
        import_dataset(write(path, d4rl(next_observations=None, next_obs=arrays["next_observations"])))
    harmless = {"dones": arrays["terminals"], "goals": np.ones((7, 2)), "costs": np.arange(7.0)}
    assert len(import_dataset(write(path, arrays | harmless))) == 7


def test_discrete_actions_in_a_column_are_discrete_in_every_format(tmp_path):
    column = np.array([[0], [2], [1]])
    spaces = {
        "observation_space": json.dumps({"type": "Discrete", "n": 9}),
        "action_space": json.dumps({"type": "Discrete", "n": 3}),
    }
    episode = minari_episode(0, np.arange(4)[:, None], actions=column)
    for file in (
        write(tmp_path / "a.h5", d4rl(actions=np.resize(column, (7, 1)))),
        write(tmp_path / "b.h5", tianshou([1, 2, 3], act=column) | {"last_index": [2]}, _size=3),
        write(tmp_path / "c.h5", episode),
        write(tmp_path / "d.h5", episode, **spaces),
    ):
        buffer = import_dataset(file)
        assert (buffer.action_space, buffer.transitions().act[:3].tolist()) == (Discrete(3), [0, 2, 1])


@pytest.mark.parametrize("space", [Discrete(4), MultiDiscrete([4]), Box(0, 4, (1,))], ids=str)
@pytest.mark.parametrize("shape", [(7,), (7, 1)], ids=str)
@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_one_number_a_step_takes_the_envs_shape(path, space, shape, dtype):
    actions = np.arange(7) % 3
    buffer = import_dataset(write(path, d4rl(actions=actions.astype(dtype).reshape(shape))))
    copy = buffer.resized(action_space=space)
    buffer.bind(NUMBER, space)
    expected = actions.astype(space.dtype).reshape(7, *space.shape)
    for each in (buffer, copy):
        np.testing.assert_array_equal(each.transitions().act, expected, strict=True)


def test_fractions_do_not_pass_for_discrete_actions(path):
    buffer = import_dataset(write(path, d4rl()))
    with pytest.raises(UsageError, match="cannot represent"):
        buffer.bind(NUMBER, Discrete(2))
    assert buffer.transitions().act[0].tolist() == [1 / 32]
    with pytest.raises(FileFormatError, match=r"'discrete_action' is set, but 'actions' holds 0\.03"):
        import_dataset(write(path, d4rl(discrete_action=True)))


def test_limits_hold_for_a_dataset_as_a_whole(path, monkeypatch):
    with h5py.File(write(path, d4rl(observations=None)), "r+") as file:
        levels = [file.create_group(name) for name in ("observations", *"abcdefghijkl")]
        for upper, lower in pairwise(levels):
            upper.update(dict.fromkeys("0123456789", lower))
    with pytest.raises(FileFormatError, match="a second link to a group"):
        import_dataset(path)

    write(path, tianshou([1, 2, 3], info__env_id=[0, 0, 10**8]) | {"last_index": [2]}, _size=3)
    with pytest.raises(FileFormatError, match="past the limit of 1,048,576 envs"):
        import_dataset(path)

    monkeypatch.setattr("os.sysconf", {"SC_PAGE_SIZE": 10**6, "SC_PHYS_PAGES": 100}.get)
    with h5py.File(write(path, minari_episode(0, [0, 1], observations=None)), "r+") as file:
        for key in range(10**3):
            file.create_dataset(f"episode_0/observations/{key}", (2, 10**6), np.float32)
    with pytest.raises(FileFormatError, match=r"importing it needs 24\.0 GB"):
        import_dataset(path)


def cartpole_steps():
    frames = np.zeros((3, 4), np.float32)
    buffer = make(observation_space=gym.make("CartPole-v1").observation_space)
    buffer.add(counting(0, 3, "terminated", obs=frames, obs_next=frames))
    return buffer


def test_minari_recovers_the_env_of_an_export_and_of_its_copies(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    export_minari(cartpole_steps(), tmp_path / "id-v0", env="CartPole-v1")
    assert minari.load_dataset("id-v0", download=False).recover_environment().spec.id == "CartPole-v1"

    env = gym.make("CartPole-v1", max_episode_steps=7, sutton_barto_reward=True)
    export_minari(cartpole_steps(), tmp_path / "env-v0", env=env)
    import_dataset(tmp_path / "env-v0").resized(50).save_hdf5(tmp_path / "copy.h5")
    export_minari(CachedReplayBuffer.load_hdf5(tmp_path / "copy.h5"), tmp_path / "copy-v0")
    spec = minari.load_dataset("copy-v0", download=False).recover_environment().spec
    assert (spec.max_episode_steps, spec.kwargs) == (7, {"sutton_barto_reward": True})


@pytest.mark.parametrize(
    ("env", "message"),
    [("Pendulum-v1", "do not come from Pendulum-v1"), ("Nothing-v0", "cannot build"), (3, "env must be")],
)
def test_an_export_refuses_the_wrong_env(tmp_path, env, message):
    with pytest.raises(UsageError, match=message):
        export_minari(cartpole_steps(), tmp_path / "out", env=env)
    assert not list(tmp_path.iterdir())
