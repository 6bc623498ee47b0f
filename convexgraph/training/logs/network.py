"""Training a `LogModel` on its multi-step error: a linear fit first, then bent each way."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from convexgraph.data import Layout
from convexgraph.logs import Log
from convexgraph.nn.logged import LogModel
from convexgraph.nn.nodes import NodeNetwork, weight_shapes
from convexgraph.nn.rollout import from_nodes
from convexgraph.training.logs.descent import descend
from convexgraph.training.logs.prior import prior
from convexgraph.training.logs.windows import past_and_future, window_starts

STAGES = 3
_MOST_WINDOWS = 400
# Windows that start this near each other share most of their errors, so they count as one.
_ALIKE = 5


def train_networks(
    log: Log,
    ranges: Tensor,
    window: int,
    horizon: int,
    positions: Layout | None,
    advance: Callable[[str], None],
) -> list[LogModel]:
    """The convex and the concave model. They have the same prior, and the likelier comes first."""
    span, shapes = window + horizon, weight_shapes(*log.schema.sizes)
    starts = _sample(log, window, horizon)
    values = log.values[starts[:, None] + torch.arange(span)]
    past, future = past_and_future(values, log.schema, horizon)
    rows = min(len(window_starts(log, span)) / _ALIKE, 2 * len(starts))
    half = (ranges[1] - ranges[0])[: len(log.schema.sensors)] / 2
    mean, width = prior(log, span, positions)
    sizes = [math.prod(shape) for shape in shapes.values()]

    def named(flat: Tensor) -> dict[str, Tensor]:
        parts = zip(shapes.items(), flat.split_with_sizes(sizes), strict=True)
        return {name: part.view(shape) for (name, shape), part in parts}

    def whole(head: Tensor) -> Tensor:
        return torch.cat([head, mean.new_zeros(len(mean) - len(head))])

    def errors(theta: Tensor, concave: bool) -> Tensor:
        network = NodeNetwork(named(mean + width * whole(theta)), ranges, concave)
        *_, decoder = network.rollout(past, future.disturbances).run(future.controls)
        return ((from_nodes(decoder[-1]) - future.states) / half.where(half > 0, 1.0))[
            ..., half > 0
        ]

    # The bends' weights come last. Left at 0, they make the network linear.
    linear, _ = descend(partial(errors, concave=False), mean.new_zeros(sum(sizes[:-2])), rows)
    advance("linear")
    ranked = []
    for concave in (False, True):
        start = named(theta := whole(linear))
        # A bend of no depth has no gradient, and the mirror image needs the opposite bias.
        start["state_bends"][0], start["control_bends"][0] = 0.2, 0.2
        start["bias"] *= -1 if concave else 1
        theta, value = descend(partial(errors, concave=concave), theta, rows)
        model = LogModel(log.schema, window, concave)
        weights = {f"weights.{name}": part for name, part in named(mean + width * theta).items()}
        model.load_state_dict(weights | {"ranges": ranges})
        ranked.append((value, concave, model))
        advance("concave" if concave else "convex")
    return [model for *_, model in sorted(ranked)]


def _sample(log: Log, window: int, horizon: int) -> Tensor:
    """Random windows, and those in which an input is at an extreme: it may be rarely on."""
    every, inputs = window_starts(log, window + horizon), log.values[:, len(log.schema.sensors) :]
    extremes = torch.cat([inputs.argmin(0), inputs.argmax(0)]) - window
    nearest = every[torch.searchsorted(every, extremes).clamp_max(len(every) - 1)]
    return torch.cat([window_starts(log, window + horizon, _MOST_WINDOWS), nearest]).unique()
