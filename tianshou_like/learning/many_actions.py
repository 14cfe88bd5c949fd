"""A critic's values of many actions in each state."""

from torch import Tensor, nn

from tianshou_like.core.tree import Tree, tree_map
from tianshou_like.nets.cnn import CNN, joined_features
from tianshou_like.nets.encoded import Encoded


def q_of_many(critic: nn.Module, obs: Tree, actions: Tensor) -> Tensor:
    """Q(s, a) of shape (count, rows), for `actions` of shape (count, rows, size).

    An encoder or a default CNN sees each observation once, and only the layers behind it see every action.
    """
    if type(critic) is Encoded and critic.trains_encoder:
        obs = critic.encoder(obs).flatten(1)
        critic = critic.head
    elif type(critic) is CNN and critic.head is not None:
        obs = joined_features(critic, obs)
        critic = critic.head
    count, rows, _ = actions.shape
    repeated = tree_map(lambda leaf: leaf.expand(count, *leaf.shape).flatten(0, 1), obs)
    return critic(repeated, actions.flatten(0, 1)).reshape(count, rows)
