"""Seeded random control problems over all plants, costs and limits, each with a feasible point."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import convexgraph as cg
from benchmarks.common import BOUNDS, frozen_model
from convexgraph.training.recipes import RECIPES

PLANTS = ("heat", "joule", "radiating")

PAPER_SIZE = (50, 50, 10)


@dataclass(frozen=True)
class Problem:
    """`planted` holds controls that meet every limit under the model."""

    plant: str
    model: Any
    layout: cg.Layout
    past: cg.History
    reference: Tensor
    cost: cg.Cost
    limits: dict[str, Any]
    planted: Tensor

    @property
    def arguments(self) -> tuple[cg.Layout, cg.History, Tensor]:
        return self.layout, self.past, self.reference

    def layer(self, **settings: Any) -> cg.MPCLayer:
        horizon = len(self.planted)
        return cg.MPCLayer(self.model, self.cost, horizon=horizon, **self.limits, **settings)

    def __str__(self) -> str:
        names = [f"{term.name}{getattr(term, 'power', '')}" for term in self.cost.terms()]
        size = (self.layout.n_sensors, self.layout.n_actuators, len(self.planted))
        return f"{self.plant} {size} {' '.join([*names, *list(self.limits)[1:]])}"


@torch.no_grad()
def draw_problem(
    seed: int, size: tuple[int, int, int] | None = None, *, convex: bool = False, model: Any = None
) -> Problem:
    """A problem on a shipped model, or on `model`. By default it has up to 12 x 10 x 8 nodes.

    Args:
        convex: draw only the terms and limits that keep it convex.
    """
    rng, plant = np.random.default_rng(seed), PLANTS[seed % len(PLANTS)]
    draw = {"generator": torch.Generator().manual_seed(seed), "dtype": torch.float64}
    n, m, horizon = size or (int(rng.integers(*ends)) for ends in ((2, 13), (1, 11), (2, 9)))
    layout = cg.Layout.random(n, m, **draw)
    controls = 30 * torch.rand(12, m, **draw) + 5
    past = cg.History(RECIPES[plant].plant(layout).rollout(controls)[-4:], controls[-4:])
    low, high = BOUNDS
    if model is None:
        model = frozen_model(plant)
    else:
        low, high = model.control_range.tolist()
        past = cg.History(torch.rand(4, n, **draw) - 0.5, low + controls[-4:] * (high - low) / 50)
    span = high - low
    walk = past.controls[-1] + (0.3 * span * (torch.rand(horizon, m, **draw) - 0.5)).cumsum(0)
    planted = walk.clamp(low + 0.02 * span, high - 0.02 * span)
    other = low + 0.8 * span * torch.rand(horizon, m, **draw)
    ends = torch.stack([planted, other, torch.full_like(other, low), torch.full_like(other, high)])
    reached, reference, coldest, hottest = model(layout, past, ends)
    swing = float((hottest - coldest).abs().mean())
    reference = reference + 0.1 * swing * torch.randn(n, **draw)

    trends = ["rising", "falling", "mixed"]
    if convex:
        trends = ["falling"] if model.curvature is cg.nn.Curvature.CONCAVE else ["rising"]
    cost = _draw_cost(rng, trends, swing, (low, high), planted.shape)

    def margin(*shape: int) -> Tensor:
        return 10 ** rng.uniform(-2, -0.5) * (0.2 + torch.rand(*shape, **draw))

    changes = planted.diff(dim=0, prepend=past.controls[-1:]).abs()
    limits = {
        "floor": reached - swing * margin(horizon, n),
        "ceiling": reached + swing * margin(horizon, n),
        "budget": planted.sum(1, keepdim=True) + m * span * margin(horizon, 1),
        "rate": changes.amax(0) + span * margin(m),
    }
    allowed = {"floor": "falling" in trends, "ceiling": "rising" in trends}
    limits = {k: v for k, v in limits.items() if rng.random() < 0.35 and allowed.get(k, True)}
    limits = {"bounds": (low, high)} | limits
    return Problem(plant, model, layout, past, reference, cost, limits, planted)


def _draw_cost(
    rng: np.random.Generator,
    trends: list[str],
    swing: float,
    bounds: tuple[float, float],
    shape: torch.Size,
) -> cg.Cost:
    """Weights are drawn in the problem's own units, and the whole cost is scaled at random."""
    unit, span, terms = 10 ** rng.uniform(-3, 3), bounds[1] - bounds[0], []

    def weight(least: float, most: float) -> float:
        return unit * 10 ** rng.uniform(least, most)

    for trend in rng.choice(trends, min(len(trends), rng.integers(1, 3)), replace=False):
        power = int(rng.integers(1, 3))
        if trend == "mixed":
            terms.append(cg.Tracking(weight(-1, 1) / swing**2))
        else:
            kind = cg.Excess if trend == "rising" else cg.Shortfall
            terms.append(kind(weight(-1, 1) / swing**power, power=power))
    if rng.random() < 0.9:
        target = rng.choice([*bounds, rng.uniform(*bounds)])
        terms.append(cg.Effort(weight(-3, 0) / span**2, target))
    if rng.random() < 0.3:
        terms.append(cg.Slew(weight(-3, 0) / span**2))
    if rng.random() < 0.3:
        terms.append(cg.Price(weight(-3, -1) / span * rng.uniform(-0.5, 1, (shape[0], 1))))
    if rng.random() < 0.3:
        terms.append(cg.Peak(weight(-2, 0) / span))
    return sum(terms)
