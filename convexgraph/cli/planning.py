"""`convexgraph plan`."""

import csv
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import typer
from torch import Tensor

from convexgraph.cli.options import DateFormat, Decimal, print_notes
from convexgraph.data import History
from convexgraph.layers import MPCLayer, Plan
from convexgraph.logs import Schema, read_log
from convexgraph.logs.reading import read_forecast
from convexgraph.logs.sheet import key
from convexgraph.nn.logged import Logged
from convexgraph.problems.costs import Effort, Slew, Tracking
from convexgraph.storage import load
from convexgraph.tables import print_table

_VALUES = "One number, one for each column, or some by name, as in T1=40,T2=35."


def plan(
    model: Annotated[Path, typer.Argument(help="A file from convexgraph fit.")],
    log: Annotated[Path, typer.Argument(help="A log that ends now, with the model's columns.")],
    reference: Annotated[str, typer.Option(help=f"The readings to aim for. {_VALUES}")],
    horizon: Annotated[int, typer.Option(min=1, help="Steps to plan.")] = 20,
    forecast: Annotated[
        str | None,
        typer.Option(help="The disturbances: values, or a CSV file with a row for each step."),
    ] = None,
    lower: Annotated[str | None, typer.Option(help="On controls; as trained by default.")] = None,
    upper: Annotated[str | None, typer.Option(help="On controls; as trained by default.")] = None,
    rate: Annotated[str | None, typer.Option(help="A control's largest change a step.")] = None,
    floor: Annotated[str | None, typer.Option(help="The least readings.")] = None,
    ceiling: Annotated[str | None, typer.Option(help="The greatest readings.")] = None,
    slew: Annotated[float, typer.Option(min=0, help="The weight of controls' changes.")] = 0.01,
    effort: Annotated[float, typer.Option(min=0, help="The weight of their sizes.")] = 0.0,
    style: Annotated[Literal["table", "csv", "json"], typer.Option("--format")] = "table",
    decimal: Decimal = None,
    date_format: DateFormat = None,
) -> None:
    """Print the next controls from the end of a log, and the readings that they should give."""
    if not isinstance(fitted := load(model), Logged):
        raise ValueError(f"{model} was not fitted on a log: make one with convexgraph fit")
    schema, (n, m, _) = fitted.schema, fitted.schema.sizes
    recent = read_log(log, like=fitted, decimal=decimal, date_format=date_format)
    if (past := recent.history()).steps < fitted.window:
        raise ValueError(
            f"{log} ends with {past.steps} unbroken steps, and the model reads {fitted.window}"
        )
    aims = _values("--reference", reference, schema.sensors, math.nan)
    # Each column counts in units of its training range, so the weights suit any plant.
    width = fitted.ranges[1] - fitted.ranges[0]
    weight = width.where(width > 0, 1.0) ** -2
    cost = Tracking(weight[:n] * aims.isfinite()) + Slew(slew * weight[n : n + m])
    cost += Effort(effort * weight[n : n + m])
    bounds = (
        _values("--lower", lower, schema.controls, fitted.control_range[0]),
        _values("--upper", upper, schema.controls, fitted.control_range[1]),
    )
    limits: Any = {
        name: _values(f"--{name}", text, names, free)
        for name, text, names, free in (
            ("rate", rate, schema.controls, math.inf),
            ("floor", floor, schema.sensors, -math.inf),
            ("ceiling", ceiling, schema.sensors, math.inf),
        )
        if text is not None
    }
    ahead = _forecast(forecast, schema, horizon, decimal, date_format)
    notes = [*recent.notes, *fitted.notes, *_warnings(fitted, past, aims, ahead)]
    print_notes(notes)
    with torch.no_grad():
        mpc = MPCLayer(fitted, cost, horizon=horizon, bounds=bounds, **limits)
        result = mpc(None, past, aims.nan_to_num(), disturbances=ahead)
    _print(result, schema, style, notes)


def _values(option: str, text: str | None, names: Sequence[str], others: float | Tensor) -> Tensor:
    """One value for each of `names`. Those that `text` leaves out are `others`."""
    values, keys = torch.zeros(len(names), dtype=torch.float64) + others, [*map(key, names)]
    parts = [] if text is None else [part.rpartition("=") for part in text.split(",")]
    for index, (name, named, number) in enumerate(parts):
        try:
            if named != parts[0][1] or not (named or len(parts) in (1, len(names))):
                raise ValueError
            where = keys.index(key(name)) if named else index if len(parts) > 1 else slice(None)
            values[where] = float(number)
            if not math.isfinite(float(number)):
                raise ValueError
        except ValueError:
            raise ValueError(
                f"{option} is {text!r}: pass one number, one for each of {', '.join(names)}, "
                f"or some by name, as in {names[0]}=1.5"
            ) from None
    return values


def _forecast(
    text: str | None, schema: Schema, horizon: int, *spelling: str | None
) -> Tensor | None:
    if (text is None) == bool(names := schema.disturbances):
        raise ValueError(
            f"the model reads {', '.join(names)}: pass their values or a CSV file as --forecast"
            if names
            else "the model has no disturbances: leave out --forecast"
        )
    if text is None:
        return None
    if Path(text).is_file() or Path(text).suffix[1:].isalpha():
        return read_forecast(text, schema, horizon, *spelling)
    if (values := _values("--forecast", text, names, math.nan)).isnan().any():
        raise ValueError(f"--forecast is {text!r}: give a value to each of {', '.join(names)}")
    return values[None]


def _warnings(model: Logged, past: History, aims: Tensor, ahead: Tensor | None) -> list[str]:
    """Name the controls that are held, and the values that the model has never seen."""
    (n, m, _), notes = model.schema.sizes, []
    now = torch.cat([series[-1] for series in past.tensors().values()])
    for column, name in enumerate(model.schema.names):
        low, high = model.ranges[:, column].tolist()
        if low == high and n <= column < n + m:
            notes.append(f"{name!r} was always {low:g} in training, so the plan keeps it there.")
        values = {"last value": now[column, None]}
        if column < n:
            values["reference"] = aims[column, None]
        elif ahead is not None and column >= n + m:
            values["forecast"] = ahead[:, column - n - m]
        for title, value in values.items():
            if len(far := value[(value - (low + high) / 2).abs() > 0.6 * (high - low)]):
                notes.append(
                    f"The {title} of {name!r} is {far[0]:g}, but the model has seen only "
                    f"{low:g} to {high:g}."
                )
    return notes


def _print(result: Plan, schema: Schema, style: str, notes: list[str]) -> None:
    starts = [step * schema.step for step in range(len(result.controls))]
    if style == "json":
        content = {
            "status": result.status.name,
            "after": starts,
            "time_unit": schema.time_unit,
            "controls": dict(zip(schema.controls, result.controls.T.tolist(), strict=True)),
            "predicted": dict(zip(schema.sensors, result.states.T.tolist(), strict=True)),
            "notes": notes,
        }
        print(json.dumps(content, indent=2))
        return
    header = [f"after ({schema.time_unit})", *schema.controls]
    header += [f"predicted {name}" for name in schema.sensors]
    series = torch.cat([result.controls, result.states], dim=1).tolist()
    rows = [[start, *row] for start, row in zip(starts, series, strict=True)]
    if style == "csv":
        # A spreadsheet would run a name that starts like a formula.
        header = [f"'{name}" if name.startswith(tuple("=+-@")) else name for name in header]
        csv.writer(sys.stdout, lineterminator="\n").writerows([header, *rows])
    else:
        cells = ([f"{value:.6g}" for value in row] for row in rows)
        print_table(header, cells, f"The plan ({result.status.name})")
