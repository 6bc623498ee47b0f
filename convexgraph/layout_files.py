"""Layouts as CSV: the columns `kind`, `x` and `y`, and one row for each sensor or actuator."""

import math
from collections.abc import Sequence

import torch

from convexgraph.data import Layout
from convexgraph.files import PathLike, write_whole
from convexgraph.logs import Log
from convexgraph.logs.numbers import parse
from convexgraph.logs.sheet import Sheet, key

_COLUMNS = ("kind", "x", "y")
_KINDS = {"sensor": 0, "actuator": 1, "heater": 1, "control": 1}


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


def load_layout(path: PathLike, log: Log | None = None) -> Layout:
    """Read a layout in float64. The file may be saved in any of the ways that a log may.

    Args:
        log: if the file has a column `name`, its rows are matched to this log's sensors and
            controls, and need no `kind`.
    """
    sheet = Sheet.find(path, (*_COLUMNS, "name"))
    label = "name" if log is not None and sheet.matches("name") else "kind"
    if not all(sheet.matches(name) for name in (label, "x", "y")):
        raise ValueError(f"{path} has no header that names the columns {label}, x and y")
    columns, points = [sheet.column(name) for name in (label, "x", "y")], []
    for line, row in sheet.rows():
        word, *point = ((row + [""] * len(sheet.header))[column].strip() for column in columns)
        place = f"{path}, line {line}"
        if label == "kind" and key(word) not in _KINDS:
            raise ValueError(f"{place} has the kind {word!r}: write sensor or actuator")
        points.append((key(word), [_number(place, cell) for cell in point]))
    if log is not None and label == "name":
        groups = (log.schema.sensors, log.schema.controls)
        parts = [[_named(path, points, name) for name in names] for names in groups]
    else:
        parts = [[point for word, point in points if _KINDS[word] == kind] for kind in (0, 1)]
    if not all(parts):
        raise ValueError(f"{path} has no {'actuator' if parts[0] else 'sensor'}: add a row for it")
    sensors, actuators = (torch.tensor(part, dtype=torch.float64) for part in parts)
    return Layout(sensors, actuators)


def _named(path: PathLike, points: Sequence[tuple[str, list[float]]], name: str) -> list[float]:
    if len(found := [point for word, point in points if word == key(name)]) != 1:
        raise ValueError(
            f"{path} has {len(found) or 'no'} rows with the name {name!r}: give it one"
        )
    return found[0]


def _number(place: str, cell: str) -> float:
    value = float(parse([cell], "," if "," in cell and "." not in cell else ".")[0])
    if not math.isfinite(value):
        raise ValueError(f"{place} has the position {cell!r}: write a number")
    return value
