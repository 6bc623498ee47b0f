"""The cost's gradient for first-order solvers, in a form that autograd can go back through."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convexgraph.problems.control import ControlProblem
from convexgraph.problems.opaque import gradients, recording
from convexgraph.problems.point import Point


def cost_and_slope(problem: ControlProblem) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """A map from controls to the cost and its gradient. In grad mode, the latter has a graph."""
    if not torch.is_grad_enabled():
        return partial(_native, problem)
    if problem.opaque:
        return partial(_recorded, problem)
    fixed, tensors = problem.map(lambda tensor, _: tensor.detach()), problem.tensors()
    return lambda controls: _Recomputed.apply(fixed, controls, *tensors)


def _native(problem: ControlProblem, controls: Tensor) -> tuple[Tensor, Tensor]:
    point = Point.at(problem, controls)
    force, direct, _ = problem.slopes(point.states, point.variables, point.hinges)
    return point.cost, point.piece(problem).pull(force) + problem.controls(direct)


def _recorded(problem: ControlProblem, controls: Tensor) -> tuple[Tensor, Tensor]:
    controls = controls if controls.requires_grad else controls.detach().requires_grad_()
    cost = Point.at(problem, controls).cost
    return cost.detach(), gradients(cost, controls, keep=True)[0]


class _Recomputed(torch.autograd.Function):
    """Keeps the controls alone, so thousands of iterations do not hold thousands of rollouts."""

    @staticmethod
    def forward(ctx: Any, problem: ControlProblem, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        cost, slope = _native(problem, inputs[0])
        ctx.problem = problem
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(cost)
        return cost, slope

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, _: Tensor, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        wanted = (True, *ctx.needs_input_grad[2:])
        inputs = [
            t.detach().requires_grad_(w) for t, w in zip(ctx.saved_tensors, wanted, strict=True)
        ]
        with recording():
            leaves = iter(inputs[1:])
            slope = _recorded(ctx.problem.map(lambda *_: next(leaves)), inputs[0])[1]
            found = iter(gradients(slope * cotangent, *(t for t in inputs if t.requires_grad)))
        return None, *(next(found) if flag else None for flag in wanted)
