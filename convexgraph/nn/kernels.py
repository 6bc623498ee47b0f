"""The compiled interpreter of a `Tape`: forwards for values or tangents, backwards for adjoints.

`code` has one instruction a row, and runs once for each step on a flat array of slots:

| Kind | Effect, for a target of `rows` x `columns` | `inner` | `extra` |
|---|---|---|---|
| FILL | target = operand, or 0 if there is none | | the operand's stride from step to step |
| SCALE | target += operand · source, or the source itself | | |
| JOIN | some columns of a wider target = source | that width | |
| DENSE | target += source · operand' | source's columns | where the operand's transpose is |
| MIX | target += operand · source | source's rows | |
| SPREAD | target[t] += operand[e] · source[s] | edges | where the sources, then targets, are |
| RECTIFY | target = the activation of the source | 1 if smooth | its first unit in a step |

Operands are in `data`, at `operand + stride · batch row`. An empty array stands for an absent one.
"""

from typing import Any

import numpy as np

from convexgraph.nn.simd import LANES, add_multiple, add_product, at, compiled, dot, load, store

FILL, SCALE, JOIN, DENSE, MIX, SPREAD, RECTIFY = range(7)
# How activations act: as themselves; PReLU on its given side; all by their slope at a given side.
VALUES, HELD, TANGENTS = range(3)


@compiled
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
            _copy(v, at(controls, now * m), m)
            _copy(at(v, state), before, width)
            if mode == TANGENTS and step == 0:
                _clear(at(v, state), width)
            for line in range(len(code)):
                op = at(code, line * code.shape[1])
                kind, rows, columns, inner, extra = op[0], op[3], op[4], op[5], op[8]
                y, x, size = at(v, op[1]), at(v, op[2]), rows * columns
                w, given = at(data, op[6] + (row + b) * op[7]), op[6] >= 0
                if kind == FILL and given and mode != TANGENTS:
                    _copy(y, at(w, step * extra), size)
                elif kind == FILL:
                    _clear(y, size)
                elif kind == SCALE:
                    _add_scaled(y, w, given, x, size)
                elif kind == JOIN:
                    _copy_rows(y, inner, x, rows, columns)
                elif kind == DENSE:
                    add_product(y, x, inner, np.int64(1), at(data, extra), rows, inner, columns)
                elif kind == MIX:
                    add_product(y, w, inner, np.int64(1), x, rows, inner, columns)
                elif kind == SPREAD:
                    ends = at(edges, extra + (row + b) * op[9])
                    _spread(y, at(ends, inner), w, given, x, ends, inner, columns)
                else:
                    a, side = at(slopes, extra), at(sides, now * units + extra)
                    _rectify(y, x, a, side, size, mode, inner == 1)
                    if inputs.size:
                        _copy(at(inputs, now * units + extra), x, size)
            _copy(at(readings, now * n), at(v, reading), n)
            before = at(v, updated)


@compiled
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
    code, data, edges, slopes, (state, updated, width, reading, initial, stride, _) = tape
    steps, m, n, units = controls.shape[1], controls.shape[2], readings.shape[2], len(slopes)
    g, spare, slots = at(room, 0), at(room, room.shape[1]), room.shape[1]
    for b in range(len(controls)):
        _clear(at(g, state), width)
        for step in range(steps - 1, -1, -1):
            now, v = b * steps + step, at(kept, step * slots)
            _copy(spare, at(g, state), width)
            _clear(g, slots)
            _copy(at(g, updated), spare, width)
            add_multiple(at(g, reading), 1.0, at(readings, now * n), n)
            for line in range(len(code) - 1, -1, -1):
                op = at(code, line * code.shape[1])
                kind, rows, columns, inner, extra = op[0], op[3], op[4], op[5], op[8]
                y, x, size = at(g, op[1]), at(g, op[2]), rows * columns
                place, given = op[6] + (row + b) * op[7], op[6] >= 0
                w, ends = at(data, place), at(edges, extra + (row + b) * op[9])
                if kind == SCALE:
                    _add_scaled(x, w, given, y, size)
                elif kind == JOIN:
                    for i in range(rows):
                        add_multiple(at(x, i * columns), 1.0, at(y, i * inner), columns)
                elif kind == DENSE:
                    add_product(x, y, columns, np.int64(1), w, rows, columns, inner)
                elif kind == MIX:
                    add_product(x, w, np.int64(1), inner, y, inner, rows, columns)
                elif kind == SPREAD:
                    _spread(x, ends, w, given, y, at(ends, inner), inner, columns)
                elif kind == RECTIFY:
                    first = now * units + extra
                    a, side = at(slopes, extra), at(sides, first)
                    for i in range(size):
                        x[i] += y[i] * (a[i] + (1 - a[i]) * side[i])
                    if inputs.size:
                        add_multiple(x, 1.0, at(inputs, first), size)
                    if outputs.size:
                        _copy(at(outputs, first), y, size)
                if kept.size and given and (affine or kind != FILL):
                    on_w = at(on_data, place + (step * extra if kind == FILL else 0))
                    _add_outer(on_w, kind, y, at(v, op[2]), ends, rows, columns, inner, spare)
            _copy(at(controls, now * m), g, m)
        if kept.size and affine:
            start = at(on_data, initial + (row + b) * stride)
            add_multiple(start, 1.0, at(g, state), width)


@compiled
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


@compiled
def both_ways(
    tape: Any, mode: int, controls: Any, sides: Any, seeds: Any, found: Any, on_data: Any
) -> None:
    """Run `forward`, and `backward` from the cotangents `seeds`, adding to `on_data`.

    Args:
        found: room for the cotangents of the units' outputs, the readings, and the units' inputs.
    """
    (outputs, readings, inputs), slots = found, tape[4][6]
    kept, room = np.empty((controls.shape[1], slots)), np.empty((2, slots))
    pulled, affine = np.empty_like(controls[:1]), mode != TANGENTS
    for b in range(len(controls)):
        row = slice(b, b + 1)
        forward(tape, mode, controls[row], sides[row], readings[row], inputs[row], kept, b)
        given = (sides[row], seeds[0][row], seeds[1][row])
        backward(tape, *given, pulled, outputs[row], room, b, kept, on_data, affine)


@compiled
def _add_outer(
    w: Any, kind: int, y: Any, x: Any, ends: Any, rows: int, columns: int, inner: int, spare: Any
) -> None:
    """Add an operand's cotangent, from that of the target, y, and the source's value, x."""
    if kind == FILL:
        add_multiple(w, 1.0, y, rows * columns)
    elif kind == SCALE:
        _add_scaled(w, x, np.bool_(True), y, rows * columns)
    elif kind == DENSE:
        add_product(w, y, np.int64(1), columns, x, columns, rows, inner)
    elif kind == MIX:
        for i in range(inner):
            for j in range(columns):
                spare[j * inner + i] = x[i * columns + j]
        add_product(w, y, columns, np.int64(1), spare, rows, columns, inner)
    else:
        for e in range(inner):
            w[e] += dot(at(y, ends[inner + e] * columns), at(x, ends[e] * columns), columns)


@compiled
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


@compiled
def _spread(
    y: Any, targets: Any, w: Any, given: bool, x: Any, sources: Any, count: int, columns: int
) -> None:
    if columns == 1:
        for e in range(count):
            y[targets[e]] += (w[e] if given else 1.0) * x[sources[e]]
    else:
        for e in range(count):
            into, out_of = at(y, targets[e] * columns), at(x, sources[e] * columns)
            add_multiple(into, w[e] if given else 1.0, out_of, columns)


@compiled
def _add_scaled(y: Any, w: Any, given: bool, x: Any, size: int) -> None:
    if given:
        for i in range(size):
            y[i] += w[i] * x[i]
    else:
        add_multiple(y, 1.0, x, size)


@compiled
def _copy_rows(y: Any, stride: int, x: Any, rows: int, columns: int) -> None:
    for i in range(rows):
        _copy(at(y, i * stride), at(x, i * columns), columns)


@compiled
def _copy(y: Any, x: Any, size: int) -> None:
    wide = size - size % LANES
    for i in range(0, wide, LANES):
        store(at(y, i), load(at(x, i)))
    for i in range(size % LANES):
        y[wide + i] = x[wide + i]


@compiled
def _clear(y: Any, size: int) -> None:
    for i in range(size):
        y[i] = 0.0
