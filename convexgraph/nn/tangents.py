"""A circuit read as tangents, with all that happens within a node folded into small matrices."""

from torch import Tensor

from convexgraph.nn.circuit import Circuit, PerLayer, accumulate
from convexgraph.nn.operators import Passing


class Tangents:
    """Pushes many tangents at once through a linearised circuit.

    Between two rounds of message passing, any chain of layers is one matrix at each node. Those
    matrices are found once, for all steps, so the depth of the network costs nothing for each
    tangent. Tangents are `(batch, nodes, channels, count)` at one step, and with no step they have
    a leading axis for all steps.

    Args:
        gains: each activation's derivative, `(steps, batch, nodes, channels)`.
        like: a tensor that gives the dtype and the device.
        weights: for `bend`, a weight for each value in some slots, in the same shape.
    """

    def __init__(
        self, circuit: Circuit, gains: PerLayer, like: Tensor, weights: PerLayer | None = None
    ) -> None:
        self._mixes = [
            (s, op, at[0]) for s, op, at in circuit.operations if isinstance(op, Passing)
        ]
        self._output = len(circuit.shapes) - 1
        roots = set(range(len(circuit.shapes) - len(circuit.operations)))
        roots |= {slot for slot, _, _ in self._mixes}

        def fold(sink: int) -> dict[int, Tensor]:
            seeds = like.new_ones(circuit.shapes[sink][1]).diag()[:, None, None, None]
            pulled = circuit.pull({sink: seeds}, gains, within_nodes=True)
            return {r: pulled[r].movedim(0, -2).contiguous() for r in roots & pulled.keys()}

        sinks = {self._output, *(source for _, _, source in self._mixes)} - roots
        self._matrices = {sink: fold(sink) for sink in sinks}
        self._curvatures: dict[int, dict[int, Tensor]] = {}
        for slot, weight in (weights or {}).items():
            folded = fold(slot)
            for root, left in folded.items():
                weighted = (left * weight.unsqueeze(-1)).mT
                for other, right in folded.items():
                    accumulate(self._curvatures.setdefault(root, {}), other, weighted @ right)

    def push(self, inputs: dict[int, Tensor], step: int | None = None) -> Tensor:
        """The output's tangents from those of the given inputs; the other inputs stay still."""
        output = self._gather(self._output, self._spread(inputs, step), step)
        if output is None:
            raise ValueError("the network's output does not depend on one of its inputs")
        return output

    def bend(
        self, inputs: dict[int, Tensor], output: Tensor | None, step: int | None = None
    ) -> dict[int, Tensor]:
        """Pull back the cotangents `output`, and each weighted value's weighted tangents."""
        known = self._spread(inputs, step) if self._curvatures else {}
        products = {root: _combine(row, known, step) for root, row in self._curvatures.items()}
        pulled = {root: product for root, product in products.items() if product is not None}

        def scatter(sink: int, cotangent: Tensor) -> None:
            if sink not in self._matrices:
                accumulate(pulled, sink, cotangent)
            for root, matrix in self._matrices.get(sink, {}).items():
                accumulate(pulled, root, _at(matrix, step).mT @ cotangent)

        if output is not None:
            scatter(self._output, output)
        for slot, mix, source in reversed(self._mixes):
            if slot in pulled:
                (back,) = mix.pull(pulled[slot].flatten(-2))
                scatter(source, back.unflatten(-1, (-1, pulled[slot].shape[-1])))
        return pulled

    def _spread(self, inputs: dict[int, Tensor], step: int | None) -> dict[int, Tensor]:
        known = dict(inputs)
        for slot, mix, source in self._mixes:
            tangents = self._gather(source, known, step)
            if tangents is not None:
                mixed = mix.value(tangents.flatten(-2))
                known[slot] = mixed.unflatten(-1, (-1, tangents.shape[-1]))
        return known

    def _gather(self, sink: int, known: dict[int, Tensor], step: int | None) -> Tensor | None:
        if sink not in self._matrices:
            return known.get(sink)
        return _combine(self._matrices[sink], known, step)


def _combine(matrices: PerLayer, known: PerLayer, step: int | None) -> Tensor | None:
    terms = [_at(matrix, step) @ known[root] for root, matrix in matrices.items() if root in known]
    return sum(terms[1:], terms[0]) if terms else None


def _at(matrix: Tensor, step: int | None) -> Tensor:
    return matrix if step is None else matrix[min(step, len(matrix) - 1)]
