"""A preconditioner that knows how neighbouring controls of one step resemble each other.

It takes the Jacobian as B, the response within a step, times a decay in time, and keeps the blocks
of the Hessian within each step: B' diag(w) B. With the controls renumbered, those are banded. Where
the band would be far larger than B, only the diagonal is kept.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
import torch
from scipy.sparse.csgraph import reverse_cuthill_mckee
from torch import Tensor

from convexgraph.compiled.products import add_grams
from convexgraph.nn.pieces import Piece
from convexgraph.nn.response import first_response, too_many

# A control whose effect comes late, or goes through other rows, gets this share of its diagonal.
_LEAST_SHARE = 0.25


class Banded:
    """For one batch row. It works on the CPU, wherever the tensors are."""

    def __init__(self, piece: Piece, impulse: Tensor) -> None:
        """`impulse` holds random controls in the first step, and zeros after it."""
        response, self._steps = first_response(piece), piece.units.steps
        pattern = (abs(response).T @ abs(response)).tocsr()
        self._order = reverse_cuthill_mckee(pattern, symmetric_mode=True)
        links = pattern[self._order][:, self._order].tocoo()
        self._width = int(abs(links.row - links.col).max(initial=0)) + 1
        if too_many(self._width * len(self._order), response.nnz):
            response, self._width = 0 * response, 1
        self._response = response[:, self._order].sorted_indices()
        self._response.eliminate_zeros()
        self._last: tuple[Tensor, Any] | None = None
        echoes = piece.push(impulse, inputs=False)[0].view(self._steps, -1).square().sum(1)
        times = torch.arange(self._steps, device=echoes.device)
        self._decay = (echoes / echoes.max()).nan_to_num(0.0)[times - times.unsqueeze(1)].triu()

    def inverse(
        self, weights: Tensor, coupled: Tensor, springs: Tensor
    ) -> Callable[[Tensor], Tensor]:
        """About (J' diag(weights) J + diag(springs))⁻¹, on the controls `(1, steps · m)`.

        Args:
            coupled: an estimate of the diagonal without the springs.
        """
        steps, order, bands = self._steps, self._order, self._grams(weights).copy()
        own = bands[:, :, 0] * (1 + 1e-9)
        bands[:, :, 0] = np.maximum(own, _LEAST_SHARE * self._in(coupled)) + self._in(springs)
        flat = bands.reshape(-1, self._width).T
        factor, _ = scipy.linalg.lapack.dpbtrf(flat, lower=True, overwrite_ab=True)

        def solve(residual: Tensor) -> Tensor:
            found, _ = scipy.linalg.lapack.dpbtrs(factor, self._in(residual).ravel(), lower=True)
            controls = np.empty((steps, len(order)))
            controls[:, order] = found.reshape(steps, -1)
            return torch.from_numpy(controls).view(1, -1).to(residual.device)

        return solve

    def _grams(self, weights: Tensor) -> Any:
        if self._last is None or not self._last[0].equal(weights):
            felt, response = self._decay @ weights.view(self._steps, -1), self._response
            bands = np.zeros((self._steps, len(self._order), self._width))
            add_grams(
                bands, felt.numpy(force=True), response.indptr, response.indices, response.data
            )
            self._last = weights, bands
        return self._last[1]

    def _in(self, controls: Tensor) -> Any:
        return controls.numpy(force=True).reshape(self._steps, -1)[:, self._order]
