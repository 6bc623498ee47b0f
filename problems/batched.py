"""Small tools for tensors that lead with one batch axis."""

from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from convexgraph.threads import by_rows


@dataclass(frozen=True, eq=False)
class Rows:
    """A record whose fields are such tensors, other such records, or None."""

    def select(self, rows: Tensor) -> Self:
        """The record of the rows where the mask `rows` is true, or of the indices `rows`."""
        if rows.dtype == torch.bool and rows.all():
            return self

        def pick(part: Any) -> Any:
            return part.select(rows) if isinstance(part, Rows) else part[rows]

        parts = (getattr(self, field.name) for field in fields(self))
        return type(self)(*(None if part is None else pick(part) for part in parts))

    def overwritten(self, rows: Tensor, other: Self) -> Self:
        """This record, with the rows of `other` at the indices `rows`."""

        def put(part: Any, new: Any) -> Any:
            if isinstance(part, Rows):
                return part.overwritten(rows, new)
            return part.index_copy(0, rows, new)

        names = [field.name for field in fields(self)]
        return type(self)(*(put(getattr(self, name), getattr(other, name)) for name in names))

    def where(self, kept: Tensor, other: Self) -> Self:
        """This record in the rows where the mask `kept` is true, and `other` in the rest."""
        if kept.all() or not kept.any():
            return self if kept.all() else other
        return self.overwritten((~kept).nonzero().squeeze(1), other.select(~kept))

    @classmethod
    def concatenate(cls, records: list[Self]) -> Self:
        """The rows of all `records`, one record after another."""
        if len(records) == 1:
            return records[0]
        columns = ([getattr(record, field.name) for record in records] for field in fields(cls))
        return cls(
            *(c[0].concatenate(c) if isinstance(c[0], Rows) else torch.cat(c) for c in columns)
        )


def left_product(vectors: Tensor, matrices: Tensor) -> Tensor:
    """v'M for each row of the batch."""
    return torch.bmm(vectors.unsqueeze(1), matrices).squeeze(1)


def right_product(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Mv for each row of the batch."""
    return left_product(vectors, matrices.mT)


def left_magnitudes(vectors: Tensor, matrices: Tensor) -> Tensor:
    """v'|M| for each row of the batch."""
    if torch.is_grad_enabled() or not matrices.is_cpu:
        return left_product(vectors, matrices.abs())
    from convexgraph.compiled.products import add_magnitudes

    found, work = matrices.new_zeros(len(matrices), matrices.shape[2]), matrices.shape[1:].numel()
    return by_rows(add_magnitudes, [vectors, matrices], [found], work // 2)[0]


def leading(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's true indices, padded with false ones to one length, and which are not padding."""
    count = int(mask.count_nonzero(1).max()) if mask.any() else 0
    index = mask[:, : count and None].argsort(dim=1, descending=True, stable=True)[:, :count]
    return index, mask.gather(1, index)


def take_rows(matrices: Tensor, index: Tensor) -> Tensor:
    """The rows `index`, `(batch, count)`, of each matrix."""
    batch, rows, columns = matrices.shape
    offsets = torch.arange(batch, device=index.device).unsqueeze(1) * rows
    taken = matrices.flatten(0, 1).index_select(0, (index + offsets).flatten())
    return taken.view(batch, index.shape[1], columns)


def take_columns(matrices: Tensor, index: Tensor) -> Tensor:
    """The columns `index`, `(batch, count)`, of each matrix."""
    return matrices.gather(2, index.unsqueeze(1).expand(-1, matrices.shape[1], -1))


def delayed(series: Tensor, entries: int) -> Tensor:
    """The last axis moved this many entries on, or if that is negative, back, with zeros behind."""
    return functional.pad(series, (entries, -entries))


def positive(values: Tensor, otherwise: float) -> Tensor:
    """Replace each zero by its row's largest value or, in a row of zeros, by `otherwise`."""
    largest = values.amax(1, keepdim=True)
    return values.where(values > 0, largest.where(largest > 0, otherwise))


def diagonal(matrices: Tensor) -> Tensor:
    """A view of each matrix's diagonal."""
    return matrices.diagonal(dim1=1, dim2=2)
