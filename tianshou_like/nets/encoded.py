"""A network whose observations pass through an encoder first."""

from torch import Tensor, nn

from tianshou_like.core.tree import Tree


class Encoded(nn.Module):
    """head(encoder(obs), *others), where the others are such as a critic's action.

    Args:
        encoder: From observations to one row of features each. Other networks may share it.
        head: From those features, and any further inputs, to the outputs.
        trains_encoder: Whether a gradient of the outputs reaches the encoder.
    """

    def __init__(self, encoder: nn.Module, head: nn.Module, *, trains_encoder: bool = True) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head
        self.trains_encoder = trains_encoder

    def forward(self, obs: Tree, *others: Tensor) -> Tensor:
        """The head's outputs."""
        features = self.encoder(obs).flatten(1)
        return self.head(features if self.trains_encoder else features.detach(), *others)
