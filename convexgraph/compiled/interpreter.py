"""The compiled interpreter of a `Tape`: forwards for values or tangents, backwards for adjoints.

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

from convexgraph.compiled import inner, kernel
from convexgraph.compiled.simd import (
    LANES,
    add_multiple,
    add_product,
    add_scaled,
    at,
    clear,
    copy,
    dot,
    load,
    store,
)

FILL, SHIFT, SCALE, JOIN, DENSE, MOVE, MIX, SPREAD, RECTIFY = range(9)
# How activations act: as themselves; PReLU on its given side; all by their slope at a given side.
VALUES, HELD, TANGENTS = range(3)


@kernel
def forward(
    tape: Any, mode: int, controls: Any, sides: Any, readings: Any, inputs: Any, kept: Any, row: int
) -> None:
    """Fill `readings` and `inputs`, `(batch, steps, ·)`, from batch row `row` of the tape on.

    Args:
        kept: room for the slots of one step, or of all steps.
    """
    code, data, edges, slopes, (state, updated, width, reading, initial, stride, _) = tape
    steps, m, n, units = controls.shape[1], controls.shape[2], readings.shape[2], len(slopes)
    for b in range(len(controls)):
        before = at(data, initial + (row + b) * stride)
        for step in range(steps):
            v, now = at(kept, step % len(kept) * kept.shape[1]), b * steps + step
            copy(v, at(controls, now * m), m)
            copy(at(v, state), before, width)
            if mode == TANGENTS and step == 0:
                clear(at(v, state), width)
            for line in range(len(code)):
                op = at(code, line * code.shape[1])
                kind, rows, columns, depth, extra = op[0], op[3], op[4], op[5], op[8]
                y, x, size = at(v, op[1]), at(v, op[2]), rows * columns
                w, given = at(data, op[6] + (row + b) * op[7]), op[6] >= 0
                sizes, one = (rows, depth, columns), np.int64(1)
                if kind == FILL and given and mode != TANGENTS:
                    copy(y, w, size)
                elif kind == FILL:
                    clear(y, size)
                elif kind == SHIFT:
                    add_multiple(y, 1.0, at(w, step * extra), size * (mode != TANGENTS))
                elif kind == SCALE:
                    _add_scaled(y, w, given, x, size)
                elif kind == JOIN:
                    _join(y, depth, x, rows, columns)
                elif kind == DENSE:
                    add_product(y, columns, x, depth, one, at(data, extra), columns, *sizes)
                elif kind != RECTIFY:
                    pass_messages(op, data, edges, row + b, v, one)
                else:
                    a, side = at(slopes, extra), at(sides, now * units + extra)
                    _rectify(y, x, a, side, size, mode, depth == 1)
                    if inputs.size:
                        copy(at(inputs, now * units + extra), x, size)
            copy(at(readings, now * n), at(v, reading), n)
            before = at(v, updated)


@kernel
def backward(
    tape: Any,
    sides: Any,
    readings: Any,
    inputs: Any,
    controls: Any,
    outputs: Any,
    room: Any,
    row: int,
    kept: Any,
    on_data: Any,
    affine: bool,
) -> None:
    """From the cotangents `readings` and `inputs`, fill `controls` and the units' `outputs`.

    Args:
        room: for the cotangents of one step's slots, twice.
        kept: the slots of all steps of one row. With them, the cotangent of the data is added to
            `on_data`: that of all of it if they are `affine`, and else that of the weights alone.
    """
    code, _, edges, slopes, (state, updated, width, reading, initial, stride, _) = tape
    steps, m, n, units = controls.shape[1], controls.shape[2], readings.shape[2], len(slopes)
    g, spare, slots = at(room, 0), at(room, room.shape[1]), room.shape[1]
    for b in range(len(controls)):
        clear(at(g, state), width)
        for step in range(steps - 1, -1, -1):
            now, v = b * steps + step, at(kept, step * slots)
            copy(spare, at(g, state), width)
            clear(g, slots)
            copy(at(g, updated), spare, width)
            add_multiple(at(g, reading), 1.0, at(readings, now * n), n)
            for line in range(len(code) - 1, -1, -1):
                pull_line(tape, line, row + b, g, at(sides, now * units), np.bool_(True))
                op = at(code, line * code.shape[1])
                kind, y, size, extra = op[0], at(g, op[1]), op[3] * op[4], op[8]
                if kind == RECTIFY and inputs.size:
                    add_multiple(at(g, op[2]), 1.0, at(inputs, now * units + extra), size)
                if kind == RECTIFY and outputs.size:
                    copy(at(outputs, now * units + extra), y, size)
                if kept.size and op[6] >= 0 and (affine or kind > SHIFT):
                    place = op[6] + (row + b) * op[7] + (step * extra if kind == SHIFT else 0)
                    ends = at(edges, extra + (row + b) * op[9])
                    _add_outer(op, at(on_data, place), y, at(v, op[2]), ends, spare)
            copy(at(controls, now * m), g, m)
        if kept.size and affine:
            start = at(on_data, initial + (row + b) * stride)
            add_multiple(start, 1.0, at(g, state), width)


@kernel
def unit_rows(tape: Any, sides: Any, chosen: Any, rows: Any, n: int, room: Any) -> None:
    """Fill the zeros `rows`, `(batch, count, steps, m)`, with the `chosen` inputs' gradients."""
    steps, units = sides.shape[1:]
    still, seeds, none = np.zeros((steps, n)), np.zeros((steps, units)), np.empty((0, 0, 0))
    for b in range(len(chosen)):
        for index, unit in enumerate(chosen[b]):
            step, place = divmod(unit, units)
            seeds[step, place] = 1
            parts = (sides[b], still, seeds, rows[b, index])
            own, readings, inputs, controls = [np.expand_dims(p[: step + 1], 0) for p in parts]
            backward(
                tape,
                own,
                readings,
                inputs,
                controls,
                none,
                room,
                b,
                room[:0],
                tape[1],
                np.bool_(False),
            )
            seeds[step, place] = 0


@kernel
def both_ways(
    tape: Any,
    mode: int,
    controls: Any,
    sides: Any,
    seeds: Any,
    found: Any,
    on_data: Any,
    start: int,
    stop: int,
) -> None:
    """Run `forward`, and `backward` from the cotangents `seeds`, on the rows from `start` on.

    Args:
        on_data: the data's cotangent is added to it.
        found: room for the cotangents of the units' outputs, the readings, and the units' inputs.
    """
    (outputs, readings, inputs), slots = found, tape[4][6]
    kept, room = np.empty((controls.shape[1], slots)), np.empty((2, slots))
    pulled, affine = np.empty_like(controls[:1]), mode != TANGENTS
    for b in range(start, stop):
        row = slice(b, b + 1)
        forward(tape, mode, controls[row], sides[row], readings[row], inputs[row], kept, b)
        given = (sides[row], seeds[0][row], seeds[1][row])
        backward(tape, *given, pulled, outputs[row], room, b, kept, on_data, affine)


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
        _add_scaled(x, w, given, y, rows * columns)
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
def _add_outer(op: Any, w: Any, y: Any, x: Any, ends: Any, spare: Any) -> None:
    """Add an operand's cotangent, from that of the target, y, and the source's value, x."""
    kind, rows, columns, depth = op[0], op[3], op[4], op[5]
    if kind <= SHIFT:
        add_multiple(w, 1.0, y, rows * columns)
    elif kind == SCALE:
        _add_scaled(w, x, np.bool_(True), y, rows * columns)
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
def _rectify(y: Any, x: Any, a: Any, side: Any, size: int, mode: int, smooth: bool) -> None:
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
def _add_scaled(y: Any, w: Any, given: bool, x: Any, size: int) -> None:
    if given:
        for i in range(size):
            y[i] += w[i] * x[i]
    else:
        add_multiple(y, 1.0, x, size)


@inner
def _join(y: Any, stride: int, x: Any, rows: int, columns: int) -> None:
    for i in range(rows):
        copy(at(y, i * stride), at(x, i * columns), columns)
