"""Weighted Gram matrices of a sparse matrix, in LAPACK's banded form."""

from typing import Any

from convexgraph.compiled import kernel


@kernel
def add_grams(bands: Any, weights: Any, starts: Any, columns: Any, values: Any) -> None:
    """Add the entry (j + i, j) of B' diag(w) B to `bands[step, j, i]`, for each step's w."""
    for step in range(len(weights)):
        for row in range(weights.shape[1]):
            for p in range(starts[row], starts[row + 1] * (weights[step, row] != 0)):
                band, scaled = bands[step, columns[p]], weights[step, row] * values[p]
                for q in range(p, starts[row + 1]):
                    band[columns[q] - columns[p]] += scaled * values[q]
