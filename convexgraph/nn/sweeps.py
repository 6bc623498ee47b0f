"""Dense derivatives of a rollout, from sweeps that carry the tangents of all controls at once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from convexgraph.nn.circuit import PerLayer
from convexgraph.nn.rollout import at
from convexgraph.nn.tangents import Tangents
from convexgraph.nn.units import Units


def jacobian_of(units: Units, gains: Sequence[PerLayer], batch: int, *, steady: bool) -> Tensor:
    """∂readings/∂controls. If the system is `steady`, one impulse response gives all of it."""
    gains = [at(stage, slice(1)) for stage in gains] if steady else gains
    return _Sweep(units, gains, [{}, {}, {}], batch).forward(steady=steady)


def jacobian_and_hessian(
    units: Units, gains: Sequence[PerLayer], weights: Sequence[PerLayer], batch: int
) -> tuple[Tensor, Tensor]:
    """The Jacobian, and Σ weight · ∇z ∇z' over the units' inputs z, with weights by their slots."""
    sweep, states = _Sweep(units, gains, weights, batch), list[Tensor]()
    return sweep.forward(kept=states), sweep.backward(states)


class _Sweep:
    def __init__(
        self, units: Units, gains: Sequence[PerLayer], weights: Sequence[PerLayer], batch: int
    ) -> None:
        rollout, self.steps, self.batch = units.rollout, units.steps, batch
        self.like, self.n, self.m = rollout.initial, rollout.n_sensors, rollout.n_actuators
        self.drive, self.cell, self.decoder = (
            Tangents(circuit, gain, self.like, weight)
            for circuit, gain, weight in zip(rollout.circuits, gains, weights, strict=True)
        )
        self.identity = self.like.new_ones(self.m).diag().view(1, 1, self.m, 1, self.m)
        self.messages = self.drive.push({0: self.identity})

    def forward(self, *, steady: bool = False, kept: list[Tensor] | None = None) -> Tensor:
        """The Jacobian. The state's tangents at each step are appended to `kept`."""
        steps, batch, n, m = self.steps, self.batch, self.n, self.m
        newest = self.cell.push({1: self.messages}).expand(steps, batch, -1, -1, -1)
        jacobian = self.like.new_zeros(batch, steps, n, steps, m)
        state = newest[0]
        for step in range(steps):
            if step:
                state = self.cell.push({0: state}, step)
                state = state if steady else torch.cat([state, newest[step]], dim=-1)
            if kept is not None:
                kept.append(state)
            block = self.decoder.push({0: state}, step).view(batch, n, -1, m)
            if steady:
                jacobian.diagonal(-step, 1, 3).movedim(-1, 2).copy_(block)
            else:
                jacobian[:, step, :, : step + 1] = block
        return jacobian.view(batch, steps * n, steps * m)

    def backward(self, states: list[Tensor]) -> Tensor:
        """The Hessian. It is symmetric, so a step needs only the tangents of controls up to it."""
        steps, batch, m = self.steps, self.batch, self.m
        hessian = self.like.new_empty(batch, steps * m, steps * m)
        messages = self.messages.expand(steps, batch, -1, -1, -1)
        own = self.drive.bend({0: self.identity}, None).get(0)
        later = None
        for step in reversed(range(steps)):
            state, start, stop = states.pop(), step * m, (step + 1) * m
            parts = [self.decoder.bend({0: state}, None, step).get(0), later]
            costate = sum((part for part in parts if part is not None), state.new_zeros(()))
            old, new = costate.expand_as(state).split([start, m], dim=-1)
            sent = messages[step].flatten(1, 2).mT
            block = sent @ self.cell.bend({1: messages[step]}, new, step)[1].flatten(1, 2)
            hessian[:, start:stop, start:stop] = (
                block if own is None else block + own[step, ..., 0, :]
            )
            if step:
                pulled = self.cell.bend({0: states[-1]}, old, step)
                later, block = pulled[0], sent @ pulled[1].flatten(1, 2)
                hessian[:, start:stop, :start], hessian[:, :start, start:stop] = block, block.mT
        return hessian
