"""A recurrent network with its non-convex inputs fixed: a map from controls to readings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from convexgraph.checks import as_floating, broadcast_batches, check_devices, check_series
from convexgraph.nn.circuit import Circuit, PerLayer
from convexgraph.nn.curvature import Curvature
from convexgraph.nn.lowering import lowered
from convexgraph.nn.operators import Blend, TensorMap


@dataclass(frozen=True, eq=False)
class Rollout:
    """hₖ₊₁ = cell(hₖ, drive(uₖ) + fₖ) and xₖ₊₁ = decoder(hₖ₊₁), in physical units.

    Only the cell runs step by step; the other two take all steps at once.

    Attributes:
        initial: h₀, `(..., nodes, channels)`.
        curvature: that of the readings in the controls.
        forcing: f, the effect of known disturbances, `(..., steps or 1, nodes, channels)`.
    """

    drive: Circuit
    cell: Circuit
    decoder: Circuit
    initial: Tensor
    curvature: Curvature
    forcing: Tensor | None = None

    def __post_init__(self) -> None:
        for name in ("drive", "cell", "decoder"):
            object.__setattr__(self, name, lowered(getattr(self, name), self.initial))

    @property
    def n_actuators(self) -> int:
        return self.drive.shapes[0][0]

    @property
    def n_sensors(self) -> int:
        return self.decoder.shapes[-1][0]

    @property
    def circuits(self) -> tuple[Circuit, Circuit, Circuit]:
        return self.drive, self.cell, self.decoder

    @cached_property
    def batch_shape(self) -> torch.Size:
        batches = {f"stage {i}": circuit.batch_shape for i, circuit in enumerate(self.circuits)}
        if self.forcing is not None:
            batches["disturbances"] = self.forcing.shape[:-3]
        return broadcast_batches(batches | {"history": self.initial.shape[:-2]})

    def __call__(self, controls: Tensor) -> Tensor:
        """Predict readings `(..., steps, n)` from controls `(..., steps, m)`."""
        controls = as_floating("controls", controls, device=self.initial.device)
        check_devices({"the layout": self.initial, "controls": controls})
        check_series("controls", controls, self.n_actuators, "actuator")
        batch = broadcast_batches({"history": self.batch_shape, "controls": controls.shape[:-2]})
        dtype = torch.promote_types(controls.dtype, self.initial.dtype)
        rollout = self if dtype == self.initial.dtype else self.to(dtype)
        *_, decoder = rollout.run(controls.to(dtype).expand(*batch, -1, -1))
        return from_nodes(decoder[-1])

    def run(
        self, controls: Tensor, gains: Sequence[PerLayer] | None = None
    ) -> tuple[list[Tensor], list[list[Tensor]], list[Tensor]]:
        """Every slot's value in the drive, in the cell at each step, and in the decoder.

        Args:
            controls: unchecked, and with the full batch shape.
            gains: for each of the three circuits, the linear pieces to hold its activations on,
                `(steps, ..., nodes, channels)`.
        """
        drive = self.drive.run([to_nodes(controls)], gains[0] if gains else None)
        state = self.initial.expand(*controls.shape[:-2], -1, -1)
        steps = []
        messages = drive[-1]
        if (forcing := self.forcing_for(controls.shape[-2])) is not None:
            messages = messages + forcing.expand(*controls.shape[:-1], -1, -1).movedim(-3, 0)
        for step, message in enumerate(messages.unbind()):
            steps.append(self.cell.run([state, message], at(gains[1], step) if gains else None))
            state = steps[-1][-1]
        states = torch.stack([values[-1] for values in steps])
        return drive, steps, self.decoder.run([states], gains[2] if gains else None)

    def forcing_for(self, steps: int) -> Tensor | None:
        """`forcing`, which must cover exactly this many steps, or be constant."""
        if self.forcing is not None and self.forcing.shape[-3] not in (1, steps):
            raise ValueError(
                f"disturbances has {self.forcing.shape[-3]} steps but controls has {steps}: "
                "pass one row for each step, or a single row"
            )
        return self.forcing

    def to(self, dtype: torch.dtype) -> "Rollout":
        return self.map(
            lambda tensor, _: tensor.to(dtype) if tensor.is_floating_point() else tensor
        )

    def linear(self) -> "Rollout":
        """The same with no constants and only PReLU. With gains, it carries tangents."""
        drive, cell, decoder = (circuit.linear() for circuit in self.circuits)
        return Rollout(drive, cell, decoder, torch.zeros_like(self.initial), self.curvature)

    def plus(self, offset: Tensor) -> "Rollout":
        """The same rollout with `offset`, `(..., n)`, added to its readings at every step."""
        shapes, shift = self.decoder.shapes, Blend((None,), offset.unsqueeze(-1))
        operations = (*self.decoder.operations, (len(shapes), shift, (len(shapes) - 1,)))
        return replace(self, decoder=Circuit((*shapes, shapes[-1]), operations))

    def map(self, function: TensorMap) -> "Rollout":
        """The same rollout with `function` applied to each of its tensors."""
        drive, cell, decoder = (circuit.map(function) for circuit in self.circuits)
        initial = function(self.initial, 2)
        forcing = None if self.forcing is None else function(self.forcing, 3)
        return Rollout(drive, cell, decoder, initial, self.curvature, forcing)


def to_nodes(series: Tensor) -> Tensor:
    """From the users' `(..., steps, nodes)` to the circuits' `(steps, ..., nodes, 1)`."""
    return series.movedim(-2, 0).unsqueeze(-1)


def from_nodes(values: Tensor) -> Tensor:
    """The inverse of `to_nodes`."""
    return values.squeeze(-1).movedim(0, -2)


def at(tensors: PerLayer, step: int | slice) -> dict[int, Tensor]:
    """One step, or a slice of steps, of each tensor."""
    return {slot: tensor[step] for slot, tensor in tensors.items()}
