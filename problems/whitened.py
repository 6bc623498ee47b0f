"""Coordinates in which a quadratic problem has no units and no bad scaling."""

import torch
from torch import Tensor


class Whitening:
    """With H = LL' and v = L'd, the Hessian is the identity. All tensors lead with a batch axis."""

    def __init__(self, hessian: Tensor) -> None:
        self._factor = torch.linalg.cholesky_ex(hessian.mT).L

    def gradient(self, gradient: Tensor) -> Tensor:
        """q with q'v = g'd."""
        return self.covectors(gradient.unsqueeze(1)).squeeze(1)

    def covectors(self, rows: Tensor) -> Tensor:
        """The same for each of several rows, `(batch, count, size)`."""
        return torch.linalg.solve_triangular(self._factor, rows.mT, upper=False).mT

    def rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Those scaled to length 1, and the lengths that they had. A zero row stays zero."""
        whitened = self.covectors(rows)
        lengths = torch.linalg.vector_norm(whitened, dim=2)
        lengths = lengths.where(lengths > 0, 1.0)
        return whitened / lengths.unsqueeze(2), lengths

    def step(self, solution: Tensor) -> Tensor:
        """d from v."""
        step = torch.linalg.solve_triangular(self._factor.mT, solution.unsqueeze(2), upper=True)
        return step.squeeze(2)
