"""A linear model, for which every built-in cost is convex."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from convexgraph.checks import check_count, check_devices, check_finite, hold, quantity
from convexgraph.data import History, Layout, check_history, common_dtype, given_tensors
from convexgraph.nn.circuit import Circuit
from convexgraph.nn.curvature import Curvature
from convexgraph.nn.model import Model
from convexgraph.nn.rollout import Rollout
from convexgraph.nn.signals import Signal


class LinearModel(Model):
    """xₖ₊₁ = A xₖ + B uₖ + E dₖ + c. It reads no positions, so `layout` may be None.

    With a `window` over 1 it is an ARX model: each matrix holds that many blocks side by side, and
    block i acts on the values i steps earlier. Any tensor may require gradients, or be a
    `Parameter`.

    Args:
        A: `(..., n, window · n)`.
        B: `(..., n, window · m)`.
        E: `(..., n, window · d)`, for known disturbances.
        intercept: c, `(..., n)`.
        control_range: the default bounds, `(2, m)`; see `Model.control_range`.
    """

    A: Tensor
    B: Tensor
    E: Tensor | None
    intercept: Tensor | None
    limits: Tensor | None

    def __init__(
        self,
        A: Tensor,
        B: Tensor,
        E: Tensor | None = None,
        *,
        intercept: Tensor | None = None,
        window: int = 1,
        control_range: Tensor | None = None,
    ) -> None:
        super().__init__()
        check_count("window", window)
        self.window = window = int(window)
        given = {"A": A, "B": B, "E": E, "intercept": intercept, "limits": control_range}
        for name, value in given.items():
            hold(self, name, None if value is None else torch.as_tensor(quantity(name, value)))
        a, lags = self.A.shape, "" if window == 1 else f"{window} · "
        for name, matrix, columns in (("B", self.B, "m"), ("E", self.E, "d")):
            if matrix is not None and (
                min(len(a), len(b := matrix.shape)) < 2
                or not a[-1] / window == a[-2] == b[-2]
                or b[-1] % window
                or 0 in b[-2:]
            ):
                raise ValueError(
                    f"A has shape {tuple(a)} and {name} {tuple(b)}: "
                    f"pass (..., n, {lags}n) and (..., n, {lags}{columns})"
                )
        if self.intercept is not None and self.intercept.shape[-1:] != a[-2:-1]:
            raise ValueError(f"intercept has shape {tuple(self.intercept.shape)}: pass (..., n)")
        if self.limits is not None and self.limits.shape != (2, self.B.shape[-1] // window):
            raise ValueError(f"control_range has shape {tuple(self.limits.shape)}: pass (2, m)")
        self.n_disturbances = 0 if self.E is None else self.E.shape[-1] // window

    @property
    def curvature(self) -> Curvature:
        return Curvature.AFFINE

    @property
    def control_range(self) -> Tensor | None:
        return self.limits

    def condition(
        self,
        layout: Layout | None,
        past: History,
        *,
        disturbances: Any = None,
        dtype: torch.dtype | None = None,
    ) -> Rollout:
        check_history(layout, past)
        named = {"A": self.A, "B": self.B, "E": self.E, "intercept": self.intercept}
        tensors = {name: tensor for name, tensor in named.items() if tensor is not None}
        check_devices({"the history": past.states} | tensors)
        for name, tensor in tensors.items():
            check_finite(name, tensor)
        n, m = self.B.shape[-2], self.B.shape[-1] // self.window
        if (found := (past.states.shape[-1], past.controls.shape[-1])) != (n, m):
            raise ValueError(
                f"history has {found[0]} sensors and {found[1]} actuators, but B has {n} and {m}: "
                "pass one column for each"
            )
        self._check_window(past)
        forecast = self._forecast(past, disturbances)
        dtype = dtype or common_dtype(*given_tensors(layout, past).values())
        # Each matrix becomes (..., window, n, columns), and the intercept (..., 1, n, 1).
        blocks = {
            name: tensor.to(dtype)[..., None, :, None]
            if name == "intercept"
            else tensor.to(dtype).unflatten(-1, (self.window, -1)).movedim(-2, -3)
            for name, tensor in tensors.items()
        }
        if layout is not None and layout.sensor_mask is not None:
            real = layout.sensor_mask[..., None, :, None]
            blocks = {name: block * real for name, block in blocks.items()}
            blocks["A"] = blocks["A"] * real.mT
        if layout is not None and layout.actuator_mask is not None:
            blocks["B"] = blocks["B"] * layout.actuator_mask[..., None, None, :]
        return self._observer_form(blocks, past, None if forecast is None else forecast.to(dtype))

    def _observer_form(
        self, blocks: dict[str, Tensor], past: History, forecast: Tensor | None
    ) -> Rollout:
        """Block 0 of the state is x, and block i what the past will add to x in i steps."""
        window, n = blocks["A"].shape[-3:-1]
        size, like = window * n, blocks["A"]
        a, b = blocks["A"].flatten(-3, -2), blocks["B"].flatten(-3, -2)
        initial, readout = past.states[..., -1, :, None].to(like), None
        if window > 1:
            a = functional.pad(a, (0, size - n)) + like.new_ones(size - n).diag(n)
            readout = functional.pad(like.new_ones(n).diag(), (0, size - n))
            initial = functional.pad(initial, (0, 0, 0, size - n))
            earlier = {"A": past.states[..., :-1, :], "B": past.controls, "E": past.disturbances}
            for name, series in earlier.items():
                if name not in blocks or series is None:
                    continue
                for age in range(1, window):
                    older = blocks[name][..., age:, :, :].flatten(-3, -2)
                    owed = older @ series[..., -age, :, None].to(like)
                    initial = initial + functional.pad(owed, (0, 0, n, (age - 1) * n))
        pushes = []
        if forecast is not None:
            pushes.append((forecast @ blocks["E"].flatten(-3, -2).mT).unsqueeze(-1))
        if "intercept" in blocks:
            pushes.append(functional.pad(blocks["intercept"], (0, 0, 0, size - n)))
        return linear_rollout(
            a, b, initial, readout, sum(pushes[1:], pushes[0]) if pushes else None
        )


def linear_rollout(
    a: Tensor, b: Tensor, initial: Tensor, c: Tensor | None = None, forcing: Tensor | None = None
) -> Rollout:
    """hₖ₊₁ = A hₖ + B uₖ + fₖ from `initial`, `(..., states, 1)`, with readings Ch, or h."""
    n, m = b.shape[-2:]
    control, state, drive = Signal(m, 1), Signal(n, 1), Signal(n, 1)
    updated = state.mix(a.unsqueeze(-2)).plus(drive)
    return Rollout(
        Circuit.trace([control], control.mix(b.unsqueeze(-2))),
        Circuit.trace([state, drive], updated),
        Circuit.trace([state], state if c is None else state.mix(c.unsqueeze(-2))),
        initial,
        Curvature.AFFINE,
        forcing,
    )
