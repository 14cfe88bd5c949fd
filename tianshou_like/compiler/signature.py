"""What selects a call's recording: the structure of its arguments, their shapes, dtypes and plain values."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from tianshou_like.compiler.arguments import FLOATS, PLAIN, Unsupported, as_array

_FUNCTION = """
def match(args, kwargs):
    try:
        {}
    except (ValueError, RuntimeError, TypeError):  # another length, or a tensor that NumPy cannot read
        return None
"""


class Signature:
    """Recognises calls like one given call. Every replay needs that, so it is generated code without a loop.

    Args:
        args: That call's positional arguments.
        kwargs: Its keywords.
        switches: Functions without arguments, whose results must be the same too.
        keep_tensors: Match a tensor as it is, on any device, and not as an array.

    Attributes:
        match: For the `args` and `kwargs` of such a call, the arrays and floats in them; for others None.
        constants: The types and values that `match` compares with.
    """

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        switches: list[Callable[[], Any]],
        *,
        keep_tensors: bool,
    ) -> None:
        self._keeps_tensors = keep_tensors
        self.constants: dict[str, Any] = {}
        self._lines: list[str] = []
        self._leaves: list[str] = []
        self._add_parts("args", "args", args)
        if kwargs:
            self._add("kwargs", kwargs)
        else:
            self._require("not kwargs")
        scope: dict[str, Any] = {"FLOATS": FLOATS}
        for switch in switches:
            scope[switch.__name__] = switch
            self._require(f"{switch.__name__}() is {switch()}")
        self._lines.append(f"return [{', '.join(self._leaves)}]")
        scope |= self.constants
        exec(compile(_FUNCTION.format("\n        ".join(self._lines)), "<signature>", "exec"), scope)
        self.match: Callable[[Any, Any], list[Any] | None] = scope["match"]

    def _add(self, name: str, item: Any) -> None:
        """Add the lines that check whether the variable `name` is like `item`."""
        if isinstance(item, FLOATS):
            self._require(f"isinstance({name}, FLOATS)")
            self._leaves.append(name)
            return
        if item is None:
            self._require(f"{name} is None")
            return
        self._require(f"type({name}) is {self._constant(type(item))}")
        if isinstance(item, Tensor) and self._keeps_tensors and not item.requires_grad:
            kind = self._constant((item.shape, item.dtype, item.device, False))
            self._require(f"({name}.shape, {name}.dtype, {name}.device, {name}.requires_grad) == {kind}")
            self._leaves.append(name)
            return
        if isinstance(item, Tensor):
            self._lines.append(f"{name} = {name}.numpy()")
            item = as_array(item)
        if type(item) is np.ndarray:
            dtype = self._constant(item.dtype)
            self._require(
                f"{name}.shape == {item.shape} and ({name}.dtype is {dtype} or {name}.dtype == {dtype})"
            )
            self._leaves.append(name)
        elif isinstance(item, tuple | list):
            self._add_parts(name, name, item)
        elif isinstance(item, dict):
            self._require(f"tuple({name}) == {self._constant(tuple(item))}")
            self._add_parts(name, f"{name}.values()", item.values())
        elif isinstance(item, PLAIN):
            self._require(f"{name} == {self._constant(item)}")
        else:
            raise Unsupported(f"it takes a {type(item).__name__}, which is no tensor or plain value")

    def _add_parts(self, name: str, source: str, parts: Any) -> None:
        names = [f"{name}_{index}" for index in range(len(parts))]
        self._lines.append(f"[{', '.join(names)}] = {source}")
        for part_name, part in zip(names, parts):
            self._add(part_name, part)

    def _require(self, condition: str) -> None:
        self._lines.append(f"if not ({condition}): return None")

    def _constant(self, value: Any) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants[name] = value
        return name
