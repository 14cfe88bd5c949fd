"""Digests of a user's own code, of files and of the library, which tell whether two runs had the same."""

import ast
import functools
import hashlib
import importlib.util
import symtable
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from tianshou_like.core.imports import is_path

Definition: TypeAlias = tuple[str, str]  # a module, and a name at its top level or "*" for all

_LIBRARIES = {"tianshou_like", "torch", "numpy", "gymnasium", *sys.stdlib_module_names}
_DIGITS = 10
_IMPORTED: dict[Path, tuple[object, bytes]] = {}  # each module's spec, and its source when first seen
PACKAGE = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class _Statement:
    """One statement at the top level of a module, without its docstrings."""

    text: str
    defines: set[str]
    uses: list[Definition]


def file_digest(path: Path) -> str:
    """A digest of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGITS]


def source_digest(package: Path = PACKAGE) -> str:
    """A digest of the library's source, which tells two commits of one version apart."""
    paths = sorted((*package.rglob("*.py"), *package.rglob("*.toml")), key=Path.as_posix)
    # As text, since git on Windows may check the same commit out with other line ends.
    return hashlib.sha256("".join(path.read_text("utf-8") for path in paths).encode()).hexdigest()[:_DIGITS]


def code_digest(value: Any, also: str = "") -> str | None:
    """A digest of the user's own code in `value`; None if it has none, or if that has no source file.

    It covers the definitions that `value` names, and all that they use from their own package and from
    modules that are not installed. Comments, docstrings, layout and unrelated definitions do not count.

    Args:
        value: An import path, a class, a function or an instance, or any nesting of lists and dicts of them.
        also: Text that counts as a part of that code.
    """
    todo = list(_named(value))
    packages = {module.partition(".")[0] for module, _ in todo}
    seen: set[Definition] = set()
    texts = {also}
    while todo:
        module, name = definition = todo.pop()
        if definition not in seen:
            seen.add(definition)
            for statement in _own_statements(module, packages):
                if name == "*" or statement.defines & {name, "*"}:
                    texts.add(statement.text)
                    # `from other import *` hands the search for this name on.
                    todo += [(m, name) if "*" in statement.defines else (m, n) for m, n in statement.uses]
    return hashlib.sha256("\n".join(sorted(texts)).encode()).hexdigest()[:_DIGITS] if any(texts) else None


def _named(value: Any) -> Iterator[Definition]:
    if isinstance(value, functools.partial):
        value = [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _named(item)
    elif is_path(value):
        module, _, name = value.partition(":")
        yield module, name.partition(".")[0]
    else:
        owner = value if hasattr(value, "__qualname__") else type(value)
        yield str(getattr(owner, "__module__", "")), owner.__qualname__.partition(".")[0]


def _own_statements(module: str, packages: set[str]) -> list[_Statement]:
    """Those of a module that is in one of `packages` or is not installed. It need not have been imported."""
    package, loaded = module.partition(".")[0], sys.modules.get(module)
    try:
        path = None if package in _LIBRARIES else _source_file(module)
        if path is None or (package not in packages and {"site-packages", "dist-packages"} & set(path.parts)):
            return []
        source = path.read_bytes()
        if loaded:  # it goes on running as it was, however its file is edited, until it is reloaded
            if path not in _IMPORTED or _IMPORTED[path][0] is not loaded.__spec__:
                _IMPORTED[path] = loaded.__spec__, source
            source = _IMPORTED[path][1]
        return _parse(source, module, module if path.name == "__init__.py" else module.rpartition(".")[0])
    except (ImportError, OSError, SyntaxError, ValueError):
        return []


def _source_file(module: str) -> Path | None:
    """Found without importing any package above the module."""
    package, *within = module.split(".")
    if module in sys.modules:
        paths = [Path(getattr(sys.modules[module], "__file__", None) or "")]
    elif (spec := importlib.util.find_spec(package)) and within:
        stems = [Path(folder, *within) for folder in spec.submodule_search_locations or ()]
        paths = [path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py"))]
    else:
        paths = [Path(getattr(spec, "origin", None) or "")]
    return next((path for path in paths if path.suffix == ".py" and path.is_file()), None)


@functools.lru_cache(maxsize=1024)
def _parse(source: bytes, module: str, package: str) -> list[_Statement]:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [line for line in node.body if not _is_bare_constant(line)] or [ast.Pass()]
    imported = {name for node in tree.body for name, _ in _imports(node, package)}
    statements = []
    for node in tree.body:
        imports = [one for inner in ast.walk(node) for one in _imports(inner, package)]
        if isinstance(node, ast.Import | ast.ImportFrom):  # their order and grouping are layout
            statements += [_Statement("", {name}, uses) for name, uses in imports]
            continue
        text = ast.unparse(node)
        table = symtable.symtable(text, module, "exec")
        defines = {one.get_name() for one in table.get_symbols() if one.is_local()}
        defines |= {name for name in _changed(node) if name not in imported}
        uses = [(module, name) for name in sorted(_globals(table))]
        statements.append(_Statement(text, defines, uses + [one for _, uses in imports for one in uses]))
    return statements


def _is_bare_constant(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _imports(node: ast.AST, package: str) -> list[tuple[str, list[Definition]]]:
    """Each name that an import binds, and what it may stand for. Any other node has none."""
    if isinstance(node, ast.Import):
        return [(one.asname or one.name.partition(".")[0], [(one.name, "*")]) for one in node.names]
    if isinstance(node, ast.ImportFrom):
        base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        return [
            (one.asname or one.name, [(base, one.name), (f"{base}.{one.name}", "*")]) for one in node.names
        ]
    return []


def _changed(node: ast.AST) -> Iterator[str]:
    """The names whose objects a statement may change, as `WEIGHTS["cost"] = 2` or `LIMITS.append(3)` do."""
    for target in getattr(node, "targets", None) or [getattr(node, "target", getattr(node, "value", None))]:
        target = target.func if isinstance(target, ast.Call) else target
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
            if isinstance(target, ast.Name):
                yield target.id


def _globals(table: symtable.SymbolTable) -> set[str]:
    """The names of the module that a scope, or any within it, reads."""
    own = {one.get_name() for one in table.get_symbols() if one.is_global() and one.is_referenced()}
    return own.union(*map(_globals, table.get_children()))
