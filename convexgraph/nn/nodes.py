"""The network of a `LogModel`, as a function of its weights.

Each sensor is a node with two states h, its reading and a hidden source:

    hₖ₊₁ = A hₖ + w (φ(hₖ) - hₖ) + B uₖ + F φ(uₖ) + E dₖ + c + b

φ is a smooth unit with a learned place and width. A, w and F are not negative and w ≤ diag(A), so
the readings are convex in the controls. A's rows sum to less than 1, so each step contracts in the
maximum norm, whatever the weights. A Kalman filter with learned noise levels runs over the
history, and gives h₀ and b, a constant load that nobody measured.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from convexgraph.data import History
from convexgraph.nn.circuit import Circuit
from convexgraph.nn.curvature import Curvature
from convexgraph.nn.rollout import Rollout
from convexgraph.nn.signals import Signal


def weight_shapes(n: int, m: int, d: int) -> dict[str, tuple[int, ...]]:
    """The weights, for n sensors, m controls and d disturbances. Any real values are valid."""
    size = 2 * n
    return {
        "rates": (size,),
        "edges": (size, size),
        "inputs": (size, m + d),
        "bias": (size,),
        "gains": (n,),
        "start": (size,),
        "spread": (size + n,),
        "drift": (size + n,),
        "state_bends": (3, size),
        "control_bends": (3, m),
    }


class NodeNetwork:
    """States are numbered by channel and then by sensor, and all sit on one node of the circuits.

    Args:
        ranges: the least and the greatest value of each column, which become -1 and 1.
    """

    def __init__(self, weights: Mapping[str, Tensor], ranges: Tensor, concave: bool) -> None:
        self.weights, self.concave = weights, concave
        self.n, m = len(weights["gains"]), weights["control_bends"].shape[1]
        size, sizes = len(weights["rates"]), (self.n, m, ranges.shape[1] - self.n - m)
        half = (ranges[1] - ranges[0]) / 2
        # A column that never changed gets a factor of 0, since its effect is unknown.
        factors = (-1 if concave else 1) * (half > 0) / half.where(half > 0, 1.0)
        self.centres, self.factors = (t.split_with_sizes(sizes) for t in (ranges.mean(0), factors))
        self.identity = ranges.new_ones(size + self.n).diag()

        self.rates = weights["rates"].sigmoid()
        # The diagonal's share of each row is what leaks away.
        shares = weights["edges"].softmax(1) * (1 - self.identity[:size, :size])
        self.matrix = (1 - self.rates).diag_embed() + self.rates[:, None] * shares
        inputs = self.rates[:, None] * weights["inputs"]
        self.gains, self.outside = weights["gains"].exp(), inputs[:, m:]
        self.drive = self._drive(inputs[:, :m])
        self.cell = self._cell()
        state, unit = Signal(1, size, free=True), half[: self.n] * self.gains
        origin = self.centres[0] * (-1 if concave else 1)
        reading = state.dense(unit[:, None] * self.identity[: self.n, :size], origin).regroup(
            self.n
        )
        self.decoder = Circuit.trace([state], reading.mirror(ranges) if concave else reading)

    def rollout(self, past: History, forecast: Tensor | None) -> Rollout:
        """The map from future controls, after the whole of `past`. Nothing is checked."""
        state, load = self._observe(past)
        forcing = load[..., None, :, :]
        if forecast is not None:
            forcing = forcing + self._pushes(forecast)
        curvature = Curvature.CONCAVE if self.concave else Curvature.CONVEX
        return Rollout(self.drive, self.cell, self.decoder, state, curvature, forcing)

    def _drive(self, inputs: Tensor) -> Circuit:
        control, factor = Signal(inputs.shape[1], 1, free=True), self.factors[1]
        scaled = control.regroup(1).scale(factor, -factor * self.centres[1])
        depth, bent = _bend(scaled, self.weights["control_bends"])
        sizes = (inputs.square() + (1e-3 * self.rates[:, None]).square()).sqrt() * depth
        weight = torch.cat([inputs - sizes / 2, sizes], dim=1)
        bias = self.rates * self.weights["bias"]
        return Circuit.trace([control], scaled.join(bent).dense(weight, bias))

    def _cell(self) -> Circuit:
        state, message = (Signal(1, len(self.rates), free=True) for _ in range(2))
        depth, bent = _bend(state, self.weights["state_bends"])
        share = (1 - self.rates) * self.rates * depth / (1 + self.rates * depth)
        updated = state.dense(self.matrix - share.diag_embed()).plus(bent, share).plus(message)
        return Circuit.trace([state, message], updated)

    def _pushes(self, disturbances: Tensor) -> Tensor:
        """Ed, `(..., steps, 1, states)`."""
        return (((disturbances - self.centres[2]) * self.factors[2]) @ self.outside.T).unsqueeze(-2)

    def _observe(self, past: History) -> tuple[Tensor, Tensor]:
        """h₀ and b, each `(..., 1, states)`. The filter's gains do not depend on the data."""
        n, size, weights = self.n, len(self.rates), self.weights
        seen = ((past.states - self.centres[0]) * self.factors[0] / self.gains).unsqueeze(-2)
        messages = self.drive.run([past.controls.unsqueeze(-1)])[-1]
        if past.disturbances is not None and self.outside.shape[1]:
            messages = messages + self._pushes(past.disturbances)
        # Each node's load enters at its second state.
        entry = self.rates[:, None] * self.identity[:size, n:size]
        ahead = torch.cat([torch.cat([self.matrix, entry], dim=1), self.identity[size:]])
        covariance, drift = (weights[name].exp().diag_embed() for name in ("spread", "drift"))

        state = seen[..., 0, :, :].tile(2)
        change = self.cell.run([state, messages[..., 0, :, :]])[-1] - state
        state = state + weights["start"] * change / self.rates
        load = torch.zeros_like(state)
        for step in range(past.steps):
            if step:
                state = self.cell.run([state, messages[..., step, :, :] + load])[-1]
                covariance = ahead @ covariance @ ahead.T + drift
            gain = (covariance[:n, :n] + self.identity[:n, :n]).inverse() @ covariance[:n]
            covariance = covariance - covariance[:, :n] @ gain
            surprise = seen[..., step, :, :] - state[..., :n]
            state = state + surprise @ gain[:, :size]
            load = load + surprise @ (gain[:, size:] @ entry.T)
        return state, load


def _bend(x: Signal, weights: Tensor) -> tuple[Tensor, Signal]:
    """A depth of 0 or more, and φ(x), which is convex with a slope between 0 and 1."""
    depth, place, sharpness = weights[0].square(), weights[1], weights[2].exp()
    unit = x.scale(sharpness, -sharpness * place).rectify(
        torch.zeros(x.channels, dtype=weights.dtype, device=weights.device), smooth=True
    )
    return depth, unit.scale(1 / sharpness, place - 0.5 / sharpness)
