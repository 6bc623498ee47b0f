"""A linear state-space model, for which every built-in cost is convex."""

import torch
from torch import Tensor

from convexgraph.checks import check_devices, check_finite, hold, quantity
from convexgraph.data import History, Layout, check_history, common_dtype, given_tensors
from convexgraph.nn.circuit import Circuit
from convexgraph.nn.curvature import Curvature
from convexgraph.nn.model import Model
from convexgraph.nn.rollout import Rollout
from convexgraph.nn.signals import Signal


class LinearModel(Model):
    """xₖ₊₁ = A xₖ + B uₖ, from the last reading. It reads no positions, so `layout` may be None.

    Args:
        A: `(..., n, n)`.
        B: `(..., n, m)`. Either may require gradients, or be a `Parameter`.
    """

    A: Tensor
    B: Tensor
    window = 1

    def __init__(self, A: Tensor, B: Tensor) -> None:
        super().__init__()
        for name, matrix in (("A", A), ("B", B)):
            hold(self, name, torch.as_tensor(quantity(name, matrix)))
        a, b = self.A.shape, self.B.shape
        if min(len(a), len(b)) < 2 or not a[-1] == a[-2] == b[-2] or 0 in b[-2:]:
            raise ValueError(
                f"A has shape {tuple(a)} and B {tuple(b)}: pass (..., n, n) and (..., n, m)"
            )

    @property
    def curvature(self) -> Curvature:
        return Curvature.AFFINE

    def condition(
        self, layout: Layout | None, past: History, *, dtype: torch.dtype | None = None
    ) -> Rollout:
        check_history(layout, past)
        check_devices({"the history": past.states, "A": self.A, "B": self.B})
        check_finite("A", self.A)
        check_finite("B", self.B)
        (n, m), found = self.B.shape[-2:], (past.states.shape[-1], past.controls.shape[-1])
        if found != (n, m):
            raise ValueError(
                f"history has {found[0]} sensors and {found[1]} actuators, but B has {n} and {m}: "
                "pass one column for each"
            )
        dtype = dtype or common_dtype(*given_tensors(layout, past).values())
        a, b = self.A.to(dtype), self.B.to(dtype)
        if layout is not None and layout.sensor_mask is not None:
            real = layout.sensor_mask.unsqueeze(-1)
            a, b = a * real * real.mT, b * real
        if layout is not None and layout.actuator_mask is not None:
            b = b * layout.actuator_mask.unsqueeze(-2)
        return linear_rollout(a, b, past.states[..., -1, :, None].to(dtype))


def linear_rollout(a: Tensor, b: Tensor, initial: Tensor, c: Tensor | None = None) -> Rollout:
    """hₖ₊₁ = A hₖ + B uₖ from `initial`, `(..., states, 1)`, with readings Ch, or with no C, h."""
    n, m = b.shape[-2:]
    control, state, drive = Signal(m, 1), Signal(n, 1), Signal(n, 1)
    updated = state.mix(a.unsqueeze(-2)).plus(drive)
    return Rollout(
        Circuit.trace([control], control.mix(b.unsqueeze(-2))),
        Circuit.trace([state, drive], updated),
        Circuit.trace([state], state if c is None else state.mix(c.unsqueeze(-2))),
        initial,
        Curvature.AFFINE,
    )
