"""The parts of a CVXPY problem as it is being written, with the tensor behind each parameter."""

from collections.abc import Hashable

import cvxpy as cp
from torch import Tensor


class Sheet:
    """Collects parameters, their values and constraints.

    Attributes:
        values: one for each parameter, with a leading axis of length `rows`.
        form: notes of every choice that shapes the problem. Equal forms are the same problem.
    """

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.parameters: list[cp.Parameter] = []
        self.values: list[Tensor] = []
        self.constraints: list[cp.Constraint] = []
        self.form: list[Hashable] = []
        self._weights: dict[tuple[int, tuple[int, ...]], cp.Parameter] = {}

    def parameter(self, name: str, value: Tensor) -> cp.Parameter:
        """A parameter for `value`, whose first axis is the batch."""
        self.parameters.append(cp.Parameter(tuple(value.shape[1:]), name=name))
        self.values.append(value)
        self.form.append((name, value.shape[1:]))
        return self.parameters[-1]

    def weight(self, tensor: Tensor, shape: tuple[int, ...]) -> cp.Parameter:
        """The one parameter for a network's tensor, however many steps use it."""
        key = (id(tensor), shape)
        if key not in self._weights:
            name = f"weight {len(self._weights)}"
            self._weights[key] = self.parameter(name, tensor.expand(self.rows, *shape))
        return self._weights[key]
