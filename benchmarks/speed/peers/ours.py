"""The layer's whole call at default settings. It is not told when to stop."""

from torch import Tensor

from benchmarks.speed.tasks import Referee, Solve, Task
from convexgraph.nn import reuse


def prepare(task: Task, gradient: str = "kkt") -> Solve:
    task, leaf = task.live()
    layer, start = task.layer(gradient=gradient), task.start if task.row.warm else None

    def solve(_: Referee) -> tuple[Tensor, Tensor | None]:
        if not task.row.warm:
            reuse._LAST.clear()  # a cold call meets its layout for the first time
        controls = layer(*task.arguments, warm_start=start).controls
        return controls, task.pull(controls, leaf) if task.row.gradient else None

    return solve
