"""Cholesky factors of small and middling matrices, which stay in the processor's cache.

A matrix is held negated in the upper triangle of a `blank` array. Any further columns of the array
are right-hand sides, also negated.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import binding
from numba.extending import get_cython_function_address

from convexgraph.compiled import inner, kernel
from convexgraph.compiled.simd import LANES, add_multiple, add_product, at, dot

_BLOCK = 32
# From this side on, LAPACK's threads and blocking win.
_LARGE = 1000
# A pivot below this share of its diagonal entry is rounding, and is raised to it.
_LEAST_PIVOT = 1e-15


def _routine(module: str, name: str, arguments: int) -> Any:
    """One of SciPy's Fortran routines, linked by name so that its callers can be cached."""
    address = get_cython_function_address(f"scipy.linalg.cython_{module}", name)
    binding.add_symbol(f"convexgraph_{name}", address)
    return numba.types.ExternalFunction(
        f"convexgraph_{name}", numba.void(*[numba.types.voidptr] * arguments)
    )


_DPOTRF, _DTRSM = _routine("lapack", "dpotrf", 5), _routine("blas", "dtrsm", 11)
_LOWER, _RIGHT, _TRANSPOSED, _PLAIN = b"LRTN"


@inner
def blank(size: int, sides: int) -> Any:
    """Zeros for a matrix and its right-hand sides. The rows' length keeps them apart in caches."""
    return np.zeros((size, ((size + sides + LANES - 1) // LANES | 1) * LANES))


@inner
def factorise(u: Any) -> bool:
    """Turn -[H, B] into [U, U'⁻¹B], with H = U'U. Say whether H was definite."""
    size, width = u.shape
    if size >= _LARGE:
        return _by_lapack(u)
    least, definite, one = np.empty(size), True, np.int64(1)
    for i in range(size):
        least[i] = -_LEAST_PIVOT * u[i, i]
    for i in range(size):
        block, left = i - i % _BLOCK, i - i % LANES
        row, above = at(u, i * width + left), at(u, block * width + left)
        if i == block:
            count, top = min(_BLOCK, size - i), at(u, i)
            add_product(row, width, top, one, width, top, width, count, i, width - i)
        elif i % 4 == 0:
            count, top = min(4, size - i), at(above, i - left)
            add_product(row, width, top, one, width, above, width, count, i - block, width - left)
        for k in range(i - i % 4, i):
            add_multiple(row, u[k, i], at(u, k * width + left), width - left)
        definite &= -u[i, i] > max(least[i], 0.0)
        root = np.sqrt(max(-u[i, i], abs(least[i])))
        factor = -1 / root
        for j in range(width - left):
            row[j] *= factor
        for j in range(i - left):
            row[j] = 0.0
        u[i, i] = root
    return definite


@inner
def _by_lapack(u: Any) -> bool:
    """To Fortran the array is transposed, so U is a lower factor, with the sides below it."""
    size, width = u.shape
    words, counts, one = np.empty(4, np.uint8), np.empty(4, np.int32), np.ones(1)
    words[0], words[1], words[2], words[3] = _LOWER, _RIGHT, _TRANSPOSED, _PLAIN
    counts[0], counts[1], counts[2] = size, width, width - size
    for i in range(size):
        for j in range(i, width):
            u[i, j] = -u[i, j]
    lower, side, stride, matrix = words.ctypes, counts.ctypes, counts[1:].ctypes, u.ctypes
    _DPOTRF(lower, side, matrix, stride, counts[3:].ctypes)
    how = (words[1:].ctypes, lower, words[2:].ctypes, words[3:].ctypes, counts[2:].ctypes, side)
    _DTRSM(*how, one.ctypes, matrix, stride, u[0, size:].ctypes, stride)
    return counts[3] == 0


@inner
def solve_upper(u: Any, x: Any) -> None:
    """Turn x into U⁻¹x."""
    size, width = u.shape
    for i in range(size - 1, -1, -1):
        x[i] = (x[i] - dot(at(u, i * width + i + 1), at(x, i + 1), size - i - 1)) / u[i, i]


@inner
def solve_lower(u: Any, x: Any) -> None:
    """Turn x into U'⁻¹x."""
    size, width = u.shape
    for i in range(size):
        x[i] /= u[i, i]
        add_multiple(at(x, i + 1), -x[i], at(u, i * width + i + 1), size - i - 1)


@kernel
def are_definite(matrices: Any, shifts: Any, found: Any) -> None:
    """For each matrix, whether it is definite with `shifts` added to its diagonal."""
    size = matrices.shape[1]
    for b in range(len(matrices)):
        u = blank(size, np.int64(0))
        for i in range(size):
            add_multiple(at(u[i], i), -1.0, at(matrices[b, i], i), size - i)
            u[i, i] -= shifts[b, i]
        found[b] = factorise(u)
