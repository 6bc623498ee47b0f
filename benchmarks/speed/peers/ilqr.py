"""mpc.pytorch: box-constrained iLQR, with a `QuadCost` and analytic Jacobians, as its docs advise.

Its state is the model's, then the readings, so that the cost is quadratic, and for `Slew` the last
controls. It gets one more step than the horizon, since it counts the present as one.
"""

import contextlib
import math
from typing import Any

import torch
from mpc.mpc import MPC, QuadCost
from torch import Tensor, nn

from benchmarks.common import BOUNDS
from benchmarks.speed.formulas import QUADRATIC
from benchmarks.speed.tasks import NotApplicableError, Referee, Solve, Task, tangent
from convexgraph.nn import Rollout

# Its box QP adds 1e-11 to a curvature that is as small as 5e-8 here, so the cost is scaled up.
_SCALE = 1e6


def prepare(task: Task) -> Solve:
    if task.row.limit:
        raise NotApplicableError("bounds only")
    if not {term.name for term in task.row.terms} <= QUADRATIC:
        raise NotApplicableError("smooth costs only")
    task, leaf = task.live()
    start = task.start.reshape(-1, *task.start.shape[-2:])
    (batch, steps, m), slew = start.shape, any(term.name == "Slew" for term in task.row.terms)
    rollout = task.rollout()
    hidden, n = rollout.initial.reshape(batch, -1), rollout.n_sensors
    last = [task.data["last"].reshape(batch, m)] if slew else []
    initial = torch.cat([hidden, hidden.new_zeros(batch, n), *last], dim=1)
    readings = slice(hidden.shape[1], hidden.shape[1] + n)
    cost, dynamics = _quadratic(task, initial.shape[1], readings), _Step(rollout, batch, slew)
    guess = torch.cat([start, 0 * start[:, :1]], dim=1).transpose(0, 1).contiguous()

    def solve(referee: Referee) -> tuple[Tensor, Tensor | None]:
        class Refereed(MPC):
            def solve_lqr_subproblem(self, *arguments: Any, no_op_forward: bool = False) -> Any:
                x, u, *_ = found = super().solve_lqr_subproblem(*arguments, no_op_forward)
                with referee.paused():
                    states, controls = x[1:, :, readings].transpose(0, 1), u[:-1].transpose(0, 1)
                    referee.offer(controls, task.cost(states, controls))
                if referee.late or (referee.over and not task.row.gradient):
                    raise StopIteration
                if referee.over:
                    self.eps = math.inf
                return found

        settings = {"lqr_iter": 200, "verbose": -1, "detach_unconverged": False}
        solver = Refereed(
            initial.shape[1], m, steps + 1, *BOUNDS, u_init=guess, n_batch=batch, **settings
        )
        with contextlib.suppress(StopIteration), torch.set_grad_enabled(task.row.gradient):
            controls = solver(initial, cost, dynamics)[1][:-1].transpose(0, 1)
            return controls, task.pull(controls, leaf) if task.row.gradient else None
        return referee.controls, None

    return solve


def _quadratic(task: Task, states: int, readings: slice) -> QuadCost:
    """½ z'Cz + c'z for z = (state, controls) at each step."""
    steps, m = task.start.shape[-2:]
    reference = task.data["reference"].reshape(-1, steps, readings.stop - readings.start)
    eye = torch.eye(states + m, dtype=torch.float64)
    x, u = eye[readings], eye[states:]
    square = eye.new_zeros(steps + 1, 1, *eye.shape)
    linear = eye.new_zeros(steps + 1, len(reference), len(eye))
    square[-1] += u.T @ u  # the controls of the added step stay at 0
    for name, weight, target in task.row.terms:
        if name == "Tracking":
            square[1:] += 2 * weight * x.T @ x
            linear[1:] -= 2 * weight * reference.transpose(0, 1) @ x
        elif name == "Total":
            linear[1:] += weight * x.sum(0)
        elif name == "Price":
            linear[:-1] += weight * u.sum(0)
        else:
            rows = u - eye[readings.stop : states] if name == "Slew" else u
            square[:-1] += 2 * weight * rows.T @ rows
            linear[:-1] -= 2 * weight * target * rows.sum(0)
    return QuadCost((_SCALE * square).expand(-1, len(reference), -1, -1), _SCALE * linear)


class _Step(nn.Module):
    """One step of a rollout. The first axis holds the batch once, or once for each step."""

    def __init__(self, rollout: Rollout, batch: int, slew: bool) -> None:
        super().__init__()
        self.rollout, self.batch, self.slew = rollout, batch, slew
        self.shape = rollout.initial.shape[-2:]

    def forward(self, state: Tensor, controls: Tensor) -> Tensor:
        drive, cell, decoder = self.rollout.circuits
        hidden = state[:, : self.shape.numel()].reshape(-1, self.batch, *self.shape)
        message = drive.run([controls.reshape(len(hidden), self.batch, -1, 1)])[-1]
        hidden = cell.run([hidden, message])[-1]
        parts = [hidden, decoder.run([hidden])[-1], *([controls] if self.slew else [])]
        return torch.cat([part.reshape(len(state), -1) for part in parts], dim=1)

    def grad_input(self, state: Tensor, controls: Tensor) -> tuple[Tensor, Tensor]:
        """The Jacobians. That in the readings and the last controls is 0, and is not computed."""
        size = self.shape.numel()
        point = torch.cat([state[:, :size], controls], dim=1).detach().unsqueeze(1)
        both, _ = tangent(lambda z: self(z[:, 0, :size], z[:, 0, size:]).unsqueeze(1), point)
        return nn.functional.pad(both[..., :size], (0, state.shape[1] - size)), both[..., size:]
