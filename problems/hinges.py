"""The one-sided parts of a control problem: hinges of the cost, and hard limits.

Each is a row with a value c that is affine in the readings or in the variables. A row costs
weight · max(c, 0), or that with the maximum squared, or as a hard limit, requires c ≤ 0. In all
three cases its multiplier λ lies in [0, cap], and where it is strictly inside, c = softness · λ.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from convexgraph.nn.operators import TensorMap
from convexgraph.problems.batched import delayed


class Block(NamedTuple):
    """The rows of one term or limit.

    Attributes:
        on: what the rows weigh: c = sign · that - level. A `Peak` also takes off its variable.
        convex: whether c is convex in the controls.
    """

    name: str
    kind: Literal["linear", "squared", "hard"]
    on: Literal["readings", "changes", "totals"]
    rows: int
    sign: int
    convex: bool


@dataclass(frozen=True, eq=False)
class Hinges:
    """All rows, block by block, in the order of the choices of `Block.on`. Peaks come last.

    Attributes:
        shares: each control's weight in each kind of total, `(batch, totals, steps · m)`.
        actuators: m.
        level: `(batch, rows)`.
        weight: `(batch, rows)`. For a hard limit it is 1, or 0 where there is no limit.
    """

    blocks: tuple[Block, ...]
    shares: Tensor
    actuators: int
    level: Tensor
    weight: Tensor

    def __len__(self) -> int:
        return self.level.shape[1]

    @cached_property
    def on_readings(self) -> int:
        """The number of rows on the readings."""
        return sum(block.rows for block in self._blocks("readings"))

    @cached_property
    def limited(self) -> bool:
        return any(block.kind == "hard" for block in self.blocks)

    @cached_property
    def hard(self) -> Tensor:
        return self.mask([block.kind == "hard" for block in self.blocks])

    @cached_property
    def squared(self) -> Tensor:
        return self.mask([block.kind == "squared" for block in self.blocks])

    @cached_property
    def prices(self) -> Tensor:
        """The weights of the rows that are part of the cost."""
        return self.weight * ~self.hard

    @cached_property
    def caps(self) -> Tensor:
        return self.weight.masked_fill((self.hard | self.squared) & (self.weight > 0), torch.inf)

    @cached_property
    def softness(self) -> Tensor:
        return (0.5 / self.weight).where(self.squared & (self.weight > 0), 0.0)

    def mask(self, flags: list[bool]) -> Tensor:
        """One flag for each block, as one for each row."""
        like = self.level.new_empty(0, dtype=torch.bool)
        parts = zip(self.blocks, flags, strict=True)
        return torch.cat([like, *(like.new_full((block.rows,), flag) for block, flag in parts)])

    def split(self, tensor: Tensor) -> list[tuple[Block, Tensor]]:
        """Each block with its part of `tensor`, `(batch, rows, ...)`."""
        parts = tensor.split_with_sizes([block.rows for block in self.blocks], dim=1)
        return list(zip(self.blocks, parts, strict=True))

    def values(self, states: Tensor, variables: Tensor) -> Tensor:
        """c, `(batch, rows)`."""
        return self.moves(states, variables) - self.level if self.blocks else self.level

    def moves(self, states: Tensor, variables: Tensor) -> Tensor:
        """c without its level."""
        parts = [states if block.sign > 0 else -states for block in self._blocks("readings")]
        return torch.cat([*parts, self.on_variables(variables)], dim=1)

    def sizes(self, states: Tensor, variables: Tensor) -> Tensor:
        """The size of the terms of c without its level, from sizes of readings and variables."""
        return torch.cat([states.expand(-1, self.on_readings), self.on_variables(variables, 1)], 1)

    def on_variables(self, variables: Tensor, power: int = 0) -> Tensor:
        """The moves of the rows that are not on the readings, for variables `(..., batch, size)`.

        Args:
            power: if 1 or 2, take that power of each coefficient's absolute value.
        """
        if len(self) == self.on_readings:
            return variables[..., :0]
        controls, levels = variables.tensor_split([self.shares.shape[2]], dim=-1)
        change = controls.add(delayed(controls, self.actuators), alpha=1 if power else -1)
        parts = [change if power else block.sign * change for block in self._blocks("changes")]
        if count := self.shares.shape[1]:
            totals = self.totals(controls, power)
            levels = functional.pad(levels, (count - levels.shape[-1], 0)).unsqueeze(-1)
            parts.append(totals.add(levels, alpha=1 if power else -1).flatten(-2))
        return torch.cat(parts, dim=-1)

    def totals(self, controls: Tensor, power: int = 0) -> Tensor:
        """Each total in each step, `(..., batch, totals, steps)`."""
        terms = self.shares ** (power or 1) * controls.unsqueeze(-2)
        return terms.unflatten(-1, (-1, self.actuators)).sum(-1)

    def cost(self, values: Tensor) -> Tensor:
        over = values.relu()
        return (self.prices * over * over.where(self.squared, 1.0)).sum(1)

    def slopes(self, values: Tensor) -> Tensor:
        """The gradient of `cost`: the multipliers where no row is on its corner."""
        return self.prices * (2 * values.relu()).where(self.squared, values > 0)

    def pull(self, multipliers: Tensor, power: int = 0) -> tuple[Tensor | float, Tensor | float]:
        """The gradients of λ'c in the readings and the variables. See `on_variables`."""
        sums: dict[str, Tensor] = {}
        for block, part in self.split(multipliers):
            if block.on != "totals":
                part = part if power or block.sign > 0 else -part
                sums[block.on] = sums[block.on] + part if block.on in sums else part
        on_states, sign = sums.get("readings", 0.0), 1 if power else -1
        if len(self) == self.on_readings:
            return on_states, 0.0
        (batch, count, size), m = self.shares.shape, self.actuators
        forces = multipliers[:, len(self) - count * size // m :].view(batch, count, size // m)
        direct = (self.shares ** (power or 1) * forces.repeat_interleave(m, dim=2)).sum(1)
        if "changes" in sums:
            direct = direct + sums["changes"] + sign * delayed(sums["changes"], -m)
        return on_states, torch.cat([direct, sign * forces[:, count - self._peaks :].sum(2)], dim=1)

    @cached_property
    def matrix(self) -> Tensor:
        """`on_variables` as a dense matrix, `(batch, rows, size)`."""
        identity = self.level.new_ones(self.shares.shape[2] + self._peaks).diag().unsqueeze(1)
        return self.on_variables(identity.expand(-1, len(self.level), -1)).permute(1, 2, 0)

    def write_rows(self, jacobian: Tensor, out: Tensor) -> None:
        """Write ∂c/∂variables into `out`, given ∂readings/∂variables."""
        for index, block in enumerate(self._blocks("readings")):
            out[:, index * block.rows : (index + 1) * block.rows].copy_(jacobian).mul_(block.sign)
        if len(self) > self.on_readings:
            out[:, self.on_readings :] = self.matrix

    def map(self, function: TensorMap) -> "Hinges":
        level, weight = function(self.level, 1), function(self.weight, 1)
        return replace(self, shares=function(self.shares, 2), level=level, weight=weight)

    @property
    def _peaks(self) -> int:
        return sum(block.kind != "hard" for block in self._blocks("totals"))

    def _blocks(self, on: str) -> list[Block]:
        return [block for block in self.blocks if block.on == on]
