"""LLVM values with Python's operators, so that a formula reads as maths and generates code."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils


def _operator(on_floats: str, on_ints: str = "") -> Callable[["Value", "Value | float"], "Value"]:
    def apply(self: "Value", other: "Value | float") -> "Value":
        is_int = isinstance(self.element, ir.IntType)
        instruction = getattr(self.builder, on_ints if is_int else on_floats)
        return Value(self.builder, instruction(self.raw, self.like(other).raw))

    return apply


def _comparison(symbol: str) -> Callable[["Value", "Value | float"], "Value"]:
    def compare(self: "Value", other: "Value | float") -> "Value":
        # As in IEEE arithmetic, a NaN makes every comparison false but "!=".
        instruction = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        return Value(self.builder, instruction(symbol, self.raw, self.like(other).raw))

    return compare


class Value:
    """A vector or a single number. Each operation on it appends an instruction to `builder`."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder = builder
        self.raw = raw
        self.element = getattr(raw.type, "element", raw.type)
        self.is_double = raw.type == ir.DoubleType()

    __add__ = _operator("fadd", "add")
    __sub__ = _operator("fsub", "sub")
    __mul__ = _operator("fmul")
    __truediv__ = _operator("fdiv")
    __and__ = _operator("", "and_")
    __or__ = _operator("", "or_")
    __lshift__ = _operator("", "shl")
    __rshift__ = _operator("", "ashr")
    fmod = _operator("frem")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")
    differs = _comparison("!=")

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __neg__(self) -> "Value":
        return Value(self.builder, self.builder.fneg(self.raw))

    def __abs__(self) -> "Value":
        return self.call("llvm.fabs")

    def like(self, other: "Value | float") -> "Value":
        """`other` as a value of this one's type."""
        if isinstance(other, Value):
            return other
        kind = self.raw.type
        return Value(self.builder, kind(other) if self.is_double else kind([other] * kind.count))

    def call(self, name: str, *others: "Value | float") -> "Value":
        """A function of LLVM or of the C library, whose arguments and result are of this type."""
        kind = self.raw.type
        if name.startswith("llvm."):
            name += ".f64" if self.is_double else f".v{kind.count}f32"
        arguments = [self.raw, *(self.like(other).raw for other in others)]
        prototype = ir.FunctionType(kind, [kind] * len(arguments))
        function = cgutils.get_or_insert_function(self.builder.module, prototype, name)
        return Value(self.builder, self.builder.call(function, arguments))

    def bits(self) -> "Value":
        """A float32 vector's bits, as integers."""
        return self._cast(self.builder.bitcast, ir.IntType(32))

    def from_bits(self) -> "Value":
        """The inverse of `bits`."""
        return self._cast(self.builder.bitcast, ir.FloatType())

    def to_float(self) -> "Value":
        """A vector of integers as float32."""
        return self._cast(self.builder.sitofp, ir.FloatType())

    def _cast(self, instruction: Any, element: Any) -> "Value":
        return Value(self.builder, instruction(self.raw, ir.VectorType(element, self.raw.type.count)))


def fma(a: Value, b: Value | float, c: Value | float) -> Value:
    """a b + c."""
    return a.call("llvm.fmuladd", b, c)


def where(condition: Value, a: Value | float, b: Value | float) -> Value:
    """`a` where `condition` holds, and elsewhere `b`. One of the two is a Value."""
    model = a if isinstance(a, Value) else b
    assert isinstance(model, Value)
    chosen = condition.builder.select(condition.raw, model.like(a).raw, model.like(b).raw)
    return Value(condition.builder, chosen)
