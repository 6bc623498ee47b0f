"""The instructions of a `Tape`, and what each does.

`code` has one instruction a row, and runs once for each step on a flat array of slots:

| Kind | Effect, for a target of `rows` x `columns` | `depth` | `extra` |
|---|---|---|---|
| FILL | target = operand, or 0 if there is none | | |
| SHIFT | target += operand | | the operand's stride from step to step |
| SCALE | target += operand · source, or the source itself | | |
| JOIN | some columns of a wider target = source | that width | |
| DENSE | target += source · operand' | source's columns | where the operand's transpose is |
| MOVE | target = source, on another number of nodes | | |
| MIX | target += operand · source | source's rows | |
| SPREAD | target[t, h] += operand[e, h] · source[s] | edges | where their ends are |
| RECTIFY | target = the activation of the source | 1 if smooth | its first unit in a step |

The columns are kind, target, source, rows, columns, depth, operand, stride, extra, a second stride
and heads. An operand is in `data`, at `operand + stride · batch row`. The second stride is that of
a DENSE operand's rows, or of the edges from one batch row to the next. An empty array is absent.
"""

from typing import Any

import numpy as np

from convexgraph.compiled import inner
from convexgraph.compiled.simd import (
    LANES,
    add_multiple,
    add_product,
    add_scaled,
    at,
    copy,
    dot,
    load,
    store,
)

FILL, SHIFT, SCALE, JOIN, DENSE, MOVE, MIX, SPREAD, RECTIFY = range(9)
# How activations act: as themselves; PReLU on its given side; all by their slope at a given side.
VALUES, HELD, TANGENTS = range(3)


@inner
def pass_messages(op: Any, data: Any, edges: Any, row: int, v: Any, lanes: int) -> None:
    """Run a MOVE, MIX or SPREAD on slots that have this many `lanes` for each entry."""
    y, x, w = at(v, op[1] * lanes), at(v, op[2] * lanes), at(data, op[6] + row * op[7])
    rows, columns, depth, ends = op[3], op[4] * lanes, op[5], at(edges, op[8] + row * op[9])
    if op[0] == MOVE:
        copy(y, x, rows * columns)
    elif op[0] == MIX:
        add_product(y, columns, w, depth, np.int64(1), x, columns, rows, depth, columns)
    else:
        _spread(y, at(ends, depth), w, op[6] >= 0, x, ends, depth, op[10], columns, np.bool_(False))


@inner
def pull_line(tape: Any, line: int, row: int, g: Any, sides: Any, passing: bool) -> None:
    """Add a target's cotangent to its source's. Without `passing`, none moves between nodes."""
    op = at(tape[0], line * tape[0].shape[1])
    kind, rows, columns, depth, extra, one = op[0], op[3], op[4], op[5], op[8], np.int64(1)
    y, x, w, given = at(g, op[1]), at(g, op[2]), at(tape[1], op[6] + row * op[7]), op[6] >= 0
    if kind == SCALE or (kind == MOVE and passing):
        add_weighted(x, w, given, y, rows * columns)
    elif kind == JOIN:
        for i in range(rows):
            add_multiple(at(x, i * columns), 1.0, at(y, i * depth), columns)
    elif kind == DENSE:
        add_product(x, depth, y, columns, one, w, op[9], rows, columns, depth)
    elif kind == RECTIFY:
        a, side = at(tape[3], extra), at(sides, extra)
        for i in range(rows * columns):
            x[i] += y[i] * (a[i] + (1 - a[i]) * side[i])
    elif kind == MIX and passing:
        add_product(x, columns, w, one, depth, y, columns, depth, rows, columns)
    elif kind == SPREAD and passing:
        ends = at(tape[2], extra + row * op[9])
        _spread(y, at(ends, depth), w, given, x, ends, depth, op[10], columns, np.bool_(True))


@inner
def _spread(
    y: Any,
    targets: Any,
    w: Any,
    given: bool,
    x: Any,
    sources: Any,
    count: int,
    heads: int,
    columns: int,
    back: bool,
) -> None:
    """Send x along the edges to y, or y `back` to x. One vector to an edge has loops of its own."""
    if given and heads == 1 and columns == LANES:
        into, ends, out_of, starts = (x, sources, y, targets) if back else (y, targets, x, sources)
        for e in range(count):
            total = at(into, ends[e] * LANES)
            store(total, add_scaled(load(total), w[e], load(at(out_of, starts[e] * LANES))))
    elif given and heads == LANES and columns == 1:
        for e in range(count):
            target, weights = at(y, targets[e] * LANES), at(w, e * LANES)
            if back:
                x[sources[e]] += dot(weights, target, LANES)
            else:
                store(target, add_scaled(load(target), x[sources[e]], load(weights)))
    else:
        for e in range(count):
            for h in range(heads):
                source, target = (
                    at(x, sources[e] * columns),
                    at(y, (targets[e] * heads + h) * columns),
                )
                into, out_of = (source, target) if back else (target, source)
                add_multiple(into, w[e * heads + h] if given else 1.0, out_of, columns)


@inner
def add_outer(op: Any, w: Any, y: Any, x: Any, ends: Any, spare: Any) -> None:
    """Add an operand's cotangent, from that of the target, y, and the source's value, x."""
    kind, rows, columns, depth = op[0], op[3], op[4], op[5]
    if kind <= SHIFT:
        add_multiple(w, 1.0, y, rows * columns)
    elif kind == SCALE:
        add_weighted(w, x, np.bool_(True), y, rows * columns)
    elif kind == DENSE:
        add_product(w, op[9], y, np.int64(1), columns, x, depth, columns, rows, depth)
    elif kind == MIX:
        for i in range(depth):
            for j in range(columns):
                spare[j * depth + i] = x[i * columns + j]
        add_product(w, depth, y, columns, np.int64(1), spare, depth, rows, columns, depth)
    else:
        for e in range(depth):
            for h in range(op[10]):
                target = at(y, (ends[depth + e] * op[10] + h) * columns)
                w[e * op[10] + h] += dot(target, at(x, ends[e] * columns), columns)


@inner
def rectify(y: Any, x: Any, a: Any, side: Any, size: int, mode: int, smooth: bool) -> None:
    if smooth and mode != TANGENTS:
        for i in range(size):
            half = (1 - a[i]) / 2
            y[i] = (1 - half) * x[i] + half * np.sqrt(x[i] * x[i] + 1)
    elif mode == VALUES:
        for i in range(size):
            y[i] = x[i] * (1.0 if x[i] > 0 else a[i])
    else:
        for i in range(size):
            y[i] = x[i] * (a[i] + (1 - a[i]) * side[i])


@inner
def add_weighted(y: Any, w: Any, given: bool, x: Any, size: int) -> None:
    if given:
        for i in range(size):
            y[i] += w[i] * x[i]
    else:
        add_multiple(y, 1.0, x, size)


@inner
def join(y: Any, stride: int, x: Any, rows: int, columns: int) -> None:
    for i in range(rows):
        copy(at(y, i * stride), at(x, i * columns), columns)
