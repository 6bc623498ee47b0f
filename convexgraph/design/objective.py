"""The outer loss of a design, with its gradient and the cross-check of that."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from convexgraph.data import History, Layout
from convexgraph.design.variables import Variables
from convexgraph.layers import MPCLayer, Plan
from convexgraph.problems.errors import NotUniqueError

Loss = Callable[[Plan, Any], Tensor]
Past = History | Callable[[Layout], History] | None

# A gradient below this share of its function's size is rounding.
_NO_SLOPE = 1e-9


@dataclass(frozen=True, eq=False)
class Objective:
    """Each method works at the values that `variables` have now."""

    mpc: MPCLayer
    variables: Variables
    past: Past
    reference: Any
    loss: Loss | None
    changes: dict[str, Any]

    def evaluate(self, start: Plan | None, mpc: MPCLayer | None = None) -> tuple[Tensor, Plan]:
        """The loss, summed over the scenarios, and the plan."""
        layout, past = self.variables.layout, self.past
        if not isinstance(past, History):
            if layout is None:
                raise TypeError("there is no layout, so past must be a History")
            window = getattr(self.mpc.model, "window", 4)
            past = History.rest(layout, window) if past is None else past(layout)
        reference = self.reference(layout) if callable(self.reference) else self.reference
        plan = (mpc or self.mpc)(layout, past, reference, warm_start=start, **self.changes)
        value = plan.cost if self.loss is None else self.loss(plan, layout)
        if not isinstance(value, Tensor):
            raise TypeError(f"loss must return a tensor, not a {type(value).__name__}")
        return value.sum(), plan

    def disagreement(self, plan: Plan, seed: int) -> float:
        """|cone - KKT| / |KKT|, the worse of the loss and of a random projection of the controls.

        The projection is there because the gradient of the MPC cost needs no adjoint at all. The
        result is NaN if the controls are not unique, and so have no gradient to compare.
        """
        generator = torch.Generator().manual_seed(seed)
        weights = torch.randn(plan.controls.shape, generator=generator, device="cpu")
        paths = []
        for gradient in ("cone", "kkt"):
            value, again = self.evaluate(plan, self.mpc.using(gradient=gradient))
            outputs = (value, (weights.to(again.controls) * again.controls).sum() + 0 * value)
            try:
                paths.append([self.variables.gradient(output) for output in outputs])
            except NotUniqueError:
                return math.nan
        sizes = (value.abs().item(), plan.controls.norm().item())
        return max(
            float((cone - kkt).norm()) / (max(float(kkt.norm()), _NO_SLOPE * size) or 1.0)
            for cone, kkt, size in zip(*paths, sizes, strict=True)
        )
