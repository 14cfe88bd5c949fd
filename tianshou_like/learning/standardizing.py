"""Standardising observations by the statistics of a whole dataset."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tianshou_like.core.tree import Tree
from tianshou_like.learning.networks import WithNetworks, obs_moments_in_use, observe


@contextmanager
def standardized_by(policy: WithNetworks, batches: Iterable[Tree]) -> Iterator[None]:
    """Fit the statistics of `normalize_obs`, if that is on, and keep updates from moving them in the block.

    Args:
        policy: The policy. If it has statistics already they stay, as its weights were learned under them.
        batches: All the raw observations, in batches.
    """
    moments = obs_moments_in_use(policy)
    if moments is None:
        yield
        return
    if not moments.count:
        unfitted = moments.get_extra_state()
        try:
            for obs in batches:
                observe(policy, obs)
        except BaseException:  # the statistics of a part would pass for those of the whole
            moments.set_extra_state(unfitted)
            raise
    moments.is_frozen = True
    try:
        yield
    finally:
        moments.is_frozen = False
