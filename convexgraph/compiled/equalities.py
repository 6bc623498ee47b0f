"""One row of a `LocalProblem`, and the linear algebra that its methods share."""

from typing import Any, NamedTuple

import numpy as np

from convexgraph.compiled import inner
from convexgraph.compiled.cholesky import blank, factorise, solve_upper
from convexgraph.compiled.simd import LANES, add_multiple, add_product, at, clear, dot

# The block of a Gram matrix's product that stays in the cache.
_BAND, _DEPTH = 32, 128
_SOFT = 1e-7


class Quadratic(NamedTuple):
    """The fields of a `LocalProblem`, with an empty `coupling` for none, and three more.

    Attributes:
        diagonal: that of H.
        compliance: a' diag(H)⁻¹ a, about how far a unit multiplier moves each row.
        spans: where each row's entries other than zero start and stop. Causality halves that.
    """

    coupling: Any
    curvature: Any
    gradient: Any
    rows: Any
    offsets: Any
    caps: Any
    softness: Any
    lower: Any
    upper: Any
    diagonal: Any
    compliance: Any
    spans: Any


@inner
def quadratic(parts: Any, b: int) -> Quadratic:
    """Row b of the batched fields."""
    coupling, curvature, gradient, rows, offsets, caps, softness, lower, upper = parts
    count, size = rows.shape[1:]
    diagonal, inverse = np.empty(size), np.empty(size)
    for j in range(size):
        diagonal[j] = curvature[b, j] + (coupling[b, j, j] if coupling.size else 0.0)
        inverse[j] = 1 / diagonal[j]
    compliance, spans = np.empty(count), np.empty((count, 2), np.int64)
    for i in range(count):
        row, start, stop, total = at(rows[b, i], 0), 0, size, 0.0
        while stop and row[stop - 1] == 0:
            stop -= 1
        while start < stop and row[start] == 0:
            start += 1
        for j in range(stop):
            total += row[j] * row[j] * inverse[j]
        compliance[i], spans[i, 0], spans[i, 1] = total if total > 1e-200 else 1.0, start, stop
    given = (coupling[b], curvature[b], gradient[b], rows[b], offsets[b], caps[b], softness[b])
    return Quadratic(*given, lower[b], upper[b], diagonal, compliance, spans)


@inner
def add_bend(q: Quadratic, step: Any, out: Any) -> None:
    """out += Hd."""
    for j in range(len(q.gradient)):
        out[j] += q.curvature[j] * step[j]
        if q.coupling.size and step[j] != 0:
            add_multiple(at(out, 0), step[j], at(q.coupling[j], 0), len(q.gradient))


@inner
def lagrangian_gradient(q: Quadratic, step: Any, forces: Any) -> Any:
    """Hd + g + A'λ."""
    gradient = q.gradient.copy()
    add_bend(q, step, gradient)
    for i in range(len(q.caps)):
        if forces[i] != 0:
            add_row(q, i, forces[i], gradient)
    return gradient


@inner
def move_of(q: Quadratic, i: int, step: Any) -> float:
    """aᵢ'd."""
    start, stop = q.spans[i, 0], q.spans[i, 1]
    return dot(at(q.rows, i * q.rows.shape[1] + start), at(step, start), stop - start)


@inner
def add_row(q: Quadratic, i: int, factor: float, out: Any) -> None:
    """out += factor · aᵢ."""
    start, stop = q.spans[i, 0], q.spans[i, 1]
    add_multiple(at(out, start), factor, at(q.rows, i * q.rows.shape[1] + start), stop - start)


@inner
def subtract_gram(u: Any, q: Quadratic, weights: Any) -> None:
    """Take A' diag(weights) A off the upper triangle of u."""
    size, width, one = len(u), u.shape[1], np.int64(1)
    pair, count, low, high = np.empty((2, _BAND, width)), 0, size, 0
    for i in range(len(q.caps)):
        if weights[i] > 0:
            clear(at(pair[0, count], 0), width)
            clear(at(pair[1, count], 0), width)
            add_row(q, i, 1.0, pair[0, count])
            add_row(q, i, -weights[i], pair[1, count])
            count, low, high = count + 1, min(low, q.spans[i, 0]), max(high, q.spans[i, 1])
        if count == _BAND or i == len(q.caps) - 1:
            for k in range(low - low % LANES, high, LANES):
                shape = (min(LANES, high - k), count, high - k + (k - high) % LANES)
                left, right = at(pair[0], k), at(pair[1], k)
                add_product(at(u[k], k), width, left, one, width, right, width, *shape)
            count, low, high = 0, size, 0


@inner
def correct(
    q: Quadratic, free: Any, springs: Any, active: Any, ridge: Any, gradient: Any, x: Any
) -> Any:
    """Move x, the rows' multipliers and then the step, by the solution (λ, d) of

        (H + diag(springs)) d + gradient + A'λ = 0,   Ad + misfit = ridge · λ

    on the `free` variables and the `active` rows, whose misfit is that of x. Return d there.
    """
    forces, step, one = x[: len(q.caps)], x[len(q.caps) :], np.int64(1)
    columns, kept = _indices(free), active.copy()
    weights, misfits = np.zeros(len(forces)), np.empty(len(forces))
    held, whole = _indices(active), len(columns) == len(step)
    dense = q.coupling.size > 0 or (whole and 2 * len(held) > len(step))
    for i in held:
        misfits[i] = q.offsets[i] - q.softness[i] * forces[i] + move_of(q, i, step)
        # A row that is soft enough joins H, which is much cheaper than a multiplier of its own.
        if dense and whole and ridge[i] > _SOFT * q.compliance[i]:
            weights[i], kept[i] = 1 / ridge[i], False
            add_row(q, i, weights[i] * misfits[i], gradient)
    held = _indices(kept)
    size, count = len(columns), len(held)
    # The columns of u from `first` on are the rows, and then minus the gradient, both whitened.
    first = size if dense else 0
    u = blank(size, count + 1 + first - size)
    width = u.shape[1]
    for i, column in enumerate(columns):
        row, own = at(u[i], 0), q.curvature[column] + springs[column]
        factor = 1.0 if first else -1 / np.sqrt(own)
        for j in range(i, first * (q.coupling.size > 0)):
            row[j] = -q.coupling[column, columns[j]]
        for k in range(count):
            row[first + k] = -factor * q.rows[held[k], column]
        row[first + count] = factor * gradient[column]
        if first:
            row[i] -= own
    if first:
        subtract_gram(u, q, weights)
        factorise(u)

    gram, change = blank(count, one), np.empty(count)
    across = gram.shape[1]
    for top in range(0, size, _DEPTH):
        for k in range(0, count, _BAND):
            corner, part = at(gram[k], k), at(u[top], first + k)
            shape = (min(_BAND, count - k), min(_DEPTH, size - top), count + 1 - k)
            add_product(corner, across, part, one, width, part, width, *shape)
    for k, i in enumerate(held):
        gram[k, k] = gram[k, k] * (1 + 1e-14) + ridge[i]
        gram[k, count] += misfits[i]
        for j in range(across):
            gram[k, j] = -gram[k, j]
    factorise(gram)
    for k in range(count):
        change[k] = gram[k, count]
    solve_upper(gram, change)

    move = np.empty(size)
    for i in range(size):
        move[i] = u[i, first + count] - dot(at(u[i], first), at(change, 0), count)
    if first:
        solve_upper(u, move)
    for i, column in enumerate(columns):
        move[i] /= 1.0 if first else np.sqrt(q.curvature[column] + springs[column])
        step[column] += move[i]
    for k, i in enumerate(held):
        forces[i] += change[k]
    for i in range(len(forces)):
        if weights[i] > 0:
            forces[i] += weights[i] * (misfits[i] + move_of(q, i, move))
    return move


@inner
def _indices(mask: Any) -> Any:
    found, count = np.empty(len(mask), np.int64), 0
    for i in range(len(mask)):
        found[count] = i
        count += mask[i]
    return found[:count]
