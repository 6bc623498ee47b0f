"""Batches of quadratic programs: their residuals, their scaling, and a generator of them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from convexgraph.problems.batched import Rows, diagonal, left_product, positive, right_product

_POWER_STEPS = 6


class Iterate(NamedTuple):
    x: Tensor
    duals: Tensor


@dataclass(frozen=True, eq=False)
class Program(Rows):
    """minimise ½ x'Px + q'x subject to Ax ≤ b, with one batch axis.

    Attributes:
        caps: the most that each row's multiplier may be, which makes it a hinge. None is infinity.
        softness: a row gives way by this much for each unit of its multiplier. None is 0.
    """

    P: Tensor
    q: Tensor
    A: Tensor
    b: Tensor
    caps: Tensor | None = None
    softness: Tensor | None = None

    @classmethod
    def random(
        cls, count: int, n: int, m: int, r: int, generator: torch.Generator | None = None
    ) -> "Program":
        """Relaxed mixed-integer programs in float64: m random rows, and r variables in [-1, 1]."""

        def draw(sample: object, *shape: int) -> Tensor:
            make = torch.randn if sample == "normal" else torch.rand
            return make(count, *shape, generator=generator, dtype=torch.float64)

        root, rows, eye = draw("normal", n, n), draw("normal", m, n) / n**0.5, torch.eye(n).double()
        b = right_product(rows, 2 * draw("uniform", n) - 1) + draw("uniform", m)
        box = torch.cat([eye[:r], -eye[:r]]).expand(count, -1, -1)
        return cls(
            root @ root.mT / n + 0.1 * eye,
            draw("normal", n),
            torch.cat([rows, box], dim=1),
            torch.cat([b, b.new_ones(count, 2 * r)], dim=1),
        )

    def to(self, dtype: torch.dtype) -> "Program":
        parts = {name: part.to(dtype) for name, part in vars(self).items() if part is not None}
        return replace(self, **parts)

    def zeros(self) -> Iterate:
        return Iterate(torch.zeros_like(self.q), torch.zeros_like(self.b))

    def gradient(self, x: Tensor, duals: Tensor) -> Tensor:
        """That of the Lagrangian."""
        return left_product(x, self.P) + self.q + left_product(duals, self.A)

    def excess(self, x: Tensor) -> Tensor:
        """Ax - b."""
        return right_product(self.A, x) - self.b

    def lagrangian(self, x: Tensor, duals: Tensor) -> Tensor:
        return ((left_product(x, self.P) / 2 + self.q) * x).sum(1) + (duals * self.excess(x)).sum(1)

    def clip(self, duals: Tensor) -> Tensor:
        return duals.relu() if self.caps is None else duals.relu().minimum(self.caps)

    def ascended(self, x: Tensor, duals: Tensor, penalty: Tensor | float) -> Tensor:
        """The multipliers of the augmented Lagrangian. At an optimum they are `duals`."""
        moved = duals + penalty * self.excess(x)
        return self.clip(moved if self.softness is None else moved / (1 + penalty * self.softness))

    def errors(self, point: Iterate) -> Tensor:
        """The KKT conditions' residuals, `(batch, n + rows)`, for an equilibrated program."""
        return torch.cat([self.gradient(*point), self.ascended(*point, 1.0) - point.duals], dim=1)

    def equilibrated(self) -> tuple["Program", Iterate]:
        """The program with even rows and diagonal and |P| ≈ |A| ≈ 1, and the units of x and λ."""
        columns = positive(diagonal(self.P), 1.0).rsqrt()
        hessian, rows = (
            self.P * (columns.unsqueeze(1) * columns.unsqueeze(2)),
            self.A * columns[:, None],
        )
        shrink = _inverse_root(rows.square().sum(2))
        if self.caps is not None:
            shrink = shrink * (self.caps > 0) + 1e-30 * (self.caps == 0)
        rows = rows * shrink.unsqueeze(2)
        start = torch.arange(1, columns.shape[1] + 1).to(columns).square().sin().expand_as(columns)
        first, second = start, start
        for _ in range(_POWER_STEPS):
            first, second = (_unit(v) for v in (first, second))
            first = left_product(first, hessian)
            second = left_product(right_product(rows, second), rows)
        cost = _inverse_root(first.square().sum(1, keepdim=True))
        reach = _inverse_root(second.square().sum(1, keepdim=True)).sqrt()
        duals = shrink * reach / cost
        scaled = Program(
            hessian * cost.unsqueeze(2),
            self.q * columns * cost,
            rows * reach.unsqueeze(2),
            self.b * shrink * reach,
            None
            if self.caps is None
            else (self.caps.nan_to_num(0, 0) / duals).where(self.caps.isfinite(), torch.inf),
            None if self.softness is None else self.softness * duals * shrink * reach,
        )
        return scaled, Iterate(columns, duals)


def relative_error(x: Tensor, optimum: Tensor) -> Tensor:
    """|x - x*|² / |x*|², `(batch,)`."""
    return (x - optimum).square().sum(1) / optimum.square().sum(1)


def _inverse_root(squares: Tensor) -> Tensor:
    return squares.where(squares > 0, 1.0).rsqrt()


def _unit(vectors: Tensor) -> Tensor:
    return vectors * _inverse_root(vectors.square().sum(1, keepdim=True))
