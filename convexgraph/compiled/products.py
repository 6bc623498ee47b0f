"""Products that would need large temporary arrays in torch or SciPy."""

from typing import Any

from convexgraph.compiled import kernel
from convexgraph.compiled.simd import at


@kernel
def add_grams(bands: Any, weights: Any, starts: Any, columns: Any, values: Any) -> None:
    """Add the entry (j + i, j) of B' diag(w) B to `bands[step, j, i]`, for each step's w."""
    for step in range(len(weights)):
        for row in range(weights.shape[1]):
            for p in range(starts[row], starts[row + 1] * (weights[step, row] != 0)):
                band, scaled = bands[step, columns[p]], weights[step, row] * values[p]
                for q in range(p, starts[row + 1]):
                    band[columns[q] - columns[p]] += scaled * values[q]


@kernel
def add_magnitudes(vectors: Any, matrices: Any, found: Any) -> None:
    """found += v'|M| for each row of the batch."""
    for b in range(len(matrices)):
        for i in range(matrices.shape[1]):
            row, total, factor = at(matrices[b, i], 0), at(found[b], 0), vectors[b, i]
            for j in range(matrices.shape[2]):
                total[j] += factor * abs(row[j])
