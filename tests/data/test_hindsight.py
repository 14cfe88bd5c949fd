"""Hindsight on episodes whose samples can be worked out on paper."""

import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from tests.data.steps import NUMBER, assert_same, make
from tianshou_like import DivergenceError, UsageError
from tianshou_like.data import Batch, CachedReplayBuffer, Hindsight

pytestmark = pytest.mark.filterwarnings("error")

SPACE = Dict({"achieved_goal": NUMBER, "desired_goal": NUMBER})


def arrived(achieved, desired, info):
    return (achieved == desired).all(-1)


def sparse(achieved, desired, info):
    return arrived(achieved, desired, info) - 1.0


def dense(achieved, desired, info):
    return -abs(achieved - desired)[..., 0]


def walk(sampler, goal=9, *, length=4, fields=None, **options):
    """A buffer with one episode, whose step t goes from t to t + 1, and has t as its action."""
    t = np.arange(length)
    desired = np.full((length, 1), goal)
    steps = {
        "obs": {"achieved_goal": t[:, None], "desired_goal": desired},
        "obs_next": {"achieved_goal": t[:, None] + 1, "desired_goal": desired},
        "act": t,
        "rew": (t + 1 == goal) - 1.0,
        "terminated": t + 1 == goal,
        "truncated": np.zeros(length, bool),
    }
    buffer = make(observation_space=SPACE, action_space=Discrete(length), sampler=sampler, **options)
    buffer.add(Batch(**steps | (fields or {})))
    return buffer


def goals(batch):
    return batch.obs["desired_goal"][:, 0].astype(int)


def outcomes(batch, *names):
    """For each step and goal in `batch`, its values of `names`."""
    rows = set(zip(batch.act.tolist(), goals(batch).tolist(), *(batch[name].tolist() for name in names)))
    found = {row[:2]: row[2:] for row in rows}
    assert len(found) == len(rows)
    return found


@pytest.mark.parametrize(
    ("strategy", "chances"),
    [
        ("future", [[1 / 3, 1 / 3, 1 / 3], [0, 1 / 2, 1 / 2], [0, 0, 1]]),
        ("final", [[0, 0, 1]] * 3),
        ("episode", [[1 / 3] * 3] * 3),
    ],
)
def test_each_goal_is_drawn_as_often_as_its_strategy_says(strategy, chances):
    batch = walk(Hindsight(sparse, arrived, strategy=strategy), length=3).sample(30_000)
    counts = np.zeros((3, 10))
    np.add.at(counts, (batch.act, goals(batch)), 1)
    shares = counts / counts.sum(1, keepdims=True)
    np.testing.assert_allclose(shares[:, 1:4], 0.8 * np.array(chances), atol=0.02)
    assert counts[:, 9].sum() == 6000


def test_the_share_holds_on_average_for_batches_of_one():
    buffer = walk(Hindsight(sparse, arrived, share=0.25))
    assert np.mean([goals(buffer.sample(1))[0] != 9 for _ in range(1000)]) == pytest.approx(0.25, abs=0.05)


def test_a_sum_stops_where_the_new_goal_is_reached_and_bootstraps_where_the_old_one_was():
    buffer = walk(Hindsight(sparse, arrived, strategy="episode", share=1), goal=4)
    batch = buffer.sample(500, n_step=3, gamma=0.5)
    batch.reached = batch.obs_next["achieved_goal"][:, 0]
    found = outcomes(batch, "rew", "discount", "terminated", "reached")
    assert found[0, 1] == (0, 0, True, 1)
    assert found[0, 2] == (-1, 0, True, 2)
    assert found[0, 4] == (-1.75, 0.125, False, 3)
    assert found[2, 1] == (-1.5, 0.25, False, 4)
    assert found[3, 4] == (0, 0, True, 4)


def test_a_fall_ends_the_episode_under_any_goal():
    fell = {"terminated": np.arange(4) == 3}
    found = outcomes(
        walk(Hindsight(sparse, arrived, strategy="episode"), fields=fell).sample(500), "terminated"
    )
    assert found[3, 1] == (True,)
    assert found[2, 1] == (False,)


def not_implemented(achieved, desired, info):
    raise NotImplementedError


@pytest.mark.parametrize("compute_terminated", [None, not_implemented])
@pytest.mark.parametrize("compute_reward", [sparse, dense])
def test_without_compute_terminated_arrivals_end_if_real_ones_do(compute_reward, compute_terminated):
    fields = {"rew": compute_reward(np.arange(1, 5)[:, None], np.array([4]), {})}
    batch = walk(Hindsight(compute_reward, compute_terminated, strategy="episode"), 4, fields=fields).sample(
        200
    )
    assert batch.terminated.tolist() == (goals(batch) == batch.act + 1).tolist()


@pytest.mark.parametrize("compute_reward", [sparse, dense])
@pytest.mark.parametrize("goal", [2, 9], ids=["passed", "never-reached"])
def test_without_compute_terminated_a_fall_is_no_arrival(compute_reward, goal):
    rew = compute_reward(np.arange(1, 5)[:, None], np.array([goal]), {})
    fields = {"rew": rew, "terminated": np.arange(4) == 3}
    batch = walk(Hindsight(compute_reward), goal, fields=fields).sample(200)
    assert batch.terminated.tolist() == (batch.act == 3).tolist()


def test_the_radius_of_an_arrival_is_found_from_a_dense_reward_and_saved(tmp_path):
    buffer = make(observation_space=SPACE, sampler=Hindsight(dense, strategy="episode"))
    for goal in (3.1, 3.15, 3.2, 3.25, 3.3):
        place, desired = np.array([[0], [1], [2.6], [3]]), np.full((3, 1), goal)
        obs, obs_next = ({"achieved_goal": x, "desired_goal": desired} for x in (place[:-1], place[1:]))
        flags = {"terminated": [False, False, True], "truncated": [False] * 3}
        buffer.add(Batch(obs=obs, obs_next=obs_next, act=[0] * 3, rew=dense(place[1:], desired, {}), **flags))
    buffer.sample(200)
    with h5py.File(tmp_path / "buffer.h5", "w") as file:
        buffer.write_to(file)
        buffer.sampler = Hindsight(dense, strategy="episode")
        buffer.restore_from(file)
    for _ in range(30):
        batch = buffer.sample(4)
        assert batch.terminated.tolist() == (batch.rew > -0.35).tolist()


@pytest.mark.parametrize("n_step", [1, 2])
def test_a_new_goal_changes_only_the_goals_part_of_a_reward(n_step):
    buffer = walk(Hindsight(sparse, arrived, strategy="final", share=1), fields={"rew": [-1, -11, -1, -1.5]})
    found = outcomes(buffer.sample(100, n_step=n_step, gamma=0.5), "rew")
    assert [found[t, 4][0] for t in range(4)] == {1: [-1, -11, -1, -0.5], 2: [-6.5, -11.5, -1.25, -0.5]}[
        n_step
    ]


def test_a_crash_keeps_its_penalty_when_it_first_happens_after_sampling_began():
    buffer = walk(Hindsight(sparse, arrived, strategy="final", share=1), size=6, cache_size=2)
    buffer.sample(8)
    buffer.add(walk(None, length=2, fields={"rew": [-11, -1], "act": [0, 0]}).transitions())
    batch = buffer.sample(100)
    assert set(batch.rew[goals(batch) == 2].tolist()) == {-11, 0}


def test_a_new_prize_is_not_taken_for_a_penalty_of_older_steps():
    prizes = [1.0]
    sampler = Hindsight(lambda *args: prizes[-1] * arrived(*args), arrived, strategy="episode", share=1)
    buffer = walk(sampler, goal=4, fields={"rew": [0, 0, 0, 1]})
    buffer.sample(8)
    prizes.append(5.0)
    batch = buffer.sample(100)
    assert batch.rew.tolist() == (5 * batch.terminated).tolist()


def test_a_step_that_draws_the_next_goal_was_paid_for_the_one_before():
    t = np.arange(4)[:, None]
    fields = {"obs": {"achieved_goal": t, "desired_goal": [[2], [2], [9], [9]]}, "rew": [-1, 0, -1, -1]}
    fields["obs_next"] = {"achieved_goal": t + 1, "desired_goal": [[2], [9], [9], [9]]}
    found = outcomes(walk(Hindsight(sparse, strategy="final", share=1), fields=fields).sample(100), "rew")
    assert [found[t, 4][0] for t in range(4)] == [-1, -1, -1, 0]


def subtracts_in_place(achieved, desired, info):
    desired -= achieved
    return (desired == 0).all(-1) - 1.0


@pytest.mark.parametrize(
    "compute_reward",
    [
        lambda achieved, desired, info: float(np.linalg.norm(achieved - desired) < 0.5) - 1,
        lambda achieved, desired, info: 0 if achieved == desired else -1,
        lambda achieved, desired, info: (achieved == desired).all(axis=1) - 1.0,
        lambda achieved, desired, info: (achieved == desired) - 1.0,
        lambda achieved, desired, info: (achieved[..., 0] == desired.max()) - 1.0,
        subtracts_in_place,
    ],
    ids=["one-for-all", "raises-on-batches", "batches-only", "column", "wrong-on-batches", "in-place"],
)
def test_rewards_are_right_however_the_function_treats_a_batch(compute_reward):
    assert_same(
        walk(Hindsight(compute_reward, arrived)).sample(50), walk(Hindsight(sparse, arrived)).sample(50)
    )


def test_a_function_that_takes_batches_is_called_once_a_sample():
    calls = []
    buffer = walk(Hindsight(lambda *args: calls.append(len(args[0])) or sparse(*args)))
    buffer.sample(50)
    calls.clear()
    buffer.sample(50)
    assert calls == [40]


def test_info_reaches_a_function_of_single_steps():
    def compute_reward(achieved, desired, info):
        return float(sparse(achieved, desired, info)) - float(info["cost"])

    fields = {"info": {"cost": np.arange(4)}, "rew": -1.0 - np.arange(4)}
    batch = walk(Hindsight(compute_reward), fields=fields, info_keys=["cost"]).sample(50)
    assert batch.rew.tolist() == ((goals(batch) == batch.act + 1) - 1 - batch.act).tolist()


def test_info_that_was_not_kept_is_named():
    with pytest.raises(UsageError, match="add 'cost' to info_keys"):
        walk(Hindsight(lambda achieved, desired, info: info["cost"])).sample(8)
    with pytest.raises(UsageError, match="add 'cost' to info_keys"):
        walk(Hindsight(lambda achieved, desired, info: info.get("cost", 0))).sample(8)
    optional = Hindsight(lambda achieved, desired, info: info.get("cost", -1))
    assert walk(optional).sample(8).rew.tolist() == [-1] * 8


@pytest.mark.parametrize("rew", [[-10, -10, -10, 0], [-1, -1, -1, 50]], ids=["scale", "bonus"])
def test_a_reward_for_the_goal_that_compute_reward_lacks_is_refused(rew):
    with pytest.raises(UsageError, match="compute_reward must return all of the reward that depends on"):
        walk(Hindsight(sparse, arrived), goal=4, fields={"rew": rew}).sample(64)
    whole = Hindsight(lambda *args: np.where(arrived(*args), rew[-1], rew[0]), arrived)
    batch = walk(whole, goal=4, fields={"rew": rew}).sample(64)
    assert batch.rew.tolist() == np.where(batch.terminated, rew[-1], rew[0]).tolist()


def test_a_function_that_expects_other_goals_is_named():
    with pytest.raises(UsageError, match=r"compute_reward raised IndexError.*float32\[1\]"):
        walk(Hindsight(lambda achieved, desired, info: achieved["arm"] == desired["arm"])).sample(8)


@pytest.mark.parametrize(
    ("result", "error"), [(None, UsageError), (np.zeros(2), UsageError), (np.nan, DivergenceError)]
)
def test_a_reward_that_is_no_finite_number_is_an_error(result, error):
    with pytest.raises(error, match="compute_reward"):
        walk(Hindsight(lambda *args: result)).sample(8)


def test_priorities_choose_the_rows_and_take_their_errors():
    buffer = walk(Hindsight(sparse, arrived), prioritized=True, alpha=1.0)
    batch = buffer.sample(100)
    buffer.update_priorities(batch, batch.act + 1.0)
    batch = buffer.sample(20_000, beta=1.0)
    np.testing.assert_allclose(np.bincount(batch.act) / 20_000, [0.1, 0.2, 0.3, 0.4], atol=0.02)
    np.testing.assert_allclose(batch.weight, 1 / (batch.act + 1), rtol=1e-5)


def test_sampling_changes_no_stored_step_and_goes_on_alike_after_a_save(tmp_path):
    buffer = walk(Hindsight(sparse, arrived), cache_size=3)
    before = buffer.transitions()
    buffer.sample(50)
    assert_same(buffer.transitions(), before)
    buffer.save_hdf5(tmp_path / "buffer.h5")
    loaded = CachedReplayBuffer.load_hdf5(tmp_path / "buffer.h5")
    loaded.sampler = Hindsight(sparse, arrived)
    assert_same(loaded.sample(50), buffer.sample(50))


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (NUMBER, "Dict observations"),
        (Dict({"achieved_goal": NUMBER}), "Dict observations"),
        (Dict({"achieved_goal": NUMBER, "desired_goal": Box(0, 1, (2,))}), "one shape"),
        (Dict({"achieved_goal": SPACE, "desired_goal": SPACE}), "one array"),
        (Dict({"achieved_goal": Box(0, 1, ()), "desired_goal": Discrete(2)}), "one dtype"),
    ],
)
def test_spaces_without_matching_goals_are_refused(space, message):
    with pytest.raises(UsageError, match=message):
        make(observation_space=space, sampler=Hindsight(sparse))
    with pytest.raises(UsageError, match=message):
        make(observation_space=space).sampler = Hindsight(sparse)


@pytest.mark.parametrize("options", [{"strategy": "futur"}, {"share": 4}, {"compute_terminated": True}])
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Hindsight(sparse, **options)
