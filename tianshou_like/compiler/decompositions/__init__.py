"""The ATen operations that are written in terms of simpler ones, by name.

Each function gets all of the operation's arguments in order. One that returns NotImplemented leaves the
operation to `rules`. `lowering` gives each result the dtype and the strides that torch's own has.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from tianshou_like.compiler.decompositions.draws import DRAWS
from tianshou_like.compiler.decompositions.indexing import INDEXING
from tianshou_like.compiler.decompositions.pointwise import POINTWISE
from tianshou_like.compiler.decompositions.reductions import REDUCTIONS

_OURS = POINTWISE | REDUCTIONS | INDEXING | DRAWS
# Those whose decompositions torch supplies. Some of them import SymPy, which takes a second.
_FROM_TORCH = {
    *("binary_cross_entropy", "binary_cross_entropy_backward", "binary_cross_entropy_with_logits"),
    *("nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward"),
    *("smooth_l1_loss", "smooth_l1_loss_backward", "log_sigmoid_backward", "hardtanh_backward"),
    *("hardsigmoid", "hardsigmoid_backward", "hardswish", "hardswish_backward"),
    *("glu", "glu_backward", "_prelu_kernel", "_prelu_kernel_backward"),
}
DECOMPOSED = frozenset({*_OURS, *_FROM_TORCH})


def decompose(name: str, arguments: list[Any], expected: Any) -> Any:
    """An operation's result by simpler operations, or NotImplemented. `expected` is torch's own result."""
    if name in _FROM_TORCH:
        default = getattr(torch.ops.aten, name).default
        return inspect.unwrap(torch._decomp.decomposition_table[default])(*arguments)
    if name in POINTWISE and isinstance(expected, Tensor) and expected.dtype == torch.float64:
        arguments = [x.double() if isinstance(x, Tensor) else x for x in arguments]
    return _OURS[name](*arguments) if name in _OURS else NotImplemented
