"""The pages of the API reference, from the `__all__` of the package and of each of its subpackages."""

import functools
import importlib
import inspect
import json
import pkgutil
from collections import defaultdict
from dataclasses import dataclass

import tianshou_like as tl


@dataclass(frozen=True)
class Entry:
    name: str
    value: object
    definition: str

    @property
    def title(self):
        return self.name.replace("tianshou_like", "tl") if self.name.count(".") == 1 else self.name

    @property
    def package(self):
        return self.definition.split(".")[1]

    @property
    def summary(self):
        """The docstring's first paragraph, as a table's cell. A constant's would be that of its type."""
        described = (
            inspect.isclass(self.value) or inspect.isroutine(self.value) or inspect.ismodule(self.value)
        )
        text = (inspect.getdoc(self.value) or "") if described else ""
        return " ".join(text.partition("\n\n")[0].split()).replace("|", "&#124;")


def public_names():
    """Each public name as a user would import it, with its object. The package's own come first."""
    found = {f"tianshou_like.{name}": getattr(tl, name) for name in tl.__all__}
    for module in pkgutil.walk_packages(tl.__path__, "tianshou_like."):
        if module.ispkg:
            package = importlib.import_module(module.name)
            found |= {
                f"{module.name}.{name}": getattr(package, name) for name in getattr(package, "__all__", ())
            }
    return found


def entries():
    """Each public object once, as its shortest name, its value, and the path of its definition."""
    names, spellings = public_names(), defaultdict(list)
    for name, value in names.items():
        spellings[name.rpartition(".")[2], id(value)].append(name)
    return [
        Entry(same[0], names[same[0]], _definition(same[-1], names[same[0]]))
        for _, same in sorted(spellings.items())
    ]


@functools.cache
def pages():
    """The Markdown of an index and of a page for each subpackage, by its path in the site."""
    found, by_package = entries(), defaultdict(list)
    for entry in found:
        by_package[entry.package].append(entry)
    public_classes = [entry.value for entry in found if inspect.isclass(entry.value)]
    index, texts = ["# All names", "`tl` stands for `tianshou_like`."], {}
    for package, own in sorted(by_package.items()):
        rows = [f"| [`{entry.title}`][{entry.definition}] | {entry.summary} |" for entry in own]
        index += [f"## {package}", "\n".join(["| Name | Summary |", "|---|---|", *rows])]
        blocks = [_block(entry, public_classes) for entry in own]
        texts[f"api/{package}.md"] = "\n\n".join([f"# {package}", *blocks])
    return {"api/index.md": "\n\n".join(index), **texts}


def _definition(name, value):
    """The path of `value` in the module that defines it, which is where mkdocstrings finds it."""
    if inspect.isclass(value) or inspect.isroutine(value):
        return f"{value.__module__}.{value.__qualname__}"
    return value.__name__ if inspect.ismodule(value) else name


def _block(entry, public_classes):
    """What mkdocstrings expands. A class lists what it inherits, unless the base has an entry of its own."""
    bases = entry.value.__mro__[1:] if inspect.isclass(entry.value) else ()
    public = [base for base in bases if base in public_classes]
    ours = [base for base in bases if base.__module__.startswith("tianshou_like.")]
    unlisted = [base for base in ours if not any(base in other.__mro__ for other in public)]
    options = {
        "heading": entry.title,
        "toc_label": entry.name.rpartition(".")[2],
        "inherited_members": sorted({name for base in unlisted for name in vars(base) if name[0] != "_"}),
    }
    block = f"::: {entry.definition}\n    options: {json.dumps(options)}"
    links = [f"[`{base.__name__}`][{base.__module__}.{base.__qualname__}]" for base in public]
    return block + (f"\n\n`{entry.title}` is also a {' and a '.join(links)}." if links else "")
