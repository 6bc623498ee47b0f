"""Convex problems: the time to a certified optimum, against Adam and against the full epigraph."""

import math
import multiprocessing
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import cvxpy as cp
import torch
from cvxpylayers.torch import CvxpyLayer
from torch import Tensor

import convexgraph as cg
from benchmarks.baselines import paper_adam
from benchmarks.common import BOUNDS, draw_case, frozen_model, print_table, timed
from benchmarks.random_problems import Problem
from convexgraph.nn.expressions import epigraph

LAYOUTS, SMALL_LAYOUTS = 7, 3
COSTS = {
    "heat": cg.Excess() + cg.Effort(2.5e-7, target=50),
    "radiating": cg.Shortfall() + cg.Effort(1e-4),
}


def report(seed: int) -> None:
    print(f"\n50 x 50 x 10: medians over {LAYOUTS} layouts")
    header = ["Model", "Time", "100 Adam steps", "Ratio", "Worst gap", "Adam above", "Peak memory"]
    print_table(header, (_against_adam(name, seed) for name in COSTS))
    print(f"\n10 x 10 x 10, forward and backward: medians over {SMALL_LAYOUTS} layouts")
    header = ["Model", "Gradient in", "Ours", "Full epigraph", "Ratio", "Its gradient's error"]
    print_table(header, (row for name in COSTS for row in _against_epigraph(name, seed)))


def _draw(name: str, seed: int, nodes: int) -> Problem:
    case = draw_case("Tracking", seed, nodes, nodes, plant=name)
    reference = case.reference if name == "heat" else torch.full_like(case.reference, 0.5)
    parts = (case.layout, case.past, reference, COSTS[name], {"bounds": BOUNDS})
    return Problem(name, frozen_model(name), *parts, torch.zeros(10, nodes))


def _against_adam(name: str, seed: int) -> list[str]:
    runs = []
    for problem in (_draw(name, seed + index, 50) for index in range(LAYOUTS)):
        mpc, rollout = problem.layer(), problem.model.condition(problem.layout, problem.past)

        def cost(scaled: Tensor, problem: Problem = problem, rollout=rollout) -> Tensor:
            error = rollout(50 * scaled) - problem.reference
            if name == "heat":
                return error.relu().square().sum() + 2.5e-7 * (50 * scaled - 50).square().sum()
            return (-error).relu().sum() + 1e-4 * (50 * scaled).square().sum()

        start, lr = torch.full((10, 50), 0.5).double(), 0.005 if name == "heat" else 0.001
        ours, plan = timed(partial(mpc, *problem.arguments), 5)
        theirs, reached = timed(partial(paper_adam, cost, start, 100, lr), 3)
        runs.append((ours, theirs, theirs / ours, plan.gap.item(), reached / plan.cost.item() - 1))
    ours, theirs, ratios, gaps, above = zip(*runs, strict=True)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        memory = pool.apply(_peak_memory, (name, seed))
    return [
        name,
        *(f"{1e3 * median(seconds):.0f} ms" for seconds in (ours, theirs)),
        f"{median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})",
        f"{max(gaps):.0e}",
        f"{median(above):.0%}",
        f"{memory:.2f} GB",
    ]


def _peak_memory(name: str, seed: int) -> float:
    """Of a new process that solves and differentiates once, on Linux."""
    problem = _draw(name, seed, 50)
    problem.layout.actuators.requires_grad_()
    problem.layer()(*problem.arguments).controls[0].sum().backward()
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024e-9


def _against_epigraph(name: str, seed: int) -> Iterator[list[str]]:
    problems = [_draw(name, seed + index, 10) for index in range(SMALL_LAYOUTS)]
    for wanted in ("positions", "reference"):
        ours, theirs, errors = zip(*(_race(problem, wanted) for problem in problems), strict=True)
        ratios = [slow / fast for fast, slow in zip(ours, theirs, strict=True)]
        yield [
            name,
            wanted,
            f"{1e3 * median(ours):.0f} ms",
            f"{median(theirs):.1f} s",
            f"{median(ratios):.0f}x ({min(ratios):.0f} to {max(ratios):.0f})",
            f"{median(errors):.0%}" if math.isfinite(median(errors)) else "(the true one is 0)",
        ]


def _race(problem: Problem, wanted: str) -> tuple[float, float, float]:
    """Our time, that of a compiled CvxpyLayer at its defaults, and its gradient's error."""
    leaf = problem.layout.actuators if wanted == "positions" else problem.reference
    weights, mpc = torch.randn(10, 10, generator=torch.Generator().manual_seed(0)), problem.layer()

    def gradient(controls: Tensor) -> Tensor:
        return torch.autograd.grad((controls * weights).sum(), leaf)[0]

    leaf.requires_grad_()
    if wanted == "positions":
        program = mpc.problem(*problem.arguments, lift="all")
        layer, values = program.layer(solver=None), program.values
    else:
        layer, values = _layer_of_the_reference(problem), (leaf,)
    ours, exact = timed(lambda: gradient(mpc(*problem.arguments).controls), 9)
    theirs, found = timed(lambda: gradient(layer(*values)[0]))
    leaf.requires_grad_(False)
    return ours, theirs, float((found - exact).norm() / exact.norm())


def _layer_of_the_reference(problem: Problem) -> CvxpyLayer:
    """The cheapest full epigraph: the network's weights are constants."""
    controls, reference = cp.Variable((10, 10)), cp.Parameter((10, 10))
    states, constraints = epigraph(problem.model.condition(problem.layout, problem.past), controls)
    if problem.plant == "heat":
        cost = cp.sum_squares(cp.pos(states - reference)) + 2.5e-7 * cp.sum_squares(controls - 50)
    else:
        cost = cp.sum(cp.pos(reference - states)) + 1e-4 * cp.sum_squares(controls)
    whole = cp.Problem(cp.Minimize(cost), [*constraints, controls >= 0, controls <= 50])
    return CvxpyLayer(whole, [reference], [controls])
