"""An LSTM and a GRU, forwards and backwards through sequences that lie end to end, without padding.

Weights and gates are laid out as in torch. `gates` comes in as x W_ih^T + b_ih, one row a step. A row where
`first` is set begins a sequence, from its own row of `before`; the other rows of `before` are filled in.
"""

import numpy as np

from tianshou_like.core.jit import kernel
from tianshou_like.core.spaces import Array

F = np.float32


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
def _sigmoid(x: np.float32) -> np.float32:
    return F(0.5) + F(0.5) * fast_tanh(F(0.5) * x)


@kernel
def _project(weight: Array, bias: Array, h: Array, out: Array) -> None:
    """out = weight @ h + bias, four rows at a time so that they share the loads of `h`."""
    n, width = weight.shape
    for i in range(0, n, 4):
        i1, i2, i3 = min(i + 1, n - 1), min(i + 2, n - 1), min(i + 3, n - 1)
        w0, w1, w2, w3 = weight[i], weight[i1], weight[i2], weight[i3]
        s0 = s1 = s2 = s3 = F(0)
        for j in range(width):
            s0 += w0[j] * h[j]
            s1 += w1[j] * h[j]
            s2 += w2[j] * h[j]
            s3 += w3[j] * h[j]
        out[i], out[i1], out[i2], out[i3] = s0 + bias[i], s1 + bias[i1], s2 + bias[i2], s3 + bias[i3]


@kernel
def _add_rows(weight: Array, factors: Array, out: Array) -> None:
    """out += factors @ weight."""
    n = len(weight)
    for i in range(0, n - 3, 4):
        w0, w1, w2, w3 = weight[i], weight[i + 1], weight[i + 2], weight[i + 3]
        a, b, c, d = factors[i], factors[i + 1], factors[i + 2], factors[i + 3]
        for j in range(len(out)):
            out[j] += a * w0[j] + b * w1[j] + c * w2[j] + d * w3[j]
    for i in range(n - n % 4, n):
        for j in range(len(out)):
            out[j] += factors[i] * weight[i, j]


@kernel
def _copy(source: Array, target: Array) -> None:
    for j in range(len(target)):
        target[j] = source[j]


@kernel
def lstm_forward(
    weight: Array, bias: Array, first: Array, gates: Array, hidden: Array, before: Array, after: Array
) -> None:
    """c' = f c + i g and h' = o tanh(c'). A state is h and then c. `gates` ends as i, f, g and o."""
    size = weight.shape[1]
    for t in range(len(gates)):
        if not first[t]:
            _copy(after[t - 1], before[t])
        row, total = gates[t], hidden[t]
        _project(weight, bias, before[t], total)
        for j in range(len(row)):
            total[j] += row[j]
        for j in range(len(row)):
            row[j] = _sigmoid(total[j])
        i, f, g, o = row[:size], row[size:], row[2 * size :], row[3 * size :]
        g_total, c, h_new, c_new = total[2 * size :], before[t, size:], after[t], after[t, size:]
        for j in range(size):
            g[j] = fast_tanh(g_total[j])
        for j in range(size):
            c_new[j] = f[j] * c[j] + i[j] * g[j]
        for j in range(size):
            h_new[j] = o[j] * fast_tanh(c_new[j])


@kernel
def lstm_backward(
    weight: Array, first: Array, gates: Array, before: Array, after: Array, d_out: Array, d_gates: Array
) -> None:
    """From `d_out` = dL/dh of each row to dL/d(each gate before its activation)."""
    size = weight.shape[1]
    dh, dc = np.zeros(size, F), np.zeros(size, F)
    for t in range(len(gates) - 1, -1, -1):
        row, d, c, c_new = gates[t], d_gates[t], before[t, size:], after[t, size:]
        i, f, g, o = row[:size], row[size:], row[2 * size :], row[3 * size :]
        di, df, dg, do = d[:size], d[size:], d[2 * size :], d[3 * size :]
        for j in range(size):
            slope, squashed = dh[j] + d_out[t, j], fast_tanh(c_new[j])
            do[j] = slope * squashed * o[j] * (F(1) - o[j])
            dc[j] += slope * o[j] * (F(1) - squashed * squashed)
        for j in range(size):
            di[j] = dc[j] * g[j] * i[j] * (F(1) - i[j])
        for j in range(size):
            dg[j] = dc[j] * i[j] * (F(1) - g[j] * g[j])
        for j in range(size):
            df[j] = dc[j] * c[j] * f[j] * (F(1) - f[j])
        for j in range(size):
            dh[j], dc[j] = F(0), F(0) if first[t] else dc[j] * f[j]
        if not first[t]:
            _add_rows(weight, d, dh)


@kernel
def gru_forward(
    weight: Array, bias: Array, first: Array, gates: Array, hidden: Array, before: Array, after: Array
) -> None:
    """n = tanh(x_n + r h_n) and h' = n + z (h - n). `gates` ends as r, z and n, and `hidden` holds h_n."""
    size = weight.shape[1]
    for t in range(len(gates)):
        if not first[t]:
            _copy(after[t - 1], before[t])
        row, own, h, h_new = gates[t], hidden[t], before[t], after[t]
        _project(weight, bias, h, own)
        for j in range(2 * size):
            row[j] = _sigmoid(row[j] + own[j])
        r, z, n, h_n = row[:size], row[size:], row[2 * size :], own[2 * size :]
        for j in range(size):
            n[j] = fast_tanh(n[j] + r[j] * h_n[j])
        for j in range(size):
            h_new[j] = n[j] + z[j] * (h[j] - n[j])


@kernel
def gru_backward(
    weight: Array,
    first: Array,
    gates: Array,
    hidden: Array,
    before: Array,
    d_out: Array,
    d_gates: Array,
    d_hidden: Array,
) -> None:
    """From `d_out` = dL/dh of each row to dL/d(the input's share of each gate), and the state's share."""
    size = weight.shape[1]
    dh = np.zeros(size, F)
    for t in range(len(gates) - 1, -1, -1):
        row, d, h, h_n = gates[t], d_gates[t], before[t], hidden[t, 2 * size :]
        r, z, n = row[:size], row[size:], row[2 * size :]
        dr, dz, dn, dh_n = d[:size], d[size:], d[2 * size :], d_hidden[t, 2 * size :]
        for j in range(size):
            dh[j] += d_out[t, j]
            dn[j] = dh[j] * (F(1) - z[j]) * (F(1) - n[j] * n[j])
        for j in range(size):
            dz[j] = dh[j] * (h[j] - n[j]) * z[j] * (F(1) - z[j])
        for j in range(size):
            dr[j] = dn[j] * h_n[j] * r[j] * (F(1) - r[j])
        _copy(d, d_hidden[t])
        for j in range(size):
            dh_n[j] *= r[j]
            dh[j] = F(0) if first[t] else dh[j] * z[j]
        if not first[t]:
            _add_rows(weight, d_hidden[t], dh)
