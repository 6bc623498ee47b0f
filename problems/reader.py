"""Checks and flattens what users give for each step and node."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from convexgraph.checks import beside_history, broadcast_batches, check_finite
from convexgraph.data import History, Layout


class Reader:
    """Reads values that broadcast to `(..., steps, nodes)`. Read all of them, and then flatten.

    A `node` is `"sensor"`, `"actuator"`, or `"total"` for one value in each step.

    Args:
        batch: the batch shape of the dynamics.
    """

    def __init__(self, layout: Layout | None, past: History, steps: int, batch: torch.Size) -> None:
        self.like, self.steps = past.states.new_empty(0, dtype=torch.float64), steps
        n, m = past.states.shape[-1], past.controls.shape[-1]
        self.counts = {"sensor": n, "actuator": m, "total": 1}
        self.masks = {node: getattr(layout, f"{node}_mask", None) for node in self.counts}
        self._owner = "history" if layout is None else "layout"
        self._batches = {"history" if layout is None else "layout with history": batch}

    def read(self, name: str, value: Any, node: str, *, allow_infinite: bool = False) -> Tensor:
        tensor = beside_history(name, value, self.like)
        steps, nodes = (1, 1, *tensor.shape)[-2:]
        if node == "total" and nodes != 1:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but there is one total in each step: "
                f"pass (..., {self.steps}, 1), or a single number"
            )
        if nodes not in (1, self.counts[node]):
            raise ValueError(
                f"{name} has {nodes} {node}s but {self._owner} has {self.counts[node]}: "
                f"pass one value for each {node}, or a single number"
            )
        if steps not in (1, self.steps):
            raise ValueError(
                f"{name} has {steps} steps but the horizon is {self.steps}: pass "
                f"(..., {self.steps}, {node}s), or (..., 1, {node}s) for a batch of constant values"
            )
        check_finite(name, tensor, allow_infinite=allow_infinite)
        while name in self._batches:
            name = f"another {name}"
        self._batches[name] = tensor.shape[:-2]
        return tensor

    def read_forecast(self, value: Any, count: int) -> Tensor:
        """Disturbances, `(..., steps, d)`. One column stands for `count` equal ones."""
        tensor = beside_history("disturbances", value, self.like)
        columns = (1, *tensor.shape)[-1]
        self.counts["disturbance"] = count = count or columns
        if columns not in (1, count):
            raise ValueError(
                f"disturbances has {columns} columns but the history has {count}: "
                f"pass (..., {self.steps}, {count})"
            )
        tensor = self.read("disturbances", tensor, "disturbance")
        return tensor.expand(*tensor.shape[:-2], self.steps, count)

    @cached_property
    def batch(self) -> torch.Size:
        """The batch shape of everything that was read."""
        return broadcast_batches(self._batches)

    def padded(self, tensor: Tensor, node: str, padding: float = 0.0) -> Tensor:
        """`tensor`, with the value `padding` at the nodes that are only padding."""
        mask = self.masks[node]
        return tensor if mask is None else tensor.where(mask.unsqueeze(-2), padding)

    def flat(self, tensor: Tensor, node: str, padding: float = 0.0) -> Tensor:
        """The same as `(rows, steps · nodes)`."""
        shape = (self.steps, self.counts[node])
        whole = self.padded(tensor, node, padding).expand(*self.batch, *shape)
        return whole.reshape(self.batch.numel(), shape[0] * shape[1])

    def flat_batch(self, tensor: Tensor, rank: int) -> Tensor:
        """A tensor with `rank` axes of its own, with one batch axis or, if it is shared, none."""
        if tensor.ndim == rank:
            return tensor
        core = tensor.shape[-rank:]
        if tensor.shape[:-rank].numel() == 1:
            return tensor.reshape(core)
        return tensor.expand(*self.batch, *core).reshape(self.batch.numel(), *core)
