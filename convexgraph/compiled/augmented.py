"""An augmented Lagrangian method, with semismooth Newton steps and an exact line search.

Rows and bounds are treated alike, as values t = (Ad + c, d). With penalty ρ and multiplier λ, each
is active between two corners if it is a hinge, and outside them if it is a bound.
"""

from typing import Any

import numpy as np

from convexgraph.compiled import inner, kernel
from convexgraph.compiled.equalities import (
    Quadratic,
    add_bend,
    correct,
    lagrangian_gradient,
    move_of,
)

_NEWTON_STEPS = 90
_PENALTY_GROWTH, _LAST_PENALTY = 10.0, 1e10
_TOLERANCE = 1e-13


@inner
def augmented_lagrangian(q: Quadratic, multipliers: Any, step: Any, level: float) -> bool:
    """Improve both arrays, and say whether they settled. `level` is the first penalty."""
    count, total = len(q.caps), len(multipliers)
    values, change, root = np.empty(total), np.empty(total), np.empty(total)
    penalty, gaps, active = np.empty(total), np.empty((2, total)), np.empty(total, np.bool_)
    for i in range(total):
        values[i] = q.offsets[i] + move_of(q, i, step) if i < count else step[i - count]
        # In these units every value costs about the same to move, so one penalty suits all.
        root[i] = np.sqrt(1 / q.compliance[i] if i < count else q.diagonal[i - count])
    before, finished = np.inf, False
    for _ in range(_NEWTON_STEPS):
        for i in range(total):
            give = 1 / (level * root[i] * root[i])
            penalty[i] = 1 / (give + q.softness[i]) if i < count else 1 / give
            first = 0.0 if i < count else q.upper[i - count]
            second = q.caps[i] / penalty[i] if i < count else q.lower[i - count]
            shifted = values[i] + multipliers[i] * give
            gaps[0, i], gaps[1, i] = first - shifted, second - shifted
            past, short = gaps[0, i] < 0, not gaps[1, i] < 0
            active[i] = (past and short) if i < count else (past or short)
        target, found = _newton(q, multipliers, penalty, active, gaps)
        move, bent, curvature, longest, largest = change[count:], np.zeros(len(step)), 0.0, 0.0, 0.0
        for j in range(len(step)):
            move[j] = target[j] - values[count + j]
            longest, largest = max(longest, abs(move[j])), max(largest, abs(target[j]))
        add_bend(q, move, bent)
        for i in range(total):
            if i < count:
                change[i] = move_of(q, i, move)
            else:
                curvature += bent[i - count] * change[i]
            curvature += penalty[i] * change[i] ** 2 * active[i]
        length, clear = line_search(gaps, change, penalty, curvature)
        for i in range(total):
            values[i] += length * change[i]
        # A value that ends on a corner passes it again and again, by rounding alone.
        if clear or longest <= _TOLERANCE * largest:
            error = primal = dual = 0.0
            for i in range(total):
                error = max(error, abs(found[i] - multipliers[i]) / root[i] / level)
                primal, dual = (
                    max(primal, abs(values[i]) * root[i]),
                    max(dual, abs(found[i]) / root[i]),
                )
                multipliers[i] = found[i]
            # Where H is nearly flat the multipliers dwarf the values, and rounding sets the limit.
            finished = before / 2 < error <= _TOLERANCE * dual or not error > _TOLERANCE * primal
            if finished:
                break
            level, before = min(level * _PENALTY_GROWTH, _LAST_PENALTY), error
    for i in range(total):
        if i < count:
            multipliers[i] = min(max(multipliers[i], 0.0), q.caps[i])
        else:
            step[i - count] = values[i]
    return finished


@inner
def _newton(q: Quadratic, multipliers: Any, penalty: Any, active: Any, gaps: Any) -> Any:
    """The minimiser if nothing changed sides, and the multipliers there."""
    count, size = len(q.caps), len(q.gradient)
    x, springs, ridge, start = (
        np.zeros(count + size),
        np.zeros(size),
        np.empty(count),
        np.zeros(size),
    )
    for i in range(count):
        x[i] = q.caps[i] if gaps[1, i] < 0 else multipliers[i] if active[i] else 0.0
        ridge[i] = 1 / penalty[i]
    for j in range(size):
        if active[count + j]:
            x[count + j] = start[j] = q.upper[j] if gaps[0, count + j] < 0 else q.lower[j]
            springs[j] = penalty[count + j]
    gradient, free = lagrangian_gradient(q, start, x), np.empty(size, np.bool_)
    for j in range(size):
        gradient[j], free[j] = gradient[j] + multipliers[count + j] * active[count + j], True
    move = correct(q, free, springs, active[:count], ridge, gradient, x)
    for j in range(size):
        start[j], held = x[count + j], multipliers[count + j] * active[count + j]
        x[count + j] = held + springs[j] * move[j]
    return start, x


@kernel
def line_search(gaps: Any, change: Any, penalty: Any, curvature: float) -> tuple[float, bool]:
    """Minimise the piecewise quadratic along a Newton step, which would end at length 1.

    Args:
        gaps: from each value to its two corners, `(2, values)`.
        curvature: the second derivative at length 0.

    Returns the length, and whether the full step passes no corner.
    """
    places, jumps, count = np.empty(gaps.size), np.empty(gaps.size), 0
    for corner in range(2):
        for i in range(len(change)):
            if (gaps[corner, i] < 0) != (gaps[corner, i] < change[i]):
                places[count] = gaps[corner, i] / change[i]
                jumps[count] = (1 - 2 * corner) * penalty[i] * change[i] * abs(change[i])
                count += 1
    # The derivative at length t is curvature · (t - 1) + Σ jump · (t - place)₊. Halving brackets
    # its root within one linear piece.
    low, high, rate, shift = 0.0, 1.0, curvature, curvature
    for _ in range(60):
        middle, rate, shift, inside = (low + high) / 2, curvature, curvature, False
        for k in range(count):
            inside |= low < places[k] < high
            if places[k] < middle:
                rate, shift = rate + jumps[k], shift + jumps[k] * places[k]
        if not inside:
            break
        low, high = (middle, high) if rate * middle < shift else (low, middle)
    return shift / rate if rate > shift else 1.0, count == 0
