"""Finds the code in a policy that the author of its compiled methods did not see.

Such code may read Python state, which a replay would not, so `backend="auto"` leaves it to torch.
"""

import inspect
from collections.abc import Iterator
from types import CodeType

from torch import nn

from tianshou_like.compiler.method import compiled_methods
from tianshou_like.compiler.watch import hook_tables
from tianshou_like.nets.modules import is_stock

_FEED_THE_NETWORKS = ("network", "inputs")
_CALL_THE_METHODS = ("act", "update")  # and so are not called by them, whatever else bears these names
_NOT_FOLLOWED = frozenset((*_CALL_THE_METHODS, *dir(nn.Module)))


def unseen_in_networks(policy: nn.Module, built_types: set[type]) -> Iterator[str]:
    """Each hook, each `forward` on an instance, and each layer of a class that was brought in later."""
    for name, module in list(policy.named_modules())[1:]:
        if any(hook_tables(module)):
            yield f"{name} has hooks"
        if "forward" in vars(module):
            yield f"{name} has a forward of its own"
        if type(module) not in built_types and not is_stock(type(module)):
            yield f"{name} is a custom module"
    for name, parameter in policy.named_parameters():
        if parameter._backward_hooks:
            yield f"{name} has a gradient hook"


def unseen_in_methods(policy: nn.Module) -> Iterator[str]:
    """Each method that a compiled one may call, and that is redefined below the class that declares that."""
    methods = compiled_methods(type(policy))
    for method, author in methods.items():
        names = _names_reached(author, inspect.unwrap(method.function).__code__, set())
        if author is next(iter(methods.values())):  # the lowest class has seen what those above it build
            names.update(_FEED_THE_NETWORKS)
        yield from filter(None, (redefinition(policy, author, name) for name in sorted(names)))


def redefinition(policy: nn.Module, author: type, name: str) -> str | None:
    """Why the method `name` of `policy` is not the one that `author` has, if it is not."""
    known = inspect.getattr_static(author, name, None)
    if name in _CALL_THE_METHODS or not (
        inspect.isfunction(known) or isinstance(known, property | staticmethod)
    ):
        return None
    return None if inspect.getattr_static(policy, name) is known else f"{name} is overridden"


def _names_reached(cls: type, code: CodeType, found: set[str]) -> set[str]:
    """Add the names in `code` to `found`, and those in the methods of `cls` that it names."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _names_reached(cls, constant, found)
    for name in set(code.co_names) - found - _NOT_FOLLOWED:
        found.add(name)
        for base in cls.__mro__:
            member = vars(base).get(name)
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function):
                _names_reached(cls, inspect.unwrap(function).__code__, found)
    return found
