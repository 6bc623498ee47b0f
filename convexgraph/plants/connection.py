"""Any object with `reset` and `step`, seen as a plant that takes and gives tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convexgraph.checks import as_floating, check_finite
from convexgraph.data import Layout


class Connection:
    """Resets `plant`. It gets tensors if `reset` gives one, and otherwise NumPy arrays.

    Args:
        device: where readings go that are not tensors, if the plant has no layout to say so.

    Attributes:
        readings: the latest, `(..., n)`.
        differentiable: whether the plant works in torch.
        ended: whether a Gymnasium environment has terminated or been truncated.
        layout: the plant's own, if it has one.
        space: a Gymnasium environment's action space.
    """

    def __init__(self, plant: Any, device: torch.device | None) -> None:
        if isinstance(plant, type) or not all(hasattr(plant, name) for name in ("reset", "step")):
            raise TypeError(f"plant must be an object with reset() and step(u), not {plant!r:.60}")
        self._plant, self.space, self.ended = plant, getattr(plant, "action_space", None), False
        if self.space is not None and not (self.space.shape and self.space.dtype.kind == "f"):
            raise TypeError(f"the action space is {self.space}: MPC needs a Box of real numbers")
        first = plant.reset()
        # Gymnasium's results end in a dictionary, which tells them from a tuple of readings.
        self._gymnasium = isinstance(first, tuple) and isinstance(first[-1], Mapping)
        first = first[0] if self._gymnasium else first
        self.differentiable = isinstance(first, Tensor)
        layout = getattr(getattr(plant, "unwrapped", plant), "layout", None)
        self.layout = layout if isinstance(layout, Layout) else None
        self._device = device if self.layout is None else self.layout.sensors.device
        self.readings = self._read("reset", first)

    def step(self, controls: Tensor) -> Tensor:
        """Apply `controls`, `(..., m)`, and return the new readings."""
        result = self._plant.step(
            controls.clone() if self.differentiable else self._array(controls)
        )
        if self._gymnasium:
            result, _, terminated, truncated, _ = result
            self.ended = bool(np.any(terminated) or np.any(truncated))
        readings = self._read("step", result)
        if readings.shape[-1] != self.readings.shape[-1]:
            raise ValueError(
                f"the plant's step gave {readings.shape[-1]} readings, but its reset gave "
                f"{self.readings.shape[-1]}: return one for each sensor"
            )
        self.readings = readings
        return readings

    def _array(self, controls: Tensor) -> np.ndarray:
        action = controls.numpy(force=True).astype(getattr(self.space, "dtype", np.float64))
        # An environment may clip an action silently, and the history would then be false.
        if self.space is not None and not self.space.contains(action):
            raise ValueError(
                f"the controls {action} are outside the action space {self.space}: "
                "pass bounds that lie within it"
            )
        return action

    def _read(self, method: str, result: Any) -> Tensor:
        """A copy, since a simulator may return its own state, and then change that in place."""
        name = f"the result of the plant's {method}"
        if not isinstance(result, Tensor):
            result = as_floating(name, result, torch.float64, self._device)
        check_finite(name, result)
        return torch.atleast_1d(as_floating(name, result)).clone()
