"""Checks on what users pass in. Each error names the argument, the value and the cure."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Quantity = float | Tensor


def as_floating(
    name: str, value: Any, dtype: torch.dtype | None = None, device: torch.device | None = None
) -> Tensor:
    """Return `value` as a floating-point tensor; a tensor that already is one is left as it is.

    Args:
        device: where numbers, lists and arrays go, since they have none. A tensor keeps its own.
    """
    if isinstance(value, np.ndarray):
        value = value.copy()  # torch takes neither a reversed nor a read-only array
    try:
        tensor = torch.as_tensor(value, dtype=dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor or numbers, not {value!r:.60}") from error
    if tensor.is_complex():
        raise TypeError(f"{name} is complex: pass real numbers")
    if device is not None and not isinstance(value, Tensor):
        tensor = tensor.to(device)
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())


def quantity(name: str, value: Any) -> Quantity:
    """A number as a float, a tensor as it is, and a list or an array as a float64 tensor."""
    if isinstance(value, Real):
        return float(value)
    return as_floating(name, value, dtype=None if isinstance(value, Tensor) else torch.float64)


def beside_history(name: str, value: Any, states: Tensor) -> Tensor:
    """A `quantity` as a float64 tensor on the device of a history's `states`.

    Costs and limits keep a list as a CPU tensor, so what is on the CPU is copied over.
    """
    if isinstance(value, Tensor) and value.ndim and not value.is_cpu:
        check_devices({"the history": states, name: value})
    return torch.as_tensor(quantity(name, value), dtype=torch.float64).to(states.device)


def hold(module: nn.Module, name: str, value: Quantity | None) -> None:
    """Store `value` so that it moves with `module`, and trains with it if it is a `Parameter`."""
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        module.register_buffer(name, value)
    else:
        setattr(module, name, value)


def check_finite(name: str, tensor: Tensor, *, allow_infinite: bool = False) -> None:
    """Refuse NaN and, unless it is allowed, infinity."""
    if math.isfinite(tensor.detach().sum()):
        return
    bad = tensor.isnan() if allow_infinite else ~tensor.isfinite()
    if bad.any():
        index = first_index(bad)
        value = "NaN" if tensor[index].isnan() else "infinity"
        place = f" at index {index}" if index else ""
        raise ValueError(f"{name} holds {value}{place}: pass finite numbers")


def check_count(name: str, value: Any, *, least: int = 1) -> None:
    """Refuse anything but a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Refuse anything but one of these words."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}: choose from {', '.join(map(repr, choices))}")


def check_positive(name: str, value: float) -> None:
    """Refuse anything but a finite number above zero."""
    if not 0 < value < math.inf:
        raise ValueError(f"{name} is {value}: pass a positive number")


def check_series(name: str, tensor: Tensor, count: int, node: str) -> None:
    """Require finite values of shape `(..., steps, count)`, one column a sensor or actuator."""
    if tensor.ndim < 2 or tensor.shape[-2] == 0:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}: pass (..., steps, {node}s), "
            "with at least one step"
        )
    if tensor.shape[-1] != count:
        raise ValueError(
            f"{name} has {tensor.shape[-1]} {node}s but layout has {count}: "
            f"pass one column for each {node}"
        )
    check_finite(name, tensor)


def check_devices(tensors: Mapping[str, Tensor]) -> None:
    """Require one device for all the named tensors."""
    (first, anchor), *others = tensors.items()
    for name, tensor in others:
        if tensor.device != anchor.device:
            raise ValueError(
                f"{name} is on {tensor.device} but {first} is on {anchor.device}: "
                "move them to one device"
            )


def check_edge_shape(name: str, edges: Tensor, otherwise: str = "") -> None:
    """Require whole numbers of shape `(2, edges)`. `otherwise` adds to the cure."""
    if edges.ndim != 2 or len(edges) != 2 or edges.dtype not in (torch.int64, torch.int32):
        raise ValueError(
            f"{name} is {edges.dtype} of shape {tuple(edges.shape)}: "
            f"pass whole numbers (2, edges){otherwise}"
        )


def check_indices(cause: str, indices: Tensor, count: int) -> None:
    """Require that all run from 0 to `count` - 1. `cause` comes before the one that does not."""
    for index in map(int, indices.aminmax()) if indices.numel() else ():
        if not 0 <= index < count:
            raise ValueError(f"{cause} {index}, but those run from 0 to {count - 1}")


def broadcast_batches(batches: Mapping[str, Sequence[int]]) -> torch.Size:
    """Broadcast the named batch shapes by torch's rules."""
    shapes = {name: tuple(shape) for name, shape in batches.items() if len(shape)}
    if not shapes:
        return torch.Size()
    try:
        return torch.Size(np.broadcast_shapes(*shapes.values()))
    except ValueError:
        listed = ", ".join(f"{name} has {shape}" for name, shape in shapes.items())
        raise ValueError(f"the batch axes do not broadcast: {listed}") from None


def first_index(mask: Tensor) -> tuple[int, ...]:
    """The index of the first true entry."""
    return tuple(mask.nonzero()[0].tolist())
