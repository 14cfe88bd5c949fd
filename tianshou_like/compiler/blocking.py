"""Runs a chain of elementwise instructions over large arrays block by block, so that it stays in the cache.

A pairwise loss over quantiles has a dozen such instructions, each over megabytes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tianshou_like.compiler.code import Buffer, Instruction, View, uses_of
from tianshou_like.kernels import encoding as e

LARGE = 150_000  # elements; a few smaller arrays fit the second-level cache as they are
BLOCKS = range(4_000, 40_001)  # the elements that a block may have


def block_chains(code: list[Instruction], kept: Sequence[View]) -> list[Instruction]:
    """`code` with each chain in blocks. What only a chain uses shrinks to a block, unless it is `kept`."""
    uses = uses_of(code, kept)
    blocked: list[Instruction] = []
    chain: dict[int, Instruction] = {}
    for index, instruction in enumerate(code):
        members = list(chain.values())
        if members and not _is_large(instruction) and _may_go_first(instruction, members):
            blocked.append(instruction)
            continue
        if members and not (_is_large(instruction) and _block_size([*members, instruction])):
            blocked += _in_blocks(chain, uses)
            chain = {}
        if _is_large(instruction):
            chain[index] = instruction
        else:
            blocked.append(instruction)
    return blocked + _in_blocks(chain, uses)


def _shape(instruction: Instruction) -> tuple[int, ...]:
    """The indices that it walks through. A sum's result lacks the last."""
    return instruction.inputs[0].shape


def _is_large(instruction: Instruction) -> bool:
    return instruction.opcode in (e.MAP, e.SUM) and instruction.inputs[0].size >= LARGE


def _written(code: Sequence[Instruction]) -> set[Buffer]:
    return {view.buffer for instruction in code for view in instruction.outputs}


def _touched(code: Sequence[Instruction]) -> set[Buffer]:
    return {view.buffer for instruction in code for view in instruction.operands}


def _may_go_first(instruction: Instruction, chain: Sequence[Instruction]) -> bool:
    """Whether it is independent of `chain`. Two lasting tensors may share memory without sharing a buffer."""
    own = [instruction]
    if instruction.error or any(buffer.address is not None for buffer in _written([*chain, instruction])):
        return False
    return not (_written(own) & _touched(chain) or _touched(own) & _written(chain))


def _block_size(chain: Sequence[Instruction]) -> int | None:
    """The most elements by which all of `chain` can advance together, if there is such a number."""
    total = math.prod(_shape(chain[0]))
    if any(math.prod(_shape(instruction)) != total for instruction in chain):
        return None
    for buffer in _written(chain):
        views = [view for instruction in chain for view in instruction.operands if view.buffer is buffer]
        is_in_step = all(view.is_whole and view.size == total for view in views)
        if buffer.address is not None or not (is_in_step or len(views) == 1):
            return None
    sizes = (total // count for count in range(2, total // BLOCKS.start + 1) if total % count == 0)
    fitting = (size for size in sizes if all(_cut(instruction, size) for instruction in chain))
    return next((size for size in fitting if size in BLOCKS), None)


def _cut(instruction: Instruction, size: int) -> tuple[int, int] | None:
    """The axis that blocks of `size` elements divide, and the length that each takes of it."""
    shape = _shape(instruction)
    for axis in range(len(shape) - (instruction.opcode == e.SUM)):
        length, rest = divmod(size, math.prod(shape[axis + 1 :]))
        if length:
            return None if rest or shape[axis] % length else (axis, length)
    return None


def _in_blocks(chain: dict[int, Instruction], uses: dict[Buffer, list[int]]) -> list[Instruction]:
    """The instructions of `chain`, which are keyed by their place, once for each block."""
    members = list(chain.values())
    size = _block_size(members) if len(members) > 1 else None
    if size is None:
        return members
    total = math.prod(_shape(members[0]))
    private = [
        buffer
        for buffer in _written(members)
        if len(uses[buffer]) > 1 and chain.keys() >= set(uses[buffer]) and buffer.size == total
    ]
    blocked: list[Instruction] = []
    for pieces in zip(*(_pieces(instruction, size) for instruction in members)):
        small = {buffer: replace(buffer, size=size) for buffer in private}
        for piece in pieces:
            for views in (piece.outputs, piece.inputs):
                views[:] = [
                    replace(view, buffer=small[view.buffer], offset=0) if view.buffer in small else view
                    for view in views
                ]
        blocked += pieces
    return blocked


def _pieces(instruction: Instruction, size: int) -> Iterator[Instruction]:
    """The instruction for each block, in order."""
    axis, length = _cut(instruction, size) or (0, 0)
    shape = _shape(instruction)
    sizes = (1, 1, 1, *(length, *shape[axis + 1 :])[:-1])[-3:]
    for *outer, block in np.ndindex(*shape[:axis], shape[axis] // length):
        corner = (*outer, block * length)
        views = [
            View(
                view.buffer,
                view.offset + sum(index * stride for index, stride in zip(corner, view.strides)),
                (length, *view.shape[axis + 1 :]),
                view.strides[axis:],
            )
            for view in instruction.operands
        ]
        yield replace(instruction, outputs=views[:1], inputs=views[1:], sizes=sizes)
