"""The `convexgraph` command."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.table import Table

from convexgraph.demo import HORIZON, run_demo
from convexgraph.layers import SolveError
from convexgraph.storage import check_writable, save
from convexgraph.training import recipes

app = typer.Typer(
    help="Input-convex graph networks as differentiable MPC layers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Seed = Annotated[int, typer.Option(min=0, max=2**32, help="Decides every random draw.")]
_FIGURE_TYPES = (".png", ".pdf", ".svg")


@app.command()
def demo(
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The figure: .png, .pdf or .svg.")
    ] = Path("demo.png"),
    sensors: Annotated[int, typer.Option(min=1, max=400)] = 50,
    heaters: Annotated[int, typer.Option(min=1, max=400)] = 50,
    steps: Annotated[int, typer.Option(min=1, max=10_000, help="Closed-loop steps.")] = 80,
    seed: Seed = 1,
) -> None:
    """Control a heat plant in closed loop with the shipped model."""
    from convexgraph.plots import episode_figure

    check_writable(output)
    if output.suffix.lower() not in _FIGURE_TYPES:
        raise ValueError(f"cannot draw to {output}: end its name in {', '.join(_FIGURE_TYPES)}")
    result = run_demo(sensors, heaters, steps, seed)
    episode = result.episode
    table = Table(
        title=f"{sensors} sensors, {heaters} heaters, horizon {HORIZON}", show_header=False
    )
    table.add_row("Tracking error on the plant", f"{result.error:.2%} of the reference's RMS")
    table.add_row("Time a step", f'{1e3 * episode.seconds.median():.1f} ms (median, "newton")')
    table.add_row("Steps solved", f"{sum(bool(plan.ok) for plan in episode.plans)} of {steps}")
    table.add_row("Largest KKT residual", f"{max(plan.residual for plan in episode.plans):.1e}")
    table.add_row("Cone against KKT gradient", f"{result.gradient_gap:.1e} (relative)")
    Console().print(table)
    episode_figure(result.plant, episode, result.reference).savefig(output, dpi=110)
    print(f"Figure: {output}")


@app.command()
def train(
    plant: Annotated[
        Literal["heat", "joule", "radiating", "heat-grnn"],
        typer.Argument(help="The plant to model; heat-grnn has no convexity constraint."),
    ] = "heat",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The model; PLANT.safetensors by default.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Training steps; the shipped model's by default.")
    ] = None,
    seed: Seed = 0,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing model.")] = False,
) -> None:
    """Train a model. The defaults make the shipped one. Run it again to resume after a break."""
    output = output or Path(f"{plant}.safetensors")
    check_writable(output)
    if output.exists() and not force:
        raise FileExistsError(f"{output} exists: give another --output, or replace it with --force")
    checkpoint = output.with_name(f"{output.name}.checkpoint")
    result = recipes.train(plant, steps=steps, seed=seed, checkpoint=checkpoint)
    save(result.model, output)
    checkpoint.unlink()
    print(f"Validation error: {result.error:.2%} of the readings' standard deviation")
    print(f"Model: {output}")


def main() -> None:
    """Run the command, and show what users can mend as one line and no traceback."""
    try:
        app()
    except (ValueError, OSError, FloatingPointError, SolveError) as error:
        sys.exit(f"error: {error}")
