"""The paper's Adam and SciPy's L-BFGS-B on a task. A batch is one problem, the sum of its costs."""

import contextlib

import torch
from torch import Tensor

from benchmarks.baselines import lbfgsb, paper_adam
from benchmarks.common import BOUNDS
from benchmarks.speed.tasks import NotApplicableError, Referee, Solve, Task
from convexgraph.reproduce.control import PAPER_ADAM


def prepare(task: Task, adam: bool = False) -> Solve:
    """Adam always starts in the middle of the bounds, and takes all its steps."""
    if task.row.limit:
        raise NotApplicableError("bounds only")
    rollout = task.rollout()

    def solve(referee: Referee) -> tuple[Tensor, None]:
        def cost(scaled: Tensor) -> Tensor:
            controls = BOUNDS[1] * scaled
            costs = task.cost(rollout(controls), controls)
            with referee.paused():
                referee.offer(controls, costs)
                if referee.late if adam else referee.over:
                    raise StopIteration
            return costs.sum() if costs.ndim else costs

        with contextlib.suppress(StopIteration):
            if adam:
                paper_adam(cost, torch.full_like(task.start, 0.5), *PAPER_ADAM["Tracking"])
            else:
                lbfgsb(cost, task.start / BOUNDS[1])
        return referee.controls, None

    return solve
