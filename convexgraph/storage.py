"""Model files. Nothing is pickled."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from convexgraph.checks import check_finite
from convexgraph.files import WEIGHTS, PathLike, read_tensors, write_tensors
from convexgraph.nn import ARX, ICGRNN, LogModel
from convexgraph.solvers import QPSolver

PRETRAINED = ("heat", "joule", "radiating", "heat-grnn", "qp")
_KINDS = {kind.__name__: kind for kind in (ICGRNN, LogModel, ARX, QPSolver)}
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)


class _Allowance(TorchFunctionMode):
    """Stops a constructor that asks for far more than `values` values.

    The meta device would allocate nothing, but arithmetic on it imports torch's compiler.
    """

    def __init__(self, values: int) -> None:
        super().__init__()
        self.left = 20 * values + 100_000

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FACTORIES:
            self.left -= torch.empty(*args, device="meta").numel()
            if self.left < 0:
                raise ValueError("it lists more weights than it has")
        return func(*args, **(kwargs or {}))


def save(model: ICGRNN | LogModel | ARX | QPSolver, path: PathLike) -> None:
    """Write `model` to `path`. A file already there stays whole until the new one is complete."""
    if type(model) not in _KINDS.values():
        raise TypeError(
            "save takes an ICGRNN, a model of a log or a QPSolver, and then a path, "
            f"not a {type(model).__name__}"
        )
    tensors = model.state_dict()
    for name, tensor in tensors.items():
        check_finite(f"the model's {name}", tensor)
    write_tensors(path, tensors, {"kind": type(model).__name__, "config": model.config})


def load(path: PathLike) -> Any:
    """Read a model that `save` wrote. It comes back on the CPU, in the dtype that it had."""
    tensors, header = read_tensors(path, *_KINDS)
    try:
        # The tensors, not the header, decide how much memory a damaged file can ask for.
        config = dict(header["config"])
        if sum(config.get(f"{part}_layers", 0) for part in ("update", "decoder")) > len(tensors):
            raise ValueError("it lists more layers than it has tensors")
        allowance = _Allowance(sum(tensor.numel() for tensor in tensors.values()))
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), allowance:
            model = _KINDS[header["kind"]](**config)
        model.load_state_dict(tensors, assign=True)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: its weights do not fit its config: {error}") from None
    for name, tensor in tensors.items():
        check_finite(f"{name} in {path}", tensor)
    return model


def pretrained(name: str) -> Any:
    """A fresh copy of a plant's shipped `ICGRNN`, for controls in [0, 50], or the `QPSolver`."""
    if name not in PRETRAINED:
        raise ValueError(f"no pretrained model is called {name!r}: choose {', '.join(PRETRAINED)}")
    return load(WEIGHTS / f"{name}.safetensors")
