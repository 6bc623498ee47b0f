"""Figures. They are built without pyplot, so they need no screen and change no global state."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from convexgraph.comparison import Comparison
from convexgraph.control import Episode
from convexgraph.design import Design
from convexgraph.plants import Heat
from convexgraph.training import LogFit

_TRACES = 5
_SHOWN_PREDICTIONS = 30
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
        (line,) = axes.step(trace.seconds, excess, where="post", label=_text(name))
        axes.plot(trace.seconds[-1], excess[-1], "o", color=line.get_color())
    axes.set(xscale="log", xlabel="seconds", ylabel="relative cost above the best optimum")
    if np.isfinite(least):
        axes.set(yscale="log")
        axes.legend()
    return figure


def fit_figure(fit: LogFit) -> Figure:
    """Predictions on the end of the held-out log, and how their error grows with each step."""
    log, horizon, schema = fit.held_out, fit.horizon, fit.model.schema
    first, end = max(log.runs, key=lambda run: run[1] - run[0])
    starts = range(end - horizon, first + fit.window - 1, -horizon)[:_SHOWN_PREDICTIONS]
    shown, times = slice(starts[-1] - fit.window, end), log.times.numpy()
    spread = log.states.std(0)
    worst = (fit.errors[fit.chosen] / spread).nan_to_num(0, 0).argsort(descending=True)
    sensors = worst[:_TRACES].sort().values.tolist()
    figure = Figure(figsize=(12, 2.1 * (len(sensors) + 1) + 0.5), layout="constrained")
    grid = figure.subplots(len(sensors) + 1, 2, width_ratios=[3, 1], sharex="col")
    colours = {"ARX": "C1"} | {fit.chosen: "C0"}
    for (series, growth), sensor in zip(grid, sensors, strict=False):
        series.plot(times[shown], log.states[shown, sensor], color="0.6", label="measured")
        series.set(ylabel=_text(schema.sensors[sensor]))
        for name, errors in fit.step_errors.items():
            style = {"color": colours.get(name, "0.3" if name == "persistence" else "C2")}
            growth.plot(range(1, horizon + 1), errors[:, sensor], label=name, **style)
        growth.set(ylabel="RMS error", ylim=(0, None))
    for name, colour in colours.items():
        for start in starts:
            ahead = slice(start, start + horizon)
            forecast = None if log.disturbances is None else log.disturbances[ahead]
            predicted = fit.models[name](None, log.history(start), log.controls[ahead], forecast)
            for series, values in zip(grid[:, 0], predicted.detach().T[sensors], strict=False):
                series.plot(times[ahead], values, color=colour, label=name * (start == starts[0]))
    inputs, key = grid[-1]
    for column, name in enumerate(schema.controls[:_TRACES]):
        inputs.step(times[shown], log.controls[shown, column], color=f"C{column + 3}")
        inputs.lines[-1].set_label(f" {_text(name)}")  # a leading underscore would hide it
    inputs.set(xlabel=_text(" ".join(schema.time) or "step"), ylabel="controls")
    inputs.legend(ncols=_TRACES)
    grid[0, 0].set(title=f"{horizon}-step predictions on held-out data")
    grid[0, 0].legend(ncols=3)
    grid[-2, 1].set(xlabel="steps ahead")
    grid[-2, 1].tick_params(labelbottom=True)
    key.legend(*grid[0, 1].get_legend_handles_labels(), loc="center", frameon=False)
    key.set_axis_off()
    return figure


def _text(name: str) -> str:
    return name.replace("$", r"\$")  # a dollar sign would start a formula
