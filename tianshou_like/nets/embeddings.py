"""State-action learned embeddings (Fujimoto et al. 2023), and the networks that take them."""

import torch
from torch import Tensor, nn

from tianshou_like.core.spaces import Tree


def avg_l1_norm(x: Tensor) -> Tensor:
    """`x` over the mean size of each row's numbers, so that an embedding neither grows nor collapses."""
    return x / x.abs().mean(-1, keepdim=True).clamp(min=1e-8)


class Embeddings(nn.Module):
    """The embedding z_s of a state, and z_sa of a state and an action.

    Args:
        state_net: From observations to z_s before `avg_l1_norm`.
        state_action_net: From z_s and actions to z_sa, which is not normalised.
    """

    def __init__(self, state_net: nn.Module, state_action_net: nn.Module) -> None:
        super().__init__()
        self.state_net = state_net
        self.state_action_net = state_action_net

    def state(self, obs: Tree) -> Tensor:
        """z_s."""
        return avg_l1_norm(self.state_net(obs))

    def state_action(self, z: Tensor, act: Tensor) -> Tensor:
        """z_sa, from z_s."""
        return self.state_action_net(z, act)

    def both(self, z: Tensor, act: Tensor) -> Tensor:
        """z_sa and z_s side by side, as a critic takes them."""
        return torch.cat([self.state_action(z, act), z], 1)


class WithEmbeddings(nn.Module):
    """head(avg_l1_norm(stem(inputs)), embeddings): a network that sees both its inputs and their embeddings.

    Args:
        stem: From observations, and a critic's actions, to features of the embeddings' scale.
        head: From those features and the embeddings to the outputs.
    """

    def __init__(self, stem: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.stem = stem
        self.head = head

    def forward(self, *inputs: Tree) -> Tensor:
        """The outputs for the stem's inputs, followed by the embeddings."""
        *own, embeddings = inputs
        return self.head(avg_l1_norm(self.stem(*own)), embeddings)
