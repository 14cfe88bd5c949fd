"""The layout's traps: caches, spills, links, episode ends, frame stacks and memory."""

import pickle
import tracemalloc

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from tests.data.steps import NUMBER, assert_same, counting, each_row_once, make, seen
from tianshou_like.core.acting import Column
from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import tree_leaves
from tianshou_like.data import Batch, CachedReplayBuffer, describe


def test_cached_rows_count_and_are_sampled_as_often_as_any():
    buffer = make(num_envs=4, cache_size=8)
    buffer.add(counting(0, 4, "terminated"))
    buffer.add(counting(4, 5, env=1))
    buffer.add(counting(5, 10, env=3))
    assert len(buffer) == 10
    shares = np.bincount(np.array(seen(buffer.sample(50_000)), int)) / 50_000
    np.testing.assert_allclose(shares, np.full(10, 0.1), atol=0.006)


@pytest.mark.parametrize("cache_size", [1, 4, 10, 50])
def test_an_episode_that_outgrows_its_cache_stays_whole(cache_size):
    buffer = make(10, cache_size=cache_size)
    for t in range(10):
        buffer.add(counting(t, t + 1, "terminated" if t == 9 else None))
    (episode,) = buffer.episodes()
    assert seen(episode) == list(range(10))
    assert each_row_once(buffer, n_step=10, gamma=1.0).rew[0] == 45


def test_a_rollout_of_the_rings_size_loses_no_row():
    buffer = make(12, 3, cache_size=2)
    for t in range(4):
        for env in (2, 0, 1):
            buffer.add(counting(10 * env + t, 10 * env + t + 1, "truncated" if t == env else None, env))
    rows = buffer.transitions()
    assert seen(rows) == [0, 1, 2, 3, 10, 11, 12, 13, 20, 21, 22, 23]
    assert np.flatnonzero(rows.last).tolist() == [0, 3, 5, 7, 10, 11]
    assert [len(episode) for episode in buffer.episodes()] == [1, 3, 2, 2, 3, 1]


@pytest.mark.parametrize("store_obs_next", [True, False])
@pytest.mark.parametrize(
    ("end", "target"), [("truncated", 12.7), ("terminated", 1), ("both", 1), (None, 12.7)]
)
def test_only_termination_stops_bootstrapping(end, target, store_obs_next):
    buffer = make(store_obs_next=store_obs_next)
    buffer.add(counting(0, 3, end, rew=np.ones(3)))
    buffer.cut()
    buffer.add(counting(50, 53))
    rows = each_row_once(buffer, n_step=3, gamma=0.9)
    assert rows.obs_next[:3, 0].tolist() == [3, 3, 3]
    targets = rows.rew + rows.discount * (10 + rows.obs_next[:, 0])
    np.testing.assert_allclose(targets[:3], [1.9 + 0.81 * target, 1 + 0.9 * target, target], rtol=1e-6)


def test_n_step_targets_of_a_running_episode_whose_start_was_overwritten():
    buffer = make(4, cache_size=2)
    buffer.add(counting(1, 8))
    rows = each_row_once(buffer, n_step=3, gamma=0.5)
    assert seen(rows) == [3, 4, 5, 6, 7]
    assert (rows.rew + 8 * rows.discount).tolist() == [7.25, 9, 10.75, 11.5, 11]
    assert rows.discount.dtype == rows.rew.dtype == np.float32


def test_a_lost_life_stops_the_sum_but_not_the_episode_or_its_stack():
    buffer = make(columns={"life_lost": Column((), bool)}, frame_stack=2)
    buffer.add(counting(1, 5, life_lost=np.array([False, True, False, False])))
    rows = each_row_once(buffer, n_step=3, gamma=0.5)
    assert rows.rew.tolist() == [2, 2, 5, 4]
    assert rows.discount.tolist() == [0, 0, 0.25, 0.5]
    assert not rows.terminated.any()
    assert rows.obs[2, :, 0].tolist() == [2, 3]
    assert len(buffer.episodes()) == 1


def test_rewards_are_clipped_one_by_one_and_stored_raw():
    buffer = make()
    buffer.add(counting(0, 3, rew=[5, -7, 0.5]))
    assert each_row_once(buffer, n_step=2, gamma=0.5, reward_clip=1).rew.tolist() == [0.5, -0.75, 0.5]
    assert each_row_once(buffer, reward_clip=1).rew.tolist() == [1, -1, 0.5]
    assert buffer.transitions().rew.tolist() == [5, -7, 0.5]


def test_the_next_mask_is_that_of_the_last_step_summed():
    buffer, masks = (
        make(columns=dict.fromkeys(["mask", "mask_next"], Column((4,), bool))),
        np.eye(4, dtype=bool),
    )
    buffer.add(counting(0, 3, mask=masks[:3], mask_next=masks[1:]))
    rows = each_row_once(buffer, n_step=2, gamma=0.9)
    assert rows.mask.argmax(1).tolist() == [0, 1, 2]
    assert rows.mask_next.argmax(1).tolist() == [2, 3, 3]


def test_samples_are_the_same_whether_or_not_next_observations_are_stored():
    buffers = [make(7, 2, cache_size=2, store_obs_next=twice) for twice in (True, False)]
    for start in range(0, 40, 4):
        for buffer in buffers:
            buffer.add(counting(start, start + 3, "truncated" if start % 8 else None, env=start % 3 % 2))
        assert_same(*(buffer.sample(32, n_step=2, gamma=0.9) for buffer in buffers))


def test_stacks_are_padded_with_the_first_frame_of_their_own_episode():
    buffer = make(frame_stack=3)
    buffer.add(counting(1, 4, "terminated"))
    buffer.add(counting(11, 13))
    rows = each_row_once(buffer)
    assert rows.obs[..., 0].tolist() == [[1, 1, 1], [1, 1, 2], [1, 2, 3], [11, 11, 11], [11, 11, 12]]
    assert rows.obs_next[..., 0].tolist() == [[1, 1, 2], [1, 2, 3], [2, 3, 4], [11, 11, 12], [11, 12, 13]]
    assert not buffer.store_obs_next


def test_stacks_keep_their_history_through_a_wrap_and_a_clear():
    buffer = make(2, cache_size=1, frame_stack=3)
    buffer.add(counting(1, 10))
    assert each_row_once(buffer).obs[..., 0].tolist() == [[5, 6, 7], [6, 7, 8], [7, 8, 9]]
    buffer.clear()
    buffer.clear()
    assert len(buffer) == len(buffer.transitions()) == len(buffer.episodes()) == 0
    buffer.add(counting(10, 11))
    assert buffer.transitions().obs[..., 0].tolist() == [[8, 9, 10]]
    buffer.clear()
    buffer.cut()
    buffer.add(counting(20, 21))
    assert buffer.transitions().obs[..., 0].tolist() == [[20, 20, 20]]


@pytest.mark.parametrize("n", [3, 40_000], ids=["one-block", "array-by-array"])
def test_every_kind_of_space_comes_back_as_it_went_in(n):
    arm = Tuple([Box(-1, 1, (2,), np.float64), Discrete(3, start=-1), MultiBinary(3)])
    space = Dict({"arm": arm, "eye": Box(0, 255, (2, 3), np.uint8), "none": Box(0, 1, (0,))})
    buffer = make(
        n,
        observation_space=space,
        action_space=MultiDiscrete([3, 4]),
        obs_dtype="float32",
        columns={"logp": Column()},
        info_keys={"where": Column((2,), "int16")},
    )
    rng = np.random.default_rng(0)
    arms = rng.random((n, 2), np.float32), rng.integers(-1, 2, n), rng.integers(0, 2, (n, 3), np.int8)
    obs = {"arm": arms, "eye": rng.integers(0, 256, (n, 2, 3), np.uint8), "none": np.zeros((n, 0), "f4")}
    rows = counting(0, n, obs=obs, obs_next=obs, act=rng.integers(0, 3, (n, 2)), last=np.arange(n) == n - 1)
    rows.logp, rows.info = np.full(n, np.nan, "f4"), {"where": rng.integers(-9, 9, (n, 2), np.int16)}
    buffer.add(rows)
    assert_same(buffer.transitions(), rows)
    sample = buffer.sample(n)
    sample.last = sample.rew == n - 1
    assert_same(sample, rows[sample.rew.astype(int)])


def test_results_are_contiguous_copies():
    buffer, rows = make(), counting(0, 5)
    buffer.add(rows)
    rows.obs[:] = -1
    for result in (buffer.transitions(), buffer.sample(4, gamma=0.9), *buffer.episodes()):
        for leaf in tree_leaves(vars(result)):
            assert leaf.flags.c_contiguous
            assert leaf.flags.aligned
            leaf[...] = 0
    assert_same(buffer.transitions(), counting(0, 5, last=np.arange(5) == 4))


def test_a_copy_shares_nothing_with_its_original():
    original = make()
    original.add(counting(0, 2))
    copy = pickle.loads(pickle.dumps(original))
    copy.add(counting(2, 4))
    original.add(counting(7, 8))
    assert (seen(original.transitions()), seen(copy.transitions())) == ([0, 1, 7], [0, 1, 2, 3])


def test_binding_allocates_seeds_and_adds_columns():
    buffer = CachedReplayBuffer(10, info_keys=["speed"])
    assert (len(buffer), buffer.episodes(), buffer.info_keys) == (0, [], {"speed": Column()})
    buffer.bind(NUMBER, Discrete(2), seed=5)
    buffer.add(counting(0, 2, info={"speed": [1, 2]}))
    columns = {"logp": Column(), "mask": Column((2,), "bool"), "count": Column((), "int32")}
    buffer.bind(NUMBER, Discrete(2), columns=columns, seed=6)
    buffer.add(counting(2, 3, info={"speed": [3]}, logp=[-1], mask=[[True, False]], count=[7]))
    rows = buffer.transitions()
    np.testing.assert_array_equal(rows.logp, [np.nan, np.nan, -1])
    assert rows.mask.tolist() == [[True, True], [True, True], [True, False]]
    assert (rows.count.tolist(), rows.info["speed"].tolist()) == ([0, 0, 7], [1, 2, 3])
    assert (buffer.seed, buffer.columns) == (5, columns)
    with pytest.raises(UsageError, match=r"action_space is Discrete\(2\), but got Discrete\(3\)"):
        buffer.bind(NUMBER, Discrete(3))
    with pytest.raises(UsageError, match="holds 'logp' as"):
        buffer.bind(NUMBER, Discrete(2), columns={"logp": Column((2,))})


def test_the_seed_alone_decides_the_samples():
    def draws(own, offered):
        buffer = make(seed=own)
        buffer.bind(NUMBER, Discrete(2), seed=offered)
        buffer.add(counting(0, 50))
        return seen(buffer.sample(20))

    assert draws(1, None) == draws(1, 2) == draws(None, 1) != draws(2, None)


def test_resizing_keeps_the_newest_steps_for_any_number_of_envs():
    buffer = make(100, 3, cache_size=50)
    for t in range(10):
        for env in range(3):
            buffer.add(counting(100 * env + t, 100 * env + t + 1, env=env))
    small = buffer.resized(6, num_envs=2, prioritized=True, obs_dtype="float16", columns={"logp": Column()})
    small.add(counting(50, 51, logp=[0]))
    assert [seen(episode) for episode in small.episodes()] == [[8, 9], [208, 209], [50], [108, 109]]
    assert small.sample(4).obs.dtype == np.float16
    assert small.sample(4).weight.tolist() == [1, 1, 1, 1]
    assert len(buffer) == 30
    with pytest.raises(UsageError, match="did you mean 'prioritized'"):
        buffer.resized(prioritised=True)
    with pytest.raises(UsageError, match="frame_stack=1, which cannot change"):
        buffer.resized(frame_stack=4)
    with pytest.raises(UsageError, match=r"act holds 1, outside Discrete\(1\)"):
        buffer.resized(action_space=Discrete(1))


def allocated_by(work):
    work()  # kernels load first
    tracemalloc.start()
    try:
        kept = work()
        return tracemalloc.get_traced_memory()[0], kept
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("num_envs", [1, 8, 4096])
def test_a_row_costs_at_most_24_bytes_beyond_its_fields(num_envs):
    nbytes, buffer = allocated_by(lambda: make(1_000_000, num_envs))
    rows = buffer.size + num_envs * buffer.cache_size
    assert rows <= 1.04 * buffer.size
    assert nbytes <= rows * (4 + 4 + 8 + 4 + 1 + 1 + 24) + 32 * num_envs + 20_000


def test_stacked_images_take_little_more_than_a_byte_a_pixel():
    def fill():
        buffer = make(5000, 2, observation_space=Box(0, 255, (84, 84), np.uint8), frame_stack=4)
        frames = np.zeros((200, 84, 84), np.uint8)
        for i in range(30):
            buffer.add(counting(0, 200, "terminated", i % 2, obs=frames, obs_next=frames))
        return buffer

    nbytes, buffer = allocated_by(fill)
    assert nbytes <= 1.1 * 84 * 84 * len(buffer)


def test_memory_levels_off_far_past_capacity():
    def fill(rounds):
        buffer = make(500, 2, frame_stack=4, prioritized=True)
        for _ in range(rounds):
            buffer.add(counting(0, 1000, terminated=np.ones(1000, bool)))
        for i in range(rounds):
            buffer.add(counting(1000 * i, 1000 * (i + 1), env=1))
        return buffer

    assert allocated_by(lambda: fill(100))[0] <= allocated_by(lambda: fill(2))[0] + 5000


def test_describe_counts_episodes_and_returns():
    buffer = make(num_envs=2)
    buffer.add(counting(1, 4, "terminated"))
    buffer.add(counting(5, 7, "truncated", env=1))
    buffer.add(counting(0, 4))
    text = " ".join(describe(buffer).split())
    assert "steps 9 episodes 3: 1 terminated, 1 truncated, 1 unfinished" in text
    assert "return mean 8.5, min 6, max 11" in text
    assert "length mean 2.5, min 2, max 3" in text
    assert "obs float32[1]" in text
    assert describe(CachedReplayBuffer(5)).split()[:2] == ["steps", "0"]


def test_a_batch_selects_rows_and_fields():
    batch = Batch(obs={"a": np.arange(3), "b": (np.arange(3) * 2,)}, rew=np.ones(3))
    assert (len(batch), len(batch[1:]), "rew" in batch, "act" in batch) == (3, 2, True, False)
    assert batch[[2, 0]]["obs"]["b"][0].tolist() == [4, 0]
