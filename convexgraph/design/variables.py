"""The tensors that a design moves, and the box that they stay in."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from convexgraph.checks import check_choice, check_finite, first_index, quantity
from convexgraph.data import Layout

Move = str | Mapping[str, Tensor]
_PARTS = {"actuators": ("actuators",), "sensors": ("sensors",), "both": ("sensors", "actuators")}


class Variables:
    """Named leaf tensors, seen as one float64 vector in the unit box.

    Attributes:
        layout: the layout that follows them.
    """

    def __init__(self, move: Move, within: Any, layout: Layout | None, model: Any) -> None:
        if isinstance(move, str):
            check_choice("move", move, _PARTS)
            if not isinstance(layout, Layout):
                raise TypeError(f"move is {move!r}, so layout must be a Layout, not {layout!r:.60}")
            layout = layout.detached()
            move = {name: getattr(layout, name) for name in _PARTS[move]}
        if not isinstance(move, Mapping) or not move:
            raise TypeError('move must be a word, or tensors by name: {"budget": budget}')
        if isinstance(within, Mapping) and (unknown := within.keys() - move.keys()):
            raise ValueError(f"within names {min(unknown)!r}, but what moves is {', '.join(move)}")
        self.layout, self.tensors, boxes = layout, dict(move), []
        for name, tensor in self.tensors.items():
            if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.is_leaf):
                raise TypeError(f"{name} must be a floating-point tensor, not computed from others")
            box = within.get(name) if isinstance(within, Mapping) else within
            boxes.append(
                _box(name, tensor, _region(name, tensor, layout, model) if box is None else box)
            )
        self._low, self._high = (torch.cat(ends) for ends in zip(*boxes, strict=True))

    def read(self) -> Tensor:
        """Where the tensors are now."""
        values = _flat([tensor.detach() for tensor in self.tensors.values()])
        return ((values - self._low) / (self._high - self._low)).nan_to_num(0.0)

    def write(self, place: Tensor) -> None:
        values = self._low.lerp(self._high, place.detach()).clamp(self._low, self._high)
        tensors = self.tensors.values()
        for tensor, part in zip(tensors, values.split([t.numel() for t in tensors]), strict=True):
            tensor.data.copy_(part.view(tensor.shape))

    def values(self) -> dict[str, Tensor]:
        return {name: tensor.detach().clone() for name, tensor in self.tensors.items()}

    def gradient(self, value: Tensor) -> Tensor:
        """That of `value` in the unit box."""
        tensors = list(self.tensors.values())
        found: Sequence[Tensor | None] = [None] * len(tensors)
        if value.requires_grad:
            found = torch.autograd.grad(value, tensors, retain_graph=True, allow_unused=True)
        for name, gradient in zip(self.tensors, found, strict=True):
            if gradient is None:
                raise ValueError(f"nothing depends on {name}: name the very tensor that is read")
        return _flat(found) * (self._high - self._low)

    def check_read_anew(self, first: Tensor, second: Tensor) -> None:
        """Given two evaluations, refuse a tensor that enters through a value computed only once."""
        readers = [_readers(value) for value in (first, second)]
        for name, tensor in self.tensors.items():
            if readers[0].get(id(tensor), set()) & readers[1].get(id(tensor), set()):
                raise ValueError(
                    f"something was computed from {name} beforehand, and would not follow it: "
                    "name the very tensor that is read, or compute that in past, reference or loss"
                )

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Let the tensors move and take gradients, and then put them back as they were."""
        origins = [(t, t.data.clone(), t.requires_grad) for t in self.tensors.values()]
        try:
            for tensor in self.tensors.values():
                tensor.requires_grad_()
            with torch.enable_grad():
                yield
        finally:
            for tensor, origin, flag in origins:
                tensor.requires_grad_(flag).data.copy_(origin)


def _readers(value: Tensor) -> dict[int, set[Any]]:
    """The nodes of the autograd graph that read each leaf, by the leaf's `id`."""
    readers, seen, pending = dict[int, set[Any]](), set[Any](), [value.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            for source, _ in node.next_functions:
                readers.setdefault(id(getattr(source, "variable", None)), set()).add(node)
                pending.append(source)
    return readers


def _flat(tensors: Sequence[Any]) -> Tensor:
    return torch.cat([tensor.double().flatten() for tensor in tensors])


def _region(name: str, tensor: Tensor, layout: Layout | None, model: Any) -> tuple[Tensor, Tensor]:
    """The model's range of positions, widened to hold the start."""
    known = getattr(model, "position_range", None)
    if known is None or layout is None or all(t is not tensor for t in layout.tensors().values()):
        raise ValueError(f"{name} has no bounds: pass within={{{name!r}: (lower, upper)}}")
    return tensor.detach().clamp_max(known[0]), tensor.detach().clamp_min(known[1])


def _box(name: str, tensor: Tensor, box: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(box, Sequence) or len(box) != 2:
        raise TypeError(f"within must give {name} a pair (lower, upper), not {box!r:.60}")
    ends = [torch.as_tensor(quantity("within", end), dtype=torch.float64).detach() for end in box]
    try:
        low, high = (end.to(tensor).expand_as(tensor) for end in ends)
    except RuntimeError:
        raise ValueError(f"within does not broadcast to {name}'s {tuple(tensor.shape)}") from None
    check_finite("within", high - low)
    if (outside := ~((low <= tensor) & (tensor <= high))).any():
        index = first_index(outside)
        raise ValueError(
            f"{name} starts at {tensor[index].item():.6g}, outside its bounds "
            f"[{low[index].item():.6g}, {high[index].item():.6g}]: widen within"
        )
    return _flat([low]), _flat([high])
