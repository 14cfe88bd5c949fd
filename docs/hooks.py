"""MkDocs hooks: the pages in the repository's root, the API reference, linked sources, and the menu."""

import posixpath
import re
from pathlib import Path

import reference
from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).resolve().parent.parent
LINK = re.compile(r"\]\((?!https?:|#)([^)#\s]+)")
LANGUAGES = {".py": "python", ".toml": "toml"}
ROOT_PAGES = {
    "index.md": ROOT / "README.md",
    "changelog.md": ROOT / "CHANGELOG.md",
    "contributing.md": ROOT / "CONTRIBUTING.md",
}


def on_config(config):
    """List the pages in the sections and the order of the README's tables, and then any others."""
    sections = {}
    for part in _read(ROOT / "README.md").partition("## Documentation")[2].split("\n\n"):
        if title := re.match(r"\| (\w[\w ]*) \|", part):
            sections[title[1]] = list(dict.fromkeys(re.findall(r"\]\(docs/([\w-]+\.md)", part)))
    listed = {page for pages in sections.values() for page in pages}
    if others := sorted({path.name for path in ROOT.glob("docs/*.md")} - listed):
        sections["More"] = others
    choices = re.findall(r"\]\((algorithms/\w+\.md)", _read(ROOT / "docs/algorithms.md"))
    algorithms = list(dict.fromkeys([*choices, *map(_uri, sorted(ROOT.glob("docs/algorithms/*.md")))]))
    config.nav = [
        {"Overview": "index.md"},
        *({title: pages} for title, pages in sections.items()),
        {"Algorithms": algorithms},
        {"API reference": list(reference.pages())},
        {"Changelog": "changelog.md"},
        {"Contributing": "contributing.md"},
    ]


def on_files(files, config):
    root_pages = {uri: _read(path) for uri, path in ROOT_PAGES.items()}
    for uri, text in (root_pages | reference.pages()).items():
        files.append(File.generated(config, uri, content=text))
    for path in sorted(_linked_sources()):
        unlisted = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, _uri(path), content=_source_page(path), inclusion=unlisted))


def on_page_markdown(markdown, page, **others):
    """Point the links that were written for the repository at the site's pages."""
    uri = page.file.src_uri
    source = ROOT_PAGES.get(uri, ROOT / "docs" / uri)
    if not source.exists():  # generated, and so linked for the site already
        return markdown

    def relinked(link):
        target = _uri((source.parent / link[1]).resolve())
        return f"]({posixpath.relpath(target, posixpath.dirname(uri) or '.')}"

    return LINK.sub(relinked, markdown)


def _uri(path):
    """Where the site shows a file or a folder of the repository."""
    for uri, source in ROOT_PAGES.items():
        if path == source:
            return uri
    if path.is_relative_to(ROOT / "docs"):
        return path.relative_to(ROOT / "docs").as_posix()
    return posixpath.join("source", f"{path.relative_to(ROOT).as_posix()}.md")


def _linked_sources():
    pages = [*ROOT_PAGES.values(), *ROOT.glob("docs/**/*.md")]
    linked = {(page.parent / target).resolve() for page in pages for target in LINK.findall(_read(page))}
    return {path for path in linked if path.exists() and _uri(path).startswith("source/")}


def _source_page(path):
    """A file's text, or that of each file in a folder."""
    blocks = [f"# `{path.relative_to(ROOT).as_posix()}`"]
    for file in sorted(path.glob("*.*")) if path.is_dir() else [path]:
        if file != path:
            blocks.append(f"## `{file.name}`")
        blocks.append(f"````{LANGUAGES.get(file.suffix, 'text')}\n{_read(file)}````")
    return "\n\n".join(blocks)


def _read(path):
    return path.read_text(encoding="utf-8")
