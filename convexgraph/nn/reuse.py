"""Reuse of what a model made of a layout, from one step of a control loop to the next.

All weights and positions are compared entry by entry, so no way of changing them goes unseen.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from convexgraph.data import Layout

_Made = TypeVar("_Made")
_ALLOWED = ContextVar("allowed", default=False)
# Kept outside the models, so that it is neither copied nor saved with them.
_LAST = WeakKeyDictionary[nn.Module, tuple[Any, Tensor, Any]]()


@contextmanager
def reusing() -> Iterator[None]:
    """Allow reuse. Elsewhere, a tensor may carry a forward derivative, which no check sees."""
    token = _ALLOWED.set(True)
    try:
        yield
    finally:
        _ALLOWED.reset(token)


def reused(model: nn.Module, layout: Layout, settings: Any, make: Callable[[], _Made]) -> _Made:
    """What `make` gives. It may read only the model's tensors, the layout and these `settings`."""
    if not _ALLOWED.get():
        return make()
    own = tensors_of(model)
    given = [value for value in vars(layout).values() if isinstance(value, Tensor)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*own, *given)):
        return make()
    form = [getattr(value, "shape", value) for value in vars(layout).values()]
    key = (settings, form, list(map(id, own)), torch.is_inference_mode_enabled())
    values = torch.cat([flattened(own), *(part.to(own[0].device).flatten() for part in given)])
    last = _LAST.get(model)
    if (
        last is None
        or (last[0], last[1].device) != (key, values.device)
        or not last[1].equal(values)
    ):
        _LAST[model] = last = (key, values, make())
    return last[2]


def tensors_of(module: nn.Module) -> list[Tensor]:
    """All parameters and buffers, several times faster than the module's own iterators."""
    found, pending = list[Any](), list[Any]([module])
    while pending:
        if (part := pending.pop()) is not None:
            found += [*part._parameters.values(), *part._buffers.values()]
            pending += part._modules.values()
    return [tensor for tensor in found if tensor is not None]


@torch.no_grad()
def flattened(tensors: list[Tensor]) -> Tensor:
    """All their entries in one new vector."""
    return torch.cat([tensor.flatten() for tensor in tensors])
