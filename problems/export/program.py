"""The one builder of CVXPY problems, and what it returns."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import cvxpy as cp
import torch
from cvxpylayers.torch import CvxpyLayer
from torch import Tensor

from convexgraph.problems.control import ControlProblem
from convexgraph.problems.costs import Cost, Custom, Price, Total, Weighted
from convexgraph.problems.export.backend import CheckedClarabel
from convexgraph.problems.export.objective import Objective
from convexgraph.problems.export.readings import Lift, readings
from convexgraph.problems.export.sheet import Sheet


@dataclass(frozen=True, eq=False)
class Program:
    """An MPC step as a convex, DPP problem, in physical units.

    Attributes:
        problem: with its parameters set to `values`, unless those are a batch.
        controls: `(horizon, m)`.
        states: `(horizon, n)`, with units lifted. They may lie above a convex model's readings, or
            below a concave one's, so use them only where that is never rewarded.
        linear_states: `(horizon, n)`, linearised. They serve any other term.
        values: a float64 tensor for each of the built `parameters`, with gradients to the model,
            the layout and all else. A batch is flattened into a first axis.
    """

    problem: cp.Problem
    controls: cp.Variable
    states: cp.Expression
    linear_states: cp.Expression
    parameters: tuple[cp.Parameter, ...]
    values: tuple[Tensor, ...]
    _form: Hashable = field(repr=False)

    def extend(
        self,
        cost: Any = 0,
        constraints: Sequence[cp.Constraint] = (),
        parameters: Sequence[cp.Parameter] = (),
    ) -> "Program":
        """Add CVXPY terms and constraints. Their `parameters` follow the built ones."""
        objective = cp.Minimize(self.problem.objective.expr + cost)
        problem = cp.Problem(objective, [*self.problem.constraints, *constraints])
        _check_dpp(problem)
        everything = (*self.parameters, *parameters)
        return replace(self, problem=problem, parameters=everything, _form=None)

    def layer(self, variables: Sequence[cp.Variable] = (), **settings: Any) -> CvxpyLayer:
        """A layer from the values of `parameters` to `controls`, and then any other `variables`.

        It takes the `values` of every program with the same terms, limits and sizes. The plain one
        is compiled once for those, and shared. It solves to full accuracy, and raises if it cannot.

        Args:
            settings: for `CvxpyLayer`, such as another `solver`.
        """
        if self._form is None or variables or settings:
            return _compile(self, variables, settings)
        slot = _slot(self._form)
        if not slot:
            slot.append(_compile(self, (), {}))
        return slot[0]


def build(problem: ControlProblem, cost: Cost, point: Tensor, lift: Lift, batched: bool) -> Program:
    """The program that linearises `problem` at the controls `point`, and lifts some units."""
    _check_weights(cost)
    sheet, shape = Sheet(len(problem)), (problem.steps, -1)
    controls = cp.Variable((problem.steps, problem.smooth.actuators), name="controls")
    lifted, linear = readings(sheet, problem, point, controls, lift)
    customs = [term for term in cost.terms() if isinstance(term, Custom)]
    total = Objective(sheet, problem, customs, controls, lifted, linear).total
    built = cp.Problem(cp.Minimize(total), sheet.constraints)
    if customs:
        _check_dpp(built)
    values = tuple(value.cpu() if batched else value[0].cpu() for value in sheet.values)
    for parameter, value in zip(() if batched else sheet.parameters, values, strict=False):
        parameter.value = value.detach().numpy().copy()
    lifted, linear = (cp.reshape(flat, shape, order="C") for flat in (lifted, linear))
    # A user's expression may hold constants that differ from one call to the next.
    form = None if customs else tuple(sheet.form)
    return Program(built, controls, lifted, linear, tuple(sheet.parameters), values, form)


@lru_cache(maxsize=8)
def _slot(form: Hashable) -> list[CvxpyLayer]:
    return []


def _compile(program: Program, more: Sequence[cp.Variable], settings: dict[str, Any]) -> CvxpyLayer:
    settings = {"solver": CheckedClarabel()} | settings
    with torch.inference_mode(False):
        return CvxpyLayer(
            program.problem, [*program.parameters], [program.controls, *more], **settings
        )


def _check_weights(cost: Cost) -> None:
    for term in cost.terms():
        weight = (
            term.weight if isinstance(term, Weighted) and not isinstance(term, Price | Total) else 1
        )
        learned = isinstance(weight, Tensor) and weight.requires_grad and torch.is_grad_enabled()
        if learned and not torch.as_tensor(weight).all():
            raise ValueError(
                f"{term.name}'s weight holds 0 and requires a gradient, which the cone problem "
                "does not have there: keep it positive, or detach it"
            )


def _check_dpp(problem: cp.Problem) -> None:
    if not problem.is_dpp():
        cause = "is not convex by CVXPY's rules"
        if problem.is_dcp():
            cause = "multiplies parameters in a way that DPP does not allow"
        raise ValueError(f"an added term or constraint {cause}: rewrite it")
