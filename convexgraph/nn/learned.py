"""What the models that `fit` trains have in common."""

from typing import Any

import torch
from torch import Tensor

from convexgraph.checks import check_devices
from convexgraph.data import History, Layout, check_history, common_dtype, given_tensors
from convexgraph.nn.model import Model
from convexgraph.nn.scales import Scales
from convexgraph.nn.signals import Signal


class Learned(Model):
    """A model that reads positions, and takes its units from the data."""

    def __init__(self, window: int) -> None:
        super().__init__()
        self.window, self.scales = window, Scales()

    @property
    def config(self) -> dict[str, Any]:
        """What sets its structure apart."""
        raise NotImplementedError

    @property
    def control_range(self) -> Tensor:
        return self.scales.control_range

    @property
    def position_range(self) -> tuple[Tensor, Tensor]:
        """Two corners of the square that the model was trained on, less a thousandth."""
        centre, half_width = self.scales.region[:2], 0.999 * self.scales.region[2]
        return centre - half_width, centre + half_width

    def _checked(
        self, layout: Layout | None, past: History, disturbances: Any, dtype: torch.dtype | None
    ) -> tuple[Layout, torch.dtype]:
        """The layout, and the dtype to compute in."""
        if layout is None:
            raise TypeError("layout must be a Layout, not None: this model reads positions")
        check_history(layout, past)
        check_devices({"the layout": layout.sensors, "the model": self.scales.region})
        self._check_window(past)
        self._forecast(past, disturbances)
        return layout, dtype or common_dtype(*given_tensors(layout, past).values())

    def _positions(self, layout: Layout, dtype: torch.dtype) -> list[Tensor]:
        """Both kinds of positions, in the model's units."""
        named = layout.tensors().items()
        return [self.scales.positions(name, part.to(dtype)) for name, part in named]

    def _masked(self, readings: Signal, layout: Layout, dtype: torch.dtype) -> Signal:
        mask = layout.sensor_mask
        return readings if mask is None else readings.scale(mask.to(dtype).unsqueeze(-1))
