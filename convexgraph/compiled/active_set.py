"""The primal-dual active-set method (Hintermüller, Ito and Kunisch, 2002), with hinges."""

from typing import Any

import numpy as np

from convexgraph.compiled import inner
from convexgraph.compiled.equalities import Quadratic, correct, lagrangian_gradient, move_of

_PIVOTS = 20
_SETBACKS = 5
_RIDGE = 1e-14


@inner
def pivot(q: Quadratic, multipliers: Any, step: Any) -> bool:
    """Solve on the active set that `multipliers` suggest, swap all that proves wrong, and repeat.

    It says whether the active set settled, and only then writes the solution to both arrays.
    """
    count, size = len(q.caps), len(step)
    x, springs, sides = np.zeros(count + size), np.zeros(size), np.zeros(size)
    forces, d, free = x[:count], x[count:], np.empty(size, np.bool_)
    capped, active = np.empty(count, np.bool_), np.empty(count, np.bool_)
    reach, ridge = np.empty(count), np.empty(count)
    for i in range(count):
        forces[i], capped[i] = multipliers[i], multipliers[i] >= q.caps[i]
        active[i] = forces[i] > 0 and not capped[i]
        reach[i], ridge[i] = q.caps[i] * q.compliance[i], _RIDGE * q.compliance[i] + q.softness[i]
    for j in range(size):
        sides[j] = -1.0 if q.lower[j] == q.upper[j] else np.sign(multipliers[count + j])
    fewest, setbacks, changes = 1 << 40, 0, 0
    for _ in range(_PIVOTS):
        for j in range(size):
            free[j] = sides[j] == 0
            d[j] = 0.0 if free[j] else q.upper[j] if sides[j] > 0 else q.lower[j]
        for i in range(count):
            forces[i] = q.caps[i] if capped[i] else forces[i] if active[i] else 0.0
        correct(q, free, springs, active, ridge, lagrangian_gradient(q, d, forces), x)

        gradient, changes = lagrangian_gradient(q, d, forces), 0
        for j in range(size):
            if not np.isfinite(d[j]):
                return False
            loose = sides[j] * gradient[j] > 0 and q.lower[j] < q.upper[j]
            if loose or not q.lower[j] <= d[j] <= q.upper[j]:
                sides[j], changes = 0.0 if loose else np.sign(d[j] - q.upper[j]), changes + 1
        for i in range(count):
            if active[i]:
                active[i], capped[i] = 0 <= forces[i] <= q.caps[i], forces[i] > q.caps[i]
                reach[i], changes = np.inf, changes + (not active[i])
            elif q.caps[i] > 0:
                value = move_of(q, i, d) + q.offsets[i]
                if value != 0 and (value > 0) != capped[i]:
                    # A row too weak to hold this back goes straight to its other side, but once.
                    jump = abs(value) > reach[i]
                    capped[i], active[i] = jump and not capped[i], not jump
                    reach[i], changes = np.inf, changes + 1
        fewest, setbacks = min(fewest, changes), setbacks + (changes >= fewest)
        if changes == 0:
            for j in range(size):
                step[j], multipliers[count + j] = d[j], 0.0 if free[j] else -gradient[j]
            for i in range(count):
                multipliers[i] = forces[i]
        if changes == 0 or changes > 4 * fewest + 50 or setbacks > _SETBACKS:
            break
    return changes == 0
