"""Handing the rows of a batch to a compiled kernel."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

_WORK_OF_A_THREAD = 1_000_000


def by_rows(
    kernel: Callable[..., None], given: Sequence[Tensor], found: Sequence[Tensor], work: int
) -> list[Tensor]:
    """Let a compiled `kernel` fill `found`. It gets arrays on the CPU, in threads if that pays.

    Args:
        work: about the nanoseconds that one row takes.
    """
    arrays = [np.ascontiguousarray(tensor.numpy(force=True)) for tensor in (*given, *found)]
    batch = len(arrays[0])
    threads = min(torch.get_num_threads(), batch, batch * work // _WORK_OF_A_THREAD)
    if threads > 1:
        ends = [batch * index // threads for index in range(threads + 1)]
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda a, b: kernel(*(x[a:b] for x in arrays)), ends, ends[1:]))
    else:
        kernel(*arrays)
    return [torch.from_numpy(array).to(found[0].device) for array in arrays[len(given) :]]
