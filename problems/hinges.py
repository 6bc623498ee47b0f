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

from convexgraph.nn.operators import TensorMap


class Block(NamedTuple):
    """The rows of one term or limit.

    Attributes:
        sign: for rows on the readings, c = sign · x - level. It is 0 for rows on the variables.
        convex: whether c is convex in the controls.
    """

    name: str
    kind: Literal["linear", "squared", "hard"]
    rows: int
    sign: int
    convex: bool


@dataclass(frozen=True, eq=False)
class Hinges:
    """All rows, block by block, with those on the readings first.

    Attributes:
        matrix: for the other rows, c = matrix · variables - level. It may have no batch axis.
        level: `(batch, rows)`.
        weight: `(batch, rows)`. For a hard limit it is 1, or 0 where there is no limit.
    """

    blocks: tuple[Block, ...]
    matrix: Tensor
    level: Tensor
    weight: Tensor

    def __len__(self) -> int:
        return self.level.shape[1]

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
        if not self.blocks:
            return self.level
        parts = [states if block.sign > 0 else -states for block in self.blocks if block.sign]
        return torch.cat([*parts, (variables.unsqueeze(1) @ self.matrix.mT)[:, 0]], 1) - self.level

    def sizes(self, states: Tensor, variables: Tensor) -> Tensor:
        """The size of the terms of c without its level, from sizes of readings and variables."""
        parts = [states.expand(-1, block.rows) for block in self.blocks if block.sign]
        return torch.cat([*parts, (variables.unsqueeze(1) @ self._magnitudes.mT)[:, 0]], 1)

    def cost(self, values: Tensor) -> Tensor:
        over = values.relu()
        return (self.prices * over * over.where(self.squared, 1.0)).sum(1)

    def slopes(self, values: Tensor) -> Tensor:
        """The gradient of `cost`: the multipliers where no row is on its corner."""
        return self.prices * (2 * values.relu()).where(self.squared, values > 0)

    def pull(self, multipliers: Tensor) -> tuple[Tensor | float, Tensor, Tensor]:
        """The gradients of λ'c in readings and variables, and the size of the latter's terms."""
        on_states = sum(block.sign * part for block, part in self.split(multipliers) if block.sign)
        rest = multipliers[:, None, len(self) - self.matrix.shape[-2] :]
        return on_states, (rest @ self.matrix)[:, 0], (rest @ self._magnitudes)[:, 0]

    def write_rows(self, jacobian: Tensor, out: Tensor) -> None:
        """Write ∂c/∂variables into `out`, given ∂readings/∂variables."""
        for index, block in enumerate(block for block in self.blocks if block.sign):
            out[:, index * block.rows : (index + 1) * block.rows].copy_(jacobian).mul_(block.sign)
        out[:, len(self) - self.matrix.shape[-2] :] = self.matrix

    def map(self, function: TensorMap) -> "Hinges":
        level, weight = function(self.level, 1), function(self.weight, 1)
        return replace(self, matrix=function(self.matrix, 2), level=level, weight=weight)

    @cached_property
    def _magnitudes(self) -> Tensor:
        return self.matrix.abs()
