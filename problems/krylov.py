"""Conjugate gradients on (H + A' diag(weights) A + diag(springs)) d = b, from products alone."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from convexgraph.problems.batched import positive
from convexgraph.problems.local import LEAST_CURVATURE
from convexgraph.problems.products import Sweeps

End = Literal["solved", "limit", "flat", "curved"]


class Outcome(NamedTuple):
    """`direction` is the last one searched: if `"flat"` or `"curved"`, the one that was so."""

    solution: Tensor
    end: End
    direction: Tensor


class Penalised:
    """The system in this module's docstring, for one batch row, on the `free` variables.

    Args:
        compliance: that of the rows; see `Sweeps.compliance`.
    """

    def __init__(
        self, sweeps: Sweeps, weights: Tensor, springs: Tensor, free: Tensor, compliance: Tensor
    ) -> None:
        self._sweeps, self._weights, self._springs, self._free = sweeps, weights, springs, free
        # A stiff row is an outlying eigenvalue, which costs less than a bad model of it would.
        gentle = weights.minimum(1 / compliance)
        coupled = sweeps.diagonal(gentle) if weights.any() else sweeps.own_diagonal
        self._diagonal = positive(coupled + springs, 1.0)
        # A very stiff spring takes a pinned variable out of the others' blocks.
        least = self._diagonal * torch.where(free, LEAST_CURVATURE, 1e12)
        self._inverse = sweeps.inverse(gentle, coupled, springs.maximum(least))

    def times(self, step: Tensor) -> Tensor:
        return (self._sweeps.apply(step, self._weights.mul) + self._springs * step) * self._free

    def precondition(self, residual: Tensor) -> Tensor:
        return self._inverse(residual) * self._free

    def solve(self, target: Tensor, tolerance: float, limit: int) -> Outcome:
        """Iterate from 0 until the residual has fallen by the factor `tolerance`."""
        solution, residual = torch.zeros_like(target), target * self._free
        direction = self.precondition(residual)
        size = float((residual * direction).sum())
        wanted = tolerance**2 * size
        for _ in range(limit):
            if not size > wanted:
                return Outcome(solution, "solved", direction)
            product = self.times(direction)
            curvature = float((direction * product).sum())
            least = LEAST_CURVATURE / 10 * float((direction.square() * self._diagonal).sum())
            if not curvature > least:
                return Outcome(
                    solution, "curved" if curvature < -1e4 * least else "flat", direction
                )
            solution.add_(direction, alpha=size / curvature)
            residual.sub_(product, alpha=size / curvature)
            descent, before = self.precondition(residual), size
            size = float((residual * descent).sum())
            direction = descent.add_(direction, alpha=size / before)
        return Outcome(solution, "limit", direction)
