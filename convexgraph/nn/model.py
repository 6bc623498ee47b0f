"""What a dynamics model of known structure offers."""

from typing import Any

import torch
from torch import Tensor, nn

from convexgraph.checks import beside_history, check_finite
from convexgraph.data import History, Layout
from convexgraph.nn.curvature import Curvature
from convexgraph.nn.rollout import Rollout


class Model(nn.Module):
    """Predicts readings from future controls, through a `Rollout` that solvers can read.

    Attributes:
        window: the steps of history that it reads.
        n_disturbances: the known disturbances that it reads.
    """

    window: int
    n_disturbances = 0

    @property
    def curvature(self) -> Curvature:
        """That of the readings in the controls."""
        raise NotImplementedError

    @property
    def control_range(self) -> Tensor | None:
        """The least and the greatest control that the model has seen, `(2,)` or `(2, m)`.

        Where they are equal, the control's effect is unknown, so a plan holds it at that value.
        """
        return None

    def condition(
        self,
        layout: Layout | None,
        past: History,
        *,
        disturbances: Any = None,
        dtype: torch.dtype | None = None,
    ) -> Rollout:
        """Do all that does not depend on the future controls, and return the map from those.

        Args:
            past: at least `window` steps, of which the last `window` are read.
            disturbances: their forecast; it broadcasts to `(..., steps, d)`.
            dtype: what to compute in; by default, the dtype of `layout` and `past`.
        """
        raise NotImplementedError

    def forward(
        self, layout: Layout | None, past: History, controls: Tensor, disturbances: Any = None
    ) -> Tensor:
        """Predict readings `(..., steps, n)` from future controls `(..., steps, m)`."""
        wider = isinstance(controls, Tensor) and controls.dtype == torch.float64
        dtype = torch.float64 if wider else None
        return self.condition(layout, past, disturbances=disturbances, dtype=dtype)(controls)

    def _check_window(self, past: History) -> None:
        if past.steps < self.window:
            raise ValueError(
                f"history has {past.steps} steps but the model reads {self.window}: pass more"
            )

    def _forecast(self, past: History, disturbances: Any) -> Tensor | None:
        """The checked forecast, `(..., steps or 1, d)`, or None if the model reads none."""
        if not (count := self.n_disturbances):
            if disturbances is not None:
                raise ValueError("the model was built without disturbances: pass none")
            return None
        if disturbances is None:
            what = "1 disturbance: pass its" if count == 1 else f"{count} disturbances: pass their"
            raise ValueError(
                f"the model reads {what} forecast as disturbances=, "
                "or past.disturbances[..., -1:, :] to hold the last values"
            )
        found = 0 if past.disturbances is None else past.disturbances.shape[-1]
        if found != count and (found or self.window > 1):
            raise ValueError(
                f"history has {found} disturbances but the model reads {count}: "
                "pass History(states, controls, disturbances)"
            )
        forecast = torch.atleast_2d(beside_history("disturbances", disturbances, past.states))
        check_finite("disturbances", forecast)
        if forecast.shape[-1] not in (1, count):
            raise ValueError(
                f"disturbances has {forecast.shape[-1]} columns but the model reads {count}: "
                f"pass (..., steps, {count})"
            )
        return forecast.expand(*forecast.shape[:-1], count)
