"""Derivatives of a function of tensors that it reads by itself, along one random direction."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from convexgraph.problems.errors import SolveError


class Slopes(NamedTuple):
    """One-sided differences."""

    backward: float
    forward: float

    @property
    def central(self) -> float:
        return (self.backward + self.forward) / 2

    @property
    def jump(self) -> float:
        return self.forward - self.backward


class Probe:
    """Moves each entry of `tensors` by a random share of itself, or if it is 0, of the others."""

    def __init__(
        self, tensors: Sequence[Tensor], function: Callable[[], Tensor], generator: torch.Generator
    ) -> None:
        self.tensors, self.function = list({id(t): t for t in tensors}.values()), function
        self.directions = []
        for tensor in self.tensors:
            sizes = tensor.detach().abs().nan_to_num(posinf=0.0)
            sizes = sizes.where(tensor != 0, float(sizes.mean()) or 1.0)
            shares = torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype)
            self.directions.append(shares.to(tensor.device) * sizes)

    def gradients(self) -> tuple[float, dict[int, Tensor]]:
        """The function's value, and its gradient in each tensor, by that tensor's `id`."""
        wanted = [tensor.requires_grad for tensor in self.tensors]
        try:
            with torch.enable_grad():
                leaves = [tensor.requires_grad_() for tensor in self.tensors]
                value = self.function() + 0 * leaves[0].flatten()[:0].sum()
                found = torch.autograd.grad(value, leaves, materialize_grads=True)
        finally:
            for tensor, flag in zip(self.tensors, wanted, strict=True):
                tensor.requires_grad_(flag)
        return value.item(), dict(zip(map(id, leaves), found, strict=True))

    def terms(self, gradients: dict[int, Tensor]) -> Tensor:
        """What each entry adds to the derivative along the direction."""
        pairs = zip(self.tensors, self.directions, strict=True)
        return torch.cat([(gradients[id(t)] * direction).flatten() for t, direction in pairs])

    def slopes(self, value: float, step: float) -> Slopes | None:
        """The differences from the `value` here, or None if one end is refused or not solved."""
        try:
            before, after = self._value_at(-step), self._value_at(step)
        except (SolveError, ValueError):
            return None
        return Slopes((value - before) / step, (after - value) / step)

    def _value_at(self, step: float) -> float:
        # Through `.data`, which leaves the caller's autograd graphs valid.
        origins = [tensor.data.clone() for tensor in self.tensors]
        try:
            for tensor, origin, move in zip(self.tensors, origins, self.directions, strict=True):
                tensor.data.copy_(origin + step * move)
            with torch.no_grad():
                return self.function().item()
        finally:
            for tensor, origin in zip(self.tensors, origins, strict=True):
                tensor.data.copy_(origin)
