"""Training a `LogModel` on its multi-step error: a linear fit first, then bent each way."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from convexgraph.data import Layout
from convexgraph.logs import Log
from convexgraph.nn.logged import LogModel
from convexgraph.nn.nodes import NodeNetwork
from convexgraph.nn.rollout import from_nodes
from convexgraph.training.logs.descent import descend
from convexgraph.training.logs.prior import prior
from convexgraph.training.logs.windows import past_and_future, window_starts

STAGES = 4
_MOST_WINDOWS = 400
# Windows that start this near each other share most of their errors, so they count as one.
_ALIKE = 5
_CARRIED, _LEAST_SHARE = 0.9, 0.01


def train_networks(
    log: Log,
    ranges: Tensor,
    window: int,
    horizon: int,
    positions: Layout | None,
    advance: Callable[[str], None],
) -> list[LogModel]:
    """The convex and the concave model. They have the same prior, and the likelier comes first."""
    span, starts = window + horizon, _sample(log, window, horizon)
    values = log.values[starts[:, None] + torch.arange(span)]
    past, future = past_and_future(values, log.schema, horizon)
    rows = min(len(window_starts(log, span)) / _ALIKE, 2 * len(starts))
    half = (ranges[1] - ranges[0])[: len(log.schema.sensors)] / 2
    belief, moving = prior(log, span, positions), half > 0

    def errors(theta: Tensor, whitener: Tensor, concave: bool = False) -> Tensor:
        network = NodeNetwork(belief.weights(theta), ranges, concave)
        *_, decoder = network.rollout(past, future.disturbances).run(future.controls)
        missed = (from_nodes(decoder[-1]) - future.states)[..., moving] / half[moving]
        return torch.einsum("wks,slk->wls", missed, whitener)

    # A prediction's errors are much alike from step to step. Counted as independent, they would
    # let the weights explain slow disturbances. So they are whitened: by a guess, then as found.
    plain = half.new_ones(1, horizon).diag_embed()
    guess = plain - _CARRIED * plain.roll(1, 1).tril(-1)
    guess[:, 0] *= (1 - _CARRIED**2) ** 0.5
    # The bends' weights come last. Without them, the network is linear.
    linear, _ = descend(
        partial(errors, whitener=guess), half.new_zeros(sum(belief.sizes[:-2])), rows
    )
    advance("linear")
    whitener = _whitener(errors(linear, plain))
    linear, _ = descend(partial(errors, whitener=whitener), linear, rows)
    advance("linear")
    ranked = []
    for concave in (False, True):
        start = belief.parts(theta := functional.pad(linear, (0, sum(belief.sizes[-2:]))))
        # A bend of no depth has no gradient, and the mirror image needs the opposite bias.
        start["state_bends"][0], start["control_bends"][0] = 0.3 / len(half) ** 0.5, 0.2
        start["bias"] *= -1 if concave else 1
        theta, value = descend(partial(errors, whitener=whitener, concave=concave), theta, rows)
        model = LogModel(log.schema, window, concave)
        weights = {f"weights.{name}": part for name, part in belief.weights(theta).items()}
        model.load_state_dict(weights | {"ranges": ranges})
        ranked.append((value, concave, model))
        advance("concave" if concave else "convex")
    return [model for *_, model in sorted(ranked)]


def _whitener(errors: Tensor) -> Tensor:
    """For each sensor, a matrix that makes errors `(windows, steps, sensors)` nearly white."""
    spreads, axes = torch.linalg.eigh(torch.einsum("wks,wls->skl", errors, errors))
    shares = (spreads / spreads.mean(1, keepdim=True)).nan_to_num(1.0)
    return (shares + _LEAST_SHARE).rsqrt()[..., None] * axes.mT


def _sample(log: Log, window: int, horizon: int) -> Tensor:
    """Random windows, and those in which an input is at an extreme: it may be rarely on."""
    every, inputs = window_starts(log, window + horizon), log.values[:, len(log.schema.sensors) :]
    extremes = torch.cat([inputs.argmin(0), inputs.argmax(0)]) - window
    nearest = every[torch.searchsorted(every, extremes).clamp_max(len(every) - 1)]
    return torch.cat([window_starts(log, window + horizon, _MOST_WINDOWS), nearest]).unique()
