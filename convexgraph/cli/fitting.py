"""`convexgraph fit`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from convexgraph.cli.options import (
    FIGURE_HELP,
    DateFormat,
    Decimal,
    Force,
    check_figure,
    check_new,
    draw,
)
from convexgraph.layout_files import load_layout
from convexgraph.logs import read_log
from convexgraph.storage import save
from convexgraph.training.logs.fitting import HELD_OUT, HORIZON, WINDOW, fit_log

_COLUMNS = "Names, or numbers from 1, with commas between them."


def fit(
    logs: Annotated[list[Path], typer.Argument(help="CSV files of one plant.")],
    sensors: Annotated[str, typer.Option(help=f"The readings' columns. {_COLUMNS}")],
    controls: Annotated[str, typer.Option(help="The columns that you set.")],
    disturbances: Annotated[str, typer.Option(help="Known inputs, such as weather.")] = "",
    time: Annotated[
        str | None,
        typer.Option(help='Numbers or dates; by default, a column called time. "" for none.'),
    ] = None,
    positions: Annotated[
        Path | None, typer.Option(help="A CSV file with the columns name, x and y.")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The model.")] = Path(
        "model.safetensors"
    ),
    figure: Annotated[
        Path | None, typer.Option(help=f"{FIGURE_HELP} By default, beside the model.")
    ] = None,
    step: Annotated[
        float | None, typer.Option(help="In the time's unit, or in seconds; the rows' by default.")
    ] = None,
    max_gap: Annotated[
        float | None, typer.Option(help="The longest gap to bridge; 3.5 steps by default.")
    ] = None,
    controls_act: Annotated[
        Literal["after", "before"], typer.Option(help="A row's controls act after its reading.")
    ] = "after",
    window: Annotated[int, typer.Option(min=1, help="Steps of history to read.")] = WINDOW,
    horizon: Annotated[int, typer.Option(min=1, help="Steps to predict.")] = HORIZON,
    held_out: Annotated[float, typer.Option(help="The last share, to measure on.")] = HELD_OUT,
    test: Annotated[
        list[Path] | None, typer.Option(help="A log to measure on instead; all others train.")
    ] = None,
    keep: Annotated[
        Literal["convex", "concave", "ARX"] | None,
        typer.Option(case_sensitive=False, help="Save this model, and not the chosen one."),
    ] = None,
    decimal: Decimal = None,
    date_format: DateFormat = None,
    force: Force = False,
) -> None:
    """Fit a model to your own logs, and measure it on data that it has not seen."""
    from convexgraph.plots import fit_figure

    check_figure(figure := figure or output.with_suffix(".png"))
    taken = {path.resolve() for path in (*logs, *(test or ()), *filter(None, [positions]))}
    for path in (output, figure):
        if path.resolve() in taken:
            raise ValueError(f"{path} would be overwritten: give another --output")
        taken.add(path.resolve())
        check_new(path, force)
    spelling: Any = {"decimal": decimal, "date_format": date_format}
    timing: Any = {"time": time, "step": step, "max_gap": max_gap, "controls_act": controls_act}
    log = read_log(logs, sensors, controls, disturbances, **timing, **spelling)
    result = fit_log(
        log,
        held_out=read_log(test, like=log, **spelling) if test else held_out,
        window=window,
        horizon=horizon,
        positions=None if positions is None else load_layout(positions, log),
    )
    result = replace(result, chosen=keep or result.chosen)
    save(result.model, output)
    clock = " and ".join(map(repr, log.schema.time)) or "the rows' order"
    print(f"Log: {len(log)} steps of {log.schema.step:g}, timed by {clock}")
    result.show()
    print(f"Model: {output}")
    draw(fit_figure(result), figure)
