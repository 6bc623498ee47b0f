"""MPC on the learned solver: a fixed number of Gauss-Newton steps, each an approximate QP."""

from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

from convexgraph.checks import check_count
from convexgraph.files import WEIGHTS, read_tensors
from convexgraph.problems.batched import diagonal
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.linearisation import Linearisation
from convexgraph.problems.local import LocalProblem, localise
from convexgraph.problems.point import Point
from convexgraph.seeding import seeded
from convexgraph.solvers.solution import Solution, refuse_hard_limits
from convexgraph.solvers.unrolled.program import Program
from convexgraph.solvers.unrolled.solver import QPSolver

_LENGTHS = (1.0, 0.3, 0.1)
# The first step's least curvature, as a share of what would stop it within the controls' range.
_DAMPING = 1e-2


@dataclass(frozen=True)
class Learned:
    """Linearise, solve the local problem with a `QPSolver`, and keep the step if the cost falls.

    Its status is `APPROXIMATE`. It takes every cost, but no hard limit other than the bounds.

    Args:
        steps: how many local problems to solve.
        rounds: how often the solver runs on each.
        solver: by default, `pretrained("qp")`.
    """

    steps: int = 5
    rounds: int = 1
    solver: QPSolver | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_count("steps", self.steps)
        check_count("rounds", self.rounds)

    def solve(self, problem: ControlProblem, start: Tensor | None) -> Solution:
        return Solution.approximate(problem, self.unroll(problem, start), self.steps)

    def unroll(self, problem: ControlProblem, start: Tensor | None) -> Tensor:
        refuse_hard_limits("The learned solver", problem)
        if problem.opaque and torch.is_grad_enabled():
            raise ValueError(
                'gradient="backprop" cannot follow the learned solver through a function of your '
                'own: use polish=True, or solver="adam"'
            )
        problem = problem.densely('solver="learned"')
        solver = self.solver or _shipped(problem.lower.device)
        point = Point.at(problem, problem.centre if start is None else start)
        damping, duals = torch.full_like(point.cost, _DAMPING), None
        for _ in range(self.steps):
            problem.note(point.variables, point.cost)
            scaled, units = _program(_local(problem, point), problem.scale, damping).equilibrated()
            found = solver.improve(
                scaled, self.rounds, None if duals is None else duals / units.duals
            )
            step, duals, here = found.x * units.x, found.duals * units.duals, point.variables
            for length in _LENGTHS:
                moved = (here + length * step).clamp(problem.lower, problem.upper)
                trial = Point.at(problem, problem.controls(moved))
                if length == 1:
                    damping = (damping / 3).where(trial.cost < point.cost, damping * 10)
                point = trial.where(trial.cost < point.cost, point)
        return problem.controls(point.variables)


def _local(problem: ControlProblem, point: Point) -> LocalProblem:
    piece = point.piece(problem)
    force, direct, _ = problem.slopes(point.states, point.variables, point.hinges)
    linearisation = Linearisation.of(problem, point, piece, bent=False)
    gradient, none = problem.pad(piece.pull(force)) + direct, point.inputs[:, :0]
    return localise(problem, point, piece, linearisation, gradient, none.long(), none)[0]


def _program(local: LocalProblem, scale: Tensor, damping: Tensor) -> Program:
    """The bounds become rows, and an absent one has the cap 0."""
    hessian, eye = local.hessian(), torch.diag_embed(torch.ones_like(scale))
    forces = local.gradient.abs() + (local.rows.abs() * local.caps.nan_to_num(0, 0)[..., None]).sum(
        1
    )
    least = damping.unsqueeze(1) * (forces * scale).amax(1, keepdim=True) / scale.square()
    hessian = hessian + torch.diag_embed((least - diagonal(hessian)).relu())
    room = torch.cat([local.upper, -local.lower], dim=1)
    return Program(
        hessian,
        local.gradient,
        torch.cat([local.rows, eye, -eye], dim=1),
        torch.cat([-local.offsets, room.nan_to_num(0, 0)], dim=1),
        torch.cat([local.caps, torch.zeros_like(room).masked_fill(room.isfinite(), torch.inf)], 1),
        torch.cat([local.softness, torch.zeros_like(room)], dim=1),
    )


@cache
def _shipped(device: torch.device) -> QPSolver:
    # Built on the CPU, since arithmetic on the meta device spends a second on imports.
    with torch.inference_mode(False), torch.device("cpu"), seeded(0):
        tensors, header = read_tensors(WEIGHTS / "qp.safetensors", "QPSolver")
        solver = QPSolver(**header["config"])
        solver.load_state_dict(tensors, assign=True)
        return solver.to(device).requires_grad_(False)
