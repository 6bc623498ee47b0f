"""Users' own torch functions, whose derivatives come from autograd."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from convexgraph.nn.operators import TensorMap

_SEEDS_AT_ONCE = 128


@dataclass(frozen=True, eq=False)
class RowFunction:
    """A function of series `(*batch, steps, nodes)`, called on some flat rows of that batch.

    It may hold batched tensors of its own, so it always sees the whole batch. The other rows are
    filled with a copy of a given one, and their results are dropped.

    Attributes:
        function: returns the batch axes first. The others are flattened.
        rows: the rows that the arguments stand for.
    """

    function: Callable[..., Tensor]
    batch: torch.Size
    steps: int
    rows: Tensor

    def __call__(self, *arguments: Tensor) -> Tensor:
        total, series = self.batch.numel(), []
        for flat in arguments:
            filler = flat[0].detach() if len(flat) else flat.new_zeros(flat.shape[1])
            whole = filler.expand(total, -1).index_copy(0, self.rows.clone(), flat)
            series.append(whole.view(*self.batch, self.steps, flat.shape[1] // self.steps))
        result = self.function(*series)
        return result.reshape(total, result.shape[len(self.batch) :].numel())[self.rows.clone()]

    def map(self, function: TensorMap) -> "RowFunction":
        return replace(self, rows=function(self.rows, 0))


def in_double(function: Any) -> Any:
    """A module as a float64 copy whose tensors lead back to its own; anything else as it is."""
    if not isinstance(function, nn.Module):
        return function
    tensors = [t for t in chain(function.parameters(), function.buffers()) if t.is_floating_point()]
    if all(tensor.dtype == torch.float64 for tensor in tensors):
        return function
    with torch.inference_mode(False), torch.enable_grad():
        return copy.deepcopy(function, {id(tensor): tensor.double() for tensor in tensors})


@contextmanager
def recording(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """Turn autograd on, whatever mode the caller is in, with new leaves equal to `tensors`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield [tensor.detach().clone().requires_grad_() for tensor in tensors]


def gradients(output: Tensor, *inputs: Tensor, keep: bool = False) -> tuple[Tensor, ...]:
    """The gradients of the sum of `output`, zero where it is constant. `keep` adds a graph."""
    if not output.requires_grad:
        return tuple(map(torch.zeros_like, inputs))
    return torch.autograd.grad(
        output.sum(), inputs, create_graph=keep, retain_graph=True, materialize_grads=True
    )


def dense_jacobian(outputs: Tensor, inputs: Tensor, *, keep: bool = False) -> Tensor:
    """∂outputs/∂inputs of each batch row, `(batch, outputs, inputs)`."""
    blocks = []
    for seeds in outputs.new_ones(outputs.shape[1]).diag().split(_SEEDS_AT_ONCE):
        block = None
        if outputs.requires_grad:
            (block,) = torch.autograd.grad(
                outputs,
                inputs,
                seeds.unsqueeze(1).expand(-1, *outputs.shape),
                retain_graph=True,
                create_graph=keep,
                allow_unused=True,
                is_grads_batched=True,
            )
        blocks.append(inputs.new_zeros(len(seeds), *inputs.shape) if block is None else block)
    return torch.cat(blocks).transpose(0, 1).contiguous()


def dense_hessian(output: Tensor, inputs: Tensor) -> Tensor:
    """The Hessian of each batch row's share of `output`, `(batch, inputs, inputs)`."""
    return dense_jacobian(gradients(output, inputs, keep=True)[0], inputs)
