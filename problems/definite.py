"""Making a Hessian definite without changing it where the active rows and bounds leave room."""

from dataclasses import dataclass

import torch
from torch import Tensor

from convexgraph.problems.batched import diagonal, positive, right_product

_PENALTIES = (1.0, 1e2, 1e4)


@dataclass(frozen=True, eq=False)
class Scaled:
    """A Hessian and some rows, in coordinates where its diagonal and their lengths are about 1.

    Definiteness is judged in these, so that uneven weights do not count as flatness.

    Attributes:
        stretch: the factors from the variables to these coordinates.
        lengths: the lengths that the rows had in them; 1 for a row of zeros.
    """

    hessian: Tensor
    rows: Tensor
    stretch: Tensor
    lengths: Tensor

    @classmethod
    def of(cls, hessian: Tensor, rows: Tensor, scale: Tensor) -> "Scaled":
        """`scale` is the size of a large change in each variable."""
        spread = right_product(hessian.abs(), scale) * scale
        stiffness = (diagonal(hessian).abs() * scale.square()).maximum(1e-9 * spread)
        stretch = positive(stiffness, 1.0).sqrt() / scale
        root = stretch.unsqueeze(1)
        lengths = torch.linalg.vector_norm(rows / root, dim=2)
        lengths = lengths.where(lengths > 0, 1.0)
        return cls(hessian / (root * root.mT), rows / root / lengths.unsqueeze(2), stretch, lengths)

    def restore(self, hessian: Tensor) -> Tensor:
        """A Hessian in these coordinates, as one in the variables."""
        return hessian * (self.stretch.unsqueeze(1) * self.stretch.unsqueeze(2))


def is_definite(hessian: Tensor, margin: float) -> Tensor:
    """Whether all eigenvalues are above `margin`, `(batch,)`."""
    shifted = hessian.clone()
    diagonal(shifted).sub_(margin)
    return torch.linalg.cholesky_ex(shifted.mT).info == 0


def least_penalty(
    hessian: Tensor, penalty: Tensor, margin: float, tried: tuple[float, ...] = _PENALTIES
) -> tuple[Tensor, Tensor]:
    """The first weight of `penalty` that makes `hessian` definite, and whether there is one.

    Where there is none, the weight is the first that was tried.
    """
    weight = hessian.new_full(hessian.shape[:1], tried[0])
    found = torch.zeros_like(weight, dtype=torch.bool)
    for candidate in tried:
        works = is_definite(hessian.add(penalty, alpha=candidate), margin) & ~found
        weight, found = weight.masked_fill(works, candidate), found | works
        if found.all():
            break
    return weight, found
