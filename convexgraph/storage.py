"""Model files: safetensors with a versioned JSON header. Nothing is pickled."""

import json
import os
import uuid
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from convexgraph.checks import check_finite
from convexgraph.nn import ICGRNN

FORMAT_VERSION = 1
PRETRAINED = ("heat", "joule", "radiating", "heat-grnn")
_HEADER_KEY = "convexgraph"

PathLike = str | os.PathLike[str]


def save(model: ICGRNN, path: PathLike) -> None:
    """Write `model` to `path`. A file already there stays whole until the new one is complete."""
    if type(model) is not ICGRNN:
        raise TypeError(f"save takes an ICGRNN and then a path, not a {type(model).__name__}")
    tensors = model.state_dict()
    for name, tensor in tensors.items():
        check_finite(f"the model's {name}", tensor)
    write_tensors(path, tensors, {"kind": "ICGRNN", "config": model.config})


def load(path: PathLike) -> ICGRNN:
    """Read a model that `save` wrote. It comes back on the CPU, in the dtype that it had."""
    tensors, header = read_tensors(path, "ICGRNN")
    try:
        # The tensors, not the header, decide how much memory a damaged file can ask for.
        if sum(header["config"][f"{part}_layers"] for part in ("update", "decoder")) > len(tensors):
            raise ValueError("it lists more layers than it has tensors")
        with torch.device("meta"):
            model = ICGRNN(**header["config"])
        model.load_state_dict(tensors, assign=True)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged: its weights do not fit its config: {error}") from None
    for name, tensor in tensors.items():
        check_finite(f"{name} in {path}", tensor)
    return model


def pretrained(name: str) -> ICGRNN:
    """A fresh copy of the shipped model of the plant `name`, for controls in [0, 50]."""
    if name not in PRETRAINED:
        raise ValueError(f"no pretrained model is called {name!r}: choose {', '.join(PRETRAINED)}")
    shipped = resources.files("convexgraph") / "weights" / f"{name}.safetensors"
    with resources.as_file(shipped) as path:
        return load(path)


def check_writable(path: PathLike) -> None:
    """Refuse a path that cannot be written, before any long job is spent on it."""
    target = Path(path)
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder: give the name of a file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: the folder {target.parent} is read-only")


def write_tensors(path: PathLike, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Write a safetensors file, with `header` in its metadata."""
    content = safetensors.torch.save(
        {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()},
        {_HEADER_KEY: json.dumps({"version": FORMAT_VERSION, **header})},
    )
    write_whole(path, content)


def write_whole(path: PathLike, content: bytes) -> None:
    """Write atomically: to a new file beside `path`, which then takes its name."""
    check_writable(path)
    target = Path(path).resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                partial.chmod(target.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read_tensors(path: PathLike, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read what `write_tensors` wrote, and require that its header names this `kind`."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file at {path}")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from None
    try:
        header = json.loads(metadata[_HEADER_KEY])
        newer, found = header["version"] > FORMAT_VERSION, header["kind"]
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{path} has no convexgraph header: it was not written by save") from None
    if newer:
        raise ValueError(
            f"{path} has format version {header['version']}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade convexgraph"
        )
    if found != kind:
        raise ValueError(f"{path} is a file of kind {found!r}, where {kind!r} is needed")
    return tensors, header
