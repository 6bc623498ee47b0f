"""What Numba lacks for small dense products: plain pointers, and vectors of a fixed length.

Nothing here checks an index. Callers check all shapes before they hand over an array. A pointer
does not keep its array alive: take it of an argument, or of an array that is still to be used.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic, models, register_model

from convexgraph.compiled import inner

LANES = 8
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)


class _Vector(numba.types.Type):
    pass


_vector = _Vector("convexgraph.vector")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


@intrinsic
def at(_: Any, base: Any, index: Any) -> Any:
    """A pointer to entry `index` of a contiguous array, or that far past another pointer."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = arguments[0]
        if isinstance(base, numba.types.Array):
            start = context.make_array(base)(context, builder, start).data
        return builder.gep(start, [arguments[1]])

    return numba.types.CPointer(base.dtype)(base, numba.int64), build


@intrinsic
def load(_: Any, pointer: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.bitcast(arguments[0], _VECTOR.as_pointer()), align=8)

    return _vector(pointer), build


@intrinsic
def store(_: Any, pointer: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[1], builder.bitcast(arguments[0], _VECTOR.as_pointer()), align=8)

    return numba.void(pointer, vector), build


@intrinsic
def add_scaled(_: Any, total: Any, factor: Any, vector: Any) -> Any:
    """total + factor · vector."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), arguments[1], ir.IntType(32)(0))
        factors = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))
        product = builder.fmul(factors, arguments[2], flags=["contract"])
        return builder.fadd(arguments[0], product, flags=["contract"])

    return _vector(total, numba.float64, vector), build


@inner
def add_product(
    c: Any,
    c_down: int,
    a: Any,
    down: int,
    across: int,
    b: Any,
    b_down: int,
    rows: int,
    depth: int,
    columns: int,
) -> None:
    """C += AB. Each matrix has a stride down its columns, and A also one across its rows."""
    wide = columns - columns % LANES
    for j in range(0, wide, LANES):
        for i in range(0, rows - 3, 4):
            p, out = at(a, i * down), at(c, i * c_down + j)
            c0, c1 = load(out), load(at(out, c_down))
            c2, c3 = load(at(out, 2 * c_down)), load(at(out, 3 * c_down))
            for k in range(depth):
                row, q = load(at(b, k * b_down + j)), at(p, k * across)
                c0, c1 = add_scaled(c0, q[0], row), add_scaled(c1, q[down], row)
                c2, c3 = add_scaled(c2, q[2 * down], row), add_scaled(c3, q[3 * down], row)
            store(out, c0)
            store(at(out, c_down), c1)
            store(at(out, 2 * c_down), c2)
            store(at(out, 3 * c_down), c3)
        for i in range(rows - rows % 4, rows):
            c0 = load(at(c, i * c_down + j))
            for k in range(depth):
                c0 = add_scaled(c0, a[i * down + k * across], load(at(b, k * b_down + j)))
            store(at(c, i * c_down + j), c0)
    if columns == c_down == down == 1:
        for k in range(depth):
            add_multiple(c, b[k * b_down], at(a, k * across), rows)
    elif columns == b_down == across == 1:
        for i in range(rows):
            c[i * c_down] += dot(at(a, i * down), b, depth)
    else:
        for j in range(wide, columns):
            for i in range(rows):
                total = 0.0
                for k in range(depth):
                    total += a[i * down + k * across] * b[k * b_down + j]
                c[i * c_down + j] += total


@inner
def add_multiple(y: Any, factor: float, x: Any, size: int) -> None:
    """y += factor · x."""
    wide = size - size % LANES
    for i in range(0, wide, LANES):
        store(at(y, i), add_scaled(load(at(y, i)), factor, load(at(x, i))))
    for i in range(size % LANES):
        y[wide + i] += factor * x[wide + i]


@inner
def dot(x: Any, y: Any, size: int) -> float:
    total = 0.0
    for i in range(size):
        total += x[i] * y[i]
    return total


@inner
def copy(y: Any, x: Any, size: int) -> None:
    wide = size - size % LANES
    for i in range(0, wide, LANES):
        store(at(y, i), load(at(x, i)))
    for i in range(size % LANES):
        y[wide + i] = x[wide + i]


@inner
def clear(y: Any, size: int) -> None:
    for i in range(size):
        y[i] = 0.0
