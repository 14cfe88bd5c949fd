import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tianshou_like.kernels.matmul import multiply, scratch_size

sides = st.sampled_from([1, 2, 5, 6, 7, 16, 17, 33, 63, 64, 88, 89, 128, 135, 177, 256, 300])
GUARD = 64


def guarded(size):
    """An array full of NaN inside a fence, so that reading stale memory or writing past an end shows."""
    fenced = np.full(size + 2 * GUARD, 7, np.float32)
    fenced[GUARD:-GUARD] = np.nan
    return fenced, fenced[GUARD:-GUARD]


@settings(max_examples=1500)
@given(sides, sides, sides, st.sampled_from([0, 0.1, 0.5, 1]), *[st.booleans()] * 4)
def test_every_path_equals_the_exact_product(m, k, n, density, flip_a, flip_b, biased, relu):
    rng = np.random.default_rng([m, k, n])
    # Small whole numbers, whose sums are exact in any order.
    a = (rng.integers(-4, 5, (m, k)) * (rng.random((m, k)) < density)).astype(np.float32)
    b, bias = rng.integers(-4, 5, (k, n)).astype(np.float32), rng.integers(-9, 9, n).astype(np.float32)
    floor = np.float32(0 if relu else -np.inf)
    (out_fence, out), (scratch_fence, scratch) = guarded(m * n), guarded(scratch_size(m, k, flip_a))
    left, right = (x.T.copy() if flip else x for x, flip in ((a, flip_a), (b, flip_b)))
    added = bias if biased else bias[:0]
    multiply(left, flip_a, right, flip_b, added, floor, out.reshape(m, n), scratch, left)
    np.testing.assert_array_equal(out.reshape(m, n), np.maximum(a @ b + bias * biased, floor))
    for fence in (out_fence, scratch_fence):
        assert (fence[:GUARD] == 7).all()
        assert (fence[-GUARD:] == 7).all()


def test_a_nan_is_not_taken_for_a_zero_or_lost_in_the_relu():
    a, out = np.zeros((128, 128), np.float32), np.zeros((128, 128), np.float32)
    a[100, 3] = np.nan
    multiply(
        a,
        False,
        np.ones_like(a),
        False,
        a[0, :0],
        np.float32(0),
        out,
        guarded(scratch_size(128, 128, False))[1],
        a,
    )
    assert np.isnan(out).all(1).nonzero()[0].tolist() == [100]


def product(a, b, bias, *, flip_b, relu):
    (m, k), n = a.shape, b.shape[1]
    out, scratch = guarded(m * n)[1].reshape(m, n), guarded(scratch_size(m, k, False))[1]
    floor = np.float32(0 if relu else -np.inf)
    multiply(a, False, b.T.copy() if flip_b else b, flip_b, bias, floor, out, scratch, a)
    return out


def whole_numbers(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("density", [0.1, 1])
@pytest.mark.parametrize("kept", [np.s_[:0], np.s_[:1], np.s_[-1:], np.s_[::2], np.s_[9:]])
def test_rows_of_zeros_are_skipped_and_still_get_the_bias(kept, density, biased, relu):
    a, b, bias = np.zeros((70, 65), np.float32), whole_numbers(65, 135), whole_numbers(135)
    a[kept] = (whole_numbers(70, 65) * (np.random.default_rng(0).random(a.shape) < density))[kept]
    a[5, :-1] = 0  # one that starts as a row of zeros does
    found = product(a, b, bias if biased else bias[:0], flip_b=False, relu=relu)
    np.testing.assert_array_equal(found, np.maximum(a @ b + bias * biased, 0 if relu else -np.inf))


@pytest.mark.parametrize("flip_b", [False, True])
@pytest.mark.parametrize("m", range(1, 6))
def test_few_rows_are_exact_and_keep_nan_to_their_own_row(m, flip_b):
    for k, n in itertools.product([1, 3, 17, 64], [1, 2, 3, 4, 5, 33]):
        a, b, bias = whole_numbers(m, k), whole_numbers(k, n), whole_numbers(n)
        np.testing.assert_array_equal(product(a, b, bias, flip_b=flip_b, relu=False), a @ b + bias)
        a[-1, -1] = np.nan
        np.testing.assert_array_equal(
            product(a, b, bias, flip_b=flip_b, relu=True), np.maximum(a @ b + bias, 0)
        )
