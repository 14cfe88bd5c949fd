"""One update of ours beside a peer's, from the same weights, batch and noise.

Each module here has a function `compare() -> list[Agreement]`, and agreement.py runs them.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

RAW = {"normalize_obs": False, "normalize_rewards": False}
"""The peers learn from observations and rewards as they are."""


@dataclass(frozen=True)
class Agreement:
    """How one update compared.

    Args:
        algorithm: Our name for it, with any setting that sets this case apart.
        peer: The other library.
        difference: A result of `relative_difference`.
        deliberate: What we do differently on purpose, and how the comparison allowed for it.
    """

    algorithm: str
    peer: str
    difference: float
    deliberate: str = ""


def relative_difference(before: Iterable[Tensor], ours: Iterable[Tensor], theirs: Iterable[Tensor]) -> float:
    """The distance between the two results, over the length of the peer's step: the worst of any tensor.

    Each argument has the same tensors in the same order.
    """
    worst = 0.0
    for start, our, their in zip(before, ours, theirs, strict=True):
        apart = (our.detach() - their.detach()).double().norm().item()
        step = (their.detach() - start.detach()).double().norm().item()
        if apart != 0:
            worst = max(worst, apart / step if step > 0 and apart > 0 else float("inf"))
    return worst
