"""A cheap first guess of the active bounds."""

from typing import Any

import numpy as np

from convexgraph.compiled import inner
from convexgraph.compiled.cholesky import blank, factorise, solve_lower, solve_upper
from convexgraph.compiled.equalities import Quadratic
from convexgraph.compiled.simd import add_multiple, at

_STEPS = 20
_PENALTY = 0.17
_RELAXATION = 1.8


@inner
def guess_bounds(q: Quadratic, signs: Any) -> None:
    """Fill in the signs of the bounds' multipliers, if the problem's rows are left out.

    Douglas-Rachford splitting. One factorisation serves all steps, and the penalty keeps it well
    conditioned even if H is singular.
    """
    size = len(signs)
    u, shadow, inside, free = (
        blank(size, np.int64(0)),
        np.zeros(size),
        np.empty(size),
        np.empty(size),
    )
    for j in range(size):
        add_multiple(at(u[j], j), -1.0, at(q.coupling[j], j), size - j)
        u[j, j] = -(1 + _PENALTY) * q.diagonal[j]
    factorise(u)
    for _ in range(_STEPS):
        for j in range(size):
            inside[j] = min(max(shadow[j], q.lower[j]), q.upper[j])
            free[j] = _PENALTY * q.diagonal[j] * (2 * inside[j] - shadow[j]) - q.gradient[j]
        solve_lower(u, free)
        solve_upper(u, free)
        for j in range(size):
            shadow[j] += _RELAXATION * (free[j] - inside[j])
    for j in range(size):
        signs[j] = 1.0 if shadow[j] > q.upper[j] else -1.0 if shadow[j] < q.lower[j] else 0.0
