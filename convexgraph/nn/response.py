"""What the controls of one step do to the readings of that same step, as a sparse matrix.

Controls that no sensor hears together share one sweep, so the cost follows the edges.
"""

from typing import Any

import numpy as np
import torch
from scipy import sparse

from convexgraph.nn.circuit import Circuit
from convexgraph.nn.operators import Mix, Regroup, Spread
from convexgraph.nn.pieces import Piece
from convexgraph.nn.units import Units

_MOST_PAIRS = 1e8


def first_response(piece: Piece) -> Any:
    """∂x₁/∂u₁ of the first batch row, `(n, m)`, in SciPy's CSR form.

    It is left as zeros if so many controls reach the same sensors that B'B would be slow to form.
    """
    rollout, like = piece.units.rollout, piece.units.rollout.initial
    heard = _hears(rollout.drive, [sparse.eye_array(rollout.n_actuators, format="csr")])
    heard = _hears(rollout.cell, [sparse.csr_array((like.shape[-2], heard.shape[1])), heard])
    heard = _hears(rollout.decoder, [heard]).tocoo()
    pairs = np.square(np.bincount(heard.row, minlength=1), dtype=float)
    if pairs.sum() > _MOST_PAIRS or too_many(pairs.max(), heard.nnz):
        return sparse.csr_array(heard.shape)
    colours, units = _colours((heard.T @ heard).tocsr()), Units(rollout.linear(), 1)
    sides, responses = piece.sides[:, : units.count], []
    for colour in range(colours.max() + 1):
        impulse = torch.from_numpy(colours == colour).to(like).unsqueeze(0)
        responses.append(units.evaluate(impulse, sides)[0][0])
    values = torch.stack(responses).numpy(force=True)[colours[heard.col], heard.row]
    return sparse.csr_array((values, heard.coords), shape=heard.shape)


def too_many(entries: float, edges: int) -> bool:
    """Whether a matrix with this many entries is out of proportion to the response's `edges`."""
    return entries > max(1e5, 30 * edges)


def _hears(circuit: Circuit, inputs: list[Any]) -> Any:
    """Which controls can reach each node of the output, given that of the inputs."""
    slots = list(inputs)
    for slot, operator, sources in circuit.operations:
        heard, nodes = (
            sum((slots[s] for s in sources[1:]), slots[sources[0]]),
            circuit.shapes[slot][0],
        )
        if isinstance(operator, Mix):
            heard = sparse.csr_array(np.tile(heard.sum(0) > 0, (nodes, 1)))
        elif isinstance(operator, Spread):
            ends = (operator.topology.targets, operator.topology.sources)
            into, out_of = (end.numpy(force=True).ravel() for end in ends)
            heard = _links(into, out_of, nodes, heard)
        elif isinstance(operator, Regroup):
            entries = np.arange(size := nodes * circuit.shapes[slot][1])
            heard = _links(entries * nodes // size, entries * operator.before // size, nodes, heard)
        slots.append(heard.astype(bool))
    return slots[-1]


def _links(targets: Any, sources: Any, nodes: int, heard: Any) -> Any:
    links = (np.ones(len(targets), dtype=bool), (targets, sources))
    return sparse.csr_array(links, shape=(nodes, heard.shape[0])) @ heard


def _colours(conflicts: Any) -> Any:
    """A greedy colouring of the graph with this adjacency matrix."""
    colours = np.full(conflicts.shape[0], -1)
    for node, others in enumerate(np.split(conflicts.indices, conflicts.indptr[1:-1])):
        taken = set(colours[others].tolist())
        colours[node] = next(c for c in range(len(colours)) if c not in taken)
    return colours
