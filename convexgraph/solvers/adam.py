"""Gradient-based MPC: projected Adam."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from convexgraph.checks import check_count, check_positive
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.linearisation import Linearisation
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
    than five steps. The result is the best iterate, and its status is `APPROXIMATE`. It takes
    every cost, but no hard limit other than the bounds.
    """

    steps: int = 3000
    lr: float = 0.005

    def __post_init__(self) -> None:
        check_count("steps", self.steps)
        check_positive("lr", self.lr)

    def solve(self, problem: ControlProblem, start: Tensor | None) -> Solution:
        if limits := dict.fromkeys(b.name for b in problem.hinges.blocks if b.kind == "hard"):
            raise ValueError(
                f"Adam projects onto the bounds alone, and cannot keep {' or '.join(limits)}: "
                'use solver="newton", or cost terms such as Shortfall and Excess'
            )
        scale, lower, upper = map(problem.controls, (problem.scale, problem.lower, problem.upper))
        start = problem.centre if start is None else start
        point = Point.at(problem, start)
        best_controls, best_cost, mark = start, point.cost, torch.full_like(point.cost, math.inf)
        lr, stalled = torch.full_like(mark, self.lr), torch.zeros_like(mark)
        mean, square = torch.zeros_like(start), torch.zeros_like(start)
        for step in range(1, self.steps + 1):
            force, direct, _ = problem.slopes(point.states, point.variables, point.hinges)
            gradient = (point.piece(problem).pull(force) + problem.controls(direct)) * scale
            mean.lerp_(gradient, 1 - _BETAS[0])
            square.lerp_(gradient.square(), 1 - _BETAS[1])
            spread = (square / (1 - _BETAS[1] ** step)).sqrt() + _EPSILON
            move = lr.unsqueeze(1) * mean / (1 - _BETAS[0] ** step) / spread

            fell = point.cost < mark * (1 - _THRESHOLD * mark.sign())
            mark, stalled = point.cost.where(fell, mark), (stalled + 1) * ~fell
            slow = stalled > _PATIENCE
            lr, stalled = (
                (lr / 2).clamp_min(min(_LEAST_LR, self.lr)).where(slow, lr),
                stalled * ~slow,
            )

            controls = problem.controls(point.variables) - move.nan_to_num(0.0) * scale
            controls = controls.clamp(lower, upper)
            point = Point.at(problem, controls)
            better = point.cost < best_cost
            best_controls = controls.where(better.unsqueeze(1), best_controls)
            best_cost = point.cost.where(better, best_cost)

        point = Point.at(problem, best_controls)
        piece = point.piece(problem)
        optimality = assess(problem, point, piece, Linearisation.of(problem, point, piece))
        status = torch.full_like(mark, Status.APPROXIMATE, dtype=torch.long)
        return Solution.at(problem, point, optimality, status, self.steps)
