"""The main job from end to end: the shipped model controls a heat plant that it has not seen."""

from dataclasses import dataclass

import torch
from torch import Tensor

from convexgraph.control import Episode, closed_loop
from convexgraph.data import History, Layout
from convexgraph.layers import MPCLayer
from convexgraph.plants import Heat
from convexgraph.problems.costs import Effort, Tracking
from convexgraph.storage import pretrained

HORIZON = 10
_BOUNDS = (0.0, 50.0)


@dataclass(frozen=True, eq=False)
class Demo:
    """A closed-loop run and its measurements.

    Attributes:
        plant: the plant as the run left it.
        reference: the aim for each step of the episode, `(steps, n)`.
        gradient_gap: |cone - KKT| / |KKT| for the gradient, in the heaters' positions, of a random
            projection of a plan's controls.
    """

    plant: Heat
    reference: Tensor
    episode: Episode
    gradient_gap: float

    @property
    def error(self) -> float:
        """The RMS tracking error on the plant, over the reference's RMS."""
        return float((self.episode.states - self.reference).norm() / self.reference.norm())


def run_demo(sensors: int, heaters: int, steps: int, seed: int) -> Demo:
    """Track the readings that a warm spot gives as it circles the plate."""
    generator = torch.Generator().manual_seed(seed)
    layout = Layout.random(sensors, heaters, generator=generator, dtype=torch.float64)
    plant = Heat(layout)
    reference = plant.rollout(_circling_spot(layout.actuators, steps + HORIZON))
    model, cost = pretrained("heat").requires_grad_(False), Tracking() + Effort(2.5e-8)
    mpc = MPCLayer(model, cost, horizon=HORIZON, bounds=_BOUNDS)
    episode = closed_loop(mpc, plant, reference, steps=steps, progress=True)

    past = History.rest(layout, model.window)
    for states, controls in zip(episode.states, episode.controls, strict=True):
        past = past.advance(states, controls)
    projection = torch.randn(HORIZON, heaters, generator=generator, dtype=torch.float64)
    gradients: list[Tensor] = []
    for path in ("cone", "kkt"):
        layer = mpc.using(gradient=path)
        positions = layout.actuators.clone().requires_grad_()
        plan = layer(Layout(layout.sensors, positions), past, reference[steps:])
        gradients += torch.autograd.grad((plan.controls * projection).sum(), positions)
    gap = (gradients[0] - gradients[1]).norm() / gradients[1].norm().clamp_min(1e-300)
    return Demo(plant, reference[:steps], episode, float(gap))


def _circling_spot(heaters: Tensor, steps: int) -> Tensor:
    angle = torch.arange(steps, dtype=heaters.dtype) * (2 * torch.pi / 50)
    centre = 0.28 * torch.stack([angle.cos(), angle.sin()], dim=1)
    return 5 + 45 * torch.exp(-torch.cdist(centre, heaters).square() / 0.25**2)
