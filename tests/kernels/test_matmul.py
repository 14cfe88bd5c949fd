import numpy as np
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
    multiply(left, flip_a, right, flip_b, bias if biased else bias[:0], floor, out.reshape(m, n), scratch)
    np.testing.assert_array_equal(out.reshape(m, n), np.maximum(a @ b + bias * biased, floor))
    for fence in (out_fence, scratch_fence):
        assert (fence[:GUARD] == 7).all()
        assert (fence[-GUARD:] == 7).all()


def test_a_nan_is_not_taken_for_a_zero_or_lost_in_the_relu():
    a, out = np.zeros((128, 128), np.float32), np.zeros((128, 128), np.float32)
    a[100, 3] = np.nan
    multiply(a, False, np.ones_like(a), False, a[0, :0], np.float32(0), out, guarded(scratch_size(128, 128, False))[1])
    assert np.isnan(out).all(1).nonzero()[0].tolist() == [100]
