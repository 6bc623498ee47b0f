"""A circuit read as tangents, with all that happens within a node folded into small matrices."""

import torch
from torch import Tensor

from convexgraph.nn.circuit import Circuit, PerLayer
from convexgraph.nn.operators import Mix


class Tangents:
    """Pushes many tangents at once through a circuit on fixed linear pieces.

    Between two rounds of message passing, any chain of layers is one matrix at each node. Those
    matrices are found once, for all steps, so the depth of the network costs nothing for each
    tangent.

    Args:
        gains: each activation's derivative, `(steps, batch, nodes, channels)`.
        like: a tensor that gives the dtype and the device.
    """

    def __init__(self, circuit: Circuit, gains: PerLayer, like: Tensor) -> None:
        self._mixes = [(s, op, at[0]) for s, op, at in circuit.operations if isinstance(op, Mix)]
        self._output = len(circuit.shapes) - 1
        roots = set(range(len(circuit.shapes) - len(circuit.operations)))
        roots |= {slot for slot, _, _ in self._mixes}
        self._matrices: dict[int, dict[int, Tensor]] = {}
        for sink in {self._output, *(source for _, _, source in self._mixes)} - roots:
            channels = circuit.shapes[sink][1]
            seeds = torch.eye(channels, dtype=like.dtype, device=like.device)[:, None, None, None]
            pulled = circuit.pull({sink: seeds}, gains, within_nodes=True)
            self._matrices[sink] = {
                root: pulled[root].movedim(0, -2).contiguous() for root in roots & pulled.keys()
            }

    def push(self, inputs: dict[int, Tensor], step: int | None = None) -> Tensor:
        """The output's tangents from those of the given inputs; the other inputs stay still.

        Tangents are `(batch, nodes, channels, count)` at one `step`, and with no step they have
        a leading axis for all steps.
        """
        known = dict(inputs)
        for slot, mix, source in self._mixes:
            tangents = self._gather(source, known, step)
            if tangents is not None:
                mixed = mix.value(tangents.flatten(-2))
                known[slot] = mixed.unflatten(-1, (-1, tangents.shape[-1]))
        output = self._gather(self._output, known, step)
        if output is None:
            raise ValueError("the network's output does not depend on one of its inputs")
        return output

    def _gather(self, sink: int, known: dict[int, Tensor], step: int | None) -> Tensor | None:
        if sink not in self._matrices:
            return known.get(sink)
        terms = [
            (matrix if step is None else matrix[min(step, len(matrix) - 1)]) @ known[root]
            for root, matrix in self._matrices[sink].items()
            if root in known
        ]
        return sum(terms[1:], terms[0]) if terms else None
