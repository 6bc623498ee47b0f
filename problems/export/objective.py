"""A control problem's cost and limits in CVXPY.

Each takes the lifted readings where those are exact for it, and else the linearised ones.
"""

from collections.abc import Sequence

import cvxpy as cp
import scipy.sparse
import torch
from torch import Tensor

from convexgraph.nn import Curvature
from convexgraph.nn.expressions import named
from convexgraph.problems.analysis import is_exact
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.costs import Custom
from convexgraph.problems.export.sheet import Sheet
from convexgraph.problems.smooth import Squares


class Objective:
    """Writes the limits onto `sheet`, and sums the cost as `total`.

    Args:
        lifted: the flat readings with units lifted.
        linear: the flat linearised readings; the same object if no unit is lifted.
    """

    def __init__(
        self,
        sheet: Sheet,
        problem: ControlProblem,
        customs: Sequence[Custom],
        controls: cp.Variable,
        lifted: cp.Expression,
        linear: cp.Expression,
    ) -> None:
        self._sheet, self._problem, self._readings = sheet, problem, (linear, lifted)
        self._squares: list[cp.Expression] = []
        self._linear: list[cp.Expression] = []
        flat = cp.vec(controls, order="C")
        self._add_smooth(flat)
        self._add_hinges(flat)
        for name, sign, bound in (("lower", -1, problem.lower), ("upper", 1, problem.upper)):
            bound = problem.controls(bound)
            self._add_limit(name, sign * flat, sign * bound, bound.isfinite())
        terms = [cp.sum_squares(square) for square in self._squares]
        if self._linear:
            # CVXPY builds a dense array of all parameters for each variable in a linear term.
            terms.append(named(cp.sum(cp.hstack(self._linear)), sheet.constraints))
        self.total = sum(
            [*terms, *(self._custom(term, controls) for term in customs)], cp.Constant(0)
        )
        sheet.form += [problem.hinges.blocks, controls.shape, problem.dynamics.curvature]

    def _add_smooth(self, controls: cp.Expression) -> None:
        smooth, (linear, lifted) = self._problem.smooth, self._readings
        if lifted is linear:
            self._add_squares("Tracking", smooth.tracking, linear)
        else:
            # One half of Tracking has an exact epigraph, and the other half has not.
            sign = 1 if self._problem.dynamics.curvature is Curvature.CONVEX else -1
            self._add_squares("Tracking, lifted", smooth.tracking, lifted, sign)
            self._add_squares("Tracking, linearised", smooth.tracking, linear, -sign)
        self._add_squares("Effort", smooth.effort, controls)
        earlier = scipy.sparse.eye_array(controls.size, k=-smooth.actuators)
        self._add_squares("Slew", smooth.slew, controls - earlier @ controls)
        if smooth.price is not None:
            self._linear.append(self._sheet.parameter("Price", smooth.price) @ controls)
        if smooth.total is not None:
            states = self._readings[is_exact("rising", self._problem.dynamics.curvature)]
            self._linear.append(self._sheet.parameter("Total", smooth.total) @ states)

    def _add_squares(self, name: str, terms: Squares, values: cp.Expression, side: int = 0) -> None:
        for weight, target in zip(terms.weight.unbind(1), terms.target.unbind(1), strict=True):
            error = self._weighted(name, _root(weight), values, target)
            self._squares.append(self._above(side * error) if side else error)

    def _add_hinges(self, controls: cp.Expression) -> None:
        problem, sheet, hinges = self._problem, self._sheet, self._problem.hinges
        start, peaks = 0, iter(problem.peaks.unbind(1))
        for (block, level), (_, weight) in zip(
            hinges.split(hinges.level), hinges.split(hinges.weight), strict=True
        ):
            matrix = problem.controls(hinges.matrix[..., start : start + block.rows, :])
            start += 0 if block.on == "readings" else block.rows
            if block.on == "readings":
                values = block.sign * self._readings[block.convex]
            elif block.kind == "hard":
                shared = matrix.detach().reshape(-1, *matrix.shape[-2:])[0].cpu().numpy()
                values = scipy.sparse.csr_array(shared) @ controls
            else:
                totals = sheet.parameter("Peak", next(peaks).view(-1, 1, 1) * matrix) @ controls
                self._linear.append(self._above(totals, cp.Variable()))
                continue
            if block.kind == "hard":
                self._add_limit(block.name, values, level, weight > 0)
            elif block.kind == "squared":
                root = _root(weight)
                self._squares.append(self._above(self._weighted(block.name, root, values, level)))
            else:
                over = self._above(self._weighted(block.name, weight, values, level))
                sheet.constraints.append(over >= 0)
                self._linear.append(cp.sum(over))

    def _add_limit(self, name: str, values: cp.Expression, level: Tensor, present: Tensor) -> None:
        if present.all():
            self._sheet.constraints.append(values <= self._sheet.parameter(name, level))
        elif present.any():
            values = cp.multiply(self._sheet.parameter(f"{name} applies", present.double()), values)
            self._sheet.constraints.append(
                values <= self._sheet.parameter(name, level.where(present, 1.0))
            )

    def _weighted(
        self, name: str, factor: Tensor, values: cp.Expression, level: Tensor
    ) -> cp.Expression:
        scaled = cp.multiply(self._sheet.parameter(f"{name} factor", factor), values)
        return scaled - self._sheet.parameter(f"{name} offset", factor * level)

    def _above(self, values: cp.Expression, variable: cp.Variable | None = None) -> cp.Variable:
        variable = cp.Variable(values.shape) if variable is None else variable
        self._sheet.constraints.append(variable >= values)
        return variable

    def _custom(self, term: Custom, controls: cp.Variable) -> cp.Expression:
        if term.expression is None:
            raise ValueError(f"{term.name} has no CVXPY form: give it one with expression=")
        states = self._readings[is_exact(term.readings, self._problem.dynamics.curvature)]
        self._sheet.form.append((term.expression, term.readings))
        states = cp.reshape(states, (controls.shape[0], -1), order="C")
        return cp.sum(term.expression(states, controls))


def _root(weight: Tensor) -> Tensor:
    return torch.where(weight > 0, weight, 1.0).sqrt() * (weight > 0)
