"""The state of a training run, and the file from which it resumes."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from convexgraph.data import Recording
from convexgraph.files import PathLike, read_tensors, write_tensors
from convexgraph.nn.learned import Learned
from convexgraph.training.windows import graph_rule

_KIND = "training checkpoint"


@dataclass
class TrainingState:
    """Everything that the next step of training depends on.

    Attributes:
        fingerprint: a hash of the settings and the data.
        curve: `(step, validation error)` so far.
        best: the weights with the least validation error.
    """

    model: Learned
    optimizer: torch.optim.Optimizer
    fingerprint: str
    curve: list[tuple[int, float]] = field(default_factory=list)
    best: dict[str, Tensor] = field(default_factory=dict)

    def record(self, step: int, error: float) -> None:
        """Note a validation error, and keep the weights if it is the least so far."""
        error = math.inf if math.isnan(error) else error
        if not self.curve or error < min(earlier for _, earlier in self.curve):
            self.best = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        self.curve.append((step, error))

    def write(self, path: PathLike) -> None:
        groups = {"model": self.model.state_dict(), "best": self.best}
        groups |= {str(i): moments for i, moments in self.optimizer.state_dict()["state"].items()}
        tensors = {f"{g}/{name}": t for g, group in groups.items() for name, t in group.items()}
        header = {"kind": _KIND, "fingerprint": self.fingerprint, "curve": self.curve}
        write_tensors(path, tensors, header)

    def read(self, path: PathLike) -> None:
        tensors, header = read_tensors(path, _KIND)
        if header["fingerprint"] != self.fingerprint:
            raise ValueError(
                f"{path} comes from a run with other data or settings: "
                "repeat those to resume it, or give another checkpoint path"
            )
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            group, name = key.split("/")
            groups.setdefault(group, {})[name] = tensor
        self.model.load_state_dict(groups.pop("model"))
        self.best = groups.pop("best")
        moments = {int(index): group for index, group in groups.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        self.curve = [(step, error) for step, error in header["curve"]]


def fingerprint(settings: Mapping[str, Any], recordings: Sequence[Recording]) -> str:
    """A hash that changes with any setting or recorded value."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=float).encode())
    for run in recordings:
        digest.update(repr(graph_rule(run.layout)).encode())
        for tensor in (run.layout.sensors, run.layout.actuators, run.states, run.controls):
            digest.update(tensor.cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
