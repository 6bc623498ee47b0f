"""Files that are written whole or not at all, and safetensors with a versioned header."""

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

FORMAT_VERSION = 1
WEIGHTS = Path(__file__).with_name("weights")
_HEADER_KEY = "convexgraph"

PathLike = str | os.PathLike[str]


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


def read_tensors(path: PathLike, *kinds: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read what `write_tensors` wrote, and require that its header names one of `kinds`."""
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
    if found not in kinds:
        raise ValueError(f"{path} is a file of kind {found!r}, where {kinds[0]!r} is needed")
    return tensors, header
