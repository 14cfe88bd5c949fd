"""Which envs the open pools of this process hold, so that no two step the same one."""

import gc
import os
import weakref

from tianshou_like.core.errors import UsageError

__all__ = ["Claims"]

# By the id of an env, which need not be hashable. Its holder keeps it alive, so the id is not reused.
_HOLDERS: "weakref.WeakValueDictionary[int, Claims]" = weakref.WeakValueDictionary()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_HOLDERS.clear)  # a child has copies of the envs


class Claims:
    """The envs of one pool."""

    def __init__(self) -> None:
        self._envs: list[object] = []

    def add(self, env: object) -> None:
        """Take `env`, unless a pool that is still open has it."""
        if _HOLDERS.get(id(env)) is self:
            raise UsageError("the factory returned the same env again; it must build a new one each call")
        if id(env) in _HOLDERS:
            gc.collect()  # the other pool may have been dropped
        if id(env) in _HOLDERS:
            raise UsageError(
                f"another open pool holds the same env, a {type(env).__name__}, and each would disturb the "
                "other's episodes; build a new env for each pool, or close the other first"
            )
        self._envs.append(env)
        _HOLDERS[id(env)] = self

    def release(self) -> None:
        """Give up every env."""
        while self._envs:
            _HOLDERS.pop(id(self._envs.pop()), None)
