"""A network's description in evaluation order, with its values and adjoints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from convexgraph.checks import broadcast_batches
from convexgraph.nn.operators import Blend, Dense, Operator, Passing, Rectify, TensorMap
from convexgraph.nn.signals import Signal
from convexgraph.nn.topology import Topology

# One tensor for each activation layer, by the layer's slot.
PerLayer = Mapping[int, Tensor]
_LINEAR: dict[type, Any] = {
    Dense: {"bias": None},
    Blend: {"shift": None},
    Rectify: {"smooth": False},
}


@dataclass(frozen=True, eq=False)
class Circuit:
    """Numbered slots: the inputs, then one for each operation, with the output last.

    Attributes:
        shapes: `(nodes, channels)` of each slot.
        operations: `(slot, operator, source slots)`, in evaluation order.
    """

    shapes: tuple[tuple[int, int], ...]
    operations: tuple[tuple[int, Operator, tuple[int, ...]], ...]

    @classmethod
    def trace(cls, inputs: Sequence[Signal], output: Signal) -> "Circuit":
        """Collect the operations that lead from `inputs` to `output`."""
        slots = {signal: slot for slot, signal in enumerate(inputs)}
        operations = []
        pending = [output]
        while pending:
            signal = pending[-1]
            if signal in slots:
                pending.pop()
            elif signal.operator is None:
                raise ValueError("the output depends on a signal that is not among the inputs")
            elif missing := [source for source in signal.sources if source not in slots]:
                pending += missing
            else:
                slots[signal] = len(slots)
                sources = tuple(slots[source] for source in signal.sources)
                operations.append((slots[signal], signal.operator, sources))
        if slots[output] != len(slots) - 1:
            raise ValueError("an input that is also the output must be the last input")
        return cls(tuple((signal.nodes, signal.channels) for signal in slots), tuple(operations))

    @cached_property
    def tensors(self) -> list[tuple[Tensor, int]]:
        """Each tensor with the number of its own axes, in the order in which `map` visits them."""
        found: list[tuple[Tensor, int]] = []

        def note(tensor: Tensor, rank: int) -> Tensor:
            found.append((tensor, rank))
            return tensor

        for _, operator, _ in self.operations:
            operator.map(note)
        return found

    @cached_property
    def batch_shape(self) -> torch.Size:
        batches = (tensor.shape[: tensor.ndim - rank] for tensor, rank in self.tensors)
        return broadcast_batches({f"weight {index}": batch for index, batch in enumerate(batches)})

    @property
    def form(self) -> tuple[Any, ...]:
        """Equal for circuits that differ in their weights alone."""
        kinds = [(type(op), at, *map(_form, vars(op).values())) for _, op, at in self.operations]
        return self.shapes, tuple(kinds)

    @property
    def activations(self) -> list[tuple[int, Rectify, int]]:
        """The slot, the operator and the source slot of each activation layer."""
        return [(slot, op, at[0]) for slot, op, at in self.operations if isinstance(op, Rectify)]

    def run(self, inputs: Sequence[Tensor], gains: PerLayer | None = None) -> list[Tensor]:
        """The value of every slot. With `gains`, each PReLU is that fixed linear piece."""
        values = list(inputs)
        for slot, operator, sources in self.operations:
            if gains is not None and isinstance(operator, Rectify) and not operator.smooth:
                values.append(values[sources[0]] * gains[slot])
            else:
                values.append(operator.value(*[values[source] for source in sources]))
        return values

    def pull(
        self, seeds: PerLayer, gains: PerLayer, *, within_nodes: bool = False
    ) -> dict[int, Tensor]:
        """Carry cotangents back from the slots in `seeds` to every slot that those depend on.

        Args:
            gains: each activation's derivative.
            within_nodes: stop where messages are passed between nodes.
        """
        cotangents = dict(seeds)
        for slot, operator, sources in reversed(self.operations):
            if slot not in cotangents or (within_nodes and isinstance(operator, Passing)):
                continue
            if isinstance(operator, Rectify):
                parts: Sequence[Tensor] = (cotangents[slot] * gains[slot],)
            else:
                parts = operator.pull(cotangents[slot])
            for source, part in zip(sources, parts, strict=True):
                accumulate(cotangents, source, part)
        return cotangents

    def linear(self) -> "Circuit":
        """The same circuit with no biases and shifts, and with PReLU for its smooth form."""
        changed = (
            (s, replace(op, **_LINEAR.get(type(op), {})), at) for s, op, at in self.operations
        )
        return Circuit(self.shapes, tuple(changed))

    def map(self, function: TensorMap) -> "Circuit":
        """The same circuit with `function` applied to each of its tensors."""
        mapped = [function(*pair) for pair in self.tensors]
        if all(new is old for new, (old, _) in zip(mapped, self.tensors, strict=True)):
            return self
        results = iter(mapped)
        operations = tuple(
            (s, op.map(lambda *_: next(results)), at) for s, op, at in self.operations
        )
        return Circuit(self.shapes, operations)


def _form(part: Any) -> Any:
    if isinstance(part, Topology):
        return tuple(ends.numpy(force=True).tobytes() for ends in (part.sources, part.targets))
    if isinstance(part, tuple):
        return tuple(map(_form, part))
    return Tensor if isinstance(part, Tensor) else part


def accumulate(tensors: dict[int, Tensor], slot: int, value: Tensor) -> dict[int, Tensor]:
    """Add `value` to what `tensors` holds at `slot`, and return `tensors`."""
    tensors[slot] = tensors[slot] + value if slot in tensors else value
    return tensors
