"""What has no peer: training, prediction, design, start-up, and the machine's arithmetic."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from statistics import median

import torch

import convexgraph as cg
from benchmarks.common import draw_case, frozen_model, timed
from convexgraph.nn import Circuit
from convexgraph.nn.operators import Dense, Mix
from convexgraph.seeding import seeded

_TRAINING_STEPS = 100
_SIDE = 1000
_START_UP = """
import time
times = [time.perf_counter()]
import torch
times.append(time.perf_counter())
import convexgraph as cg
times.append(time.perf_counter())
from benchmarks.common import draw_case
case = draw_case("Tracking", {seed})
times.append(time.perf_counter())
layer = case.layer(cg.pretrained("heat").requires_grad_(False))
times.append(time.perf_counter())
plan = layer(case.layout, case.past, case.reference.requires_grad_())
times.append(time.perf_counter())
plan.controls.sum().backward()
times.append(time.perf_counter())
print(*(after - before for before, after in zip(times, times[1:])))
"""


def training(seed: int) -> dict[str, float]:
    generator = torch.Generator().manual_seed(seed)
    layout = cg.Layout.random(50, 50, batch=(8,), generator=generator)
    controls = cg.plants.excite(8, 100, 50, (0.0, 50.0), generator=generator)
    data = cg.Recording(layout, cg.plants.Heat(layout).rollout(controls), controls)
    with seeded(seed):
        fit = partial(cg.fit, cg.ICGRNN(), data, progress=False)
    fit(steps=1)
    seconds, _ = timed(partial(fit, steps=_TRAINING_STEPS))
    return {f"`fit`: {_TRAINING_STEPS} steps at 50 x 50, with its validations": seconds}


@torch.no_grad()
def prediction(seed: int) -> dict[str, float]:
    found = {}
    for batch, steps in ((1, 10), (1, 100), (128, 10)):
        case = draw_case("Tracking", seed, batch=(batch,))
        controls = torch.full((batch, steps, 50), 15.0, dtype=torch.float64)
        call = partial(frozen_model("heat"), case.layout, case.past, controls)
        found[f"prediction: {batch} of 50 x 50, {steps} steps"] = timed(call, 7)[0]
    return found


def design(seed: int) -> dict[str, float]:
    case = draw_case("Tracking", seed)
    layer = case.layer(frozen_model("heat"))
    run = partial(cg.optimize_design, layer, *case.arguments, progress=False)
    run(steps=1)
    return {"`optimize_design`: 100 steps at 50 x 50": timed(run)[0]}


def start_up(seed: int) -> dict[str, float]:
    """In new processes. The first fills Numba's cache on disk, and the other two read it."""
    command = [sys.executable, "-c", _START_UP.format(seed=seed)]
    with tempfile.TemporaryDirectory() as cache:
        run = partial(subprocess.check_output, command, env=os.environ | {"NUMBA_CACHE_DIR": cache})
        empty, *later = ([float(word) for word in run().split()] for _ in range(3))
    filled = [median(times) for times in zip(*later, strict=True)]
    found = {"`import torch`": filled[0], "then `import convexgraph`": filled[1]}
    found["then `pretrained`"] = filled[3]
    for name, times in (("empty", empty), ("filled", filled)):
        found[f"first solve: {name} Numba cache"] = times[4]
        found[f'first backward, "cone": {name} Numba cache'] = times[5]
    return found


OTHERS = {"training": training, "prediction": prediction, "design": design, "start-up": start_up}


def arithmetic() -> dict[str, float]:
    """The best matrix-product rates in flop/s, and the flops of a dense iteration at paper size.

    That iteration pushes each control's tangent through the matrix products of the steps from its
    own on, forms the symmetric J'J, and factorises it. It is no count of what our solver does.
    """
    found = {}
    for name in ("float32", "float64"):
        matrix = torch.rand(_SIDE, _SIDE, dtype=getattr(torch, name))
        found[name] = 2 * _SIDE**3 / min(timed(partial(matrix.mm, matrix))[0] for _ in range(10))
    case = draw_case("Tracking", 0)
    rollout, steps = frozen_model("heat").condition(case.layout, case.past), len(case.reference)
    size, readings = steps * rollout.n_actuators, case.reference.numel()
    tangents = sum(map(_flops, rollout.circuits)) * size * (steps + 1) / 2
    return found | {"iteration": tangents + readings * size**2 + size**3 / 3}


def _flops(circuit: Circuit) -> int:
    total = 0
    for _, operator, sources in circuit.operations:
        if isinstance(operator, Dense | Mix):
            nodes, channels = circuit.shapes[sources[0]]
            total += (
                2 * operator.weight.numel() * (channels if isinstance(operator, Mix) else nodes)
            )
    return total
