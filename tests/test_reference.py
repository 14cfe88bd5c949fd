"""The API reference, which `make docs` builds, has every public name."""

import inspect

from docs import reference


def test_every_public_name_has_an_entry():
    pages, entries = reference.pages(), {id(entry.value): entry for entry in reference.entries()}
    names = reference.public_names()
    assert {"tianshou_like.train", "tianshou_like.nets.CNN", "tianshou_like.tune"} < set(names)
    for value in names.values():
        entry = entries[id(value)]
        assert f"::: {entry.definition}\n" in pages[f"api/{entry.package}.md"]
        assert f"[{entry.definition}]" in pages["api/index.md"]


def test_no_private_member_is_listed():
    assert [path for path, page in reference.pages().items() if '"_' in page] == []


def test_every_public_class_and_function_has_a_docstring_of_its_own():
    def is_missing(value):
        # A dataclass or a named tuple without a docstring gets its signature for one.
        return not value.__doc__ or value.__doc__.startswith(f"{value.__name__}(")

    names = reference.public_names()
    described = [name for name, value in names.items() if inspect.isclass(value) or inspect.isroutine(value)]
    assert [name for name in described if is_missing(names[name])] == []
