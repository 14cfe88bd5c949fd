"""What the comparisons of the algorithms for Discrete actions share: the steps, and the measure."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from peer_updates import relative_difference
from torch import Tensor, nn

import tianshou_like as tl

OBSERVATIONS, ACTIONS = Box(-np.inf, np.inf, (6,)), Discrete(3)  # those of Acrobot have these sizes
ROWS = 64
LR = 1e-2
EPS = 1.0  # with a small one, Adam's first step would show only the gradient's signs


def random_steps() -> tl.Batch:
    """Steps of which some are terminal, and some meet a time limit."""
    rng = np.random.default_rng(0)
    obs, obs_next = 2 * rng.standard_normal((2, ROWS, *OBSERVATIONS.shape), np.float32)
    ending = rng.random(ROWS)
    return tl.Batch(
        obs=obs,
        act=rng.integers(ACTIONS.n, size=ROWS),
        rew=rng.standard_normal(ROWS, np.float32),
        terminated=ending < 0.15,
        truncated=ending > 0.85,
        obs_next=obs_next,
    )


def difference(
    ours: Callable[[], Iterable[Tensor]],
    theirs: Callable[[], Iterable[Tensor]],
    *updates: Callable[[], object],
) -> float:
    """Make the `updates`, and compare the tensors that the two functions then give."""
    before = [tensor.detach().clone() for tensor in theirs()]
    for update in updates:
        update()
    return relative_difference(before, ours(), theirs())


class ForTianshou(nn.Module):
    """A copy of `net` that takes arrays, and whose outputs go through `finish`."""

    def __init__(self, net: nn.Module, finish: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.net = copy.deepcopy(net)
        self.finish = finish

    def forward(self, obs: Any, **_: Any) -> Any:
        """The outputs, as Tianshou wants them."""
        return self.finish(self.net(torch.as_tensor(obs)))


def update_tianshou(algorithm: Any, steps: tl.Batch) -> None:
    """One update of a Tianshou algorithm on all of `steps`, through its own buffer."""
    from tianshou.data import Batch, ReplayBuffer
    from tianshou.utils.torch_utils import policy_within_training_step

    buffer = ReplayBuffer(ROWS)
    for row in range(ROWS):
        buffer.add(Batch({name: column[row] for name, column in vars(steps).items()}, info={}))
    with policy_within_training_step(algorithm.policy):
        algorithm.update(buffer, sample_size=0)
