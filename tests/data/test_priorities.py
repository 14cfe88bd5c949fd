"""Prioritised replay: proportions, weights, and updates that arrive late."""

import numpy as np
import pytest

from tests.data.steps import counting, each_row_once, make, seen
from tianshou_like.core.errors import DivergenceError, UsageError
from tianshou_like.data.read_kernels import draw_by_priority


@pytest.mark.parametrize("size", [1, 3, 4096])
@pytest.mark.parametrize("fill", [0.5, 1, 2.5], ids=["part-filled", "full", "wrapped"])
def test_only_written_rows_are_drawn_in_proportion_to_priority(size, fill):
    buffer = make(size, prioritized=True, alpha=0.5)
    buffer.add(counting(1, 1 + int(np.ceil(fill * size))))
    stored = np.array(seen(buffer.transitions()), int)
    rows = buffer.sample(100_000)
    buffer.update_priorities(rows, -((rows.rew % 3 + 1) ** 2))

    rows = buffer.sample(100_000, beta=0.5)
    assert np.isin(seen(rows), stored).all()
    mass = np.bincount(stored % 3, stored % 3 + 1, 3)
    shares = np.bincount(rows.rew.astype(int) % 3, minlength=3) / len(rows)
    np.testing.assert_allclose(shares, mass / mass.sum(), atol=0.006)
    assert rows.weight.dtype == np.float32
    np.testing.assert_allclose(rows.weight, (((stored % 3).min() + 1) / (rows.rew % 3 + 1)) ** 0.5, rtol=1e-5)


def test_a_priority_moves_with_its_row_and_new_rows_get_the_largest():
    buffer = make(cache_size=4, prioritized=True, alpha=1)
    buffer.add(counting(0, 3))
    buffer.update_priorities(each_row_once(buffer), [1, 4, 2])
    buffer.add(counting(3, 4, "terminated"))
    np.testing.assert_allclose(each_row_once(buffer).weight, [1, 0.25, 0.5, 0.25], rtol=1e-5)


@pytest.mark.parametrize("event", ["moved", "moved and replaced", "overwritten", "cleared"])
def test_a_late_update_never_lands_on_another_step(event):
    buffer = make(4, cache_size=4, prioritized=True, alpha=1)
    buffer.add(counting(0, 2, "terminated" if event == "overwritten" else None))
    old = each_row_once(buffer)
    if event == "cleared":
        buffer.clear()
    buffer.cut()
    if event != "moved":
        buffer.add(counting(10, 14, "terminated" if event == "overwritten" else None))
    buffer.update_priorities(old, [1000, 1000])
    rows = buffer.sample(2000)
    assert (rows.weight == 1).all()
    assert set(seen(rows)) == set(seen(buffer.transitions()))


def test_extreme_errors_leave_every_draw_valid():
    buffer = make(prioritized=True, alpha=1)
    buffer.add(counting(1, 4))
    rows = each_row_once(buffer)
    buffer.update_priorities(rows, [0, 0, 0])
    assert seen(each_row_once(buffer)) == [1, 2, 3]
    buffer.update_priorities(rows, [1e308, 0, 1e308])
    drawn = buffer.sample(100)
    assert (set(seen(drawn)), set(drawn.weight)) == ({1, 3}, {1})


def test_a_draw_at_the_very_end_does_not_reach_an_empty_row():
    tree = np.array([1, 0.3, 0.3, 0, 0.1, 0.2, 0, 0])
    rows, weight = np.empty(2, np.int64), np.empty(2, np.float32)
    draw_by_priority(tree, np.array([0.0, 1.0]), 1.0, rows, weight)
    assert (rows.tolist(), weight.tolist()) == ([0, 1], [1, 0.5])


def test_bad_updates_are_refused_and_change_nothing():
    buffer = make(prioritized=True)
    buffer.add(counting(0, 2))
    rows = each_row_once(buffer)
    with pytest.raises(DivergenceError, match="TD error is NaN"):
        buffer.update_priorities(rows, [5, np.nan])
    with pytest.raises(UsageError, match=r"shape \(3,\), expected \(2,\)"):
        buffer.update_priorities(rows, [1, 2, 3])
    with pytest.raises(UsageError, match="Batch that sample returned"):
        buffer.update_priorities(buffer.transitions(), [1, 2])
    with pytest.raises(UsageError, match="prioritized=True"):
        make().update_priorities(rows, [1, 2])
    with pytest.raises(UsageError, match="not sampled from this buffer"):
        make(2, prioritized=True).update_priorities(rows, [1, 2])
    assert (buffer.sample(50).weight == 1).all()
