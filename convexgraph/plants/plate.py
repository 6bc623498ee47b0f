"""A square plate on a grid, with heaters and sensors anywhere on it."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from convexgraph.checks import (
    as_floating,
    broadcast_batches,
    check_devices,
    check_series,
    first_index,
)
from convexgraph.data import Layout, common_dtype

CELLS = 10
SPACING = 1 / CELLS
STEP = 0.01
# The slowest mode falls by a factor of 1e17 in this many steps.
MEMORY = 200


class Plate(ABC):
    """A temperature T on [-0.5, 0.5]², with T = 0 on the edge. One step lasts 0.01.

    The grid has spacing 0.1. A heater acts on the four grid points around it, by bilinear weights,
    and a sensor reads T by the same weights, so readings are differentiable in positions.

    Args:
        layout: positions on the plate. They are read at construction and at each `reset`.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.reset()

    @abstractmethod
    def _coordinates(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The state's basis on the 81 inner grid points, and each coordinate's source gain."""

    @abstractmethod
    def _advance(self, state: Tensor, source: Tensor) -> Tensor:
        """The state one step later, given the source times the gains."""

    def _power(self, controls: Tensor) -> Tensor:
        return controls

    def reset(self) -> Tensor:
        """Return to T = 0, and give the readings there, `(..., n)`."""
        layout = self.layout
        layout.check()
        for name, positions in layout.tensors().items():
            _check_on_plate(name, positions)
        self._basis, gain = self._coordinates(layout.sensors.device)
        self._read = _bilinear_weights(layout.sensors) @ self._basis
        self._heat = _bilinear_weights(layout.actuators) @ self._basis * gain
        if layout.sensor_mask is not None:
            self._read = self._read * layout.sensor_mask.unsqueeze(-1)
        if layout.actuator_mask is not None:
            self._heat = self._heat * layout.actuator_mask.unsqueeze(-1)
        self._dtype = common_dtype(*layout.tensors().values())
        self._state = self._read.new_zeros(*layout.batch_shape, 1, len(gain))
        return self.readings

    def step(self, controls: Tensor) -> Tensor:
        """Hold `controls`, `(..., m)`, for one step, and return the readings, `(..., n)`."""
        controls = torch.atleast_1d(self._given(controls)).unsqueeze(-2)
        self._state, readings = self._run(self._state, controls)
        return readings.squeeze(-2)

    def rollout(self, controls: Tensor) -> Tensor:
        """Run from rest, `(..., steps, m)` to `(..., steps, n)`. The plant's own state stays."""
        plant = type(self)(self.layout)
        return plant._run(plant._state, self._given(controls))[1]

    @property
    def readings(self) -> Tensor:
        """What the sensors read now, `(..., n)`."""
        return (self._state @ self._read.mT).squeeze(-2).to(self._dtype)

    @property
    def field(self) -> Tensor:
        """T on the grid, edge included, `(..., 11, 11)`, indexed by x and then y."""
        inner = (self._state.squeeze(-2) @ self._basis.T).unflatten(-1, (CELLS - 1, -1))
        return torch.nn.functional.pad(inner, (1, 1, 1, 1)).to(self._dtype)

    def _given(self, controls: Tensor) -> Tensor:
        return as_floating("controls", controls, device=self._state.device)

    def _run(self, state: Tensor, controls: Tensor) -> tuple[Tensor, Tensor]:
        check_devices({"the layout": state, "controls": controls})
        check_series("controls", controls, self.layout.n_actuators, "actuator")
        broadcast_batches({"the plant": state.shape[:-2], "controls": controls.shape[:-2]})
        path = []
        for source in (self._power(controls.double()) @ self._heat).split(1, dim=-2):
            state = self._advance(state, source)
            path.append(state)
        readings = torch.cat(path, dim=-2) @ self._read.mT
        return state, readings.to(torch.promote_types(self._dtype, controls.dtype))


def _bilinear_weights(positions: Tensor) -> Tensor:
    """Each position's weights on the inner grid points, `(..., nodes, 81)`."""
    place = (positions.double().unsqueeze(-1) + 0.5) * CELLS
    cell = place.detach().floor().clamp(0, CELLS - 1)
    points = torch.arange(1, CELLS, device=positions.device)
    along = (points == cell) * (1 + cell - place) + (points == cell + 1) * (place - cell)
    return (along[..., 0, :, None] * along[..., 1, None, :]).flatten(-2)


def _check_on_plate(name: str, positions: Tensor) -> None:
    outside = positions.abs() > 0.5
    if outside.any():
        index = first_index(outside)
        raise ValueError(
            f"{name} holds {positions[index].item():.6g} at index {index}, off the plate: "
            "keep positions within [-0.5, 0.5]"
        )
