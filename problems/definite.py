"""Making a Hessian definite without changing it where the active rows and bounds leave room."""

from functools import cached_property

import torch
from torch import Tensor

from convexgraph.problems.batched import diagonal, left_magnitudes, positive
from convexgraph.threads import by_rows

_PENALTIES = (1.0, 1e2, 1e4)


class Scaled:
    """A Hessian and some rows, in coordinates where its diagonal and their lengths are about 1.

    Definiteness is judged in these, so that uneven weights do not count as flatness.

    Args:
        scale: the size of a large change in each variable.

    Attributes:
        stretch: the factors from the variables to these coordinates.
        lengths: the lengths that the rows had in them; 1 for a row of zeros.
    """

    def __init__(self, hessian: Tensor, rows: Tensor, scale: Tensor) -> None:
        spread = left_magnitudes(scale, hessian) * scale
        stiffness = (diagonal(hessian).abs() * scale.square()).maximum(1e-9 * spread)
        self.stretch, self._hessian = positive(stiffness, 1.0).sqrt() / scale, hessian
        rows = rows / self.stretch.unsqueeze(1)
        lengths = torch.linalg.vector_norm(rows, dim=2)
        self.lengths = lengths.where(lengths > 0, 1.0)
        self.rows = rows / self.lengths.unsqueeze(2)

    @cached_property
    def hessian(self) -> Tensor:
        return (self._hessian / self.stretch.unsqueeze(1)).div_(self.stretch.unsqueeze(2))

    def restore(self, hessian: Tensor) -> Tensor:
        """A Hessian in these coordinates, as one in the variables."""
        return (hessian * self.stretch.unsqueeze(1)).mul_(self.stretch.unsqueeze(2))


def is_definite(hessian: Tensor, margin: Tensor | float) -> Tensor:
    """Whether it stays definite with `margin` taken off its diagonal, `(batch,)`."""
    from convexgraph.compiled.cholesky import are_definite

    shifts = hessian.new_zeros(hessian.shape[:2], dtype=torch.float64) - margin
    found, work = shifts.new_empty(len(shifts), dtype=torch.bool), shifts.shape[1] ** 3 // 50
    return by_rows(are_definite, [hessian.double(), shifts], [found], work)[0]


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
