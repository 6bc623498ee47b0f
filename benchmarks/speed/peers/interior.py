"""qpth, on a QP alone. Its matrices are formed before the clock starts."""

import torch
from qpth.qp import QPFunction
from torch import Tensor

from benchmarks.common import BOUNDS
from benchmarks.speed.tasks import ACCURACY, Referee, Solve, Task


def prepare(task: Task) -> Solve:
    task, leaf = task.live()
    size, (_, effort) = task.start.shape[-1], task.row.terms
    jacobian = BOUNDS[1] * task.model.B.reshape(-1, size, size)
    eye = torch.eye(size, dtype=torch.float64)
    square = 2 * (jacobian.mT @ jacobian + effort.weight * BOUNDS[1] ** 2 * eye)
    linear = -2 * (task.data["reference"].reshape(-1, 1, size) @ jacobian).squeeze(1)
    box = torch.cat([eye, -eye]), torch.cat([eye.new_ones(size), eye.new_zeros(size)])

    def solve(referee: Referee) -> tuple[Tensor, Tensor | None]:
        # With each optimal cost scaled to 1, its duality gap is the relative accuracy.
        scale, none = referee.best.view(-1, 1), torch.empty(0)
        function = QPFunction(eps=ACCURACY, verbose=-1, maxIter=50, check_Q_spd=False)
        controls = BOUNDS[1] * function(square / scale[..., None], linear / scale, *box, none, none)
        return controls, task.pull(controls, leaf) if task.row.gradient else None

    return solve
