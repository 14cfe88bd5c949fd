"""Matrix products for an MLP's shapes: small, thin, or mostly zeros after a ReLU.

A narrow panel of the right-hand matrix is copied to where it stays in the first-level cache, and a tile of
the result is kept in registers while the sum runs down that panel. All arrays are C-contiguous float32.
Unsigned indices spare each access numba's test for a negative one.
"""

import functools
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from tianshou_like.core.jit import call_symbol, define_symbol, kernel
from tianshou_like.core.spaces import Array
from tianshou_like.kernels.simd import (
    LANES,
    SET_BITS,
    add_scaled,
    keep_nonzero,
    load,
    store,
    store_first,
    transpose_8x8,
)

F, U = np.float32, np.uint64
# NumPy scalars, because numba compiles a function again for each Python literal that is passed to it.
ZERO, NO_FLOOR = np.int64(0), F(-np.inf)
WIDE = 4 * LANES  # a sparse row has only its own sums to keep the CPU busy, so its panel is wider
DEPTH = 5632 // WIDE // 8 * 8  # and at most this deep, to stay within 22 kB
MAX_DENSITY = 0.45 if LANES == 32 else 0.6  # above this share of non-zeros, skipping the zeros no longer pays
FEW_ROWS, FEW_COLUMNS = 2, 4  # for so few, plain dot products are faster than a panel
LARGE = 64  # from so many rows and terms on, it pays to look for zeros
_MATRIX, _VECTOR = types.float32[:, ::1], types.float32[::1]
_SIGNATURE = types.none(
    _MATRIX, types.boolean, _MATRIX, types.boolean, _VECTOR, types.float32, _MATRIX, _VECTOR, _MATRIX
)
_SYMBOL = "tianshou_like_matmul"


def scratch_size(m: int, k: int, flip_a: bool) -> int:
    """How much scratch memory `matmul` needs for a left-hand matrix of m by k."""
    panels = max((DEPTH + 1) * WIDE + (2 * DEPTH + 1) * (m + 16), (k + 1) * LANES)
    return m + 32 + m * k * flip_a + panels


@functools.cache
def link() -> None:
    """Make `matmul` callable. No kernel that uses it may run before this has."""
    define_symbol(_SYMBOL, multiply, _SIGNATURE)


@intrinsic
def matmul(
    typing: Any,
    a: Any,
    flip_a: Any,
    b: Any,
    flip_b: Any,
    bias: Any,
    floor: Any,
    out: Any,
    scratch: Any,
    whole: Any,
) -> Any:
    """Call `multiply`."""
    return _SIGNATURE, functools.partial(call_symbol, _SYMBOL)


@kernel
def multiply(
    a: Array,
    flip_a: bool,
    b: Array,
    flip_b: bool,
    bias: Array,
    floor: float,
    out: Array,
    scratch: Array,
    whole: Array,
) -> None:
    """out = max(a @ b + bias, floor), each matrix transposed first if flipped. `bias` may be empty.

    `whole` is `a`, or a matrix of which `a` is at least LARGE rows. It decides whether zeros are skipped, so
    that those rows get the same bits as they would within it.
    """
    m, n = out.shape
    k = a.shape[0] if flip_a else a.shape[1]
    if not flip_a and (n == 1 or (flip_b and (m <= FEW_ROWS or n <= FEW_COLUMNS))):
        _dots(a, b.reshape(n, k), bias, floor, out)
        return
    if m == 1 and not flip_b:
        _weighted_rows(a.reshape(-1), b, bias, floor, out.reshape(-1))
        return
    is_large = min(m, k) >= LARGE and n >= max(128, WIDE)
    if is_large and flip_a:  # walking down its columns for each panel would miss the cache at every step
        upright = scratch[: m * k].reshape(m, k)
        _transpose(a, ZERO, ZERO, k, m, upright)
        a = whole = upright
        flip_a = False
        scratch = scratch[m * k + -(m * k) % 16 :]
    rows = scratch[:m].view(np.int32)
    scratch = scratch[m + -m % 16 :]
    rows = rows[: _rows_to_compute(a, is_large, bias, floor, out, rows)]
    done = ZERO
    if is_large and _density(whole) < MAX_DENSITY:
        done = n - n % WIDE
        _sparse(a, rows, b, flip_b, bias, floor, out, scratch)
    panel = scratch[: (k + 1) * LANES].reshape(k + 1, LANES)
    for first in range(done, n, LANES):
        count = min(LANES, n - first)
        _pack(b, flip_b, bias, ZERO, first, count, panel)
        _dense_panel(a, flip_a, rows, panel, floor, out.reshape(-1)[first:], n, count)


@kernel
def _rows_to_compute(a: Array, skip_zeros: bool, bias: Array, floor: float, out: Array, rows: Array) -> int:
    """List the rows of `out` in `rows`, and return how many. Those where `a` is all zeros are filled in here.

    The gradient of a minimum over networks is zero in many rows of each.
    """
    count = 0
    for i in range(len(out)):
        if skip_zeros and _nonzero_count(a[i, :16]) == 0 and _nonzero_count(a[i]) == 0:
            for j in range(out.shape[1]):
                out[i, j] = max(bias[j] if len(bias) else F(0), floor)
        else:
            rows[count] = i
            count += 1
    return count


@kernel
def _nonzero_count(values: Array) -> int:
    count = np.int32(0)
    for i in range(len(values)):
        count = np.int32(count + (values[i] != 0))
    return int(count)


@kernel
def _density(a: Array) -> float:
    """The share of non-zeros in the first 8 rows that have any."""
    total = n_row = 0
    for i in range(len(a)):
        count = _nonzero_count(a[i])
        total += count
        n_row += count > 0
        if n_row == 8:
            break
    return total / max(n_row * a.shape[1], 1)


@kernel
def _transpose(source: Array, top: int, left: int, rows: int, columns: int, target: Array) -> None:
    """target[j, i] = source[top + i, left + j], for a block of `rows` by `columns`."""
    width, stride = source.shape[1], target.shape[1]
    whole_rows, whole_columns = rows - rows % 8, columns - columns % 8
    for i in range(0, whole_rows, 8):
        for j in range(0, whole_columns, 8):
            transpose_8x8(source, (top + i) * width + left + j, width, target, j * stride + i, stride)
    for i in range(rows):
        for j in range(whole_columns if i < whole_rows else 0, columns):
            target[U(j), i] = source[U(top + i), U(left + j)]


@kernel
def _dots(a: Array, b: Array, bias: Array, floor: float, out: Array) -> None:
    """out[i, j] = a[i] . b[j]. Four rows of the taller matrix share the loads of a row of the other."""
    is_a_taller = len(a) > len(b)
    tall, short = (a, b) if is_a_taller else (b, a)
    down, along = (1, len(b)) if is_a_taller else (len(b), 1)
    flat = out.reshape(-1)
    last = len(tall) - 1
    for i in range(len(short)):
        for j0 in range(0, len(tall), 4):
            j1, j2, j3 = min(j0 + 1, last), min(j0 + 2, last), min(j0 + 3, last)
            s0 = s1 = s2 = s3 = F(0)
            for t in range(a.shape[1]):
                s0 += short[i, t] * tall[U(j0), t]
                s1 += short[i, t] * tall[U(j1), t]
                s2 += short[i, t] * tall[U(j2), t]
                s3 += short[i, t] * tall[U(j3), t]
            flat[U(i * down + j0 * along)] = s0
            flat[U(i * down + j1 * along)] = s1
            flat[U(i * down + j2 * along)] = s2
            flat[U(i * down + j3 * along)] = s3
    for i in range(len(out)):
        for j in range(out.shape[1]):
            total = out[i, j] + (bias[j] if len(bias) else F(0))
            out[i, j] = floor if total < floor else total


@kernel
def _weighted_rows(weights: Array, rows: Array, bias: Array, floor: float, out: Array) -> None:
    for j in range(len(out)):
        out[j] = bias[j] if len(bias) else F(0)
    for i in range(len(weights)):
        weight = weights[i]
        if weight != 0:
            for j in range(len(out)):
                out[j] += weight * rows[i, j]
    for j in range(len(out)):
        out[j] = floor if out[j] < floor else out[j]


@kernel
def _pack(b: Array, flip: bool, bias: Array, top: int, first: int, count: int, panel: Array) -> None:
    """Fill `panel` from row `top` and `count` columns from `first` of `b`, with the bias as its last row."""
    depth, width = len(panel) - 1, panel.shape[1]
    if count < width:
        panel.reshape(-1)[:] = 0
    for j in range(count):
        panel[depth, j] = bias[U(first + j)] if len(bias) else F(0)
    if flip:
        _transpose(b, first, top, count, depth, panel)
    elif count == width:
        for i in range(depth):
            for j in range(0, width, LANES):
                store(panel, i * width + j, load(b, (top + i) * b.shape[1] + first + j), NO_FLOOR)
    else:
        for i in range(depth):
            for j in range(count):
                panel[i, j] = b[U(top + i), U(first + j)]


@kernel
def _dense_panel(
    a: Array, flip: bool, rows: Array, panel: Array, floor: float, out: Array, stride: int, count: int
) -> None:
    k = len(panel) - 1
    down, along = (1, a.shape[1]) if flip else (k, 1)
    last = len(rows) - 1
    for i in range(0, len(rows), 6):
        # Past the last row, that row is computed again.
        i0, i1, i2 = rows[U(i)], rows[U(min(i + 1, last))], rows[U(min(i + 2, last))]
        i3, i4, i5 = rows[U(min(i + 3, last))], rows[U(min(i + 4, last))], rows[U(min(i + 5, last))]
        s0 = s1 = s2 = s3 = s4 = s5 = load(panel, k * LANES)
        for j in range(k):
            row = load(panel, j * LANES)
            s0 = add_scaled(s0, a, i0 * down + j * along, row)
            s1 = add_scaled(s1, a, i1 * down + j * along, row)
            s2 = add_scaled(s2, a, i2 * down + j * along, row)
            s3 = add_scaled(s3, a, i3 * down + j * along, row)
            s4 = add_scaled(s4, a, i4 * down + j * along, row)
            s5 = add_scaled(s5, a, i5 * down + j * along, row)
        store_first(out, i0 * stride, s0, floor, count)
        store_first(out, i1 * stride, s1, floor, count)
        store_first(out, i2 * stride, s2, floor, count)
        store_first(out, i3 * stride, s3, floor, count)
        store_first(out, i4 * stride, s4, floor, count)
        store_first(out, i5 * stride, s5, floor, count)


@kernel
def _sparse(
    a: Array, rows: Array, b: Array, flip_b: bool, bias: Array, floor: float, out: Array, scratch: Array
) -> None:
    """Fill all whole WIDE columns of some `rows` of `out`, adding up slices of at most DEPTH terms."""
    k, n = a.shape[1], out.shape[1]
    size, rest = (len(rows) + 16) * DEPTH, scratch[(DEPTH + 1) * WIDE :]
    values, ints = rest[:size], rest[size:].view(np.int32)
    columns, starts = ints[:size], ints[size : size + len(rows) + 1]
    for top in range(0, k, DEPTH):
        depth = min(DEPTH, k - top)
        _nonzeros(a, rows, top, depth, values, columns, starts)
        panel = scratch[: (depth + 1) * WIDE].reshape(depth + 1, WIDE)
        lowest = F(floor) if top + depth == k else NO_FLOOR
        for first in range(0, n - WIDE + 1, WIDE):
            _pack(b, flip_b, bias, top, first, panel.shape[1], panel)
            _sparse_panel(values, columns, starts, rows, panel, top > 0, lowest, out.reshape(-1)[first:], n)


@kernel
def _nonzeros(
    a: Array, rows: Array, first: int, count: int, values: Array, columns: Array, starts: Array
) -> None:
    """Write `count` columns of some `rows` of `a` as compressed sparse rows."""
    end = 0
    for i in range(len(rows)):
        starts[i] = end
        for j in range(0, count - 7, 8):
            end = keep_nonzero(a, rows[i] * a.shape[1] + first + j, j, SET_BITS, values, columns, end)
        for j in range(count - count % 8, count):
            values[end], columns[end] = a[rows[i], first + j], j
            end += values[end] != 0
    starts[len(rows)] = end


@kernel
def _sparse_panel(
    values: Array,
    columns: Array,
    starts: Array,
    rows: Array,
    panel: Array,
    adding: bool,
    floor: float,
    out: Array,
    n: int,
) -> None:
    base, stride = (out, n) if adding else (panel[-1], 0)  # the sums so far, or the bias
    for index in range(len(rows)):
        i = rows[index]
        s0, s1 = load(base, i * stride), load(base, i * stride + LANES)
        s2, s3 = load(base, i * stride + 2 * LANES), load(base, i * stride + 3 * LANES)
        for entry in range(U(starts[index]), U(starts[index + 1])):
            row = columns[entry] * WIDE
            s0 = add_scaled(s0, values, entry, load(panel, row))
            s1 = add_scaled(s1, values, entry, load(panel, row + LANES))
            s2 = add_scaled(s2, values, entry, load(panel, row + 2 * LANES))
            s3 = add_scaled(s3, values, entry, load(panel, row + 3 * LANES))
        store(out, i * n, s0, floor)
        store(out, i * n + LANES, s1, floor)
        store(out, i * n + 2 * LANES, s2, floor)
        store(out, i * n + 3 * LANES, s3, floor)
