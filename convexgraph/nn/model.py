"""What a dynamics model of known structure offers."""

import torch
from torch import Tensor, nn

from convexgraph.data import History, Layout
from convexgraph.nn.curvature import Curvature
from convexgraph.nn.rollout import Rollout


class Model(nn.Module):
    """Predicts readings from future controls, through a `Rollout` that solvers can read.

    Attributes:
        window: the steps of history that it reads.
    """

    window: int

    @property
    def curvature(self) -> Curvature:
        """That of the readings in the controls."""
        raise NotImplementedError

    @property
    def control_range(self) -> Tensor | None:
        """The least and the greatest control that the model has seen, if it knows them."""
        return None

    def condition(
        self, layout: Layout | None, past: History, *, dtype: torch.dtype | None = None
    ) -> Rollout:
        """Do all that does not depend on the future controls, and return the map from those.

        Args:
            past: at least `window` steps, of which the last `window` are read.
            dtype: what to compute in; by default, the dtype of `layout` and `past`.
        """
        raise NotImplementedError

    def forward(self, layout: Layout | None, past: History, controls: Tensor) -> Tensor:
        """Predict readings `(..., steps, n)` from future controls `(..., steps, m)`."""
        wider = isinstance(controls, Tensor) and controls.dtype == torch.float64
        return self.condition(layout, past, dtype=torch.float64 if wider else None)(controls)
