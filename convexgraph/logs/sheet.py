"""A CSV file as cells under a header, whatever its separator and whatever stands above it."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

from convexgraph.files import PathLike

_SEPARATORS = "\t;|, "
_TOP_LINES = 200
_NUMBERED = re.compile(r"(?:column )?(\d+)")
_UNIT = re.compile(r" ?(\([^()]*\)|\[[^\[\]]*\])$")
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Sheet:
    """Where a file's table is.

    Attributes:
        header: its cells; in a file without one, "column 1" and so on.
        top: the lines above the first row of values.
    """

    path: PathLike
    separator: str
    header: tuple[str, ...]
    top: int

    @classmethod
    def find(cls, path: PathLike, names: Sequence[str]) -> "Sheet":
        """Find the header that has these names, or if they are all numbers, the first values."""
        with _opened(path) as file:
            lines = list(islice(file, _TOP_LINES))
            tables = [
                (separator, [_cells(line, separator) for line in lines])
                for separator in _SEPARATORS
            ]
        numbers = [int(match[1]) for name in names if (match := _NUMBERED.fullmatch(key(name)))]
        named = [name for name in names if not _NUMBERED.fullmatch(key(name))]
        if not named:
            return cls._by_numbers(path, tables, numbers)
        sheets = [
            cls(path, separator, tuple(rows[index]), index + 1)
            for index in range(len(lines))
            for separator, rows in tables
            if any(rows[index])
        ]
        if not sheets:
            raise ValueError(f"{path} is empty")

        def likeness(sheet: Sheet) -> tuple[int, bool]:
            found = sum(bool(sheet.matches(name)) for name in named)
            return found, len(sheet.header) > 1 and sheet.separator != " "

        if not likeness(best := max(sheets, key=likeness))[0]:
            raise ValueError(
                f"{path} has no header with the columns {', '.join(named)}; it begins "
                f"{lines[sheets[0].top - 1].strip()!r:.200}. Without a header, number them from 1"
            )
        return best

    @classmethod
    def _by_numbers(
        cls, path: PathLike, tables: list[tuple[str, list[list[str]]]], numbers: list[int]
    ) -> "Sheet":
        for separator, rows in tables:
            for index, row in enumerate(rows):
                if len(row) < max(numbers):
                    continue
                if any(_NUMBER.fullmatch(row[number - 1]) for number in numbers):
                    above = [r for r in rows[:index] if len(r) == len(row) and all(r[1:-1])]
                    above = [r for r in above if all(r[number - 1] for number in numbers)]
                    plain = [f"column {number + 1}" for number in range(len(row))]
                    return cls(path, separator, tuple(above[0] if above else plain), index)
        raise ValueError(f"{path} has no row of numbers with {max(numbers)} columns near its top")

    def matches(self, name: str) -> list[int]:
        """The columns with this name, in any letter case, and with or without their unit."""
        keys = [key(cell) for cell in self.header]
        exact = [index for index, cell in enumerate(keys) if cell == key(name)]
        return exact or [i for i, cell in enumerate(keys) if _UNIT.sub("", cell) == key(name)]

    def column(self, name: str) -> int:
        """The index of the column with this name or this number."""
        found, number = self.matches(name), _NUMBERED.fullmatch(key(name))
        if not found and number and 0 < int(number[1]) <= len(self.header):
            return int(number[1]) - 1
        if len(found) != 1:
            raise ValueError(
                f"{self.path} has {len(found) or 'no'} columns called {name!r}: name one of "
                f"{', '.join(map(repr, self.header))!s:.600}, or give its number, from 1"
            )
        return found[0]

    def title(self, name: str) -> str:
        """`name`, or for a column's number, a name that finds that column again."""
        if self.matches(name):
            return name
        cell = self.header[index := self.column(name)]
        return cell if cell and len(self.matches(cell)) == 1 else f"column {index + 1}"

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row with its line number, but no empty row, comment or repeat of the header."""
        width, first = len(self.header), self.header[0]
        with _opened(self.path) as file:
            lines = islice(file, self.top, None)
            reader = _reader(
                lines if self.separator != " " else map(str.strip, lines), self.separator
            )
            for row in reader:
                line = self.top + reader.line_num
                if not "".join(row).strip() or row[0].startswith(("# ", "##")):
                    continue
                if len(row) > width and "".join(row[width:]).strip():
                    raise ValueError(
                        f"{self.path}, line {line} has more cells than the header: "
                        "quote any decimal comma"
                    )
                if row[0].strip() != first or tuple(map(str.strip, row)) != self.header:
                    yield line, row


def key(name: str) -> str:
    """A name without its letter case and its spare spaces."""
    return " ".join(name.split()).casefold()


def _reader(lines: Iterator[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _cells(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line
    cells = [cell.strip() for cell in next(_reader(iter([line]), separator), [])]
    return [cells[0].removeprefix("#").strip(), *cells[1:]] if cells else []


@contextmanager
def _opened(path: PathLike) -> Iterator[IO[str]]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file at {path}")
    try:
        with Path(path).open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from None
    except csv.Error as error:
        raise ValueError(f"{path} is not a CSV file, or has an open quote: {error}") from None
