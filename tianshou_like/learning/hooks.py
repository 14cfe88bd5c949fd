"""How an algorithm that learns from replay hears from the trainer, and times its own updates."""

from tianshou_like.core.tree import Array
from tianshou_like.data import CachedReplayBuffer


class ReplayHooks:
    """A second base for a policy that learns from replay. The trainer calls these methods of such a policy.

    In a loop of your own, call them yourself.
    """

    def on_episodes(self, returns: Array, lengths: Array) -> None:
        """Hear of the training episodes that one collect ended, once learning has begun.

        Args:
            returns: The sum of raw rewards of each.
            lengths: The number of steps of each.
        """

    def holds_updates(self, held_steps: int) -> bool:
        """Whether the updates that `held_steps` env steps have earned wait, to come later in one burst."""
        return False

    def on_update(self, buffer: CachedReplayBuffer) -> None:
        """Act on `buffer` after each update, once that has set its priorities."""
