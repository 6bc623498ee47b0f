"""Random problems over all plants, costs and limits: how many are solved, and how many rightly."""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

import torch
from torch import Tensor

import convexgraph as cg
from benchmarks.common import print_table, timed
from benchmarks.oracles import faults
from benchmarks.random_problems import PAPER_SIZE, Problem, draw_problem

COUNT, LARGE = 500, 20


def problems(seed: int) -> Iterator[Problem]:
    for index in range(COUNT):
        yield draw_problem(seed + index, PAPER_SIZE if index >= COUNT - LARGE else None)


def projection(problem: Problem) -> Tensor:
    """A random cotangent of the controls."""
    draw = torch.Generator().manual_seed(0)
    return torch.randn(problem.planted.shape, generator=draw, dtype=torch.float64)


def check(problem: Problem) -> dict[str, cg.GradientCheck]:
    """The cross-check in everything that has a gradient, for a random loss of the controls."""
    model, cost = copy.deepcopy(problem.model).double(), copy.deepcopy(problem.cost)
    for term in cost.terms():
        term.weight = torch.as_tensor(term.weight, dtype=torch.float64)
    limits = {name: limit.clone() for name, limit in list(problem.limits.items())[1:]}
    bounds = tuple(torch.tensor(end, dtype=torch.float64) for end in problem.limits["bounds"])
    problem = replace(problem, model=model, cost=cost, limits={"bounds": bounds} | limits)
    inputs = {
        "positions": problem.layout.tensors().values(),
        "history": problem.past.tensors().values(),
        "cost": [problem.reference, *(term.weight for term in cost.terms())],
        "limits": [*bounds, *limits.values()],
        "model": model.parameters(),
    }

    def loss(mpc: cg.MPCLayer) -> Tensor:
        return (mpc(*problem.arguments).controls * projection(problem)).sum()

    return cg.check_gradients(problem.layer(), loss, inputs, show=False)


def report(seed: int) -> None:
    counts, errors, seconds = Counter[str](), list[float](), {False: [], True: []}
    for index, problem in enumerate(problems(seed)):
        large = index >= COUNT - LARGE
        time, plan = timed(lambda: problem.layer(on_failure="mask")(*problem.arguments))  # noqa: B023
        seconds[large].append(time)
        notes = [str(plan.status)]
        if plan.ok:
            notes += [f"wrongly solved: {fault}" for fault in faults(problem, plan)]
            results = check(problem).values()
            errors += [result.error for result in results if result.verdict is cg.Verdict.AGREE]
            worst = max(results, key=lambda result: list(cg.Verdict).index(result.verdict))
            reason = worst.reason.split(" is")[0] if "slope" in worst.reason else worst.reason
            notes.append(f"gradients: {worst.verdict} {reason}".strip())
        counts.update(notes)
        if notes[1:] != ["gradients: agree"]:
            print(f"seed {seed + index}, {problem}: {'; '.join(notes)}", flush=True)
    print_table(["Outcome", f"Of {COUNT}"], sorted(counts.items()))
    print(
        f"\nGradient errors where they agree: median {median(errors):.0e}, worst {max(errors):.0e}"
    )
    for large, times in seconds.items():
        name = "Large" if large else "Small"
        print(f"{name} solves: median {median(times):.3f} s, slowest {max(times):.1f} s")
