"""The commands that control a heated plate with a model that reads positions."""

from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import typer

from convexgraph import comparison
from convexgraph.checks import check_choice
from convexgraph.cli.options import (
    FIGURE_HELP,
    FigureFile,
    Force,
    Seed,
    check_figure,
    check_new,
    draw,
)
from convexgraph.data import History, Layout
from convexgraph.demo import HORIZON, run_demo
from convexgraph.design import optimize_design
from convexgraph.layers import MPCLayer
from convexgraph.layout_files import load_layout
from convexgraph.nn import ICGRNN
from convexgraph.problems.costs import Effort, Shortfall, Tracking
from convexgraph.solvers import SOLVERS, Adam
from convexgraph.storage import PRETRAINED, load, pretrained
from convexgraph.tables import print_table

Count = Annotated[int, typer.Option(min=1, max=400)]
ModelName = Annotated[str, typer.Option(help="A shipped model's name, or a model file.")]
LayoutFile = Annotated[
    Path | None, typer.Option(help="A CSV file with the columns kind, x and y; else a random one.")
]
Goal = Annotated[
    Literal["tracking", "shortfall"],
    typer.Option(help="Stay at the reference, or above it on the least input."),
]
Reference = Annotated[float, typer.Option(help="The reading to aim for, from rest.")]
Weight = Annotated[
    float | None, typer.Option(help="Effort's weight; 2.5e-8 for tracking, 1e-3 for shortfall.")
]


def demo(
    output: FigureFile = Path("demo.png"),
    sensors: Count = 50,
    heaters: Count = 50,
    steps: Annotated[int, typer.Option(min=1, max=10_000, help="Closed-loop steps.")] = 80,
    seed: Seed = 1,
) -> None:
    """Control a heat plant in closed loop with the shipped model."""
    from convexgraph.plots import episode_figure

    check_figure(output)
    result = run_demo(sensors, heaters, steps, seed)
    episode = result.episode
    rows = {
        "Tracking error on the plant": f"{result.error:.2%} of the reference's RMS",
        "Time a step": f'{1e3 * episode.seconds.median():.1f} ms (median, "newton")',
        "Steps solved": f"{sum(bool(plan.ok) for plan in episode.plans)} of {steps}",
        "Largest KKT residual": f"{max(plan.residual for plan in episode.plans):.1e}",
        "Cone against KKT gradient": f"{result.gradient_gap:.1e} (relative)",
    }
    print_table(None, rows.items(), f"{sensors} sensors, {heaters} heaters, horizon {HORIZON}")
    draw(episode_figure(result.plant, episode, result.reference), output)


def design(
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The best layout so far, as CSV.")
    ] = Path("design.csv"),
    figure: Annotated[
        Path | None, typer.Option(help=f"{FIGURE_HELP} By default, beside the layout.")
    ] = None,
    model: ModelName = "heat",
    layout: LayoutFile = None,
    sensors: Count = 50,
    heaters: Count = 12,
    cost: Goal = "shortfall",
    reference: Reference = 0.2,
    effort: Weight = None,
    move: Literal["heaters", "sensors", "both"] = "heaters",
    steps: Annotated[int, typer.Option(min=1, help="Steps from each start.")] = 100,
    starts: Annotated[int, typer.Option(min=1, help="The layout, and then random ones.")] = 1,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Move the heaters to where they control best. Ctrl-C keeps the best layout so far."""
    from convexgraph.plots import design_figure

    check_new(output, force)
    check_figure(figure := figure or output.with_suffix(".png"))
    if figure.resolve() == output.resolve():
        raise ValueError(f"the figure would replace the layout {output}: name a .csv file")
    mpc, start = _layer(model, cost, effort), _layout(layout, sensors, heaters, seed)
    settings: Any = {"steps": steps, "starts": starts, "seed": seed, "output": output}
    moved = "actuators" if move == "heaters" else move
    best = optimize_design(mpc, start, None, reference, move=moved, **settings)
    rows = {
        "Cost under the model": f"{best.initial_loss:.6g} at first, {best.loss:.6g} at best",
        "Cone against KKT gradient": f"{best.disagreement:.1e} at worst",
    }
    print_table(None, rows.items(), f"{start.n_sensors} sensors, {start.n_actuators} heaters")
    print(f"Layout: {output}")
    draw(design_figure(best), figure)
    if best.interrupted:
        raise typer.Exit(130)


def compare(
    solvers: Annotated[
        list[str] | None,
        typer.Argument(help=f"Any of {', '.join(SOLVERS)}; add +polish to finish one exactly."),
    ] = None,
    output: FigureFile = Path("compare.png"),
    model: ModelName = "heat",
    layout: LayoutFile = None,
    sensors: Count = 20,
    heaters: Count = 10,
    cost: Goal = "tracking",
    reference: Reference = 0.1,
    effort: Weight = None,
    adam_steps: Annotated[int, typer.Option(min=1)] = Adam.steps,
    gradients: Annotated[bool, typer.Option(help="Also compare gradients.")] = True,
    seed: Seed = 0,
) -> None:
    """Solve one control problem with several solvers, and plot cost against time."""
    from convexgraph.plots import comparison_figure

    check_figure(output)
    mpc, nodes = _layer(model, cost, effort), _layout(layout, sensors, heaters, seed)
    settings = {}
    for title in solvers or comparison.DEFAULT_SOLVERS:
        check_choice("a solver", name := title.removesuffix("+polish"), SOLVERS)
        own: Any = {"solver": Adam(adam_steps)} if name == "adam" else {"solver": name}
        settings[title] = comparison.DEFAULT_SOLVERS.get(name, {}) | own | {"polish": name != title}
    past = History.rest(nodes, getattr(mpc.model, "window", 4))
    result = comparison.compare(
        mpc, nodes, past, reference, solvers=settings, gradients=gradients, seed=seed
    )
    draw(comparison_figure(result), output)


def _layer(model: str, goal: str, effort: float | None) -> MPCLayer:
    if model not in PRETRAINED and not Path(model).exists():
        raise FileNotFoundError(f"{model} is neither a file nor one of {', '.join(PRETRAINED)}")
    network = pretrained(model) if model in PRETRAINED else load(model)
    if not isinstance(network, ICGRNN):
        raise ValueError(
            f"{model} is a {type(network).__name__}: name the model of a plant that reads positions"
        )
    term, usual = (Tracking(), 2.5e-8) if goal == "tracking" else (Shortfall(), 1e-3)
    cost = term + Effort(usual if effort is None else effort)
    return MPCLayer(network.requires_grad_(False), cost, horizon=HORIZON)


def _layout(path: Path | None, sensors: int, heaters: int, seed: int) -> Layout:
    if path is not None:
        return load_layout(path)
    generator = torch.Generator().manual_seed(seed)
    return Layout.random(sensors, heaters, generator=generator, dtype=torch.float64)
