"""The models that `fit` makes of a log. They remember its columns, its step and its ranges."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from convexgraph.checks import check_count, check_devices
from convexgraph.data import History, Layout, check_history, common_dtype
from convexgraph.logs import Schema
from convexgraph.nn.curvature import Curvature
from convexgraph.nn.linear import LinearModel
from convexgraph.nn.model import Model
from convexgraph.nn.nodes import NodeNetwork, weight_shapes
from convexgraph.nn.rollout import Rollout


class Logged(Model):
    """A model of the one plant that a log came from. It reads no positions: `layout` is None.

    Attributes:
        schema: the log's column names and step.
        ranges: the least and the greatest training value of each column, `(2, n + m + d)`.
        smooth_controls: those that moved too smoothly in training to show their response.
    """

    schema: Schema
    ranges: Tensor
    smooth_controls: tuple[str, ...]

    @property
    def config(self) -> dict[str, Any]:
        """The arguments that rebuild this model's structure."""
        schema, smooth = asdict(self.schema), self.smooth_controls
        return {"schema": schema, "window": self.window, "smooth_controls": smooth}

    @property
    def notes(self) -> list[str]:
        """What to know of its training data before trusting a plan."""
        return [
            f"{name!r} moved only smoothly in training, as a sine or a ramp does, so the response "
            "to it is partly a guess, whatever the held-out error: record some steps of it."
            for name in self.smooth_controls
        ]

    @property
    def control_range(self) -> Tensor:
        return self.ranges.split_with_sizes(self.schema.sizes, dim=1)[1]

    def _remember(self, schema: Schema | Mapping[str, Any], smooth: Sequence[str]) -> None:
        self.smooth_controls = tuple(smooth)
        self.schema = schema if isinstance(schema, Schema) else Schema(**schema)
        ends = torch.tensor([[-1.0], [1.0]], dtype=torch.float64)
        self.register_buffer("ranges", ends.repeat(1, len(self.schema.names)))


class ARX(Logged, LinearModel):
    """A `LinearModel` from least squares on a log's one-step errors."""

    def __init__(
        self, schema: Schema | Mapping[str, Any], window: int, smooth_controls: Sequence[str] = ()
    ) -> None:
        n, m, d = (schema if isinstance(schema, Schema) else Schema(**schema)).sizes
        a, b, e = (torch.zeros(n, window * size, dtype=torch.float64) for size in (n, m, d))
        super().__init__(a, b, e if d else None, intercept=a.new_zeros(n), window=window)
        self._remember(schema, smooth_controls)


class LogModel(Logged):
    """A stable, input-convex recurrent network with learned edges and node features.

    Each column is scaled by its own range, and `NodeNetwork` does the rest.

    Args:
        window: the steps of history that it reads.
        concave: make the mirror image -F(-u).
    """

    def __init__(
        self,
        schema: Schema | Mapping[str, Any],
        window: int,
        concave: bool = False,
        smooth_controls: Sequence[str] = (),
    ) -> None:
        super().__init__()
        check_count("window", window)
        self._remember(schema, smooth_controls)
        self.window, self.concave = int(window), bool(concave)
        self.n_disturbances, shapes = self.schema.sizes[2], weight_shapes(*self.schema.sizes)
        self.weights = nn.ParameterDict(
            {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
        )

    @property
    def config(self) -> dict[str, Any]:
        return super().config | {"concave": self.concave}

    @property
    def curvature(self) -> Curvature:
        return Curvature.CONCAVE if self.concave else Curvature.CONVEX

    def condition(
        self,
        layout: Layout | None,
        past: History,
        *,
        disturbances: Any = None,
        dtype: torch.dtype | None = None,
    ) -> Rollout:
        if layout is not None:
            raise ValueError("a model of a log knows one plant and reads no positions: pass None")
        check_history(layout, past)
        check_devices({"the history": past.states, "the model": self.ranges})
        n, m, _ = self.schema.sizes
        if (found := (past.states.shape[-1], past.controls.shape[-1])) != (n, m):
            raise ValueError(
                f"history has {found[0]} sensors and {found[1]} controls, but the model reads "
                f"{', '.join(self.schema.sensors)} and {', '.join(self.schema.controls)}"
            )
        self._check_window(past)
        forecast = self._forecast(past, disturbances)
        dtype = dtype or common_dtype(*past.tensors().values())
        recent = History(
            *(part[..., -self.window :, :].double() for part in past.tensors().values())
        )
        weights = {name: weight.double() for name, weight in self.weights.items()}
        network = NodeNetwork(weights, self.ranges.double(), self.concave)
        return network.rollout(recent, forecast).to(dtype)
