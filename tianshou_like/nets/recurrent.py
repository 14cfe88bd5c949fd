"""A recurrent core, and how a rollout is cut into the sequences that it learns from."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tianshou_like.core.errors import UsageError, check_choice
from tianshou_like.core.spaces import Array
from tianshou_like.kernels.recurrent import gru_backward, gru_forward, lstm_backward, lstm_forward
from tianshou_like.nets.gpu import on_device
from tianshou_like.nets.modules import make_orthogonal, seeded

KINDS: dict[str, type[nn.LSTM | nn.GRU]] = {"lstm": nn.LSTM, "gru": nn.GRU}


class Recurrent(nn.Module):
    """One LSTM or GRU layer over sequences that lie end to end. A state is a row: h, and for an LSTM then c.

    Args:
        kind: "lstm" or "gru".
        in_size: The number of inputs in a row.
        size: The number of units, and so of outputs.
        compiled: Run in compiled kernels while it is float32 on the CPU. They need no padding.
        seed: Seeds the weights. Torch's global generator is left as it was.
    """

    def __init__(self, kind: str, in_size: int, size: int, *, compiled: bool = True, seed: int) -> None:
        super().__init__()
        self.kind = check_choice("recurrent", kind, KINDS)
        self.size = size
        self.compiled = compiled
        self.state_size = 2 * size if kind == "lstm" else size
        with seeded(seed):
            self.rnn = KINDS[kind](in_size, size, batch_first=True)
            initialize(self.rnn)

    def forward(
        self, x: Tensor, first: Tensor, state: Tensor, grid: tuple[int, int] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The output of each row; and if every row is a sequence of its own, as in acting, its next state.

        Args:
            x: The inputs, of shape (rows, in_size).
            first: Which rows begin a sequence. Row 0 does.
            state: The state before each row, which is read only where `first` is set.
            grid: The `sequence_grid` of `first`. With it a GPU reads no value, so a graph can replay this.
        """
        if grid and on_device(x):
            return self._padded(x, first, state, grid)
        rows, flags = x.shape[0], first.numpy(force=True)
        if flags.shape != (rows,) or state.shape != (rows, self.state_size) or not flags[0]:
            raise UsageError(
                f"{rows} rows need as many flags, the first set, and states of {self.state_size}"
            )
        if not (self.compiled and x.is_cpu and x.dtype == torch.float32 and self._is_unedited()):
            return self._padded(x, first.to(x.device), state, sequence_grid(flags, exact=True))
        w_in, w_hidden, b_in, b_hidden = self.rnn._parameters.values()
        gates = functional.linear(x, w_in, b_in)  # type: ignore[arg-type]
        if torch.is_grad_enabled():
            after = _Unroll.apply(gates, w_hidden, b_hidden, flags, state.numpy())
        else:
            after = torch.from_numpy(_unroll(gates.numpy(), w_hidden, b_hidden, flags, state.numpy())[-1])
        return after[:, : self.size], after.detach() if flags.all() else None

    def _is_unedited(self) -> bool:
        """Whether calling `rnn` would compute what the kernels do."""
        rnn: Any = self.rnn
        has_hooks = rnn._forward_hooks or rnn._forward_pre_hooks or rnn._backward_hooks
        is_plain = (
            type(rnn) is KINDS[self.kind] and len(rnn._parameters) == 4 and rnn.hidden_size == self.size
        )
        return is_plain and not has_hooks and "forward" not in vars(rnn)

    def _padded(
        self, x: Tensor, first: Tensor, state: Tensor, grid: tuple[int, int]
    ) -> tuple[Tensor, Tensor | None]:
        rows, length, count = torch.arange(len(x), device=x.device), grid[0], grid[1] or len(x)
        sequence = first.cumsum(0) - 1
        starts = rows.new_zeros(count).index_add_(0, sequence, rows * first)
        places = sequence * length + rows - starts[sequence]
        padded = x.new_zeros(count * length, x.shape[1]).index_copy(0, places, x).view(count, length, -1)
        parts = [part.contiguous() for part in state.to(x)[starts][None].split(self.size, 2)]
        start = tuple(parts) if self.kind == "lstm" else parts[0]
        # Padding follows a sequence's last step and its outputs are dropped, so it has no gradient.
        out, end = self.rnn(padded, start)
        end = torch.cat(end, 2) if self.kind == "lstm" else end
        return out.flatten(0, 1).index_select(0, places), end[0].detach().float() if length == 1 else None


def initialize(core: nn.RNNBase | nn.RNNCellBase) -> None:
    """Give an LSTM or a GRU orthogonal weights. Its forget or update gate starts mostly open."""
    for name, parameter in core.named_parameters():
        if name.startswith("weight"):
            make_orthogonal(parameter)
        else:
            nn.init.zeros_(parameter)
        if name.startswith("bias_ih"):  # Jozefowicz et al. 2015
            nn.init.ones_(parameter[core.hidden_size : 2 * core.hidden_size])


def _unroll(gates: Array, weight: Any, bias: Any, first: Array, state: Array) -> tuple[Array, ...]:
    """What the backward pass needs, ending with the state after each row. `gates` is overwritten."""
    before = np.array(state, np.float32, order="C")
    hidden, after = np.empty_like(gates), np.empty_like(before)
    weight, bias = np.ascontiguousarray(weight.numpy(force=True)), bias.numpy(force=True)
    forward = lstm_forward if len(weight) == 4 * weight.shape[1] else gru_forward
    forward(weight, bias, first, gates, hidden, before, after)
    return weight, first, gates, hidden, before, after


class _Unroll(torch.autograd.Function):
    """The kernels as one node of the graph. Only the h of its result may be differentiated."""

    @staticmethod
    def forward(ctx: Any, gates: Tensor, weight: Tensor, bias: Tensor, first: Array, state: Array) -> Tensor:
        ctx.arrays = _unroll(gates.numpy(force=True).copy(), weight, bias, first, state)
        return torch.from_numpy(ctx.arrays[-1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, first, gates, hidden, before, after = ctx.arrays
        size, d_out = weight.shape[1], grad.contiguous().numpy()
        d_gates = d_hidden = np.empty_like(gates)
        if len(weight) == 4 * size:
            lstm_backward(weight, first, gates, before, after, d_out, d_gates)
        else:
            d_hidden = np.empty_like(gates)
            gru_backward(weight, first, gates, hidden, before, d_out, d_gates, d_hidden)
        slopes, h = torch.from_numpy(d_hidden), torch.from_numpy(before[:, :size])
        return torch.from_numpy(d_gates), slopes.T @ h, slopes.sum(0), None, None


def sequence_starts(last: Array, seq_len: int | None) -> Array:
    """Which rows begin a sequence, when each run of linked steps is cut every `seq_len` steps."""
    first, rows = np.append(True, last[:-1]), np.arange(len(last))
    if seq_len is None or seq_len >= len(last):
        return first
    return (rows - np.maximum.accumulate(rows * first)) % seq_len == 0


def sequence_grid(first: Array, *, exact: bool = False) -> tuple[int, int]:
    """The length and the number of padded sequences that hold these rows; (1, 0) if each row is its own.

    Unless `exact`, both are rounded up to powers of two, so that few graphs serve all minibatches.
    """
    if first.all():
        return 1, 0
    lengths = np.diff(np.flatnonzero(first), append=len(first))
    length, count = int(lengths.max()), len(lengths)
    return (length, count) if exact else (1 << (length - 1).bit_length(), 1 << (count - 1).bit_length())


def shuffle_sequences(first: Array, n_minibatch: int, rng: np.random.Generator) -> tuple[Array, list[int]]:
    """The rows in a random order of whole sequences, and the bounds of at most `n_minibatch` parts of it.

    Each bound is the end of a sequence that lies nearest to where equal parts would meet.
    """
    starts = np.flatnonzero(first)
    chosen = rng.permutation(len(starts))
    lengths = np.diff(starts, append=len(first))[chosen]
    ends = np.append(0, np.cumsum(lengths))
    order = np.repeat(starts[chosen] - ends[:-1], lengths) + np.arange(len(first))
    wanted = np.linspace(0, len(first), n_minibatch + 1)
    return order, np.unique(ends[np.searchsorted((ends[:-1] + ends[1:]) / 2, wanted)]).tolist()
