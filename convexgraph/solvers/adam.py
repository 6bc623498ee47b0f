"""Gradient-based MPC: projected Adam."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from convexgraph.checks import check_count, check_positive
from convexgraph.nn.pieces import Piece
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.optimality import assess
from convexgraph.problems.point import Point
from convexgraph.solvers.solution import Solution, Status

_LEAST_LR = 1e-4
_PATIENCE = 5
_THRESHOLD = 1e-4
_BETAS = (0.9, 0.999)
_EPSILON = 1e-8


@dataclass(frozen=True)
class Adam:
    """Projected Adam, on controls scaled so that the model's training range has length 1.

    Each row's learning rate halves, down to 1e-4, when its cost has not fallen by 0.01 % for more
    than five steps. The result is the best iterate, and its status is `APPROXIMATE`.
    """

    steps: int = 3000
    lr: float = 0.005

    def __post_init__(self) -> None:
        check_count("steps", self.steps)
        check_positive("lr", self.lr)

    def solve(self, problem: ControlProblem, start: Tensor | None) -> Solution:
        start = problem.centre if start is None else start
        point = Point.at(problem, start)
        best_controls, best_cost, mark = start, point.cost, torch.full_like(point.cost, math.inf)
        lr, stalled = torch.full_like(mark, self.lr), torch.zeros_like(mark)
        mean, square = torch.zeros_like(start), torch.zeros_like(start)
        for step in range(1, self.steps + 1):
            force = problem.state_force(point.states, point.hinges)
            gradient = Piece(problem.units, point.above).pull(force)
            gradient = (gradient + problem.effort.slope(point.controls)) * problem.scale
            mean.lerp_(gradient, 1 - _BETAS[0])
            square.lerp_(gradient.square(), 1 - _BETAS[1])
            spread = (square / (1 - _BETAS[1] ** step)).sqrt() + _EPSILON
            move = lr.unsqueeze(1) * mean / (1 - _BETAS[0] ** step) / spread

            fell = point.cost < mark * (1 - _THRESHOLD)
            mark, stalled = point.cost.where(fell, mark), (stalled + 1) * ~fell
            slow = stalled > _PATIENCE
            lr, stalled = (
                (lr / 2).clamp_min(min(_LEAST_LR, self.lr)).where(slow, lr),
                stalled * ~slow,
            )

            controls = point.controls - move.nan_to_num(0.0) * problem.scale
            point = Point.at(problem, controls.clamp(problem.lower, problem.upper))
            better = point.cost < best_cost
            best_controls = point.controls.where(better.unsqueeze(1), best_controls)
            best_cost = point.cost.where(better, best_cost)

        point = Point.at(problem, best_controls)
        piece = Piece(problem.units, point.above)
        optimality = assess(problem, point, piece, piece.jacobian().abs())
        status = torch.where(
            optimality.residual.isnan(), Status.NUMERICAL_ERROR, Status.APPROXIMATE
        )
        point = replace(point, bounds=optimality.bounds)
        return Solution(point, status, optimality.residual, torch.full_like(status, self.steps))
