"""Numba kernels on plain float64 arrays. Import them where they are used: Numba is slow to load."""

import hashlib
import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

# Numba renews a cached kernel when its own file changes, but not when one that it calls does.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES).hexdigest()[:8]
_OPTIONS = {"nogil": True, "fastmath": {"contract", "reassoc"}, "error_model": "numpy"}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile at the first call, and keep the result on disk if any folder can be written."""
    function.__qualname__ += f"_{_VERSION}"
    try:
        compiled = numba.njit(cache=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    except RuntimeError:
        compiled = numba.njit(no_cfunc_wrapper=True, **_OPTIONS)(function)
    _announce(compiled.stats.cache_path)
    return compiled


@cache
def _announce(folder: str | None) -> None:
    """Say why the first solve takes long."""
    if folder is None or not any(Path(folder).glob(f"*{_VERSION}*.nbi")):
        logging.getLogger("convexgraph").warning(
            "convexgraph is compiling its kernels, which takes about half a minute. %s",
            "Later runs reuse them." if folder else "Set NUMBA_CACHE_DIR to keep them.",
        )


def inner(function: Callable[..., Any]) -> Any:
    """The same for a function that only kernels call, which compiles faster."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
