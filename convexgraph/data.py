"""Where a plant's sensors and actuators are, and what they recorded."""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from convexgraph.checks import (
    as_floating,
    broadcast_batches,
    check_devices,
    check_finite,
    check_series,
)


@dataclass(frozen=True, eq=False)
class Layout:
    """Positions in the plane. They may require gradients, and their batch axes broadcast.

    Args:
        sensors: `(..., n, 2)`.
        actuators: `(..., m, 2)`.
    """

    sensors: Tensor
    actuators: Tensor

    def __post_init__(self) -> None:
        for name in ("sensors", "actuators"):
            positions = as_floating(f"layout.{name}", getattr(self, name))
            if positions.ndim < 2 or positions.shape[-1] != 2 or positions.shape[-2] == 0:
                raise ValueError(
                    f"layout.{name} has shape {tuple(positions.shape)}: "
                    f"pass (..., {name}, 2), with at least one position"
                )
            object.__setattr__(self, name, positions)
        self.check()

    @classmethod
    def random(
        cls,
        sensors: int,
        actuators: int,
        *,
        batch: tuple[int, ...] = (),
        generator: torch.Generator | None = None,
        dtype: torch.dtype | None = None,
    ) -> "Layout":
        """Draw positions uniformly from the square [-0.5, 0.5]²."""
        drawn = torch.rand(*batch, sensors + actuators, 2, generator=generator, dtype=dtype)
        return cls(drawn[..., :sensors, :] - 0.5, drawn[..., sensors:, :] - 0.5)

    @property
    def n_sensors(self) -> int:
        return self.sensors.shape[-2]

    @property
    def n_actuators(self) -> int:
        return self.actuators.shape[-2]

    @property
    def batch_shape(self) -> torch.Size:
        return broadcast_batches({name: t.shape[:-2] for name, t in self.tensors().items()})

    def tensors(self) -> dict[str, Tensor]:
        """The positions, under the names that errors give them."""
        return {"layout.sensors": self.sensors, "layout.actuators": self.actuators}

    def check(self) -> None:
        """Check the positions as they are now; an optimiser may have changed them in place."""
        check_devices(self.tensors())
        for name, positions in self.tensors().items():
            check_finite(name, positions)
        _ = self.batch_shape


@dataclass(frozen=True, eq=False)
class History:
    """Readings and controls, oldest first: `controls[t]` produced `states[t]`.

    Args:
        states: `(..., steps, n)`.
        controls: `(..., steps, m)`.
    """

    states: Tensor
    controls: Tensor

    def __post_init__(self) -> None:
        for name in ("states", "controls"):
            series = as_floating(f"history.{name}", getattr(self, name))
            if series.ndim < 2:
                raise ValueError(
                    f"history.{name} has shape {tuple(series.shape)}: pass (..., steps, nodes)"
                )
            object.__setattr__(self, name, series)
        if self.states.shape[-2] != self.controls.shape[-2]:
            raise ValueError(
                f"history has {self.states.shape[-2]} steps of states but "
                f"{self.controls.shape[-2]} of controls: pass the control that produced each state"
            )

    @classmethod
    def rest(cls, layout: Layout, steps: int = 4) -> "History":
        """Zero readings under zero controls."""
        zeros = layout.sensors.new_zeros
        return cls(zeros(steps, layout.n_sensors), zeros(steps, layout.n_actuators))

    @property
    def steps(self) -> int:
        return self.states.shape[-2]

    def tensors(self) -> dict[str, Tensor]:
        """The two series, under the names that errors give them."""
        return {"history.states": self.states, "history.controls": self.controls}

    def advance(self, states: Tensor, controls: Tensor) -> "History":
        """Drop the oldest step and append one: `states` `(..., n)`, `controls` `(..., m)`."""
        return History(_slide(self.states, states), _slide(self.controls, controls))


@dataclass(frozen=True, eq=False)
class Recording:
    """A run of a plant to learn from, or a batch of runs of equal size.

    Args:
        layout: where the run was made.
        states: `(..., steps, n)`.
        controls: `(..., steps, m)`; `controls[t]` produced `states[t]`.
    """

    layout: Layout
    states: Tensor
    controls: Tensor

    def __post_init__(self) -> None:
        history = History(self.states, self.controls)
        check_history(self.layout, history)
        object.__setattr__(self, "states", history.states)
        object.__setattr__(self, "controls", history.controls)


def check_history(layout: Layout, history: History) -> torch.Size:
    """Check that `history` belongs to `layout`, and return their common batch shape."""
    for name, value, kind in (("layout", layout, Layout), ("history", history, History)):
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be a {kind.__name__}, not a {type(value).__name__}")
    tensors = layout.tensors() | history.tensors()
    check_devices(tensors)
    layout.check()
    check_series("history.states", history.states, layout.n_sensors, "sensor")
    check_series("history.controls", history.controls, layout.n_actuators, "actuator")
    return broadcast_batches({name: tensor.shape[:-2] for name, tensor in tensors.items()})


def common_dtype(*tensors: Tensor) -> torch.dtype:
    """The dtype that torch's promotion gives these tensors."""
    return reduce(torch.promote_types, (tensor.dtype for tensor in tensors))


def _slide(series: Tensor, newest: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*series.unbind(-2)[1:], newest), dim=-2)
