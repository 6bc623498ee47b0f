"""Gradient-based MPC: projected Adam."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from convexgraph.checks import check_count, check_positive
from convexgraph.problems.control import ControlProblem
from convexgraph.solvers.slopes import cost_and_slope
from convexgraph.solvers.solution import Solution, refuse_hard_limits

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
        return Solution.approximate(problem, self.unroll(problem, start), self.steps)

    def unroll(self, problem: ControlProblem, start: Tensor | None) -> Tensor:
        refuse_hard_limits("Adam", problem)
        scale, lower, upper = map(problem.controls, (problem.scale, problem.lower, problem.upper))
        controls = problem.centre if start is None else start
        measure = cost_and_slope(problem)
        cost, slope = measure(controls)
        best_controls, best_cost, mark = controls, cost, torch.full_like(cost, math.inf)
        lr, stalled = torch.full_like(mark, self.lr), torch.zeros_like(mark)
        mean = square = torch.zeros_like(controls)
        for step in range(1, self.steps + 1):
            problem.note(controls, cost)
            gradient = slope * scale
            mean = mean.lerp(gradient, 1 - _BETAS[0])
            square = square.lerp(gradient.square(), 1 - _BETAS[1])
            # The root has no derivative at 0.
            spread = (square / (1 - _BETAS[1] ** step)).clamp_min(1e-300).sqrt() + _EPSILON
            move = lr.unsqueeze(1) * mean / (1 - _BETAS[0] ** step) / spread

            fell = cost < mark * (1 - _THRESHOLD * mark.sign())
            mark, stalled = cost.where(fell, mark), (stalled + 1) * ~fell
            slow = stalled > _PATIENCE
            lr = (lr / 2).clamp_min(min(_LEAST_LR, self.lr)).where(slow, lr)
            stalled = stalled * ~slow

            controls = (controls - move.nan_to_num(0.0) * scale).clamp(lower, upper)
            cost, slope = measure(controls)
            better = cost < best_cost
            best_controls = controls.where(better.unsqueeze(1), best_controls)
            best_cost = cost.where(better, best_cost)
        return best_controls
