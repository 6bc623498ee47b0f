"""A cheap guess of the active rows and bounds, by Douglas-Rachford splitting.

One factorisation serves all steps. The penalties keep it well conditioned even if H is singular.
Each value t = (Ad + c, d) has a shadow: t plus its multiplier over its penalty.
"""

from typing import Any

import numpy as np

from convexgraph.compiled import inner
from convexgraph.compiled.cholesky import blank, factorise, solve_lower, solve_upper
from convexgraph.compiled.equalities import Quadratic, add_row, move_of, subtract_gram
from convexgraph.compiled.simd import add_multiple, at

# In units of each value's stiffness. The bounds' is larger if there are many rows.
_ROW_PENALTY, _BOUND_PENALTY, _CROWDED_PENALTY = 8.0, 0.17, 0.45
_RELAXATION = 1.75


@inner
def begin_splitting(q: Quadratic, multipliers: Any, crowded: bool) -> tuple[Any, Any, Any]:
    """The factor, the penalties and the shadows, from the step 0 with these multipliers."""
    count, size = len(q.caps), len(q.gradient)
    u, penalty, shadow = blank(size, np.int64(0)), np.empty(count + size), np.empty(count + size)
    for i in range(count):
        penalty[i] = _ROW_PENALTY / q.compliance[i] * (q.caps[i] > 0)
        pushed = multipliers[i] * (1 / penalty[i] + q.softness[i]) if multipliers[i] > 0 else 0.0
        shadow[i] = pushed if 0 < multipliers[i] < q.caps[i] else pushed + min(q.offsets[i], 0.0)
    for j in range(size):
        penalty[count + j] = (_CROWDED_PENALTY if crowded else _BOUND_PENALTY) * q.diagonal[j]
        shadow[count + j] = multipliers[count + j] / penalty[count + j]
        add_multiple(at(u[j], j), -1.0, at(q.coupling[j], j), size - j)
        u[j, j] = -q.diagonal[j] - penalty[count + j]
    subtract_gram(u, q, penalty)
    factorise(u)
    return u, penalty, shadow


@inner
def split(q: Quadratic, state: Any, steps: int, multipliers: Any, step: Any) -> None:
    """Move the shadows on, and write the multipliers and the step that they stand for."""
    (u, penalty, shadow), count = state, len(q.caps)
    inside, free = np.empty(count), np.empty(len(step))
    for done in range(steps + 1):
        for j in range(len(step)):
            step[j] = min(max(shadow[count + j], q.lower[j]), q.upper[j])
            multipliers[count + j] = penalty[count + j] * (shadow[count + j] - step[j])
            free[j] = penalty[count + j] * step[j] - multipliers[count + j] - q.gradient[j]
        for i in range(count):
            multipliers[i] = min(max(shadow[i], 0.0) / (1 / penalty[i] + q.softness[i]), q.caps[i])
            if penalty[i] > 0:
                inside[i] = shadow[i] - multipliers[i] / penalty[i]
                add_row(q, i, penalty[i] * (inside[i] - q.offsets[i]) - multipliers[i], free)
        if done == steps:
            return
        solve_lower(u, free)
        solve_upper(u, free)
        for j in range(len(step)):
            shadow[count + j] += _RELAXATION * (free[j] - step[j])
        for i in range(count):
            if penalty[i] > 0:
                shadow[i] += _RELAXATION * (move_of(q, i, free) + q.offsets[i] - inside[i])
