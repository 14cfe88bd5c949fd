"""Samples in windows, against the plain lists of `test_model`."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.steps import counting, make, seen
from tests.data.test_model import GAMMA, SPACE, SUMMED, Model, as_batch, check_rows
from tianshou_like import UsageError
from tianshou_like.data import CachedReplayBuffer, Sampler

ENDS = [None] * 8 + ["terminated", "truncated", "last"]


def stored_episode(model, step):
    """The stored steps of the episode of `step`."""
    before = {one.successor: one for one in model.steps()}
    while step in before:
        step = before[step]
    episode = [step]
    while episode[-1].successor:
        episode.append(episode[-1].successor)
    return episode


def check_windows(batch, model, stack, seq_len, burn_in, n_step):
    def stacked(frames):
        return frames[-1] if stack == 1 else ([frames[0]] * stack + frames)[-stack:]

    by_number, windows = {step.number: step for step in model.steps()}, batch.windows
    chains = []
    assert windows.window.tolist() == [row // seq_len for row in range(len(batch))]
    for row, number in enumerate(batch.act.tolist()):
        step, window, time = by_number[number], windows.window[row], windows.time[row]
        episode = stored_episode(model, step)
        place = episode.index(step)
        chains.append(episode[place : place + n_step])
        assert burn_in <= time < burn_in + seq_len
        assert windows.time_next[row] == time + len(chains[-1])

        # Up to its `obs_next`, the row's window holds its episode, behind any padding.
        padding = max(time - place, 0)
        assert windows.has_begun[:, window].tolist() == [False] * padding + [True] * (burn_in - padding)
        history = episode[max(place - time, 0) : place + len(chains[-1])]
        frames = [stacked(one.frames) for one in history]
        frames.append(stacked([*history[-1].frames, history[-1].frame_next]))
        span = slice(padding, windows.time_next[row] + 1)
        assert windows.obs["n"][span, window].tolist() == frames
        assert windows.obs["x"][span, window, ..., 0].tolist() == frames
        assert windows.act[span, window][:-1].tolist() == [one.number for one in history]
    check_rows(batch, [chain[0] for chain in chains], [chain[-1] for chain in chains], stack)
    assert batch.rew.tolist() == [sum(GAMMA**k * step.number for k, step in enumerate(c)) for c in chains]
    assert batch.discount.tolist() == [0 if c[-1].end == "terminated" else GAMMA ** len(c) for c in chains]
    return [chain[0] for chain in chains]


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**32),
    sizes=st.tuples(st.integers(1, 30), st.integers(1, 3), st.integers(1, 6)),
    options=st.sampled_from([{}, {"store_obs_next": False}, {"frame_stack": 2}, {"prioritized": True}]),
    seq_len=st.integers(1, 6),
    burn_in=st.integers(0, 4),
    n_step=st.integers(1, 3),
)
def test_windows_hold_what_plain_lists_do(seed, sizes, options, seq_len, burn_in, n_step):
    """Envs add steps in any order, as they do under an `AsyncCollector`, while the ring wraps."""
    (size, num_envs, cache_size), rng = sizes, np.random.default_rng(seed)
    spaces = {"observation_space": SPACE, "action_space": Discrete(100_000)}
    buffer = CachedReplayBuffer(size, num_envs, cache_size=cache_size, seed=0, **spaces, **SUMMED, **options)
    buffer.alpha, model = 1.0, Model(*sizes)
    for _ in range(6):
        if rng.random() < 0.1:
            buffer.clear()
            model.clear()
        envs = rng.integers(num_envs, size=rng.integers(1, 25)).tolist()
        buffer.add(as_batch([model.add(env, ENDS[rng.integers(len(ENDS))], False) for env in envs]))
        batch = buffer.sample(14, n_step=n_step, gamma=GAMMA, seq_len=seq_len, burn_in=burn_in)
        assert len(batch) == 14
        steps = check_windows(batch, model, buffer.frame_stack, seq_len, burn_in, n_step)
        if buffer.prioritized:  # a window has the weight of the step that was drawn, which is its first row
            drawn = np.array([step.priority for step in steps[::seq_len]])
            np.testing.assert_allclose(batch.weight, (drawn.min() / drawn).repeat(seq_len)[:14], rtol=1e-5)
            buffer.update_priorities(batch, batch.act)
            for step in steps:
                step.priority = step.number + 1e-6
                model.top_priority = max(model.top_priority, step.priority)


@pytest.mark.parametrize("prioritized", [False, True])
def test_every_step_counts_alike_whatever_its_place_and_the_length_of_its_episode(prioritized):
    buffer = make(prioritized=prioritized, alpha=1.0)
    for start, stop in ((0, 1), (1, 4), (4, 15), (15, 20)):
        buffer.add(counting(start, stop, "terminated"))
    if prioritized:
        batch = buffer.sample(2000)
        buffer.update_priorities(batch, 1 + batch.rew % 3)
    batch = buffer.sample(400_000, seq_len=4)
    totals = np.bincount(np.array(seen(batch), int), batch.weight if prioritized else None)
    np.testing.assert_allclose(totals / totals.sum(), 1 / 20, rtol=0.06)


def test_a_whole_window_has_each_of_its_steps_once():
    buffer = make(1000)
    buffer.add(counting(0, 1000))
    windows = np.sort(np.reshape(seen(buffer.sample(500, seq_len=5)), (100, 5)))
    inner = windows[(windows[:, 0] > 0) & (windows[:, -1] < 999)]
    assert len(inner) > 90
    assert (np.diff(inner) == 1).all()


def test_rows_of_a_sample_keep_their_windows():
    buffer = make()
    buffer.add(counting(0, 30))
    part = buffer.sample(16, seq_len=4, burn_in=2)[np.array([9, 2, 15])]
    assert part.windows.obs[part.windows.time, part.windows.window].tolist() == part.obs.tolist()
    assert "obs=float32[3, 1]" in repr(part)


@pytest.mark.parametrize(
    ("options", "keywords", "message"),
    [
        ({}, {"seq_len": 0}, "seq_len must be a whole number of at least 1"),
        ({}, {"seq_len": 2, "burn_in": -1}, "burn_in must be a whole number of at least 0"),
        ({}, {"burn_in": 2}, "burn_in needs seq_len"),
        ({}, {"seq_len": 10**15}, "windows of 1,000,000,000,000,001 steps needs"),
        ({"sampler": Sampler()}, {"seq_len": 2}, "leave out one of the two"),
    ],
)
def test_what_cannot_be_sampled_is_refused(options, keywords, message):
    buffer = make(**options)
    buffer.add(counting(0, 5))
    with pytest.raises(UsageError, match=message):
        buffer.sample(4, **keywords)
