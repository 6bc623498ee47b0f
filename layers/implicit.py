"""Gradients of an optimum, by the implicit function theorem.

With θ for all that needs a gradient, the optimum satisfies g(u, θ) = 0, where g is the Lagrangian's
gradient, and c(u, θ) = 0 on the active rows. An adjoint (p, y) of that system turns a cotangent of
u into the cotangents -p of g and -y of c, and autograd carries those on to θ. The optimal cost
needs no adjoint: its gradient is that of the Lagrangian.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from convexgraph.layers.adjoints import cone_adjoint, kkt_adjoint
from convexgraph.layers.conditions import conditions
from convexgraph.layers.plan import describe_rows
from convexgraph.problems.active import ActiveProblem, active_problem, held_units
from convexgraph.problems.basis import on_basis
from convexgraph.problems.batched import left_product
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.errors import NotUniqueError, SolveError
from convexgraph.problems.large_active import solve_adjoint
from convexgraph.problems.point import Point
from convexgraph.solvers import Solution, Status

Adjoint = Callable[[ActiveProblem, Tensor], tuple[Tensor, Tensor, Tensor]]
ADJOINTS: dict[str, Adjoint] = {"cone": cone_adjoint, "kkt": kkt_adjoint}


def attach_gradients(
    problem: ControlProblem, solution: Solution, gradient: str, names: list[str]
) -> tuple[Tensor, Tensor, Tensor]:
    """The solution's controls, readings and cost, as functions of the problem's tensors."""
    if not torch.is_grad_enabled():
        return _outputs(problem, solution.point)
    tensors = problem.tensors()
    live = any(tensor.requires_grad for tensor in tensors)
    if not (live or problem.opaque):
        return _outputs(problem, solution.point)
    problem = problem.copy()
    if not (live or _reads_live_tensors(problem, solution)):
        return _outputs(problem, solution.point)
    rows = solution.ok.nonzero().squeeze(1)
    solved = problem if len(rows) == len(problem) else problem.select(rows)
    point = solution.point.select(rows)
    # A user's function may read variables that have changed by the time of the backward pass.
    with torch.no_grad():
        active = active_problem(solved, point) if problem.opaque and len(rows) else None
    fixed = solved.map(lambda tensor, _: tensor.detach())
    setting = _Setting(fixed, solution, rows, active, gradient, names)
    # Saved so that autograd notices if one is changed in place before the backward pass.
    watched = [tensor.detach() for tensor in tensors if not tensor.is_inference()]
    return _Optimum.apply(setting, watched, *conditions(solved, point))


def _reads_live_tensors(problem: ControlProblem, solution: Solution) -> bool:
    controls = problem.controls(solution.point.variables).clone()
    states, _ = problem.dynamics.evaluate(controls)
    return states.requires_grad or problem.smooth.value(states, controls).requires_grad


def _outputs(problem: ControlProblem, point: Point) -> tuple[Tensor, Tensor, Tensor]:
    # The solver works in inference mode, and autograd accepts only copies of its tensors.
    return problem.controls(point.variables).clone(), point.states.clone(), point.cost.clone()


@dataclass(frozen=True)
class _Setting:
    """`problem` and `active` hold the solved `rows` alone; `solution` and `names` hold all."""

    problem: ControlProblem
    solution: Solution
    rows: Tensor
    active: ActiveProblem | None
    gradient: str
    names: list[str]


class _Optimum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, setting: _Setting, watched: list[Tensor], *live: Tensor) -> Any:
        ctx.setting = setting
        ctx.save_for_backward(*watched)
        return _outputs(setting.problem, setting.solution.point)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "the layer has first derivatives only: differentiate it without create_graph=True"
            )
        setting, _ = ctx.setting, ctx.saved_tensors
        solution, names = setting.solution, setting.names
        wanted = cotangents[0].any(1) | cotangents[1].any(1) | (cotangents[2] != 0)
        refused = wanted & (solution.status == Status.APPROXIMATE)
        if refused.any():
            raise SolveError(
                f"a gradient needs a true optimum, but {describe_rows(solution, refused, names)}"
            )
        on_controls, on_states, on_cost = (part[setting.rows] for part in cotangents)
        if not (on_controls.any() or on_states.any()):
            return None, None, on_states, on_cost, None, None, None
        point = solution.point.select(setting.rows)
        adjoint = _dense_adjoint if setting.problem.dense else _large_adjoint
        direction, on_rows, on_bounds = adjoint(setting, point, on_controls, on_states)
        return None, None, on_states, on_cost, -direction, -on_rows, on_bounds


def _dense_adjoint(
    setting: _Setting, point: Point, on_controls: Tensor, on_states: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    problem = setting.problem
    active = on_basis(problem, point, setting.active or active_problem(problem, point))
    cotangent = problem.pad(on_controls) + left_product(on_states, active.jacobian)
    _refuse_free(setting, active.moves_freely(cotangent))
    size = cotangent.abs().amax(1, keepdim=True).clamp_min(1e-300)
    direction, on_active, on_bounds = (
        size * p for p in ADJOINTS[setting.gradient](active, cotangent / size)
    )
    on_rows = cotangent.new_zeros(len(size), len(problem.hinges) + held_units(point)[0].shape[1])
    return direction, on_rows.scatter_(1, active.index, on_active), on_bounds


def _large_adjoint(
    setting: _Setting, point: Point, on_controls: Tensor, on_states: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    problem = setting.problem
    cotangent = problem.pad(on_controls + point.piece(problem).pull(on_states))
    size = cotangent.abs().max().clamp_min(1e-300)
    direction, on_rows, on_bounds, end = solve_adjoint(problem, point, cotangent / size)
    _refuse_free(setting, point.cost.new_tensor([end in ("flat", "curved")]).bool())
    if end != "solved":
        raise SolveError(
            f"the adjoint of {setting.names[0]} is too ill-conditioned for conjugate gradients: "
            "give Effort more weight, or differentiate plan.cost"
        )
    return size * direction, size * on_rows, size * on_bounds


def _refuse_free(setting: _Setting, undefined: Tensor) -> None:
    if undefined.any():
        raise NotUniqueError(
            f"the optimal controls of {setting.names[int(setting.rows[undefined][0])]} are not "
            "unique, so they have no gradient: add an Effort term, or differentiate plan.cost"
        )
