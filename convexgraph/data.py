"""Where a plant's sensors and actuators are, and what they recorded."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from convexgraph.checks import (
    as_floating,
    broadcast_batches,
    check_count,
    check_devices,
    check_edge_shape,
    check_finite,
    check_indices,
    check_positive,
    check_series,
)


@dataclass(frozen=True, eq=False)
class Layout:
    """Positions in the plane. They may require gradients, and their batch axes broadcast.

    Args:
        sensors: `(..., n, 2)`.
        actuators: `(..., m, 2)`.
        sensor_mask: false for sensors that are only padding, `(..., n)`. `batch` sets it.
        actuator_mask: the same for actuators, `(..., m)`.
        neighbours: makes it sparse: a node hears this many nearest sensors, and as many actuators.
        radius: or instead, all nodes within this distance.
        edges: or instead, these, `(2, edges)`, from sources to targets. Sensors are numbered first.
    """

    sensors: Tensor
    actuators: Tensor
    sensor_mask: Tensor | None = None
    actuator_mask: Tensor | None = None
    _: KW_ONLY
    neighbours: int | None = None
    radius: float | None = None
    edges: Tensor | None = None

    def __post_init__(self) -> None:
        for name in ("sensors", "actuators"):
            positions = as_floating(f"layout.{name}", getattr(self, name))
            if positions.ndim < 2 or positions.shape[-1] != 2 or positions.shape[-2] == 0:
                raise ValueError(
                    f"layout.{name} has shape {tuple(positions.shape)}: "
                    f"pass (..., {name}, 2), with at least one position"
                )
            object.__setattr__(self, name, positions)
            mask = getattr(self, f"{name[:-1]}_mask")
            if mask is not None and (
                mask.dtype != torch.bool or mask.shape != positions.shape[:-1]
            ):
                raise ValueError(
                    f"layout.{name[:-1]}_mask must be boolean, with shape "
                    f"{tuple(positions.shape[:-1])}: Layout.batch makes one"
                )
        self._check_graph()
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

    @classmethod
    def batch(cls, layouts: Sequence["Layout"]) -> "Layout":
        """Stack layouts of different sizes, padded at the end. Padded readings and controls are 0.

        Any number that a history, a reference or a limit holds at the padding is ignored.
        """
        _check_single("layouts", layouts, cls)
        if any(layout.padded for layout in layouts):
            raise ValueError("layouts holds one that is padded already: pass the plain ones")
        rules = {(layout.neighbours, layout.radius) for layout in layouts}
        if len(rules) > 1 or any(layout.edges is not None for layout in layouts):
            raise ValueError("layouts must share their neighbours or radius, with no given edges")
        sensors, sensor_mask = _pad([layout.sensors for layout in layouts])
        actuators, actuator_mask = _pad([layout.actuators for layout in layouts])
        ((neighbours, radius),) = rules
        masks = (sensor_mask, actuator_mask)
        return cls(sensors, actuators, *masks, neighbours=neighbours, radius=radius)

    @property
    def padded(self) -> bool:
        return self.sensor_mask is not None or self.actuator_mask is not None

    @property
    def sparse(self) -> bool:
        return not (self.neighbours is None and self.radius is None and self.edges is None)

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

    def detached(self, dtype: torch.dtype | None = None) -> "Layout":
        """A copy with positions of its own, and no gradient."""
        sensors, actuators = (t.detach().to(dtype, copy=True) for t in self.tensors().values())
        return replace(self, sensors=sensors, actuators=actuators)

    def check(self) -> None:
        """Check the positions as they are now; an optimiser may have changed them in place."""
        check_devices(self.tensors())
        for name, positions in self.tensors().items():
            check_finite(name, positions)
        _ = self.batch_shape

    def _check_graph(self) -> None:
        if sum(rule is not None for rule in (self.neighbours, self.radius, self.edges)) > 1:
            raise ValueError("a Layout takes only one of neighbours, radius and edges")
        if self.neighbours is not None:
            check_count("neighbours", self.neighbours)
        if self.radius is not None:
            check_positive("radius", self.radius)
        if self.edges is not None:
            check_edge_shape("edges", edges := torch.as_tensor(self.edges))
            check_indices("edges names node", edges, self.n_sensors + self.n_actuators)
            object.__setattr__(self, "edges", edges)


@dataclass(frozen=True, eq=False)
class History:
    """Readings and controls, oldest first: `controls[t]` produced `states[t]`.

    Args:
        states: `(..., steps, n)`.
        controls: `(..., steps, m)`.
        disturbances: known inputs that nobody chooses, such as weather, `(..., steps, d)`. Each
            row acted together with that row of `controls`.
    """

    states: Tensor
    controls: Tensor
    disturbances: Tensor | None = None

    def __post_init__(self) -> None:
        for name in ("states", "controls", "disturbances")[: 2 + (self.disturbances is not None)]:
            series = as_floating(f"history.{name}", getattr(self, name))
            if series.ndim < 2:
                raise ValueError(
                    f"history.{name} has shape {tuple(series.shape)}: pass (..., steps, nodes)"
                )
            object.__setattr__(self, name, series)
            if series.shape[-2] != self.steps:
                raise ValueError(
                    f"history has {self.steps} steps of states but {series.shape[-2]} of {name}: "
                    f"pass the {name[:-1]} that produced each state"
                )

    @classmethod
    def rest(cls, layout: Layout, steps: int = 4) -> "History":
        """Zero readings under zero controls."""
        zeros = layout.sensors.new_zeros
        return cls(zeros(steps, layout.n_sensors), zeros(steps, layout.n_actuators))

    @classmethod
    def batch(cls, histories: Sequence["History"]) -> "History":
        """Stack the histories of `Layout.batch`'s layouts, cut to the shortest one's last steps."""
        _check_single("histories", histories, cls)
        steps = min(past.steps for past in histories)
        if len({getattr(past.disturbances, "shape", ())[-1:] for past in histories}) > 1:
            raise ValueError("histories differ in their number of disturbances: give all the same")
        columns = zip(*(past.tensors().values() for past in histories), strict=True)
        padded = (_pad([series[len(series) - steps :].T for series in c]) for c in columns)
        return cls(*((series * mask.unsqueeze(-1)).mT for series, mask in padded))

    @property
    def steps(self) -> int:
        return self.states.shape[-2]

    def tensors(self) -> dict[str, Tensor]:
        """The series, under the names that errors give them."""
        return {f"history.{name}": t for name, t in vars(self).items() if t is not None}

    def advance(
        self, states: Tensor, controls: Tensor, disturbances: Tensor | None = None
    ) -> "History":
        """Drop the oldest step and append one, of shapes `(..., n)`, `(..., m)` and `(..., d)`."""
        if (disturbances is None) != (self.disturbances is None):
            raise ValueError("pass disturbances to advance if, and only if, the history has them")
        pairs = zip(self.tensors().values(), (states, controls, disturbances), strict=False)
        return History(*(_slide(series, newest) for series, newest in pairs))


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
        if not isinstance(self.layout, Layout):
            raise TypeError(f"layout must be a Layout, not a {type(self.layout).__name__}")
        check_history(self.layout, history)
        if self.layout.padded:
            raise ValueError("a Recording takes no padding: pass a list of them, of any sizes")
        object.__setattr__(self, "states", history.states)
        object.__setattr__(self, "controls", history.controls)


def check_history(layout: Layout | None, history: History) -> torch.Size:
    """Check that `history` belongs to `layout`, if any, and return their common batch shape."""
    if layout is not None and not isinstance(layout, Layout):
        raise TypeError(f"layout must be a Layout, not a {type(layout).__name__}")
    if not isinstance(history, History):
        cure = "its history()" if hasattr(history, "history") else "History(states, controls)"
        raise TypeError(f"history must be a History, not a {type(history).__name__}: pass {cure}")
    tensors = given_tensors(layout, history)
    check_devices(tensors)
    n, m = history.states.shape[-1], history.controls.shape[-1]
    if layout is not None:
        layout.check()
        n, m = layout.n_sensors, layout.n_actuators
    check_series("history.states", history.states, n, "sensor")
    check_series("history.controls", history.controls, m, "actuator")
    if history.disturbances is not None:
        check_finite("history.disturbances", history.disturbances)
    return broadcast_batches({name: tensor.shape[:-2] for name, tensor in tensors.items()})


def given_tensors(layout: Layout | None, history: History) -> dict[str, Tensor]:
    """The positions and the series, under the names that errors give them."""
    return ({} if layout is None else layout.tensors()) | history.tensors()


def common_dtype(*tensors: Tensor) -> torch.dtype:
    """The dtype that torch's promotion gives these tensors."""
    return reduce(torch.promote_types, (tensor.dtype for tensor in tensors))


def _check_single(name: str, parts: Sequence[Layout | History], kind: type) -> None:
    if not isinstance(parts, Sequence) or not parts or not all(isinstance(p, kind) for p in parts):
        raise TypeError(f"{name} must be a list of at least one {kind.__name__}")
    tensors = {
        f"{key} of {name}[{index}]": tensor
        for index, part in enumerate(parts)
        for key, tensor in part.tensors().items()
    }
    check_devices(tensors)
    for key, tensor in tensors.items():
        if tensor.ndim > 2:
            raise ValueError(f"{key} has batch axes already: pass single ones")


def _pad(parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Stack tensors `(nodes, ...)`, repeating each one's last node, and mark the real nodes."""
    nodes = torch.arange(max(map(len, parts)), device=parts[0].device)
    stacked = torch.stack([part[nodes.clamp_max(len(part) - 1)] for part in parts])
    return stacked, torch.stack([nodes < len(part) for part in parts])


def _slide(series: Tensor, newest: Any) -> Tensor:
    if not isinstance(newest, Tensor):
        newest = as_floating("the new step", newest, series.dtype, series.device)
    kept, batch = series[..., 1:, :], torch.broadcast_tensors(series[..., 0, :], newest)[0].shape
    kept = kept.expand(*batch[:-1], -1, -1)
    return torch.cat([kept, newest.expand(batch).unsqueeze(-2)], dim=-2)
