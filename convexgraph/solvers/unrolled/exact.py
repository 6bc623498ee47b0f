"""The exact finish of a quadratic program from a guess, and the gradient of that optimum."""

from typing import Any

import torch
from torch import Tensor

from convexgraph.problems.batched import left_product
from convexgraph.problems.definite import is_definite
from convexgraph.problems.errors import NotUniqueError
from convexgraph.problems.local import LocalProblem
from convexgraph.solvers.qp import solve_local
from convexgraph.solvers.unrolled.program import Iterate, Program

TOLERANCE = 1e-10
_ROUNDING_SHARE = 1e-4
_ROUNDS = 12
# P may be singular, so each round pulls towards the last point by this much.
_PULL = 1e-9
# The caps of the multipliers, over the size of the data. They keep an infeasible program finite.
_FAR = 1e10


def residual(program: Program, point: Iterate) -> Tensor:
    """The largest KKT residual of an equilibrated program, relative to the size of its terms."""
    x, duals, q = point.x.abs(), point.duals, program.q.abs()
    # Terms that cancel count only for their rounding, or a point far enough out would always pass.
    terms = left_product(x, program.P.abs()) + left_product(duals, program.A.abs())
    forces = q + left_product(point.x, program.P).abs() + _ROUNDING_SHARE * terms
    gradient = program.gradient(*point).abs().amax(1) / forces.amax(1).clamp_min(1e-300)
    # At x = 0 and b = 0 a row has no size of its own. A steep cost must not hide a broken one.
    usual, levels = q.amax(1, True), torch.cat([program.b.abs(), 0 * q], dim=1).amax(1, True)
    usual = usual.minimum(levels).where(levels > 0, usual)
    sizes = x.amax(1, keepdim=True) + program.b.abs() + _ROUNDING_SHARE * usual
    excess = program.excess(point.x) / sizes.clamp_min(1e-300)
    excess = excess.abs().where(duals > 0, excess.relu())
    return torch.cat([gradient.unsqueeze(1), excess], dim=1).amax(1)


@torch.no_grad()
def finish(program: Program, guess: Iterate) -> Iterate:
    """Solve an equilibrated float64 program, from the active rows that `guess` suggests."""
    x, duals = (part.nan_to_num(0.0, 0.0, 0.0) for part in guess)
    rows = torch.arange(len(x), device=x.device)
    for _ in range(_ROUNDS):
        part, here = program if len(rows) == len(x) else program.select(rows), x[rows]
        size = torch.cat([part.q.abs(), (-part.b).relu()], dim=1).amax(1, keepdim=True)
        caps, far = (_FAR * size + 1e-100).expand_as(part.b), torch.full_like(here, torch.inf)
        gradient, pull = left_product(here, part.P) + part.q, torch.full_like(here, _PULL)
        parts = (part.A, part.excess(here), caps, 0 * caps, -far, far)
        known = torch.cat([duals[rows], 0 * here], dim=1)
        step, found = solve_local(LocalProblem(part.P, pull, gradient, *parts), known, False)
        x[rows], duals[rows] = here + step, found[:, : caps.shape[1]].relu()
        rows = rows[~(residual(part, Iterate(x[rows], duals[rows])) <= TOLERANCE / 10)]
        if not len(rows):
            break
    return Iterate(x, duals)


def with_gradient(program: Program, optimum: Iterate) -> Iterate:
    """The optimum as a function of the program's tensors, by the implicit function theorem."""
    active = optimum.duals > 0
    conditions = [program.gradient(*optimum), program.excess(optimum.x) * active]
    rows = (program.A * active.unsqueeze(2)).detach()
    both = _Implicit.apply(
        torch.cat(optimum, 1), program.P.detach(), rows, torch.cat(conditions, 1)
    )
    return Iterate(*both.split([optimum.x.shape[1], active.shape[1]], dim=1))


class _Implicit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, optimum: Tensor, hessian: Tensor, rows: Tensor, _: Tensor) -> Tensor:
        ctx.save_for_backward(hessian, rows)
        return optimum.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a polished solve has first derivatives only: drop create_graph=True"
            )
        hessian, rows = ctx.saved_tensors
        if not is_definite(hessian + rows.mT @ rows, 1e-12)[cotangent.any(1)].all():
            raise NotUniqueError(
                "the optimum is not unique, so it has no gradient: make P definite"
            )
        lower = torch.nn.functional.pad(rows, (0, rows.shape[1]))
        system = torch.cat([torch.cat([hessian, rows.mT], dim=2), lower], dim=1)
        inverse = torch.linalg.pinv(system, rtol=1e-13, hermitian=True)
        return None, None, None, -left_product(cotangent, inverse)
