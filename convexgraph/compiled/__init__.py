"""Numba kernels on plain float64 arrays. Import them where they are used: Numba is slow to load."""

import hashlib
from collections.abc import Callable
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
        return numba.njit(cache=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    except RuntimeError:
        return numba.njit(no_cfunc_wrapper=True, **_OPTIONS)(function)


def inner(function: Callable[..., Any]) -> Any:
    """The same for a function that only kernels call, which compiles faster."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
