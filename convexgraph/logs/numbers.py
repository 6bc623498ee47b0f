"""Cells as numbers, with the decimal mark that the whole file agrees on."""

import math
import re
from collections.abc import Sequence

import numpy as np

from convexgraph.logs.sheet import Sheet

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "--", "?"})
_WORDS = dict.fromkeys(MISSING, math.nan) | {"true": 1.0, "on": 1.0, "false": 0.0, "off": 0.0}
_GROUPS = " '’\u00a0\u202f"
_PATTERNS = {
    mark: re.compile(
        rf"[-+]?(\d*|[1-9]\d{{0,2}}([{other}{_GROUPS}]\d{{3}})+)([{mark}]\d*)?(e[-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_PLAIN = {
    ".": str.maketrans("", "", "," + _GROUPS),
    ",": str.maketrans(",", ".", "." + _GROUPS),
}


class Numbers:
    """Reads a file's columns piece by piece under each decimal mark, until one mark fails.

    Args:
        decimal: the mark, if the user has stated it.
    """

    def __init__(self, sheet: Sheet, decimal: str | None) -> None:
        self.sheet = sheet
        self.blocks: dict[str, list[np.ndarray]] = {mark: [] for mark in decimal or ".,"}
        self.doubt = ""

    def add(self, lines: Sequence[int], columns: dict[str, Sequence[str]]) -> None:
        """Read more rows. An empty cell becomes NaN."""

        def place(row: int, column: int) -> str:
            name = list(columns)[column]
            cell = columns[name][row].strip()
            return f"{self.sheet.path}, line {lines[row]}, column {name!r} has {cell!r:.60}"

        faults = []
        for mark in list(self.blocks):
            block = np.stack([parse(cells, mark) for cells in columns.values()], axis=1)
            self.blocks[mark].append(block)
            if np.isinf(block).any():
                faults.append(tuple(np.argwhere(np.isinf(block))[0]))
                del self.blocks[mark]
        if not self.blocks:
            raise ValueError(
                f"{place(*max(faults))}: write a finite number with the file's decimal mark, "
                "or leave the cell empty"
            )
        if len(self.blocks) == 2 and not self.doubt:
            differs = np.abs(self.blocks["."][-1] - self.blocks[","][-1]) > 0
            # Only where semicolons part the columns is a lone point likely to group thousands.
            for row, column in np.argwhere(differs):
                if self.sheet.separator == ";" or "," in list(columns.values())[column][row]:
                    self.doubt = place(row, column)
                    break

    def values(self) -> np.ndarray:
        """All that was read, `(rows, columns)`."""
        if len(self.blocks) == 2 and self.doubt:
            raise ValueError(
                f"{self.doubt}, where the mark may part decimals or thousands: state the decimal "
                'mark, as decimal="," or "." (--decimal)'
            )
        return np.concatenate(next(iter(self.blocks.values())))


def parse(cells: Sequence[str], mark: str) -> np.ndarray:
    """The cells' values: NaN for an empty one, and infinity for one that is no number."""
    text = "".join(cells)
    if "_" not in text and (mark == "." or "." not in text):
        try:
            plain = cells if mark == "." else [cell.replace(",", ".") for cell in cells]
            return np.array(plain, dtype=np.float64)
        except ValueError:
            pass
    known = {cell: _number(cell, mark) for cell in set(cells)}
    return np.array([known[cell] for cell in cells])


def _number(cell: str, mark: str) -> float:
    cell = cell.strip().lower().replace("−", "-")
    if cell in _WORDS:
        return _WORDS[cell]
    try:
        return float(cell.translate(_PLAIN[mark])) if _PATTERNS[mark].fullmatch(cell) else math.inf
    except ValueError:
        return math.inf
