"""The seeded plants, references and models of the experiments."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from convexgraph.data import Layout
from convexgraph.layers import MPCLayer
from convexgraph.plants import Plate, excite, true_model
from convexgraph.problems.costs import Cost, Effort, Shortfall, Tracking
from convexgraph.storage import pretrained
from convexgraph.training.recipes import RECIPES

HORIZON, BOUNDS = 10, (0.0, 50.0)
TRACKING, LEAST_INPUT = GOALS = ("tracking", "input minimisation")
TRUE, ICGRNN, GRNN = MODELS = ("true plant", "ICGRNN", "GRNN")
COLOURS = {TRUE: "0.35", ICGRNN: "C0", GRNN: "C3"}
_LEVEL, _NODES = 0.2, (20, 80)


class Report(NamedTuple):
    """What an experiment prints and draws."""

    title: str
    header: list[str]
    rows: list[list[str]]
    figure: Figure


@dataclass(frozen=True, eq=False)
class Case:
    """A layout of the plant `name`, and a `reference` `(steps + HORIZON, n)` for a `goal`.

    `price` is the weight of the effort in input minimisation.
    """

    name: str
    goal: str
    layout: Layout
    reference: Tensor
    price: float = 1e-3

    @property
    def plant(self) -> type[Plate]:
        return RECIPES[self.name].plant

    @property
    def cost(self) -> Cost:
        if self.goal != TRACKING:
            return Shortfall() + Effort(self.price)
        # Joule's power is u², in which a plain Effort is linear and leaves long, flat valleys.
        return Tracking() + (Effort(2.5e-7, target=25) if self.name == "joule" else Effort(2.5e-8))

    @property
    def steps(self) -> int:
        return len(self.reference) - HORIZON

    def layer(self, model: str, **settings: Any) -> MPCLayer:
        """With the model `TRUE`, `ICGRNN` or `GRNN`."""
        chosen = true_model(self.plant) if model == TRUE else learned(model, self.name)
        return MPCLayer(chosen, self.cost, horizon=HORIZON, bounds=BOUNDS, **settings)


@cache
def learned(model: str, name: str = "heat") -> Any:
    return pretrained(f"{name}-grnn" if model == GRNN else name).requires_grad_(False)


def draw_case(
    goal: str,
    seed: int,
    steps: int = 0,
    *,
    name: str = "heat",
    heaters: tuple[int, int] = _NODES,
    moved: bool = False,
) -> Case:
    """Tracking follows the plant under ramps, from this layout or, if `moved`, other heaters."""
    generator = torch.Generator().manual_seed(seed)
    n, m = (int(torch.randint(a, b + 1, (), generator=generator)) for a, b in (_NODES, heaters))
    layout, other = (Layout.random(n, m, generator=generator, dtype=torch.float64) for _ in "ab")
    controls = excite(1, steps + HORIZON, m, BOUNDS, signal="ramped", generator=generator)[0]
    source = Layout(layout.sensors, other.actuators) if moved else layout
    reference = RECIPES[name].plant(source).rollout(controls)
    return Case(name, goal, layout, reference if goal == TRACKING else 0 * reference + _LEVEL)


def spread(values: Sequence[float], form: str = ".3g") -> str:
    """The mean, the least and the greatest."""
    return f"{np.mean(values):{form}} ({min(values):{form}} to {max(values):{form}})"
