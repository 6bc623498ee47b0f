"""A tape under autograd, with just the derivatives that optimality conditions need.

Those are the first derivatives of the readings and the units' inputs, and the first derivatives of
their gradient in the controls. With `create_graph`, only that gradient is made.
"""

from typing import Any

import torch
from torch import Tensor

from convexgraph.nn.tape import Tape
from convexgraph.nn.units import Units


def traced(units: Units, controls: Tensor, sides: Tensor) -> tuple[Tensor, Tensor]:
    """`units.evaluate`, in grad mode."""
    if not units.compiles(controls):
        return units.evaluate(controls, sides)
    tape = Tape(units.rollout)
    if not tape.suits(controls):
        return units.evaluate(controls, sides)
    return _Run.apply(units, tape, tape.data, tape.slopes, controls, sides.double())


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, units: Units, tape: Tape, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        readings, inputs = tape.run(*tensors[2:])
        ctx.units, ctx.tape = units, tape
        ctx.save_for_backward(*tensors, inputs)
        ctx.set_materialize_grads(False)
        return readings, inputs

    @staticmethod
    def backward(ctx: Any, on_readings: Any, on_inputs: Tensor | None) -> tuple[Any, ...]:
        (data, slopes, controls, sides, inputs), units, tape = (
            ctx.saved_tensors,
            ctx.units,
            ctx.tape,
        )
        if on_readings is None:
            on_readings = controls.new_zeros(len(controls), units.steps * units.rollout.n_sensors)
        sides = units.sides(sides, inputs)
        if torch.is_grad_enabled():
            pulled = _Pull.apply(tape, data, slopes, sides, on_readings, on_inputs)
            return None, None, None, None, pulled, None
        on_data, outputs, _, _ = tape.gradient(controls, sides, on_readings, on_inputs)
        on_slopes = None
        if ctx.needs_input_grad[3]:
            # A unit's output is az + (1 - a) φ(z), and the smooth φ is z φ' + 1 / (2 √(z² + 1)).
            rest = inputs * (1 - sides) - units.smooth * (inputs.square() + 1).rsqrt() / 2
            on_slopes = (outputs * rest).view(-1, len(slopes)).sum(0)
        return None, None, on_data, on_slopes, None, None


class _Pull(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: Tape, *tensors: Any) -> Tensor:
        ctx.tape = tape
        ctx.save_for_backward(*tensors[1:])
        return tape.pull(*tensors[2:])[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, direction: Tensor) -> tuple[Tensor | None, ...]:
        (slopes, sides, *seeds), wanted = ctx.saved_tensors, ctx.needs_input_grad
        on_data, outputs, readings, inputs = ctx.tape.gradient(
            direction, sides, *seeds, tangents=True
        )
        on_slopes = on_sides = None
        if wanted[2] or wanted[3]:
            on_gains = (outputs * inputs).view(-1, len(slopes))
            on_slopes = (on_gains * (1 - sides.view_as(on_gains))).sum(0)
            on_sides = (on_gains * (1 - slopes)).view_as(sides)
        return None, on_data, on_slopes, on_sides, readings, inputs if wanted[5] else None
