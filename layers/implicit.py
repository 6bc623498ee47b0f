"""Gradients of an optimum, by the implicit function theorem.

With θ for all that needs a gradient, the optimum satisfies g(u, θ) + A'λ = 0 and c(u, θ) = 0, where
c are the active rows. An adjoint (p, y) of that system turns a cotangent of u into the gradient of
-p'g - y'c in θ. The optimal cost needs no adjoint: its gradient is that of the Lagrangian.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convexgraph.layers.adjoints import cone_adjoint, kkt_adjoint
from convexgraph.layers.plan import SolveError, describe_rows
from convexgraph.nn.pieces import Piece
from convexgraph.problems.active import ActiveProblem, active_problem
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.point import Point
from convexgraph.solvers import Solution, Status

Adjoint = Callable[[ActiveProblem, Tensor], tuple[Tensor, Tensor, Tensor]]
ADJOINTS: dict[str, Adjoint] = {"cone": cone_adjoint, "kkt": kkt_adjoint}


def attach_gradients(
    problem: ControlProblem, solution: Solution, gradient: str, names: list[str]
) -> tuple[Tensor, Tensor, Tensor]:
    """The solution's controls, readings and cost, as functions of the problem's tensors.

    All the work is left to the backward pass, so a plan that is never differentiated costs nothing.
    """
    if not torch.is_grad_enabled():
        return _outputs(solution.point)
    tensors: list[Tensor] = []

    def collect(tensor: Tensor, rank: int) -> Tensor:
        tensors.append(tensor)
        return tensor.detach()

    return _Optimum.apply((problem.map(collect), solution, ADJOINTS[gradient], names), *tensors)


def _outputs(point: Point) -> tuple[Tensor, Tensor, Tensor]:
    # The solver works in inference mode, and autograd accepts only copies of its tensors.
    return point.controls.clone(), point.states.clone(), point.cost.clone()


class _Optimum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, setting: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.setting = setting
        # Saved so that autograd notices if one is changed in place before the backward pass.
        ctx.save_for_backward(*tensors)
        return _outputs(setting[1].point)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "MPCLayer has first derivatives only: differentiate it without create_graph=True"
            )
        problem, solution, adjoint, names = ctx.setting
        wanted = torch.cat([part.reshape(len(names), -1) for part in cotangents], 1).ne(0).any(1)
        refused = wanted & (solution.status == Status.APPROXIMATE)
        if refused.any():
            raise SolveError(
                f"a gradient needs a true optimum, but {describe_rows(solution, refused, names)}"
            )
        rows = (wanted & (solution.status == Status.LOCAL_OPTIMUM)).nonzero().squeeze(1)
        needs = ctx.needs_input_grad[1:]
        leaves = [
            t.detach().requires_grad_(need)
            for t, need in zip(ctx.saved_tensors, needs, strict=True)
        ]
        if len(rows) == 0:
            return None, *(torch.zeros_like(t) if t.requires_grad else None for t in leaves)
        with torch.enable_grad():
            supply = iter(leaves)
            live = problem.map(lambda _tensor, _rank: next(supply)).select(rows)
            surrogate = _surrogate(
                live,
                solution.point.select(rows),
                [part[rows] for part in cotangents],
                adjoint,
                [names[row] for row in rows.tolist()],
            )
        wrt = [leaf for leaf in leaves if leaf.requires_grad]
        found = iter(torch.autograd.grad(surrogate, wrt, materialize_grads=True))
        return None, *(next(found) if need else None for need in needs)


def _surrogate(
    problem: ControlProblem,
    point: Point,
    cotangents: list[Tensor],
    adjoint: Adjoint,
    names: list[str],
) -> Tensor:
    """A number whose gradient in the problem's tensors, at fixed controls, is the one sought."""
    on_controls, on_states, on_cost = cotangents
    piece = Piece(problem.units, point.above)
    states, inputs = piece.evaluate(point.controls)
    hinges, weights = problem.hinges(states), problem.hinge_weights
    # A multiplier at its cap is the hinge's weight, and follows it.
    multipliers = weights.where((point.hinges >= weights) & (hinges > 0), point.hinges)
    at_upper = point.bounds > 0
    at_lower = (point.bounds < 0) | ((problem.lower == problem.upper) & ~at_upper)
    # -c for the active bounds. Controls are held fixed, so their part of it has no gradient.
    limits = problem.upper.where(at_upper, problem.lower.where(at_lower, 0.0))
    lagrangian = (
        problem.smooth_cost(states, point.controls)
        + (multipliers * hinges).sum(1)
        + (point.kinks * inputs).sum(1)
        - (point.bounds * limits).sum(1)
    )
    surrogate = (on_cost * lagrangian).sum() + (on_states * states).sum()
    if not (on_controls.any() or on_states.any()):
        return surrogate

    with torch.no_grad():
        cotangent = on_controls + piece.pull(on_states)
        active, lifted = active_problem(problem, point, piece, at_lower | at_upper)
        undefined = active.moves_freely(cotangent)
        if undefined.any():
            raise SolveError(
                f"the optimal controls of {names[int(undefined.nonzero()[0])]} are not unique, so "
                "they have no gradient: add an Effort term, or differentiate plan.cost"
            )
        size = cotangent.abs().amax(1, keepdim=True).clamp_min(1e-300)
        direction, on_rows, on_bounds = (size * part for part in adjoint(active, cotangent / size))
    force = problem.state_force(states, multipliers)
    gradient = piece.pull(force, point.kinks) + problem.effort.slope(point.controls)
    values = torch.cat([hinges, point.across(lifted) * inputs.gather(1, lifted)], dim=1)
    return (
        surrogate
        - (direction * gradient).sum()
        - (on_rows * values.gather(1, active.index)).sum()
        + (on_bounds * limits).sum()
    )
