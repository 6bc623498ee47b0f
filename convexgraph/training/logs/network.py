"""Training a `LogModel` on its multi-step error: a linear fit first, then bent each way.

A prediction's errors are much alike from step to step. On a short log, the plain sum of their
squares lets the weights explain slow disturbances. A *wary* fit whitens the errors, and expects
disturbances; but it is less exact where the network cannot match the plant. So both are tried.
"""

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
from convexgraph.training.logs.prior import Prior, prior
from convexgraph.training.logs.signs import simplest_signs
from convexgraph.training.logs.windows import last_quarter, past_and_future, window_starts

STAGES = 4
_MOST_WINDOWS = 400
# Windows that start this near each other share most of their errors, so they count as one.
_ALIKE = 5
_CARRIED, _LEAST_SHARE = 0.9, 0.01


def control_signs(
    log: Log, ranges: Tensor, window: int, horizon: int, positions: Layout | None, smooth: bool
) -> Tensor:
    """`simplest_signs`, by linear fits."""

    def fit(signs: Tensor) -> tuple[_Task, Tensor, Tensor]:
        belief = prior(log, window + horizon, positions, False, signs)
        task = _Task(log, ranges, window, horizon, belief)
        *_, theta = task.descend(task.origin, task.plain)
        return task, theta, task.log_variances(theta) / 2

    task, theta, least = fit(ranges.new_zeros(log.schema.sizes[:2]))
    if smooth:
        # A plain fit can use a slow control as a clock, with either sign, to explain a drift.
        belief = prior(log, window + horizon, positions, True, task.belief.signs)
        task = _Task(log, ranges, window, horizon, belief)
        *_, theta = task.descend(task.origin, task.guess)
    free = NodeNetwork(task.belief.weights(theta), ranges, False)
    return simplest_signs(free, lambda signs: fit(signs)[2] - least, task.rows, smooth)


def train_networks(
    log: Log,
    ranges: Tensor,
    window: int,
    horizon: int,
    positions: Layout | None,
    signs: Tensor,
    advance: Callable[[str], None],
) -> list[LogModel]:
    """The convex and the concave model. They have the same prior, and the likelier comes first."""
    earlier, later = last_quarter(log, window, horizon)
    if len(window_starts(earlier, window + horizon)) < horizon:
        earlier = later = log  # too short to split
    trials = []
    for wary in (True,) if earlier is log else (True, False):
        belief = prior(log, window + horizon, positions, wary, signs)
        task = partial(_Task, ranges=ranges, window=window, horizon=horizon, belief=belief)
        found, whitener = task(earlier).fit(wary)
        _, concave, theta = found[0]
        score = float(task(later).log_variances(theta, concave).sum())
        trials.append((score, wary, belief, found, whitener))
        advance("")
    *_, belief, found, whitener = min(trials)
    whole, models = _Task(log, ranges, window, horizon, belief), []
    for _, concave, theta in sorted(whole.descend(t, whitener, side) for _, side, t in found):
        models.append(LogModel(log.schema, window, concave))
        weights = {f"weights.{name}": part for name, part in belief.weights(theta).items()}
        models[-1].load_state_dict(weights | {"ranges": ranges})
    advance("")
    return models


# The objective, whether the network is concave, and θ.
_Found = tuple[float, bool, Tensor]


class _Task:
    """Predicting some windows of one log."""

    def __init__(self, log: Log, ranges: Tensor, window: int, horizon: int, belief: Prior) -> None:
        n, span = len(log.schema.sensors), window + horizon
        # Random windows, and those in which an input is at an extreme: it may be rarely on.
        every, inputs = window_starts(log, span), log.values[:, n:]
        extremes = torch.cat([inputs.argmin(0), inputs.argmax(0)]) - window
        nearest = every[torch.searchsorted(every, extremes).clamp_max(len(every) - 1)]
        starts = torch.cat([window_starts(log, span, _MOST_WINDOWS), nearest]).unique()
        values = log.values[starts[:, None] + torch.arange(span)]
        self.past, self.future = past_and_future(values, log.schema, horizon)
        self.rows = min(len(every) / _ALIKE, 2 * len(starts))
        self.ranges, self.belief, self.half = ranges, belief, (ranges[1] - ranges[0])[:n] / 2
        self.plain = ranges.new_ones(1, horizon).diag_embed()
        # A whitener for errors that carry over from step to step.
        self.guess = self.plain - _CARRIED * self.plain.roll(1, 1).tril(-1)
        self.guess[:, 0] *= (1 - _CARRIED**2) ** 0.5
        # The bends' weights come last. Without them, the network is linear.
        self.origin = ranges.new_zeros(sum(belief.sizes[:-2]))

    def errors(self, theta: Tensor, whitener: Tensor, concave: bool = False) -> Tensor:
        """`(windows, steps, sensors)`, without the sensors that never changed."""
        network = NodeNetwork(self.belief.weights(theta), self.ranges, concave)
        rollout, moving = network.rollout(self.past, self.future.disturbances), self.half > 0
        missed = from_nodes(rollout.run(self.future.controls)[-1][-1]) - self.future.states
        missed = missed[..., moving] / self.half[moving]
        return torch.einsum("wks,slk->wls", missed, whitener)

    def log_variances(self, theta: Tensor, concave: bool = False) -> Tensor:
        return self.errors(theta, self.plain, concave).square().mean((0, 1)).log()

    def descend(self, theta: Tensor, whitener: Tensor, concave: bool = False) -> _Found:
        errors = partial(self.errors, whitener=whitener, concave=concave)
        theta, value = descend(errors, theta, self.rows)
        return value, concave, theta

    def fit(self, wary: bool) -> tuple[list[_Found], Tensor]:
        """Both networks, with the likelier first, and the whitener that they were fitted under."""
        sizes, whitener, linear = self.belief.sizes, self.plain, self.origin
        if wary:
            *_, linear = self.descend(linear, self.guess)
            whitener = _whitener(self.errors(linear, self.plain))
        *_, linear = self.descend(linear, whitener)
        found = []
        for concave in (False, True):
            start = self.belief.parts(theta := functional.pad(linear, (0, sum(sizes[-2:]))))
            # A bend of no depth has no gradient, and the mirror image needs the opposite bias.
            start["state_bends"][0], start["control_bends"][0] = 0.3 / len(self.half) ** 0.5, 0.2
            start["bias"] *= -1 if concave else 1
            found.append(self.descend(theta, whitener, concave))
        return sorted(found), whitener


def _whitener(errors: Tensor) -> Tensor:
    """For each sensor, a matrix that makes errors `(windows, steps, sensors)` nearly white."""
    spreads, axes = torch.linalg.eigh(torch.einsum("wks,wls->skl", errors, errors))
    shares = (spreads / spreads.mean(1, keepdim=True)).nan_to_num(1.0)
    return (shares + _LEAST_SHARE).rsqrt()[..., None] * axes.mT
