"""The CSV logs, the averages that go into them, and the progress bar."""

import csv
import io
import os
from collections.abc import Mapping
from pathlib import Path

from tqdm import tqdm

from tianshou_like.core.errors import FileFormatError
from tianshou_like.core.files import blaming, naming, write_text


class CsvLog:
    """A table keyed on `env_step` that gains a column whenever a new value appears."""

    def __init__(self, path: Path, columns: list[str], *, keep_until: int) -> None:
        """Start the table, keeping the rows that an earlier run wrote up to env step `keep_until`."""
        self._path, self._columns = path, list(columns)
        rows = [row for row in self.rows() if int(row["env_step"]) <= keep_until]
        self._columns += [name for name in (rows[0] if rows else ()) if name not in columns]
        write_text(path, self._format(rows, header=True))

    def append(self, row: Mapping[str, float]) -> None:
        """Add a row. A column that it lacks stays empty."""
        new = [name for name in row if name not in self._columns]
        if new:
            self._columns += new
            write_text(self._path, self._format([*self.rows(), row], header=True))
        else:
            with naming(self._path), self._path.open("a", encoding="utf-8", newline="") as file:
                file.write(self._format([row], header=False))

    def sync(self) -> None:
        """Make sure that the rows so far are on the disk."""
        with naming(self._path), self._path.open("a") as file:
            os.fsync(file.fileno())

    def rows(self) -> list[dict[str, str]]:
        """The rows so far, as text."""
        data = self._path.read_bytes() if self._path.exists() else b""
        whole_lines = data[: data.rfind(b"\n") + 1]  # a kill can leave half a line
        try:
            with blaming(self._path):
                rows = list(csv.DictReader(io.StringIO(whole_lines.decode("utf-8-sig"))))
                if any(None in row or int(row["env_step"]) < 0 for row in rows):
                    raise ValueError("a row does not fit the header")
        except (FileFormatError, csv.Error) as error:
            raise FileFormatError(f"{error}; mend or delete {self._path.name} to go on") from error
        return rows

    def _format(self, rows: list, *, header: bool) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, lineterminator="\n")
        if header:
            writer.writeheader()
        writer.writerows(rows)
        return text.getvalue()


class Averages:
    """Means of named numbers since they were last taken."""

    def __init__(self) -> None:
        self.totals: dict[str, list[float]] = {}  # name -> [sum, count]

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


class ProgressBar(tqdm):
    """tqdm over env steps, with the latest training and evaluation returns."""

    monitor_interval = 0  # no background thread: a process that forks workers is safer without

    def __init__(self, start: int, total: int, *, shown: bool) -> None:
        interval = 0.25 if os.isatty(2) else 10.0  # a log file does not need four lines a second
        super().__init__(
            initial=start, total=total, unit="step", disable=not shown, mininterval=interval, miniters=1
        )
        self._returns: dict[str, str] = {}

    def show(self, name: str, value: float) -> None:
        """Show a return from the next refresh on."""
        self._returns[name] = f"{value:.1f}"
        if not self.disable:
            self.set_postfix(self._returns, refresh=False)
