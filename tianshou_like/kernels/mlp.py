"""An MLP's forward and backward pass over one flat vector of weights."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tianshou_like.core.jit import kernel
from tianshou_like.core.tree import Array
from tianshou_like.kernels.matmul import NO_FLOOR, ZERO, link, matmul, scratch_size

F = np.float32


class Net(NamedTuple):
    """Each layer lies in `weights` as its (inputs, outputs) matrix and then its bias."""

    weights: Array
    grads: Array  # laid out like `weights`
    sizes: Array  # inputs, each hidden layer, outputs
    tanh: bool  # the hidden activation: tanh or else ReLU
    work: Array  # each layer's values
    spare: Array  # two layers' gradients, then the scratch memory of `matmul`; it holds nothing between calls
    rows: int  # the most rows that `forward` takes


def make_nets(layouts: Mapping[str, tuple[Array, Array, Array, bool]], rows: int) -> dict[str, Net]:
    """Nets with working memory for `rows` rows, from the first four fields of each.

    To stay within the CPU's cache, they share one `spare`, and a net NAME_target the `work` of NAME.
    """
    link()
    rows = -(-rows // 16) * 16  # every layer's values start on a cache line
    widest = max(int(sizes.max()) for _, _, sizes, _ in layouts.values())
    spare = aligned_zeros(2 * rows * widest + scratch_size(max(rows, widest)))
    work: dict[tuple[str, int], Array] = {}
    nets = {}
    for name, layout in layouts.items():
        size = rows * int(layout[2].sum())
        own = work.setdefault((name.removesuffix("_target"), size), aligned_zeros(size))
        nets[name] = Net(*layout, own, spare, rows)
    return nets


def aligned_zeros(size: int) -> Array:
    """float32 zeros that start on a cache line."""
    padded = np.zeros(size + 16, F)
    start = -padded.ctypes.data % 64 // 4
    return padded[start : start + size]


@kernel
def fast_tanh(x: np.float32) -> np.float32:
    """tanh within 5e-7, as a 13/6 rational function (Eigen's coefficients). It vectorises and keeps a NaN."""
    x = F(9) if x > F(9) else x
    x = F(-9) if x < F(-9) else x
    s = x * x
    p = F(-2.76076847742355e-16) * s + F(2.00018790482477e-13)
    p = (p * s + F(-8.60467152213735e-11)) * s + F(5.12229709037114e-08)
    p = (p * s + F(1.48572235717979e-05)) * s + F(6.37261928875436e-04)
    p = p * s + F(4.89352455891786e-03)
    q = F(1.19825839466702e-06) * s + F(1.18534705686654e-04)
    q = (q * s + F(2.26843463243900e-03)) * s + F(4.89352518554385e-03)
    return x * p / q


@kernel
def _layer(flat: Array, sizes: Array, index: int) -> tuple[Array, Array]:
    start = 0
    for i in range(index):
        start += (sizes[i] + 1) * sizes[i + 1]
    n_in, n_out = sizes[index], sizes[index + 1]
    end = start + n_in * n_out
    return flat[start:end].reshape(n_in, n_out), flat[end : end + n_out]


@kernel
def _values(net: Net, index: int, rows: int) -> Array:
    """Where the inputs of layer `index` are kept."""
    start = 0
    for i in range(index):
        start += net.rows * net.sizes[i]
    return net.work[start : start + rows * net.sizes[index]].reshape(rows, net.sizes[index])


@kernel
def _spare(net: Net, part: int) -> Array:
    """Parts 0 and 1 hold gradients by turns, and part 2 is for `matmul`."""
    widest = 0
    for size in net.sizes:
        widest = max(widest, size)
    return net.spare[net.rows * part * widest :]


@kernel
def forward(net: Net, x: Array) -> Array:
    """The outputs for at most `net.rows` rows. They live in working memory until the next call."""
    depth, scratch = len(net.sizes) - 1, _spare(net, ZERO + 2)
    for index in range(depth):
        weight, bias = _layer(net.weights, net.sizes, index)
        y, hidden = _values(net, index + 1, len(x)), index < depth - 1
        matmul(x, False, weight, False, bias, F(0) if hidden and not net.tanh else NO_FLOOR, y, scratch)
        if hidden and net.tanh:
            flat = y.reshape(-1)
            for j in range(len(flat)):
                flat[j] = fast_tanh(flat[j])
        x = y
    return x


@kernel
def infer(net: Net, x: Array) -> Array:
    """The outputs for any number of rows, as a new array."""
    out = np.empty((len(x), net.sizes[-1]), F)
    for start in range(0, len(x), net.rows):
        y = forward(net, x[start : start + net.rows])
        for i in range(len(y)):
            for j in range(y.shape[1]):
                out[start + i, j] = y[i, j]
    return out


@kernel
def _through_layer(net: Net, index: int, delta: Array) -> Array:
    """From dL/dz of layer `index` to dL/dz of the one before: (delta W^T) * f'(z), with f' from h = f(z)."""
    h, (weight, bias) = _values(net, index, len(delta)).reshape(-1), _layer(net.weights, net.sizes, index)
    d = _spare(net, index % 2)[: len(h)]
    below = d.reshape(len(delta), len(weight))
    matmul(delta, False, weight, True, bias[:0], NO_FLOOR, below, _spare(net, ZERO + 2))
    if net.tanh:
        for j in range(len(d)):
            d[j] *= F(1) - h[j] * h[j]
    else:
        for j in range(len(d)):
            d[j] = d[j] if h[j] > F(0) else F(0)
    return below


@kernel
def backward(net: Net, x: Array, delta: Array) -> None:
    """Fill `net.grads` from `delta` = dL/d(outputs) of the last `forward(net, x)`: dW = h^T delta."""
    for index in range(len(net.sizes) - 2, -1, -1):
        d_weight, d_bias = _layer(net.grads, net.sizes, index)
        inputs = _values(net, index, len(x)) if index else x
        matmul(inputs, True, delta, False, d_bias[:0], NO_FLOOR, d_weight, _spare(net, ZERO + 2))
        d_bias[:] = 0
        for i in range(len(delta)):
            for j in range(len(d_bias)):
                d_bias[j] += delta[i, j]
        if index:
            delta = _through_layer(net, index, delta)


@kernel
def input_gradient(net: Net, rows: Array, out: Array) -> None:
    """d(output)/d(last inputs) of a one-output net, into the ascending `rows` of `out`.

    It follows the last `forward`, whose hidden values it overwrites, and skips the weights' gradients.
    """
    if len(rows) == 0:
        return
    depth, width = len(net.sizes) - 1, out.shape[1]
    for index in range(1, depth):
        h = _values(net, index, len(out))
        for i in range(len(rows)):
            if rows[i] != i:
                source, target = h[rows[i]], h[i]
                for j in range(len(target)):
                    target[j] = source[j]
    delta = np.ones((len(rows), 1), F)
    for index in range(depth - 1, 0, -1):
        delta = _through_layer(net, index, delta)
    packed = np.empty((len(rows), width), F)
    weight, bias = _layer(net.weights, net.sizes, ZERO)
    matmul(delta, False, weight[-width:], True, bias[:0], NO_FLOOR, packed, _spare(net, ZERO + 2))
    for i in range(len(rows)):
        for j in range(width):
            out[rows[i], j] = packed[i, j]


@kernel
def blend(target: Net, source: Net, tau: float) -> None:
    """Polyak averaging: target += tau (source - target). With tau = 1, an exact copy."""
    old, new, rate = target.weights, source.weights, F(tau)
    for i in range(len(old)):
        old[i] = new[i] if rate == F(1) else old[i] + rate * (new[i] - old[i])
