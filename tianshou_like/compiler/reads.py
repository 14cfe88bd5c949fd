"""Finds the places in Python that a method reads, while it runs. What cannot be watched is not replayed.

A value is *reached* once the method can get hold of it. Each line that runs reaches the globals that it
names, and each function its closure and defaults. A container leads to its items. An object leads to the
attributes that are read from it, and a class or a Python module to those that a line names.
"""

import dis
import enum
import functools
import gc
import operator
import random
import re
import sys
import threading
import types
from collections import defaultdict, deque, namedtuple
from collections.abc import Callable, Iterator, MappingView
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tianshou_like.compiler.arguments import Unsupported
from tianshou_like.compiler.hooks import without_functions
from tianshou_like.compiler.watch import GLOBAL_HOOKS, HOOKS, MISSING, Places
from tianshou_like.nets.step import RECORDING

# The code of these packages is trusted to depend only on its arguments, but for the two lists below.
_TRUSTED = {
    *("torch", "numpy", "abc", "argparse", "bisect", "builtins", "cmath", "collections", "contextlib"),
    *("contextvars", "copy", "dataclasses", "enum", "fractions", "functools", "heapq", "inspect"),
    *("itertools", "math", "numbers", "operator", "re", "statistics", "string", "types", "typing"),
    "typing_extensions",  # it patches `typing`
}
_IMPURE_MODULES = ("numpy.random", "torch.jit", "torch.serialization")
_IMPURE_NAMES = {
    *("breakpoint", "eval", "exec", "globals", "input", "print", "__import__", "datetime64", "initial_seed"),
    *("from_file", "fromfile", "genfromtxt", "load", "loadtxt", "memmap", "save", "savetxt"),
}
_PACKAGE, _COMPILER = "tianshou_like", "tianshou_like.compiler"
_NOT_THE_METHOD = ("tianshou_like.core.interrupts", "importlib")  # they run signal handlers and lazy imports
_REFLECTION = {"getattr", "hasattr", "setattr", "attrgetter", "vars", "__dict__"}
_MODULE_PLUMBING = {"_call_impl", "_compiled_call_impl", "children", "named_children", "named_modules"}
_ACCESSORS = ("__getattribute__", "__setattr__", "__delattr__")
_CONSTANTS = (
    *(int, float, complex, str, bytes, range, enum.Enum, re.Pattern, types.NoneType, types.EllipsisType),
    *(types.CodeType, types.UnionType, types.GenericAlias, types.MemberDescriptorType),
    *(types.GetSetDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
    type(namedtuple("Any", "field").field),  # type: ignore[attr-defined]
)
_WRAPPERS = (
    *(tuple, frozenset, slice, property, MappingView, functools.partial, types.SimpleNamespace),
    *(types.MethodType, types.MethodWrapperType, types.MappingProxyType),
    *(operator.attrgetter, operator.itemgetter),
)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_IS_HEAP_TYPE, _IS_IMMUTABLE_TYPE = 1 << 9, 1 << 8  # CPython's flags of a class


class Reads:
    """The places that one call reads or assigns.

    Args:
        roots: What the call starts from: the owner, the function, and the plain values among its arguments.
        vouched: The user vouches for what cannot be watched, so that only a random generator is refused.
    """

    def __init__(self, roots: list[Any], *, vouched: bool) -> None:
        self.places = Places()
        self.ran_user_code = False
        self._roots, self._vouched = roots, vouched
        self._reached: dict[int, Any] = {id(x): x for x in (RECORDING, MISSING)}
        self._noted: set[tuple[int, str]] = set()  # each attribute of an object, class or Python module
        self._names: set[str] = set()  # the attributes that the lines name
        self._namespaces: list[Any] = []  # the classes, Python modules and functions to find them in
        self._functions: dict[types.CodeType, list[Any]] = defaultdict(list)  # reached, and yet to be called
        self._known_code: set[types.CodeType] = set()
        self._hooked: set[type] = set()
        self._frames: list[types.FrameType] = []  # the functions that are running, but for trusted ones
        self._cleanup = ExitStack()
        self._thread = threading.get_ident()
        self._is_paused = False
        self._failure: Unsupported | None = None

    @contextmanager
    def tracing(self, note_generator: Callable[[torch.Generator], None]) -> Iterator[None]:
        """Follow the code in the block. `note_generator` is told each torch generator that it reaches."""
        self._note_generator = note_generator
        with self._cleanup:
            if gc.isenabled():  # a finaliser is no part of the method
                self._cleanup.callback(gc.enable)
                gc.disable()
            with self.paused():
                for root in (*self._roots, *GLOBAL_HOOKS):
                    self._reach(root, "an argument or a global hook")
            self._cleanup.callback(sys.settrace, sys.gettrace())
            sys.settrace(self._on_call)
            yield
        if self._failure:  # the method has caught it
            raise self._failure

    @contextmanager
    def paused(self) -> Iterator[None]:
        """What the block reads is not watched."""
        before, self._is_paused = self._is_paused, True
        try:
            with without_functions():
                yield
        finally:
            self._is_paused = before

    def line(self) -> tuple[str, int] | None:
        """The file and the line that is running."""
        return next(((frame.f_code.co_filename, frame.f_lineno) for frame in reversed(self._frames)), None)

    def _refuse(self, name: str, value: Any) -> None:
        if isinstance(value, _GENERATORS):
            self._failure = Unsupported(f"{name} is a random generator outside torch; pass the numbers in")
        elif self._vouched:
            return
        else:
            self._failure = Unsupported(f"{name} cannot be watched; pass what it gives as an argument")
        self._failure.line = self.line()
        raise self._failure

    # The code that runs

    def _on_call(self, frame: types.FrameType, *_: Any) -> Any:
        if self._is_paused:
            return None
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        if module.startswith(_NOT_THE_METHOD) or (module, code.co_name) == (_PACKAGE, "__getattr__"):
            self._is_paused = True
            return self._until_return
        if _is_library(module) or module.startswith("namedtuple_"):  # Python generates their constructors
            return None
        self._frames.append(frame)
        self.ran_user_code |= not module.startswith("tianshou_like.")
        with self.paused():
            self._add_names({code.co_name})  # Python calls a special method without reading the attribute
            for function in self._functions.pop(code, ()):
                self._known_code.add(code)
                self._reach_closure(function)
                for name in ("__defaults__", "__kwdefaults__"):
                    if getattr(function, name):
                        self._add(getattr, function, name)
                if self.ran_user_code:  # a notebook's autoreload replaces it
                    self._add(getattr, function, "__code__")
            if code not in self._known_code and set(code.co_freevars) - {"__class__"}:
                self._refuse(f"the closure of {code.co_name}", None)
            self._known_code.update(inner for inner in code.co_consts if isinstance(inner, types.CodeType))
        return self._on_line

    def _until_return(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if event == "return":
            if frame.f_globals["__name__"] == _PACKAGE:  # a name has been loaded, and is watched from here on
                self._add(dict.get, frame.f_globals, frame.f_locals["name"])
            self._is_paused = False
        return self._until_return

    def _on_line(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if event == "return":
            self._frames.pop()
        elif event == "line":
            with self.paused():
                self._note_line(frame, _names_by_line(frame.f_code)[frame.f_lineno])
        return self._on_line

    def _note_line(self, frame: types.FrameType, names: dict[str, set[str]]) -> None:
        for name in names["imports"]:
            if not _is_trusted(name):
                self._refuse(f"the import of {name}", sys.modules.get(name))
            self._reach(sys.modules.get(name), name)
        for name in names["globals"]:
            if name in frame.f_builtins and name not in frame.f_globals:
                self._reach(frame.f_builtins[name], name)
            else:
                self._add(dict.get, frame.f_globals, name)
        self._add_names(names["attributes"])
        is_reflective = not _REFLECTION.isdisjoint(frame.f_code.co_names)
        if is_reflective or names["assigned"]:
            # The attribute may not exist yet, and its name may be computed.
            for space in self._namespaces_at_hand(frame, names):
                wanted = names["strings"] | _public_names(space) if is_reflective else set()
                for name in wanted | names["assigned"]:
                    self._note_in_namespace(space, name)

    def _namespaces_at_hand(self, frame: types.FrameType, names: dict[str, set[str]]) -> list[Any]:
        values = [value for name, value in frame.f_locals.items() if name != "__class__"]
        if "type" in names["globals"] or "__class__" in names["attributes"]:
            values += list(map(type, values))
        at_hand = {*map(id, values), *(id(frame.f_globals.get(name)) for name in names["globals"])}
        return [space for space in self._namespaces if id(space) in at_hand]

    # Classes, Python modules and functions, whose attributes are found by name

    def _add_names(self, names: set[str]) -> None:
        if new := names - self._names:
            self._names |= new
            for space in list(self._namespaces):
                self._search(space, new)

    def _search(self, space: Any, names: set[str]) -> None:
        for table in _tables(space):
            for name in names.intersection(table):
                self._note_in_namespace(space, name)

    def _note_in_namespace(self, space: Any, name: str) -> None:
        if (id(space), name) in self._noted or name in _ACCESSORS:
            return
        self._noted.add((id(space), name))
        if isinstance(space, type):
            self._note_in_class(space, name)
        elif isinstance(space, types.ModuleType) and _is_trusted(space.__name__):
            value = vars(space).get(name)
            if isinstance(value, types.ModuleType | torch.Generator) or name in _IMPURE_NAMES:
                self._reach(value, f"{space.__name__}.{name}")
        else:
            self._add(dict.get, vars(space), name)

    def _note_in_class(self, cls: type, name: str) -> None:
        found = [vars(base)[name] for base in cls.__mro__ if name in vars(base)]
        # `getattr` follows inheritance in one step, but a descriptor may answer with a new object each time.
        read = getattr if all(map(_is_stable, found)) else _own_attribute
        for base in cls.__mro__[:-1] if len(found) > 1 or read is not getattr else [cls]:  # for `super()`
            self.places.add(read, base, name)
        for value in found:
            self._reach(value, name)

    # Objects, whose classes report each attribute that is read or assigned

    def _hook(self, cls: type) -> None:
        self._hooked.add(cls)
        for accessor in _ACCESSORS:
            if accessor in vars(cls):
                self._cleanup.callback(type.__setattr__, cls, accessor, vars(cls)[accessor])
            else:
                self._cleanup.callback(type.__delattr__, cls, accessor)
            type.__setattr__(cls, accessor, self._reporting(getattr(cls, accessor)))

    def _reporting(self, usual: Any) -> Any:
        def accessor(instance: Any, name: str, *value: Any) -> Any:
            if self._is_paused or id(instance) not in self._reached or threading.get_ident() != self._thread:
                return usual(instance, name, *value)
            if name in ("__dict__", "__reduce_ex__"):
                self._note_all_attributes(instance)
            elif (id(instance), name) not in self._noted and name != "__class__":
                with self.paused():
                    self._note_attribute(instance, name)
            return usual(instance, name, *value)

        return accessor

    def _note_all_attributes(self, instance: Any) -> None:
        """For `vars` and `copy`. A module's `__dict__` is also read by torch, to find a layer by its name."""
        lines = [_names_by_line(frame.f_code)[frame.f_lineno] for frame in self._frames[-1:]]
        is_named = any("vars" in names["globals"] or "__dict__" in names["attributes"] for names in lines)
        if is_named or not isinstance(instance, nn.Module):
            with self.paused():
                self._reach(getattr(instance, "__dict__", None), f"vars({type(instance).__name__})")

    def _note_attribute(self, instance: Any, name: str) -> None:
        self._noted.add((id(instance), name))
        cls = type(instance)
        tables = [vars(instance)] if cls.__dictoffset__ else []
        if isinstance(instance, nn.Module):
            if name in HOOKS:  # torch never replaces these tables
                return self._reach(tables[0][name], name)
            if name in _MODULE_PLUMBING:
                return None
            tables += [instance._parameters, instance._buffers, instance._modules]
        holders = [table for table in tables if name in table]
        in_class = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), MISSING)
        for table in holders or (tables if in_class is MISSING else tables[:1]):
            self._add(dict.get, table, name)
        if isinstance(in_class, types.MemberDescriptorType):  # a slot
            self._add(getattr, instance, name)
        elif not holders or hasattr(in_class, "__get__"):
            if not _is_library(cls.__module__):
                self.places.add(getattr, instance, "__class__")
            self._note_in_namespace(cls, name)
        return None

    # Values

    def _add(self, read: Any, holder: Any, key: str, name: str = "") -> None:
        value = self.places.add(read, holder, key)
        self._reach(value, name or key)

    def _reach(self, value: Any, name: str) -> None:
        """The method can get hold of `value`, through what it calls `name`."""
        cls = type(value)
        if (
            cls in _CONSTANTS
            or id(value) in self._reached
            or cls.__module__.startswith((_COMPILER, "typing"))
        ):
            return
        self._reached[id(value)] = value
        if isinstance(value, type | types.ModuleType | types.FunctionType | types.BuiltinFunctionType):
            return self._reach_code(value, name)
        is_understood = self._reach_contents(value, name)
        if is_understood and _is_library(_module_of(cls)):
            return None
        if is_understood or all(_is_python_class(base) and not _is_impure(base) for base in cls.__mro__[:-1]):
            self._reach(cls, name)
            if _is_python_class(cls) and cls not in self._hooked:
                self._hook(cls)
        elif _is_impure(cls) or _is_impure(value) or not cls.__module__.startswith(("torch", "numpy")):
            self._refuse(name, value)  # the rest are such things as dtypes and ufuncs
        return None

    def _reach_contents(self, value: Any, name: str) -> bool:
        """Watch what a value of a built-in type holds. Returns whether that is possible."""
        parts: list[Any] = []
        if isinstance(value, Tensor):
            self.places.add_tensor(value)
            parts = [value._backward_hooks, vars(value) or None]
        elif isinstance(value, np.ndarray):
            self.places.arrays.append((value, value.copy()))
            parts = list(value.flat) if value.dtype == object else []
        elif isinstance(value, dict | list | set | deque):
            self.places.add_container(value)
            parts = [*gc.get_referents(value), *value]
        elif isinstance(value, _WRAPPERS):
            parts = gc.get_referents(value)
        elif isinstance(value, staticmethod | classmethod):
            parts = [value.__func__]
        elif isinstance(value, functools.cached_property):
            parts = [value.func]
        elif isinstance(value, ContextVar):
            self._add(_context_value, value, value.name)
        elif isinstance(value, torch.Generator):
            self._note_generator(value)
        elif not isinstance(value, _CONSTANTS):
            return False
        for part in parts:
            self._reach(part, name)
        return True

    def _reach_code(self, value: Any, name: str) -> None:
        """A class, a Python module or a function."""
        module = _module_of(value)
        if isinstance(value, types.BuiltinFunctionType) and not module:  # a method, such as `rng.normal`
            self._reach(value.__self__, name)
        elif _is_impure(value) or (isinstance(value, types.BuiltinFunctionType) and not _is_trusted(module)):
            self._refuse(name, value)
        elif isinstance(value, types.ModuleType) or not _is_library(module):
            if isinstance(value, type) and not _is_python_class(value):
                self._refuse(name, value)
            if isinstance(value, types.FunctionType):
                self._functions[value.__code__].append(value)
            self._namespaces.append(value)
            self._search(value, self._names)
        elif isinstance(value, types.FunctionType):  # a decorator's wrapper holds the user's function
            for cell in value.__closure__ or ():
                self._reach(tuple(gc.get_referents(cell)), name)

    def _reach_closure(self, function: Any) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if name != "__class__":
                self._add(getattr, cell, "cell_contents", name)


@functools.lru_cache(4096)
def _names_by_line(code: types.CodeType) -> dict[int | None, dict[str, set[str]]]:
    """For each line: its "globals", "attributes", "imports" and "strings", and the attributes "assigned"."""
    lines: dict[int | None, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for instruction in dis.get_instructions(code):
        names, operation = lines[instruction.positions and instruction.positions.lineno], instruction.opname
        if operation == "IMPORT_NAME":
            names["imports"].add(instruction.argval)
        elif operation.endswith(("_GLOBAL", "_NAME")):
            names["globals"].add(instruction.argval)
        elif instruction.opcode in dis.hasname:
            names["attributes"].add(instruction.argval)
            if operation in ("STORE_ATTR", "DELETE_ATTR"):
                names["assigned"].add(instruction.argval)
        elif operation == "LOAD_CONST" and isinstance(instruction.argval, str):
            names["strings"].add(instruction.argval)
    return lines


def _module_of(value: Any) -> str:
    """The name of the Python module that `value` is, or whose code it is."""
    if isinstance(value, types.FunctionType):
        return str(value.__globals__.get("__name__"))
    module = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    is_from_exec = module == "builtins" and isinstance(value, type) and _is_python_class(value)
    return "__main__" if is_from_exec else module or ""


@functools.cache
def _is_trusted(module: str) -> bool:
    is_listed = module.partition(".")[0].lstrip("_") in _TRUSTED or module.startswith(_COMPILER)
    return is_listed and not module.startswith(_IMPURE_MODULES)


@functools.cache
def _is_library(module: str) -> bool:
    """Whether the code of `module` is judged as a whole. All other code is followed line by line."""
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names or package in _TRUSTED or module.startswith(_COMPILER)


def _is_impure(value: Any) -> bool:
    """Whether it is library code with state of its own or outside the process, such as the clock."""
    module = _module_of(value)
    is_named = getattr(value, "__name__", "") in _IMPURE_NAMES and "." not in getattr(
        value, "__qualname__", ""
    )
    return _is_library(module) and (not _is_trusted(module) or is_named)


def _is_python_class(cls: type) -> bool:
    is_mutable = cls.__flags__ & (_IS_HEAP_TYPE | _IS_IMMUTABLE_TYPE) == _IS_HEAP_TYPE
    return is_mutable and not isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def _tables(space: Any) -> list[Any]:
    """Where a namespace keeps its attributes, but for those that a class inherits from a library."""
    if isinstance(space, type):
        return [vars(base) for base in space.__mro__ if not _is_library(_module_of(base))]
    return [vars(space)]


def _public_names(space: Any) -> set[str]:
    if _is_library(_module_of(space)):
        return set()
    return {name for table in _tables(space) for name in table if not name.startswith(("__", "_abc_"))}


def _is_stable(attribute: Any) -> bool:
    return isinstance(attribute, (types.FunctionType, property, *_CONSTANTS)) or not hasattr(
        attribute, "__get__"
    )


def _own_attribute(cls: type, name: str, default: Any) -> Any:
    return vars(cls).get(name, default)


def _context_value(variable: ContextVar[Any], _: str, default: Any) -> Any:
    return variable.get(default)
