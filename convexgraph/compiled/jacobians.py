"""The dense Jacobian of a `Tape`, with all that happens within a node folded into small matrices.

`program` has one row for each operation on tangents, whose slots are the tape's with several lanes:

| Kind | Effect |
|---|---|
| CLEAR | target = 0. If `stop` is above `start`, those lines of the tape fold into what follows |
| NODES | target += matrix · source, at each node |
| PASS | the tape's line `start`, which passes messages |

Its columns are kind, target, source, nodes, rows, columns, matrix, start, stop, and the phases
in which the source is not zero.
"""

from typing import Any

import numpy as np

from convexgraph.compiled import inner, kernel
from convexgraph.compiled.instructions import pass_messages, pull_line
from convexgraph.compiled.simd import LANES, add_product, at, clear, copy

CLEAR, NODES, PASS = range(3)
# The step in which a control acts, and the later ones.
ACTING, LATER = 1, 2
# The controls whose tangents go through the network together.
BLOCK = 2 * LANES


@kernel
def fill_jacobians(tape: Any, program: Any, sides: Any, found: Any, start: int, stop: int) -> None:
    """Fill some blocks of the zeros `found`, `(batch, steps, n, steps, m)`, counted row by row.

    Args:
        sides: those of all steps or, if they do not change, of the first.
    """
    code, data, edges, _, (state, updated, width, reading, _, _, slots) = tape
    steps, n, _, m = found.shape[1:]
    steady, blocks = sides.shape[1] < steps, (m + BLOCK - 1) // BLOCK
    matrices, room = np.empty((sides.shape[1], program[-1, 6])), np.empty(slots * BLOCK)
    for block in range(start, stop):
        row, first, v = block // blocks, block % blocks * BLOCK, at(room, 0)
        for step in range(len(matrices) * (block == start or first == 0)):
            _fold(tape, program, row, at(sides[row, step], 0), matrices[step], v)
        count, jacobian = min(m - first, BLOCK), at(found[row], first)
        lanes = count + -count % LANES
        for acting in range(len(matrices)):
            clear(at(v, state * lanes), width * lanes)
            for step in range(acting, steps):
                clear(v, m * lanes)
                for lane in range(count * (step == acting)):
                    v[(first + lane) * lanes + lane] = 1.0
                folded = at(matrices[0 if steady else step], 0)
                phase = ACTING if step == acting else LATER
                _push(code, data, edges, program, row, phase, folded, v, lanes)
                copy(at(v, state * lanes), at(v, updated * lanes), width * lanes)
                for i in range(n):
                    for later in range(steps - step if steady else 1):
                        place = (((step + later) * n + i) * steps + acting + later) * m
                        copy(at(jacobian, place), at(v, (reading + i) * lanes), count)


@inner
def _fold(tape: Any, program: Any, row: int, sides: Any, matrices: Any, g: Any) -> None:
    """Find the matrices of one step, by pulling each channel of each sink back to its roots."""
    for first in range(len(program)):
        kind, sink, low, nodes, channels, _, _, start, stop, _ = program[first]
        for channel in range(channels * (kind == CLEAR and stop > start)):
            clear(at(g, low), sink + nodes * channels - low)
            for node in range(nodes):
                g[sink + node * channels + channel] = 1.0
            for line in range(stop - 1, start - 1, -1):
                pull_line(tape, line, row, g, sides, np.bool_(False))
            for op in program[first + 1 :]:
                if op[0] != NODES:
                    break
                for node in range(nodes):
                    into = at(matrices, op[6] + (node * channels + channel) * op[5])
                    copy(into, at(g, op[2] + node * op[5]), op[5])


@inner
def _push(
    code: Any, data: Any, edges: Any, program: Any, row: int, phase: int, m: Any, v: Any, lanes: int
) -> None:
    for index in range(len(program)):
        op = at(program, index * program.shape[1])
        y, x, nodes, rows, columns = at(v, op[1] * lanes), at(v, op[2] * lanes), op[3], op[4], op[5]
        if op[0] == CLEAR:
            clear(y, nodes * rows * lanes)
        elif op[0] == PASS and op[9] & phase:
            pass_messages(at(code[op[7]], 0), data, edges, row, v, lanes)
        elif op[9] & phase:
            for node in range(nodes):
                a, one = at(m, op[6] + node * rows * columns), np.int64(1)
                into, out_of = at(y, node * rows * lanes), at(x, node * columns * lanes)
                add_product(into, lanes, a, columns, one, out_of, lanes, rows, columns, lanes)
