"""A maximum as rounds of max(a, b) = b + max(a - b, 0), so that solvers see only units.

A tie in the maximum is then a unit on its kink, and needs no code of its own. Holding that unit on
a line gives a convex combination of a and b, so lower bounds stay valid.
"""

import torch
from torch import Tensor

from convexgraph.nn.circuit import Circuit
from convexgraph.nn.operators import Maximum
from convexgraph.nn.signals import Signal
from convexgraph.nn.topology import Topology


def lowered(circuit: Circuit, like: Tensor) -> Circuit:
    """The same function with no `Maximum`, in the dtype and on the device of `like`."""
    if not any(isinstance(operator, Maximum) for _, operator, _ in circuit.operations):
        return circuit
    count = len(circuit.shapes) - len(circuit.operations)
    signals = [Signal(*shape, free=True) for shape in circuit.shapes[:count]]
    for slot, operator, sources in circuit.operations:
        first, *others = (signals[source] for source in sources)
        if isinstance(operator, Maximum):
            signals.append(_tournament(first, operator.topology, like))
        else:
            signals.append(first.then(operator, *circuit.shapes[slot], *others))
    return Circuit.trace(signals[:count], signals[-1])


def _tournament(x: Signal, topology: Topology, like: Tensor) -> Signal:
    rounds, last = topology.kept("tournament", lambda: _rounds(topology))
    for seconds, differences, places in rounds:
        signs = like.new_tensor([1.0, -1.0]).repeat_interleave(differences.n_targets)
        leads = x.spread(differences, signs).rectify(like.new_zeros(x.channels))
        x = x.spread(seconds).plus(leads.spread(places))
    return x.spread(last)


def _rounds(topology: Topology) -> tuple[list[tuple[Topology, ...]], Topology]:
    """For each round, the maps to each b, to each a - b and back; and that to the targets."""
    size, rounds = topology.n_sources, list[tuple[Topology, ...]]()
    # An edge that is listed twice would only tie with itself.
    pairs = (topology.targets * size + topology.sources).unique()
    owners, players = pairs // max(size, 1), pairs % max(size, 1)
    while True:
        index = torch.arange(len(owners), device=owners.device)
        stays = (index - torch.searchsorted(owners, owners)) % 2 == 0
        if stays.all():
            return rounds, Topology(players, owners, size, topology.n_targets)
        rivals, seconds = index[~stays], Topology.picking(players[stays], size)
        matches = index[: len(rivals)]
        ends = torch.cat([players[rivals], players[rivals - 1]])
        places = Topology(matches, stays.cumsum(0)[rivals] - 1, len(rivals), seconds.n_targets)
        rounds.append((seconds, Topology(ends, matches.repeat(2), size, len(rivals)), places))
        owners, size = owners[stays], seconds.n_targets
        players = index[:size]
