"""Figure 2: long rollouts of the convex model and of its unconstrained twin."""

import torch
from matplotlib.figure import Figure

from convexgraph.data import History
from convexgraph.plants import Heat, excite
from convexgraph.reproduce import cases
from convexgraph.reproduce.cases import GRNN, ICGRNN, Report

_STEPS, _BEFORE = 100, 20


@torch.no_grad()
def figure2(quick: bool, seed: int) -> Report:
    """Predict 100 steps of uniform noise, from the history that 20 such steps leave."""
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    (sample, growth), steps = figure.subplots(1, 2), range(1, _STEPS + 1)
    errors: dict[str, list[torch.Tensor]] = {ICGRNN: [], GRNN: []}
    for index in range(2 if quick else 10):
        layout = cases.draw_case(cases.TRACKING, seed + index).layout
        generator = torch.Generator().manual_seed(seed + index)
        shape = (1, _BEFORE + _STEPS, layout.n_actuators)
        controls = excite(*shape, cases.BOUNDS, signal="noise", generator=generator)[0].double()
        states = Heat(layout).rollout(controls)
        past, future = History(states[:_BEFORE], controls[:_BEFORE]), states[_BEFORE:]
        shown = int(future.mean(0).argmax())
        if not index:
            sample.plot(steps, future[:, shown], color="0.7", linewidth=4, label=cases.TRUE)
        for name, found in errors.items():
            predicted = cases.learned(name)(layout, past, controls[_BEFORE:])
            found.append(100 * (predicted - future).square().mean(1).sqrt() / future.std())
            if not index:
                sample.plot(steps, predicted[:, shown], color=cases.COLOURS[name], label=name)
    rows = []
    for name, found in errors.items():
        stacked, colour = torch.stack(found), cases.COLOURS[name]
        growth.plot(steps, stacked.mean(0), color=colour, label=name)
        growth.fill_between(steps, *stacked.aminmax(dim=0), color=colour, alpha=0.15)
        rows.append(
            [name, *(cases.spread(stacked[:, k - 1].tolist(), ".2f") for k in (1, 10, 100))]
        )
    sample.set(title="The warmest sensor of one layout", xlabel="step", ylabel="temperature")
    growth.set(title="RMS error: mean and range", xlabel="step", ylabel="% of standard deviation")
    growth.set_ylim(bottom=0)
    sample.legend()
    growth.legend()
    title = "RMS error in % of the readings' standard deviation: mean (range) over layouts"
    return Report(title, ["Model", "At step 1", "At step 10", "At step 100"], rows, figure)
