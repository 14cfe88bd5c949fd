"""A Griffe extension that takes docstrings from the imported classes instead of from their source."""

import inspect

import griffe


class RuntimeDocstrings(griffe.Extension):
    """A policy's docstring gains its settings as its class is created."""

    def on_class(self, *, cls, **others):
        imported = griffe.dynamic_import(cls.path)
        if cls.docstring:
            cls.docstring.value = inspect.getdoc(imported)
