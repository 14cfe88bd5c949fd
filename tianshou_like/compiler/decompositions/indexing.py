"""Operations that choose, place or repeat elements."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tianshou_like.compiler.arguments import Unsupported


def _backward_of(view: Any) -> Callable[..., Tensor]:
    """The gradient of an operation that takes a view: zeros, but for that view of them."""

    def decompose(grad: Tensor, shape: Sequence[int], *place: Any) -> Tensor:
        whole = grad.new_zeros(shape)
        view(whole, *place).copy_(grad)
        return whole

    return decompose


def _along(index: Tensor, axis: int, shape: Sequence[int]) -> Tensor:
    """A list of indices for `axis`, repeated over the other axes of `shape`."""
    line, whole = [1] * len(shape), list(shape)
    line[axis] = whole[axis] = index.numel()
    return index.reshape(line).expand(whole)


def _index_add(x: Tensor, axis: int, index: Tensor, values: Tensor, alpha: float) -> Tensor:
    return x.scatter_add(axis, _along(index, axis, x.shape), values if alpha == 1 else values * alpha)


def _flat_index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """For each element of x[indices], its place in the flattened `x`; negative for an index out of range."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise Unsupported("indexing by a mask, whose result's shape depends on data; use torch.where")
    steps = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    chosen: Any = 0
    for axis, index in given.items():
        n = x.shape[axis]
        chosen = chosen + torch.where((index < -n) | (index >= n), -x.numel(), index.long() % n * steps[axis])
    # The indexed axes give way to those of the indices: in place if they are adjacent, or else in front.
    before = min(given) if max(given) - min(given) < len(given) else 0
    spans = [torch.arange(x.shape[axis]) * steps[axis] for axis in range(x.ndim) if axis not in given]
    parts = [*spans[:before], chosen, *spans[before:]]
    places = parts[0]
    for part in parts[1:]:
        places = places.reshape(places.shape + (1,) * part.ndim) + part
    return places


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    places = _flat_index(x, indices)
    return x.reshape(-1).gather(0, places.reshape(-1)).reshape(places.shape)


def _index_put(x: Tensor, indices: Sequence[Any], values: Tensor, adds: bool, *_: Any) -> Tensor:
    if len(indices) == 1 and indices[0].dtype == torch.bool and values.numel() == 1:
        mask = indices[0].reshape(indices[0].shape + (1,) * (x.ndim - indices[0].ndim))
        return torch.where(mask, x + values if adds else values, x)
    places = _flat_index(x, indices)
    put = torch.scatter_add if adds else torch.scatter
    return put(x.reshape(-1), 0, places.reshape(-1), values.expand(places.shape).reshape(-1)).view(x.shape)


def _embedding(table: Tensor, index: Tensor, *_: Any) -> Tensor:
    return table.index_select(0, index.reshape(-1)).view(*index.shape, -1)


def _embedding_backward(grad: Tensor, index: Tensor, n_row: int, padding: int, by_count: bool) -> Any:
    if by_count:
        return NotImplemented
    width = grad.shape[-1]
    rows = grad.masked_fill((index == padding)[..., None], 0).reshape(-1, width)
    return grad.new_zeros(n_row, width).index_add(0, index.reshape(-1), rows)


def _repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    shape = [1] * (len(counts) - x.ndim) + list(x.shape)
    spaced = x.reshape([length for n in shape for length in (1, n)])
    tiled = spaced.expand([length for pair in zip(counts, shape) for length in pair])
    return tiled.reshape([count * n for count, n in zip(counts, shape)])


def _topk(x: Tensor, k: int, axis: int, largest: bool, _: bool) -> tuple[Tensor, ...]:
    """Among equal values the first are taken. Torch leaves that choice open."""
    return tuple(part.narrow(axis, 0, k) if x.ndim else part for part in x.sort(axis, largest))


def _above_diagonal(x: Tensor) -> Tensor:
    """How far above the diagonal each place of a matrix is."""
    return torch.arange(x.shape[-1]) - torch.arange(x.shape[-2])[:, None]


INDEXING: dict[str, Callable[..., Any]] = {
    "stack": lambda parts, axis: torch.cat([part.unsqueeze(axis) for part in parts], axis),
    "repeat": _repeat,
    "select_backward": _backward_of(torch.select),
    "slice_backward": _backward_of(torch.ops.aten.slice),
    "diagonal_backward": _backward_of(torch.diagonal),
    "masked_fill": lambda x, mask, value: torch.where(mask, torch.as_tensor(value, dtype=x.dtype), x),
    "tril": lambda x, diagonal: x.masked_fill(_above_diagonal(x) > diagonal, 0),
    "triu": lambda x, diagonal: x.masked_fill(_above_diagonal(x) < diagonal, 0),
    "index": _index,
    "index_put": _index_put,
    "_index_put_impl": _index_put,
    "index_select": lambda x, axis, index: x.gather(axis, _along(index, axis, x.shape)),
    "index_add": _index_add,
    "embedding": _embedding,
    "embedding_dense_backward": _embedding_backward,
    "topk": _topk,
}
