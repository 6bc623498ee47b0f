"""A plant's own equations as a model: the baseline that a learned one is measured against."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convexgraph.data import History, Layout, check_history, common_dtype, given_tensors
from convexgraph.nn import Curvature, Model, Rollout
from convexgraph.nn.linear import linear_rollout
from convexgraph.plants.heat import Heat
from convexgraph.plants.plate import MEMORY, Plate


def true_model(plant: type[Plate]) -> Callable[[Layout, History, Tensor], Tensor]:
    """A model for `MPCLayer` that makes no error on this kind of plant, for any layout.

    It finds the plate's hidden state by replaying the history's controls, so the history must start
    at rest or be 200 steps long, as that of `closed_loop` is. For `Heat` it is affine, and fast.
    """
    if not (isinstance(plant, type) and issubclass(plant, Plate)):
        raise TypeError(f"true_model takes a class such as cg.plants.Heat, not {plant!r:.60}")
    return _Modes() if plant is Heat else _Replay(plant)


class _Modes(Model):
    window, position_range = MEMORY, (-0.5, 0.5)

    @property
    def curvature(self) -> Curvature:
        return Curvature.AFFINE

    def condition(
        self,
        layout: Layout | None,
        past: History,
        *,
        disturbances: Any = None,
        dtype: torch.dtype | None = None,
    ) -> Rollout:
        layout = _checked(layout, past)
        self._forecast(past, disturbances)
        decay, heat, read = Heat(layout).modes()
        ages = torch.arange(past.steps - 1, -1, -1, device=decay.device).unsqueeze(1)
        state = (past.controls.double() @ heat.mT * decay**ages).sum(-2).unsqueeze(-1)
        _check_replay(layout, past, (read @ state).squeeze(-1))
        dtype = dtype or common_dtype(*given_tensors(layout, past).values())
        return linear_rollout(*(part.to(dtype) for part in (decay.diag(), heat, state, read)))


class _Replay:
    window, position_range = MEMORY, (-0.5, 0.5)

    def __init__(self, plant: type[Plate]) -> None:
        self.plant = plant

    def __call__(self, layout: Layout, past: History, controls: Tensor) -> Tensor:
        plant, earlier = self.plant(_checked(layout, past)), past.controls
        # Steps of rest at the start change nothing, unless their gradient is wanted.
        active = earlier.movedim(-2, 0).flatten(1).any(1).cummax(0).values
        for step in earlier.unbind(-2)[0 if earlier.requires_grad else int((~active).sum()) :]:
            plant.step(step)
        _check_replay(layout, past, plant.readings)
        return torch.stack([plant.step(step) for step in controls.unbind(-2)], dim=-2)


def _checked(layout: Layout | None, past: History) -> Layout:
    if layout is None:
        raise TypeError("layout must be a Layout, not None: the plant needs positions")
    check_history(layout, past)
    return layout


def _check_replay(layout: Layout, past: History, readings: Tensor) -> None:
    measured = past.states[..., -1, :] * (1 if layout.sensor_mask is None else layout.sensor_mask)
    if (readings - measured).norm() > 1e-4 * measured.norm() + 1e-12:
        raise ValueError(
            "the history's controls do not give its last readings on this plant and layout: "
            "pass a history that starts at rest"
        )
