"""CUDA's rules about devices, enforced on CPU tensors. It shows nothing of CUDA's kernels.

A default device of "meta" would also expose a tensor that is made without the input's device. But
it refuses what CUDA allows, such as a scalar or an index on the CPU, and it allows `.numpy()`.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CUDA = torch.device("cuda", 0)
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_ACROSS = {"copy_", "expand_as", "view_as", "reshape_as", "__set__", "_parse_to"}


@contextmanager
def pretend_cuda():
    """All tensors claim to be on a GPU, but those that are made on the CPU inside this block."""
    from_numpy = torch.from_numpy
    with (
        patch.object(torch, "from_numpy", lambda array: _placed(from_numpy(array), host=True)),
        # Otherwise the mode is lifted for the whole backward pass.
        patch.object(torch.autograd, "has_torch_function", lambda _: False),
        patch.object(torch._tensor, "has_torch_function_unary", lambda _: False),
        _Rules(),
    ):
        yield


def _on_host(tensor):
    return vars(tensor).get("on_host", False)


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def _placed(result, *, host):
    for tensor in _tensors(result):
        tensor.on_host = host
    return result


class _Rules(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        tensors = _tensors([*args, *kwargs.values()])
        if name == "__get__" and not _on_host(args[0]):
            claims = {"device": CUDA, "is_cpu": False, "is_cuda": True}
            if (field := getattr(function.__self__, "__name__", "")) in claims:
                return claims[field]
        if name in ("numpy", "__array__") and not (_on_host(args[0]) or kwargs.get("force")):
            raise TypeError("cannot convert a CUDA tensor to NumPy")

        named = [a for a in args[1:] if name == "to" and isinstance(a, str | torch.device)]
        target = "cpu" if name == "cpu" else next(iter(named), kwargs.get("device"))
        if target is not None:
            host = torch.device(target).type == "cpu"
            args = ["cpu" if a is target else a for a in args]
            kwargs |= {"device": "cpu"} if "device" in kwargs else {}
        elif name in ("to", "type_as"):
            host = _on_host(tensors[-1])
        elif name in _ACROSS or name.startswith("new_"):
            host = bool(tensors) and _on_host(tensors[0])
        else:
            host = _common_place(name, args, tensors)
        if kwargs.get("generator") is not None and not host:
            raise RuntimeError(f"{name} got a CPU generator for a CUDA tensor")

        result = function(*args, **kwargs)
        if tensors and result is tensors[0] and host != _on_host(result):
            if name not in ("to", "cpu", "as_tensor", "type_as"):
                raise RuntimeError(f"{name} writes a CUDA tensor into a CPU tensor")
            result = result.clone()
        return _placed(result, host=host)


def _common_place(name, args, tensors):
    """Whether the result is on the CPU. Scalars and indices from there may meet CUDA tensors."""
    if name in _INDEXING:
        if _on_host(args[0]) and not all(map(_on_host, _tensors(args[1]))):
            raise RuntimeError("a CPU tensor is indexed by a CUDA tensor")
        return _on_host(args[0])
    if all(map(_on_host, tensors)):
        return True
    if any(_on_host(t) and (t.ndim or name in ("stack", "cat")) for t in tensors):
        raise RuntimeError(f"{name} got tensors on both the CPU and CUDA")
    return False
