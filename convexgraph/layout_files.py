"""Layouts as CSV: the columns `kind`, `x` and `y`, and one row for each sensor or actuator."""

import csv
import math
from pathlib import Path

import torch

from convexgraph.data import Layout
from convexgraph.files import PathLike, write_whole

_COLUMNS = ("kind", "x", "y")
_KINDS = {"sensor": 0, "actuator": 1, "heater": 1}


def save_layout(layout: Layout, path: PathLike) -> None:
    """Write one layout. A file already there stays whole until the new one is complete."""
    if not isinstance(layout, Layout) or layout.batch_shape or layout.padded:
        raise ValueError("a file holds one plain Layout, with no batch axes or padding")
    rows = [
        f"{kind},{x!r},{y!r}"
        for kind, positions in (("sensor", layout.sensors), ("actuator", layout.actuators))
        for x, y in positions.tolist()
    ]
    write_whole(path, "\n".join([",".join(_COLUMNS), *rows, ""]).encode())


def load_layout(path: PathLike) -> Layout:
    """Read a layout in float64. Commas, semicolons or tabs may separate the columns."""
    try:
        lines = Path(path).read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from None
    first, separator, names = _header(path, lines)
    points: tuple[list[list[float]], ...] = ([], [])
    for number, line in enumerate(lines[first + 1 :], start=first + 2):
        cells, place = _cells(line, separator), f"{path}, line {number}"
        if not any(cells):
            continue
        if any(cells[len(names) :]):
            raise ValueError(f"{place} has more cells than the header: quote any decimal comma")
        kind, *point = ((cells + [""] * len(names))[names.index(name)] for name in _COLUMNS)
        if kind not in _KINDS:
            raise ValueError(f"{place} has the kind {kind!r}: write sensor or actuator")
        points[_KINDS[kind]].append([_number(place, cell) for cell in point])
    if not all(points):
        raise ValueError(f"{path} has no {'actuator' if points[0] else 'sensor'}: add a row for it")
    sensors, actuators = (torch.tensor(part, dtype=torch.float64) for part in points)
    return Layout(sensors, actuators)


def _header(path: PathLike, lines: list[str]) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines):
        for separator in ",;\t":
            names = _cells(line, separator)
            if all(names.count(name) == 1 for name in _COLUMNS):
                return index, separator, names
    raise ValueError(f"{path} has no header that names the columns kind, x and y once each")


def _cells(line: str, separator: str) -> list[str]:
    row = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip().lower() for cell in row]


def _number(place: str, cell: str) -> float:
    try:
        if math.isfinite(value := float(cell.replace(",", "."))):
            return value
    except ValueError:
        pass
    raise ValueError(f"{place} has the position {cell!r}: write a number")
