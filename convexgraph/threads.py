"""Handing the rows of a batch to a compiled kernel."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

_Result = TypeVar("_Result")
_WORK_OF_A_THREAD = 1_000_000


def in_threads(task: Callable[[slice], _Result], count: int, work: int) -> list[_Result]:
    """Share `count` items out among as many of torch's threads as pay, each with one slice.

    Args:
        work: about the nanoseconds that one item takes.
    """
    threads = min(torch.get_num_threads(), count, count * work // _WORK_OF_A_THREAD)
    if threads < 2:
        return [task(slice(0, count))]
    shares = [slice(count * k // threads, count * (k + 1) // threads) for k in range(threads)]
    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(task, shares[1:])
        return [task(shares[0]), *others]


def by_rows(
    kernel: Callable[..., None], given: Sequence[Tensor], found: Sequence[Tensor], work: int
) -> list[Tensor]:
    """Let `kernel` fill `found`, from arrays on the CPU. `work` is that of one row."""
    arrays = [np.ascontiguousarray(tensor.numpy(force=True)) for tensor in (*given, *found)]
    in_threads(lambda rows: kernel(*(array[rows] for array in arrays)), len(arrays[0]), work)
    return [torch.from_numpy(array).to(found[0].device) for array in arrays[len(given) :]]
