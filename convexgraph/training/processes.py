"""Training on several processes that `torchrun` started."""

import atexit
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn


@dataclass(frozen=True)
class Processes:
    """This process's place among those that train one model."""

    rank: int = 0
    count: int = 1

    @classmethod
    def join(cls) -> "Processes":
        """Use the caller's process group. Under `torchrun`, start one on gloo if there is none."""
        if not distributed.is_available():
            return cls()
        if not distributed.is_initialized():
            if not distributed.is_torchelastic_launched():
                return cls()
            distributed.init_process_group("gloo")
            atexit.register(_leave)
        return cls(distributed.get_rank(), distributed.get_world_size())

    def share(self, model: nn.Module, batch_size: int) -> nn.Module:
        """`model`, with the first process's weights, and with gradients averaged over all."""
        if batch_size < self.count:
            raise ValueError(
                f"batch_size is {batch_size}: pass at least {self.count}, one a process"
            )
        if self.count == 1:
            return model
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    def check_equal(self, value: Any) -> None:
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        if any(other != value for other in values):
            raise ValueError(
                "the processes differ in their data, settings or checkpoint: give each the whole "
                "data, from one seed, and a checkpoint path that all can read"
            )

    def own(self, batch: Tensor) -> Tensor:
        """This process's part of a batch."""
        return batch[self.rank :: self.count]

    def rms(self, errors: Tensor) -> Tensor:
        """A loss whose mean gradient over the processes is that of the RMS of all their errors."""
        if self.count == 1:
            return torch.linalg.vector_norm(errors) / errors.numel() ** 0.5
        squares = errors.square().sum()
        totals = torch.stack([squares.detach(), squares.new_tensor(errors.numel())])
        distributed.all_reduce(totals)
        return self.count * squares / (2 * totals.prod().sqrt().clamp_min(1e-30))


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
