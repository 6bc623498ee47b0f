"""Reuse of what a model made of a layout, from one step of a control loop to the next.

All weights and positions are compared entry by entry. A model with hooks, or with parts or
attributes that a user has added, is never reused.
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
_KNOWN = ("convexgraph.", "torch.nn.modules.container", "torch.nn.modules.activation")
_PLAIN = {bool, int, float, str, tuple, type(None)}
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


def reused(
    model: nn.Module, layout: Layout, dtype: torch.dtype, make: Callable[[], _Made]
) -> _Made:
    """What `make` gives. It may read only the model, the layout and `dtype`."""
    if not _ALLOWED.get():
        return make()
    own = tensors_of(model)
    given = [value for value in vars(layout).values() if isinstance(value, Tensor)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*own, *given)):
        return make()
    if (attributes := _attributes(model)) is None:
        return make()
    form = [getattr(value, "shape", value) for value in vars(layout).values()]
    key = (dtype, attributes, form, list(map(id, own)), torch.is_inference_mode_enabled())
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
    held = ((*part._parameters.values(), *part._buffers.values()) for part in _parts(module))
    return [tensor for tensors in held for tensor in tensors if tensor is not None]


def _parts(module: nn.Module) -> list[nn.Module]:
    found = [module]
    for part in found:
        found += [child for child in part._modules.values() if child is not None]
    return found


def _attributes(model: nn.Module) -> list[Any] | None:
    """Each part with its plain settings, or None if something else may decide what it computes."""
    hooks, found = torch.nn.modules.module, list[Any]()
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return None
    for part in _parts(model):
        own = [value for name, value in vars(part).items() if name[0] != "_"]
        foreign = not type(part).__module__.startswith(_KNOWN)
        if foreign or part._forward_hooks or part._forward_pre_hooks:
            return None
        if not _PLAIN.issuperset(map(type, own)):
            return None
        found += [id(part), *own]
    return found


@torch.no_grad()
def flattened(tensors: list[Tensor]) -> Tensor:
    """All their entries in one new vector."""
    return torch.cat([tensor.flatten() for tensor in tensors])
