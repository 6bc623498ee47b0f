"""One file's chosen columns as numbers, in the order of time."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from convexgraph.logs.dates import is_compact_date, seconds
from convexgraph.logs.numbers import MISSING, Numbers, parse
from convexgraph.logs.sheet import Sheet

MAX_CELLS = 100_000_000
_CELLS_AT_ONCE = 200_000


@dataclass(frozen=True, eq=False)
class Rows:
    """A file's rows, oldest first.

    Attributes:
        lines: each one's line in the file.
        times: None if the file has none.
        values: `(rows, columns)`, with NaN for an empty cell.
        dated: whether the times are seconds, from dates.
    """

    sheet: Sheet
    lines: np.ndarray
    times: np.ndarray | None
    values: np.ndarray
    dated: bool = False


def read_rows(
    sheet: Sheet,
    names: Sequence[str],
    time: Sequence[str] = (),
    decimal: str | None = None,
    date_format: str | None = None,
) -> Rows:
    """Read the columns `names`, and the time from the columns `time`."""
    indices = {name: sheet.column(name) for name in (*names, *time)}
    if len(set(indices.values())) < len(names) + len(time):
        chosen = [sheet.column(name) for name in (*names, *time)]
        twice = next(index for index in chosen if chosen.count(index) > 1)
        raise ValueError(f"the column {sheet.header[twice]!r} is named twice: give it one role")
    rows, needed = sheet.rows(), max(indices.values()) + 1
    top = list(islice(rows, 2))
    if top and _holds_units([top[0][1][i] for i in indices.values() if i < len(top[0][1])]):
        del top[0]
    if not top:
        raise ValueError(f"{sheet.path} has no rows of values")
    first = [top[0][1][indices[name]].strip() for name in time if indices[name] < len(top[0][1])]
    dated = bool(time) and (date_format is not None or not _is_number(first))
    numeric, numbers = [*names, *(() if dated else time)], Numbers(sheet, decimal)
    rows, blocks, stamps = chain(top, rows), [], list[str]()
    while block := list(islice(rows, max(1, _CELLS_AT_ONCE // len(sheet.header)))):
        for line, row in block:
            if len(row) < needed:
                name = next(name for name, index in indices.items() if index >= len(row))
                raise ValueError(
                    f"{sheet.path}, line {line} ends before the column {name!r}: "
                    "complete the row, or delete it"
                )
        blocks.append(np.array([line for line, _ in block]))
        columns = {name: [row[index] for _, row in block] for name, index in indices.items()}
        numbers.add(blocks[-1].tolist(), {name: columns[name] for name in numeric})
        if dated:
            parts = zip(*(columns[name] for name in time), strict=True)
            stamps += (" ".join(" ".join(cells).split()) for cells in parts)
        if len(blocks) * len(blocks[0]) * len(indices) > MAX_CELLS:
            raise ValueError(f"{sheet.path} has over {MAX_CELLS:,} values to read: split it")
    lines, values = np.concatenate(blocks), numbers.values()
    if not time:
        return Rows(sheet, lines, None, values)

    def place(row: int) -> str:
        return f"{sheet.path}, line {lines[row]}, column {' and '.join(map(repr, time))}"

    if dated:
        times = seconds(stamps, date_format, lambda row: f"{place(row)} has {stamps[row]!r:.60}")
    else:
        times, values = values[:, -1], values[:, :-1]
    if np.isnan(times).any():
        raise ValueError(f"{place(int(np.isnan(times).argmax()))} is empty: give the row a time")
    order = np.arange(len(times))[:: -1 if (np.diff(times) <= 0).all() else 1]
    changes = np.diff(times[order])
    for later in np.flatnonzero(changes <= 0):
        row, before = order[later + 1], order[later]
        if changes[later] < 0:
            raise ValueError(
                f"{place(row)} is earlier than line {lines[before]}: sort the rows, or if the "
                "clock was set back, save each part as a file of its own"
            )
        if not np.array_equal(values[row], values[before], equal_nan=True):
            raise ValueError(
                f"{place(row)} repeats the time of line {lines[before]} with other values: "
                "delete one of the rows, or save the times with more digits"
            )
    order = order[np.append(True, changes > 0)]
    times = times[order] - (times.min() if dated else 0)
    return Rows(sheet, lines[order], times, values[order], dated)


def _is_number(cells: list[str]) -> bool:
    return (
        len(cells) == 1
        and not is_compact_date(cells[0])
        and any(not np.isinf(parse(cells, mark)[0]) for mark in ".,")
    )


def _holds_units(cells: list[str]) -> bool:
    """Whether a row under the header has no value, but at most words such as "°C" and "%"."""
    words = [cell for cell in cells if cell.strip().lower() not in MISSING]
    return not any(_is_number([w]) or w.strip()[0].isdigit() for w in words)
