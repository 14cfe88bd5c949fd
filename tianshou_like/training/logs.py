"""progress.csv and eval.csv: their clock and columns, writing them, and reading them after any editor."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any, TypeAlias

from tianshou_like.core.errors import FileFormatError, UsageError
from tianshou_like.core.files import PathLike, naming, write_text

Row: TypeAlias = dict[str, Any]
"""A value for each column: an int, a float, None for an empty cell, or the text of any other."""


class Unit(Enum):
    """What a run's clock counts, and what that is called in settings, logs and messages.

    Args:
        column: The first column of the logs.
        budget: The setting that says how long a run is.
        noun: One tick, in a sentence.
        short: The same where the kind is plain from the context, as on a progress bar.
    """

    ENV_STEPS = ("env_step", "total_steps", "env step", "step")
    UPDATES = ("update", "total_updates", "update", "update")

    def __init__(self, column: str, budget: str, noun: str, short: str) -> None:
        self.column = column
        self.budget = budget
        self.noun = noun
        self.short = short
        self.speed_column = f"{short}s_per_second"
        self.eval_columns = (column, "return_mean", "return_std")

    @property
    def progress_columns(self) -> tuple[str, ...]:
        """The columns that progress.csv always has."""
        times = ("wall_time", self.speed_column)
        if self is Unit.UPDATES:
            return (self.column, *times)
        return (self.column, "updates", "episodes", *times, "return_mean", "length_mean")


ENV_STEPS = Unit.ENV_STEPS
UPDATES = Unit.UPDATES


def unit_of_record(record: Mapping[str, Any]) -> Unit:
    """The unit of the run whose settings.json holds `record`."""
    return UPDATES if UPDATES.budget in record else ENV_STEPS


class Averages:
    """Means of named numbers since they were last taken.

    Args:
        totals: The sum and the count so far, by name.
    """

    def __init__(self, totals: Mapping[str, Sequence[float]] | None = None) -> None:
        self.totals = {name: [float(total), int(count)] for name, (total, count) in (totals or {}).items()}

    def add(self, values: Mapping[str, float], count: int = 1) -> None:
        """Take in `values`, each the sum of `count` numbers."""
        for name, value in values.items():
            total = self.totals.get(name) or self.totals.setdefault(name, [0.0, 0])
            total[0] += float(value)
            total[1] += count

    def take(self) -> dict[str, float]:
        """The means, after which it starts afresh."""
        totals, self.totals = self.totals, {}
        return {name: total / count for name, (total, count) in totals.items()}


def read_text(path: Path) -> str:
    """The text of a run's file, with plain line ends."""
    if not path.is_file():
        raise UsageError(f"{path} is a directory, not a file" if path.is_dir() else f"{path} does not exist")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise FileFormatError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    text = read_text(path)
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{path} is damaged: {error}") from None
    if not isinstance(record, dict):
        raise FileFormatError(f"{path} is damaged: it holds no JSON object")
    return record


def read_log(path: PathLike, *, required: Sequence[str] = (), synced_until: int = -1) -> list[Row]:
    """The rows of a log in order of `env_step`, or offline `update`, also after a spreadsheet has saved it.

    A last line that lacks both its line end and some cells is left out, as a kill can leave half a line.

    Args:
        path: A progress.csv or an eval.csv.
        required: The only columns to read beside the clock. They must hold one finite number for each row,
            and a repeated row then counts once.
        synced_until: Rows up to this point of the clock are known to have been written whole.
    """
    path = Path(path)
    lines = read_text(path).split("\n")
    top, unit = _find_header(path, lines)
    key = unit.column
    delimiter = max(",;\t|", key=lines[top].count)
    # Spreadsheets that separate cells with semicolons may write decimal commas.
    has_decimal_commas = delimiter == ";" and any(re.search(r"\d,\d", line) for line in lines[top + 1 :])
    table = _split(path, lines, top, delimiter)
    header = _header(path, next(table)[1], required, unit)
    wanted = required or [name for name in header if name]
    rows: list[Row] = []
    seen: dict[int, Row] = {}
    for number, cells in table:
        where = f"{path}, line {number}"
        texts = dict(zip(header, cells))
        if number == len(lines) and len(cells) < len(header):
            step = texts.get(key, "")
            if len(cells) == 1 or not step.isdecimal() or int(step) > synced_until:
                break
        if any(cell for name, cell in zip(header, cells) if not name) or any(cells[len(header) :]):
            raise FileFormatError(f"{where}: it has more cells than the header has names")
        row: Row = {name: _value(texts.get(name, ""), has_decimal_commas) for name in wanted}
        row[key] = _step(texts.get(key, ""), has_decimal_commas, f"{where}: {key}")
        for name in required:
            if not (isinstance(row[name], int | float) and abs(row[name]) < math.inf):
                raise FileFormatError(
                    f"{where}: {name} must be a plain finite number, got {texts.get(name, '')!r:.40}"
                )
        first = seen.setdefault(row[key], row)
        if any(first[name] != row[name] for name in required):
            raise FileFormatError(f"{where}: {key} {row[key]} is repeated with another value")
        if first is row or not required:
            rows.append(row)
    return sorted(rows, key=lambda row: row[key])


def _find_header(path: Path, lines: list[str]) -> tuple[int, Unit]:
    """The index of the line that names the columns, and the unit of the log's clock."""
    for unit in Unit:
        cell = re.compile(rf'(^|[,;\t|])[\s"]*{unit.column}[\s"]*($|[,;\t|])', re.IGNORECASE)
        for index, line in enumerate(lines):
            if not line.startswith("#") and cell.search(line):
                return index, unit
    raise FileFormatError(f"{path} has no header with the column env_step (offline: update), or is not UTF-8")


def _split(path: Path, lines: list[str], top: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The number and the cells of each line from `top` on that holds anything."""
    for number, line in enumerate(lines[top:], top + 1):
        try:
            cells = [
                cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            ]
        except csv.Error as error:
            raise FileFormatError(f"{path}, line {number}: {error}") from None
        if any(cells) and not line.startswith("#"):
            yield number, cells


def _header(path: Path, cells: list[str], required: Sequence[str], unit: Unit) -> list[str]:
    """The names of the columns. Case counts only in those that a user named."""
    ours = (*unit.progress_columns, *unit.eval_columns)
    header = [cell.lower() if cell.lower() in ours else cell for cell in cells]
    for name in filter(None, (unit.column, *required, *header)):
        if header.count(name) != 1:
            raise FileFormatError(f"{path} must have one column {name}, and has {header.count(name)}")
    return header


def _value(text: str, has_decimal_commas: bool) -> int | float | str | None:
    if has_decimal_commas and "." in text:
        return text  # the point may separate thousands
    number = text.replace(",", ".") if has_decimal_commas else text
    with suppress(ValueError):
        return int(number) if number.isdecimal() and len(number) < 20 else float(number)
    return text or None


def _step(text: str, has_decimal_commas: bool, what: str) -> int:
    step = _value(text, has_decimal_commas)
    if isinstance(step, float) and step.is_integer():
        could_be_thousands = re.fullmatch(r"\d{1,3}[.,]\d{3}", text)
        step = text if could_be_thousands else int(step)
    if not isinstance(step, int) or step < 0:
        raise FileFormatError(f"{what} must be a count in digits only, got {text!r:.40}")
    return step


class CsvLog:
    """A table keyed on the run's clock that gains a column whenever a new value appears.

    Args:
        path: Its file, which stays as it is until `start`.
        columns: The columns that it always has, with the clock's first.
        keep_until: The rows that an earlier run wrote up to this point of the clock stay.
    """

    def __init__(self, path: Path, columns: Sequence[str], *, keep_until: int) -> None:
        self._path = path
        self._key = columns[0]
        self._last_clock: float = keep_until
        try:
            rows = read_log(path, synced_until=keep_until) if path.exists() and path.stat().st_size else []
        except FileFormatError as error:
            raise FileFormatError(f"{error}; mend or delete {path.name} to go on") from error
        if rows and self._key not in rows[0]:
            raise FileFormatError(f"{path} has no column {self._key}; mend or delete {path.name} to go on")
        self._kept = [row for row in rows if row[self._key] <= keep_until]
        self._columns = list(dict.fromkeys([*columns, *(self._kept[0] if self._kept else ())]))

    def start(self) -> None:
        """Write the table anew with the rows that stay."""
        self._rewrite(self._kept)
        self._kept = []

    def add(self, row: Mapping[str, float]) -> None:
        """Add a row, or more values to the last row. A column that the row lacks stays empty."""
        if row[self._key] == self._last_clock or row.keys() - self._columns:
            rows = read_log(self._path)
            last = rows.pop() if rows and rows[-1][self._key] == row[self._key] else {}
            self._rewrite([*rows, {**last, **row}])
        else:
            with naming(self._path), self._path.open("ab") as file:
                file.write(self._format([row]).encode())
        self._last_clock = row[self._key]

    def sync(self) -> None:
        """Make sure that the rows so far are on the disk."""
        with naming(self._path), self._path.open("a") as file:
            os.fsync(file.fileno())

    def _rewrite(self, rows: list[Row]) -> None:
        self._columns = list(dict.fromkeys([*self._columns, *(rows[-1] if rows else ())]))
        header = dict(zip(self._columns, self._columns))
        write_text(self._path, self._format([header, *rows]))

    def _format(self, rows: Sequence[Mapping[str, Any]]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue()
