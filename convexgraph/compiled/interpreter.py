"""Running a `Tape`: forwards for values or tangents, backwards for adjoints. See `instructions`."""

from typing import Any

import numpy as np

from convexgraph.compiled import kernel
from convexgraph.compiled.instructions import (
    DENSE,
    FILL,
    JOIN,
    RECTIFY,
    SCALE,
    SHIFT,
    TANGENTS,
    add_outer,
    add_weighted,
    join,
    pass_messages,
    pull_line,
    rectify,
)
from convexgraph.compiled.simd import (
    add_multiple,
    add_product,
    at,
    clear,
    copy,
)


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
                    add_weighted(y, w, given, x, size)
                elif kind == JOIN:
                    join(y, depth, x, rows, columns)
                elif kind == DENSE:
                    add_product(y, columns, x, depth, one, at(data, extra), columns, *sizes)
                elif kind != RECTIFY:
                    pass_messages(op, data, edges, row + b, v, one)
                else:
                    a, side = at(slopes, extra), at(sides, now * units + extra)
                    rectify(y, x, a, side, size, mode, depth == 1)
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
                    add_outer(op, at(on_data, place), y, at(v, op[2]), ends, spare)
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
