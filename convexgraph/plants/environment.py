"""The plates as Gymnasium environments. This needs the extra `convexgraph[gym]`."""

from typing import Any

import gymnasium
import numpy as np
import torch

from convexgraph.checks import as_floating, check_finite
from convexgraph.plants.plate import MEMORY, Plate


class PlateEnv(gymnasium.Env[np.ndarray, np.ndarray]):
    """Actions are a plate's controls and observations its readings, in float64 and physical units.

    The reward is -Σ (x - r)². An episode starts at rest, and never ends by itself:
    `gymnasium.make("convexgraph.plants.environment:Plate-v0", ...)` truncates it after 100 steps.

    Args:
        plant: one plate, with no batch axes.
        reference: r, a number or one value for each sensor.
        bounds: the least and the greatest control. An action beyond them is clipped.
    """

    def __init__(
        self, plant: Plate, reference: Any, bounds: tuple[float, float] = (0.0, 50.0)
    ) -> None:
        if not isinstance(plant, Plate):
            raise TypeError(f"plant must be a plate such as Heat(layout), not {plant!r:.60}")
        self.plant, self.layout = plant, plant.layout
        if batch := tuple(self.layout.batch_shape):
            raise ValueError(f"the layout has batch shape {batch}: pass one plate")
        n, m = self.layout.n_sensors, self.layout.n_actuators
        reference = as_floating("reference", reference, torch.float64)
        check_finite("reference", reference)
        if reference.shape not in ((), (1,), (n,)):
            raise ValueError(f"reference has shape {tuple(reference.shape)}: pass ({n},) or ()")
        self.reference, self._bounds = reference.numpy(force=True), bounds
        self.action_space = gymnasium.spaces.Box(*bounds, (m,), np.float64)
        # No reading passes the steady states at the bounds, but for rounding.
        with torch.no_grad():
            held = self.layout.sensors.new_tensor(bounds).view(2, 1, 1).expand(2, MEMORY, m)
            largest = 1.001 * plant.rollout(held).abs().max().item()
        self.observation_space = gymnasium.spaces.Box(-largest, largest, (n,), np.float64)

    @torch.no_grad()
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self.plant.reset().double().numpy(force=True), {}

    @torch.no_grad()
    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        controls = as_floating("action", action, torch.float64).to(self.layout.sensors.device)
        if controls.shape != (shape := self.action_space.shape):
            raise ValueError(f"action has shape {tuple(controls.shape)}: pass {shape}")
        readings = self.plant.step(controls.clamp(*self._bounds)).numpy(force=True)
        return readings, -float(np.square(readings - self.reference).sum()), False, False, {}


gymnasium.register("Plate-v0", f"{__name__}:PlateEnv", max_episode_steps=100)
