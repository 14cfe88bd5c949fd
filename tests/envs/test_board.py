"""Writing rows on the board."""

import numpy as np
import pytest

from tianshou_like.envs.board import put


@pytest.mark.parametrize("n_row", [3, 250])
@pytest.mark.parametrize("shape", [(), (1,), (5,), (2, 3)])
@pytest.mark.parametrize("dtype", [np.float32, np.int64, bool])
def test_put_assigns_rows_as_numpy_does(n_row, shape, dtype):
    rng = np.random.default_rng(0)
    array, rows = np.zeros((300, *shape), dtype), rng.permutation(300)[:n_row]
    value = np.asfortranarray(rng.integers(3, size=(n_row, *shape)).astype(dtype))
    wanted = array.copy()
    wanted[rows] = value
    put(array, rows, value, "obs")
    np.testing.assert_array_equal(array, wanted)
