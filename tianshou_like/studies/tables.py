"""Tables as Markdown, HTML, LaTeX and CSV. In each, a name stays text whatever it contains."""

import csv
import html
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # or they would be arguments of a line break
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}", "±": r"$\pm$"},
}


@dataclass(frozen=True)
class Table:
    """Text under a header.

    Args:
        header: The columns' names.
        rows: One text for each column.
        numeric: The names of the columns to align right.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[str] = ()

    def markdown(self) -> str:
        """With padded columns, so that it reads well in a terminal too."""
        lines = [[escape_markdown(text) for text in row] for row in [self.header, *self.rows]]
        widths = [max(3, *map(len, column)) for column in zip(*lines)]
        right = [name in self.numeric for name in self.header]
        lines.insert(1, ["-" * (width - 1) + (":" if flag else "-") for width, flag in zip(widths, right)])
        padded = [
            [t.rjust(w) if flag else t.ljust(w) for t, w, flag in zip(row, widths, right)] for row in lines
        ]
        return "\n".join(f"| {' | '.join(row)} |" for row in padded)

    def html(self) -> str:
        """As a table element, whose numeric cells have the class "n"."""
        marks = [' class="n"' if name in self.numeric else "" for name in self.header]

        def line(tag: str, row: Sequence[str]) -> str:
            return "".join(f"<{tag}{mark}>{html.escape(text)}</{tag}>" for text, mark in zip(row, marks))

        body = "\n".join(f"<tr>{line('td', row)}</tr>" for row in self.rows)
        return f"<table><thead><tr>{line('th', self.header)}</tr></thead>\n<tbody>{body}</tbody></table>"

    def latex(self) -> str:
        """As a tabular, which needs no package."""
        head, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in [self.header, *self.rows])
        columns = "".join("r" if name in self.numeric else "l" for name in self.header)
        rule = r"\hline"
        return "\n".join(
            [rf"\begin{{tabular}}{{{columns}}}", rule, head, rule, *body, rule, r"\end{tabular}"]
        )


def as_csv(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Numbers in full and None as an empty cell. Text that a spreadsheet would run gets a leading quote."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    for row in rows:
        writer.writerow(
            f"'{v}" if isinstance(v, str) and re.match(r"\s*[=+@-]|[\t\r]", v) else v for v in row
        )
    return text.getvalue()


def escape_markdown(text: str) -> str:
    """`text` on one line, without markup. An underscore inside a word is no markup, so it stays."""
    text = re.sub(r"[\x00-\x1f\x7f]", " ", text)
    text = re.sub(r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return html.escape(text, quote=False)


def _escape_latex(text: str) -> str:
    """`text` on one line, without commands or ligatures."""
    escaped = "".join(_LATEX.get(c, c) if c.isprintable() else " " for c in text)
    return re.sub(r"([-,'])(?=\1)", r"\1{}", escaped)


def duration(seconds: float | None) -> str:
    """Such as "45 s", "3.2 min" or "1.5 h"; empty for None."""
    if seconds is None:
        return ""
    if seconds < 100:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
