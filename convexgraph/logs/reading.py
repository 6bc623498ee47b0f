"""Reading logs and forecasts."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from convexgraph.checks import check_choice, check_positive
from convexgraph.files import PathLike
from convexgraph.logs.grid import resample, usual_step
from convexgraph.logs.log import KINDS, Log, Schema, Timing
from convexgraph.logs.rows import read_rows
from convexgraph.logs.sheet import Sheet

Columns = str | int | Sequence[str | int]
# Two rows in a row may be missing, and the clock may jitter.
_GAP_STEPS = 3.5
_TIME_NAMES = (("date", "time"), ("time",), ("timestamp",), ("datetime",), ("date",))


def read_log(
    paths: PathLike | Iterable[PathLike],
    sensors: Columns = (),
    controls: Columns = (),
    disturbances: Columns = (),
    *,
    time: Columns | None = None,
    step: float | None = None,
    max_gap: float | None = None,
    controls_act: Timing = "after",
    decimal: str | None = None,
    date_format: str | None = None,
    like: Any = None,
) -> Log:
    """Read CSV logs of one plant, and resample them to even steps.

    Columns are lists of names, or of numbers that count from 1. One string may hold several, with
    commas between them. A name matches in any letter case, and without its unit in brackets.

    Args:
        disturbances: known inputs that nobody chooses, such as the weather.
        time: a column of numbers or dates, or one of dates and one of clock times. By default,
            the column called time, timestamp, datetime or date. With `()`, each row is one step.
        step: in the time's unit, or for dates in seconds. By default, the rows' usual spacing.
        max_gap: the longest time without a value to bridge; by default, 3.5 steps. A longer gap
            splits the log into runs.
        controls_act: `"after"` if a row's controls and disturbances hold from its reading until
            the next row, as most loggers write them, or `"before"` if they produced its reading.
        decimal: `"."` or `","`, for a file in which 1,234 could be either.
        date_format: as for `strptime`, for a file in which 01/02 could be either.
        like: a fitted model or a `Log`, whose columns, step, gap and timing are then used.
    """
    files = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not files or not all(isinstance(path, str | os.PathLike) for path in files):
        raise TypeError("paths must be a file or a list of files. For arrays, use cg.Log.of")
    if decimal is not None:
        check_choice("decimal", decimal, (".", ","))
    if like is not None:
        if not isinstance(schema := getattr(like, "schema", None), Schema):
            raise TypeError(f"like must be a Log or a model fitted on one, not {like!r:.60}")
        if sensors or controls or disturbances or step or max_gap:
            raise ValueError("like gives the columns, step and max_gap: leave those out")
        sensors, controls, disturbances = (getattr(schema, kind) for kind in KINDS)
        time = schema.time if time is None else time
        step, max_gap, controls_act = schema.step, schema.max_gap, schema.controls_act
    check_choice("controls_act", controls_act, ("after", "before"))
    for name, value in (("step", step), ("max_gap", max_gap)):
        if value is not None:
            check_positive(name, value)
    groups = [_names(columns) for columns in (sensors, controls, disturbances)]
    if not (groups[0] and groups[1]):
        raise ValueError("name at least one column of sensors, and one of controls")

    names, tables = [name for group in groups for name in group], []
    for path in files:
        clock = [] if time is None else _names(time)
        sheet = Sheet.find(path, names + clock)
        clock = _time_columns(sheet, names) if time is None else clock
        tables.append(read_rows(sheet, names, clock, decimal, date_format))
        if len(tables) == 1:
            titles: Any = [[sheet.title(name) for name in group] for group in (*groups, clock)]
        elif bool(clock) != bool(titles[-1]):
            raise ValueError(f"only one of {files[0]} and {path} has a column of times: add one")
    if step is None:
        step = _common_step({str(rows.sheet.path): rows.times for rows in tables})
    max_gap = _GAP_STEPS * step if max_gap is None else float(max_gap)
    schema = replace(Schema(*titles), step=float(step), max_gap=max_gap, controls_act=controls_act)
    schema = replace(schema, dated=tables[0].dated)
    grids = [resample(rows, schema, max_gap) for rows in tables]
    times, values = zip(*(run for grid in grids for run in grid.runs), strict=True)
    notes = [note for grid in grids for note in grid.notes]
    if time is None and not schema.time:
        notes.append("No column is called time, so each row counts as one step, with no gaps.")
    return Log(
        schema,
        torch.from_numpy(np.concatenate(times)),
        torch.from_numpy(np.concatenate(values)),
        (0, *accumulate(map(len, times[:-1]))),
        tuple(notes),
        grids[-1].unfinished,
    )


def read_forecast(
    path: PathLike, schema: Schema, steps: int, decimal: str | None, date_format: str | None
) -> torch.Tensor:
    """The disturbances `(steps, d)`, from a file whose first row holds from now on."""
    names = list(schema.disturbances)
    sheet = Sheet.find(path, names)
    rows = read_rows(sheet, names, _time_columns(sheet, names), decimal, date_format)
    if len(rows.values) < steps:
        raise ValueError(f"{path} has {len(rows.values)} rows: give one for each of {steps} steps")
    if len(empty := np.argwhere(np.isnan(rows.values[:steps]))):
        row, column = empty[0]
        raise ValueError(f"{path}, line {rows.lines[row]}, column {names[column]!r} is empty")
    if rows.times is not None and schema.time:
        late = np.abs((rows.times[:steps] - rows.times[0]) / schema.step - np.arange(steps)) > 0.5
        if late.any():
            raise ValueError(
                f"{path}, line {rows.lines[late.argmax()]} is not one step of {schema.step:g} "
                "after the row above: give one row for each step"
            )
    return torch.from_numpy(rows.values[:steps].copy())


def _names(columns: Columns) -> list[str]:
    if isinstance(columns, str):
        columns = [name for name in columns.split(",") if name.strip()]
    return [str(name).strip() for name in (columns if isinstance(columns, Iterable) else [columns])]


def _time_columns(sheet: Sheet, taken: list[str]) -> list[str]:
    used = {sheet.column(name) for name in taken}
    for names in _TIME_NAMES:
        if all(set(sheet.matches(name)) - used for name in names):
            return [sheet.header[sheet.column(name)] for name in names]
    return []


def _common_step(times: dict[str, np.ndarray | None]) -> float:
    spacings = {path: np.diff(t) for path, t in times.items() if t is not None and len(t) > 1}
    if not spacings:
        return 1.0
    steps = {path: usual_step(spacing) for path, spacing in spacings.items()}
    if max(steps.values()) > 1.1 * min(steps.values()):
        listed = ", ".join(f"{step:g} in {path}" for path, step in steps.items())
        raise ValueError(f"the rows' spacing is {listed}: state one step for all (--step)")
    return usual_step(np.concatenate(list(spacings.values())))
