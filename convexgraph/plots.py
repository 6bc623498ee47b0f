"""Figures. They are built without pyplot, so they need no screen and change no global state."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from convexgraph.control import Episode
from convexgraph.plants import Heat

_TRACES = 5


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
