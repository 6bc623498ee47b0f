"""Figures. They are built without pyplot, so they need no screen and change no global state."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from convexgraph.comparison import Comparison
from convexgraph.control import Episode
from convexgraph.design import Design
from convexgraph.plants import Heat

_TRACES = 5
_ROUNDING = 1e-15


def episode_figure(plant: Heat, episode: Episode, reference: Tensor) -> Figure:
    """The final field with the layout, readings against `reference` `(steps, n)`, and controls."""
    figure = Figure(figsize=(14, 4.2), layout="constrained")
    field, readings, controls = figure.subplots(1, 3, width_ratios=[1, 1.15, 1.15])
    states, target = episode.states.numpy(force=True), reference.numpy(force=True)
    ranks = np.linspace(0.1, 1, min(_TRACES, states.shape[1])) * (states.shape[1] - 1)
    shown = target.mean(0).argsort()[ranks.round().astype(int)].tolist()
    steps = range(1, len(states) + 1)

    _draw_field(figure, field, plant, shown)
    for colour, sensor in enumerate(shown):
        readings.plot(steps, states[:, sensor], color=f"C{colour}", linewidth=2.5)
    readings.plot(steps, target[:, shown], color="black", linestyle="--", linewidth=1)
    readings.legend([readings.lines[0], readings.lines[-1]], ["plant", "reference"], ncols=2)
    readings.set_ymargin(0.15)
    readings.set(title="Readings at the ringed sensors", xlabel="step", ylabel="temperature")

    heaters = plant.layout.actuators.numpy(force=True)
    order = np.arctan2(heaters[:, 1], heaters[:, 0]).argsort()
    power = episode.controls.numpy(force=True)[:, order].T
    extent = (0.5, len(states) + 0.5, 0.5, len(power) + 0.5)
    image = controls.imshow(power, origin="lower", aspect="auto", extent=extent)
    controls.set(title="Controls", xlabel="step", ylabel="heater, by angle around the plate")
    figure.colorbar(image, ax=controls, label="power")
    return figure


def _draw_field(figure: Figure, axes: Axes, plant: Heat, ringed: list[int]) -> None:
    field = plant.field.numpy(force=True)
    grid = np.linspace(-0.5, 0.5, len(field))
    mesh = axes.pcolormesh(grid, grid, field.T, shading="gouraud", cmap="inferno")
    figure.colorbar(mesh, ax=axes, label="temperature")
    (x, y), heaters = (part.numpy(force=True).T for part in plant.layout.tensors().values())
    axes.scatter(heaters[0], heaters[1], 26, "cyan", marker="^", edgecolors="k", label="heaters")
    axes.scatter(x, y, 18, "white", edgecolors="k", label="sensors")
    colours = [f"C{index}" for index in range(len(ringed))]
    axes.scatter(x[ringed], y[ringed], 130, "none", edgecolors=colours, linewidths=2.5)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.07), ncols=2, frameon=False)
    axes.set(title="The plate at the last step", aspect="equal", xlim=(-0.5, 0.5), ylim=(-0.5, 0.5))


def design_figure(design: Design) -> Figure:
    """The layout before and after, with each node's path, and the loss along the way."""
    figure = Figure(figsize=(10.5, 4.8), layout="constrained")
    plate, losses = figure.subplots(1, 2, width_ratios=[1, 1.15])
    draw_paths(plate, design)
    plate.set(title="Before and after")
    figure.legend(loc="outside lower left", ncols=4, frameon=False)
    losses.plot(design.losses.numpy(force=True))
    losses.set(xlabel="step", ylabel="loss")
    losses.set(title=f"Loss: {design.initial_loss:.4g} at first, {design.loss:.4g} at best")
    return figure


def draw_paths(axes: Axes, design: Design) -> None:
    """Draw the best layout, and where its nodes came from."""
    layout = design.layout
    if layout is None or layout.batch_shape:
        raise ValueError("only the design of one layout, with no batch axes, can be drawn")
    kinds = (("sensors", layout.sensors, "o", "0.6"), ("heaters", layout.actuators, "^", "C3"))
    for name, positions, marker, colour in kinds:
        for path in design.path.values():
            if path.shape[1:] == positions.shape and path[-1].equal(positions):
                x, y = np.moveaxis(path.numpy(force=True), -1, 0)
                axes.plot(x, y, color=colour, linewidth=1, alpha=0.6)
                label = f"{name} at the start"
                axes.scatter(x[0], y[0], 36, "white", marker=marker, edgecolors=colour, label=label)
        x, y = positions.numpy(force=True).T
        axes.scatter(x, y, 22 if marker == "o" else 50, colour, marker=marker, label=name, zorder=3)
    axes.set(aspect="equal", xlabel="x", ylabel="y")


def comparison_figure(comparison: Comparison) -> Figure:
    """Each solver's least cost so far against time, among its points that keep the limits."""
    figure = Figure(figsize=(7.5, 4.4), layout="constrained")
    axes, least = figure.subplots(), comparison.least
    for name, outcome in comparison.outcomes.items():
        if outcome.plan is None or (trace := outcome.plan.trace) is None:
            continue
        kept = trace.violation <= 1e-8 * trace.violation.max().clamp_min(1)
        cost = trace.cost.where(kept, np.nan).numpy(force=True)
        excess = np.maximum((np.fmin.accumulate(cost) - least) / (abs(least) or 1), _ROUNDING)
        label = name.replace("$", r"\$")  # a dollar sign would start a formula
        (line,) = axes.step(trace.seconds, excess, where="post", label=label)
        axes.plot(trace.seconds[-1], excess[-1], "o", color=line.get_color())
    axes.set(xscale="log", xlabel="seconds", ylabel="relative cost above the best optimum")
    if np.isfinite(least):
        axes.set(yscale="log")
        axes.legend()
    return figure
