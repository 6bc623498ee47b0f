"""The commands that repeat the published experiments and make the shipped models."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from convexgraph.checks import check_choice
from convexgraph.cli.options import FIGURE_HELP, Force, Seed, check_figure, check_new, draw
from convexgraph.storage import save
from convexgraph.tables import print_table
from convexgraph.training import qp, recipes


def reproduce(
    name: Annotated[
        str,
        typer.Argument(
            help="table1, figure2 to figure5, table2, table2-adam, section5 or unrolled."
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help=f"{FIGURE_HELP} NAME.png by default.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="A few seconds' worth.")] = False,
    data: Annotated[
        Path | None, typer.Option(help="For table1: PyTorch Geometric's folder of data sets.")
    ] = None,
    only: Annotated[list[str] | None, typer.Option(help="For table1: a data set.")] = None,
    seed: Seed = 40_000,
) -> None:
    """Run one of the published experiments that this library builds on."""
    from convexgraph.reproduce import EXPERIMENTS
    from convexgraph.reproduce.classification import table1

    check_choice("the experiment", name, ["table1", *EXPERIMENTS])
    if (name == "table1") != (data is not None) or (only and data is None):
        raise ValueError("table1 needs --data, and no other experiment takes that or --only")
    check_figure(output := output or Path(f"{name}.png"))
    report = table1(quick, seed, data, only or ()) if data else EXPERIMENTS[name](quick, seed)
    print_table(report.header, report.rows, report.title)
    draw(report.figure, output)


def train(
    plant: Annotated[
        Literal["heat", "joule", "radiating", "heat-grnn", "qp"],
        typer.Argument(
            help="The plant to model; heat-grnn has no constraint, and qp is the solver."
        ),
    ] = "heat",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The model; PLANT.safetensors by default.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Training steps; the shipped model's by default.")
    ] = None,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Train a model. The defaults make the shipped one. A plant's resumes after a break."""
    check_new(output := output or Path(f"{plant}.safetensors"), force)
    if plant == "qp":
        solver, error = qp.train_solver(steps or qp.STEPS, seed)
        save(solver, output)
        print(f"Validation error: {error:.1e}\nModel: {output}")
        return
    checkpoint = output.with_name(f"{output.name}.checkpoint")
    result = recipes.train(plant, steps=steps, seed=seed, checkpoint=checkpoint)
    save(result.model, output)
    checkpoint.unlink(missing_ok=True)
    print(f"Validation error: {result.error:.2%} of the readings' standard deviation")
    print(f"Model: {output}")
