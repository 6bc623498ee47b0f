"""The local problem: a control problem near a point, as a quadratic problem in the step d.

    minimise ½ d'Hd + g'd + Σᵢ hᵢ(aᵢ'd + cᵢ)   subject to   lower ≤ d ≤ upper

hᵢ(t) is the greatest λt - ½ softnessᵢ λ² for λ in [0, capᵢ]: a hinge, its square, or a hard limit.

The rows aᵢ are the problem's `Hinges`, and then the kinks of the lifted units. A unit with input z
and slope a gives its current linear piece plus (1 - a)(±z)₊, with the sign that points across the
kink. So it is one more hinge, whose cap is (1 - a) times the Lagrangian's derivative in its output.
Only a unit with a positive cap can hold the optimum on its kink, and only those need lifting.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from convexgraph.problems.batched import Rows, diagonal, left_product, right_product
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.dynamics import Derivatives
from convexgraph.problems.linearisation import Slopes
from convexgraph.problems.point import Point
from convexgraph.problems.products import ProductProblem, Products, Sweeps

# A direction with less than this share of its controls' own curvature counts as flat.
LEAST_CURVATURE = 1e-11


@dataclass(frozen=True, eq=False)
class LocalProblem(Rows):
    """The problem in this module's docstring, for a batch, in float64.

    Multipliers of it are `(batch, rows + size)`: the rows' within [0, cap], and then the bounds',
    positive at `upper` and negative at `lower`.

    Attributes:
        coupling: the dense part of H, `(batch, size, size)`, or None if H is diagonal.
        curvature: the diagonal part of H.
        rows: a, `(batch, rows, size)`.
        offsets: c.
        caps: a row with cap 0 has no effect.
    """

    coupling: Tensor | None
    curvature: Tensor
    gradient: Tensor
    rows: Tensor
    offsets: Tensor
    caps: Tensor
    softness: Tensor
    lower: Tensor
    upper: Tensor

    @property
    def hessian_diagonal(self) -> Tensor:
        return self.curvature if self.coupling is None else self.curvature + diagonal(self.coupling)

    def hessian(self) -> Tensor:
        """H, as a new dense tensor."""
        if self.coupling is None:
            return torch.diag_embed(self.curvature)
        hessian = self.coupling.clone()
        diagonal(hessian).add_(self.curvature)
        return hessian

    def bend(self, step: Tensor) -> Tensor:
        """Hd."""
        product = self.curvature * step
        return product if self.coupling is None else product + left_product(step, self.coupling)

    def moves(self, step: Tensor) -> Tensor:
        """Ad."""
        return right_product(self.rows, step)

    def reach(self, scale: Tensor) -> Tensor:
        """How far variables of this `scale` can move each row."""
        return right_product(self.rows.abs(), scale)

    def value(self, step: Tensor) -> Tensor:
        """The objective at `step`, once that is moved within the bounds, `(batch,)`."""
        step = step.clamp(self.lower, self.upper)
        values = (self.moves(step) + self.offsets).relu()
        forces = (values / self.softness).minimum(self.caps).where(values > 0, 0.0)
        hinges = forces * (values - self.softness * forces / 2)
        return ((self.gradient + self.bend(step) / 2) * step).sum(1) + hinges.sum(1)

    def lagrangian_gradient(self, step: Tensor, multipliers: Tensor) -> Tensor:
        """Hd + g + A'λ, given the rows' multipliers λ."""
        gradient = self.gradient + self.bend(step)
        if multipliers.shape[1]:
            gradient += left_product(multipliers, self.rows)
        return gradient


Local = LocalProblem | ProductProblem


def localise(
    problem: ControlProblem,
    point: Point,
    piece: Derivatives,
    linearisation: Slopes,
    gradient: Tensor,
    lifted: Tensor,
    caps: Tensor,
) -> tuple[Any, Tensor]:
    """The `Local` problem at `point`, in the form of `linearisation`, and its multipliers.

    Args:
        piece: the piece of `point`.
        gradient: the Lagrangian's gradient at `point`, without the bounds' part.
        lifted: indices of units, `(batch, count)`, among them all that are held on their kinks.
        caps: their caps.
    """
    across, hinges = point.across(lifted), problem.hinges
    multipliers = torch.cat([point.hinges, across * point.kinks.gather(1, lifted)], dim=1)
    curvature = problem.pad(problem.smooth.effort.curvature)
    local: Local
    limits = (
        torch.cat([point.values, across * point.inputs.gather(1, lifted)], dim=1),
        torch.cat([hinges.caps, caps], dim=1),
        torch.cat([hinges.softness, torch.zeros_like(caps)], dim=1),
        problem.lower - point.variables,
        problem.upper - point.variables,
    )
    if isinstance(linearisation, Products):
        sweeps = Sweeps.at(problem, point, piece, lifted)
        local = ProductProblem(sweeps, curvature, gradient - sweeps.pull(multipliers), *limits)
    else:
        rows = gradient.new_empty(*multipliers.shape, gradient.shape[1])
        if len(hinges):
            hinges.write_rows(linearisation.jacobian, rows[:, : len(hinges)])
        if lifted.shape[1]:
            rows[:, len(hinges) :] = across.unsqueeze(2) * problem.pad(piece.unit_rows(lifted))
        gradient = gradient - left_product(multipliers, rows)
        local = LocalProblem(linearisation.coupling, curvature, gradient, rows, *limits)
    return local, torch.cat([multipliers.clamp_min(0).minimum(local.caps), point.bounds], dim=1)
