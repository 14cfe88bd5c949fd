"""A network with a memory, for algorithms that learn from windows of replayed steps."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tianshou_like.core.errors import UsageError
from tianshou_like.nets.modules import seeded
from tianshou_like.nets.recurrent import initialize

CELLS: dict[str, type[nn.LSTMCell | nn.GRUCell]] = {"lstm": nn.LSTMCell, "gru": nn.GRUCell}


class History(NamedTuple):
    """What a `RecurrentNet` learns from in place of observations. Compiled methods get tensors.

    Args:
        obs: The networks' inputs at each time of each window, as (times * windows) rows.
        last_act: The action before each of them, of shape (times, windows, size).
        has_begun: Of shape (burn_in, windows, 1); 0 for the padding ahead of an episode, and otherwise 1.
        rows: The observations to give outputs for, counted from the first row after the burn-in.
    """

    obs: Any
    last_act: Any
    has_begun: Any
    rows: Any


class Summary(NamedTuple):
    """What such a network acts on in place of observations: the features that its `step` returned."""

    features: Any


class RecurrentNet(nn.Module):
    """head(core's output, encoder(obs), *others), where the core reads each observation and the last action.

    Its core is a cell that steps through all windows at once. So an update has fixed shapes and reads no
    values, and the compiler can replay it.

    Args:
        encoder: From observations to one row of features each.
        core: An LSTM's or a GRU's cell.
        head: From the core's output, the features and any further inputs to the outputs.
    """

    def __init__(self, encoder: nn.Module, core: nn.LSTMCell | nn.GRUCell, head: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.core = core
        self.head = head
        self.state_sizes = [core.hidden_size] * (2 if isinstance(core, nn.LSTMCell) else 1)

    def forward(self, obs: History | Summary, *others: Tensor) -> Tensor:
        """The head's outputs."""
        if not isinstance(obs, History | Summary):
            raise UsageError(
                "this policy is recurrent, so observations alone do not determine its outputs; to act, call "
                "agent = policy.agent(), and then agent.reset() for each episode and agent.predict(obs) for "
                "each step"
            )
        return self.head(obs.features if isinstance(obs, Summary) else self._unroll(obs), *others)

    def step(self, obs: Any, last_act: Tensor, state: Tensor) -> tuple[Summary, Tensor]:
        """Read one more observation. A state is a row: h, and for an LSTM then c."""
        x = self.encoder(obs)
        parts = self._advance(torch.cat([x, last_act], 1), state.split(self.state_sizes, 1))
        return Summary(torch.cat([parts[0], x], 1)), torch.cat(parts, 1)

    def _unroll(self, history: History) -> Tensor:
        """The head's features. The state starts at zero, and no gradient goes back into the burn-in."""
        x, burn_in = self.encoder(history.obs), len(history.has_begun)
        times, windows, _ = history.last_act.shape
        x = x.reshape(times, windows, -1)
        inputs = torch.cat([x, history.last_act], 2).unbind()
        state = tuple(x.new_zeros(windows, size) for size in self.state_sizes)
        with torch.no_grad():
            for one, has_begun in zip(inputs, history.has_begun):
                state = tuple(part * has_begun for part in self._advance(one, state))
        outputs = []
        for one in inputs[burn_in:]:
            state = self._advance(one, state)
            outputs.append(state[0])
        return torch.cat([torch.stack(outputs), x[burn_in:]], 2).flatten(0, 1).index_select(0, history.rows)

    def _advance(self, x: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self.core(x, state) if len(state) == 2 else (self.core(x, state[0]),)


def make_cell(kind: str, in_size: int, size: int, seed: int) -> nn.LSTMCell | nn.GRUCell:
    """A cell whose weights start as those of a `Recurrent` do."""
    with seeded(seed):
        cell = CELLS[kind](in_size, size)
        initialize(cell)
    return cell
