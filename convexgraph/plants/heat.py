"""Heat diffusion on a square plate whose edge is held at zero."""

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
SUBSTEP = 2.5e-5
SUBSTEPS = 400


class Heat:
    """The heat equation T' = ΔT + f on [-0.5, 0.5]², with T = 0 on the edge. Linear in u.

    The grid has spacing 0.1 and the five-point stencil. One step lasts 0.01 and equals 400
    explicit Euler sub-steps, taken at once in the stencil's eigenbasis. A heater adds its control
    u to f at the four grid points around it, by bilinear weights, and a sensor reads T by the same
    weights, so readings are differentiable in positions.

    Args:
        layout: positions on the plate. They are read at construction and at each `reset`.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.reset()

    def reset(self) -> Tensor:
        """Return to T = 0, and give the readings there, `(..., n)`."""
        self.layout.check()
        for name, positions in self.layout.tensors().items():
            _check_on_plate(name, positions)
        self._shapes, self._decay, gain = _modes(self.layout.sensors.device)
        self._read = _bilinear_weights(self.layout.sensors) @ self._shapes
        self._heat = _bilinear_weights(self.layout.actuators) @ self._shapes * gain
        self._dtype = common_dtype(*self.layout.tensors().values())
        self._amplitudes = gain.new_zeros(*self.layout.batch_shape, 1, len(gain))
        return (self._amplitudes @ self._read.mT).squeeze(-2).to(self._dtype)

    def step(self, controls: Tensor) -> Tensor:
        """Hold `controls`, `(..., m)`, for one step, and return the readings, `(..., n)`."""
        controls = torch.atleast_1d(as_floating("controls", controls)).unsqueeze(-2)
        self._amplitudes, readings = self._run(self._amplitudes, controls)
        return readings.squeeze(-2)

    def rollout(self, controls: Tensor) -> Tensor:
        """Run from rest, `(..., steps, m)` to `(..., steps, n)`. The plant's own state stays."""
        plant = Heat(self.layout)
        return plant._run(plant._amplitudes, as_floating("controls", controls))[1]

    @property
    def field(self) -> Tensor:
        """T on the grid, edge included, `(..., 11, 11)`, indexed by x and then y."""
        inner = (self._amplitudes.squeeze(-2) @ self._shapes.T).unflatten(-1, (CELLS - 1, -1))
        return torch.nn.functional.pad(inner, (1, 1, 1, 1)).to(self._dtype)

    def _run(self, amplitudes: Tensor, controls: Tensor) -> tuple[Tensor, Tensor]:
        check_devices({"the layout": amplitudes, "controls": controls})
        check_series("controls", controls, self.layout.n_actuators, "actuator")
        broadcast_batches({"the plant": amplitudes.shape[:-2], "controls": controls.shape[:-2]})
        path = []
        for source in (controls.double() @ self._heat).split(1, dim=-2):
            amplitudes = self._decay * amplitudes + source
            path.append(amplitudes)
        readings = torch.cat(path, dim=-2) @ self._read.mT
        return amplitudes, readings.to(torch.promote_types(self._dtype, controls.dtype))


def _modes(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The stencil's eigenvectors, and each one's decay and gain from a source over one step."""
    waves = torch.arange(1, CELLS, dtype=torch.float64, device=device)
    sines = (2 / CELLS) ** 0.5 * torch.sin(torch.pi * waves[:, None] * waves / CELLS)
    rates = (2 / SPACING * torch.sin(torch.pi * waves / (2 * CELLS))) ** 2
    rates = (rates[:, None] + rates).flatten()
    decay = (1 - SUBSTEP * rates) ** SUBSTEPS
    return torch.kron(sines, sines), decay, (1 - decay) / rates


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
