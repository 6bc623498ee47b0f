"""A check, at the solution, of what users declare about their own terms."""

import torch

from convexgraph.problems.control import ControlProblem
from convexgraph.problems.costs import Cost, Custom
from convexgraph.problems.definite import is_definite
from convexgraph.problems.opaque import dense_hessian, gradients, recording
from convexgraph.problems.point import Point

_ROUNDING = 1e-9


def check_declarations(problem: ControlProblem, cost: Cost, point: Point) -> None:
    """Refuse a `Custom` term that is not convex at `point`, or has another trend than it says."""
    terms = [term for term in cost.terms() if isinstance(term, Custom)]
    count = point.states.shape[1]
    for term, function in zip(terms, problem.smooth.customs, strict=True):
        with recording(torch.cat([point.states, problem.controls(point.variables)], 1)) as (both,):
            value = function(both[:, :count], both[:, count:])
            slopes, hessian = gradients(value, both)[0][:, :count], dense_hessian(value, both)
        wrong = {"rising": -slopes, "falling": slopes, "ignored": slopes.abs(), "mixed": 0 * slopes}
        if (wrong[term.readings] > _ROUNDING * slopes.abs().amax(1, keepdim=True)).any():
            raise ValueError(
                f'{term.name} is declared with readings="{term.readings}", but its slope at the '
                'plan shows otherwise: declare readings="mixed"'
            )
        sizes = hessian.abs().amax((1, 2), keepdim=True)
        if not is_definite((hessian / sizes).nan_to_num(0.0), -_ROUNDING).all():
            raise ValueError(
                f"{term.name} is declared convex, but curves downwards at the plan: "
                "leave out convex=True"
            )
