"""The cross-check of both gradient paths against finite differences, for a loss of your own."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from convexgraph.checks import check_positive
from convexgraph.differences import Probe, Slopes
from convexgraph.layers import MPCLayer, Plan
from convexgraph.problems.control import ControlProblem
from convexgraph.problems.errors import NotUniqueError
from convexgraph.solvers import Polished, Solution, Solver
from convexgraph.tables import print_table

_STEPS = (1e-5, 1e-6, 1e-7, 1e-8)
# Tried last, for a derivative that is small beside the solver's own rounding.
_LONG_STEPS = (1e-4, 1e-3)
# A derivative below this share of the loss is lost in the rounding of a difference.
_LEAST_SLOPE = 1e-5
# The loss may be 0, so this share of what the controls' whole range could add counts as its size.
_RANGE_SHARE = 0.1


class Verdict(StrEnum):
    """Whether both gradients match differences, no derivative exists, or one is wrong."""

    AGREE = "agree"
    NOT_DIFFERENTIABLE = "not differentiable here"
    DISAGREE = "disagree"


@dataclass(frozen=True)
class GradientCheck:
    """The result for one input. Numbers that do not exist are NaN.

    Attributes:
        cone: the derivative along a random direction, from the cone adjoint.
        kkt: the same, from the KKT solve.
        difference: the same, from central differences.
        error: the largest relative distance between two of the three.
        reason: what showed that there is no derivative.
    """

    verdict: Verdict
    cone: float = math.nan
    kkt: float = math.nan
    difference: float = math.nan
    error: float = math.nan
    reason: str = ""


def check_gradients(
    mpc: MPCLayer,
    loss: Callable[[MPCLayer], Tensor],
    inputs: Mapping[str, Tensor | Iterable[Tensor]],
    *,
    tolerance: float = 1e-4,
    seed: int = 0,
    show: bool = True,
) -> dict[str, GradientCheck]:
    """Compare the cone adjoint, the KKT solve and differences of the whole solve, input by input.

    Args:
        loss: takes a layer like `mpc`, and returns one float64 number. It is called many times,
            and must do the same each time.
        inputs: float64 leaf tensors that `loss` reads, or groups of them, by name. They are moved
            in place by a small share of each entry, and then put back.
        show: print the results as a table.
    """
    check_positive("tolerance", tolerance)
    groups = {name: _checked(name, group) for name, group in inputs.items()}
    if not groups:
        raise ValueError('inputs is empty: name the tensors to check, as in {"heaters": positions}')
    replay = _Replay(Polished(mpc.solver) if mpc.polish else mpc.solver)
    layer = mpc.using(solver=replay, gradient="cone", polish=False)
    generator = torch.Generator().manual_seed(seed)
    stakes = []

    def watched(*arguments: Any, **options: Any) -> Plan:
        plan, width = type(mpc).forward(layer, *arguments, **options), replay.width
        if plan.controls.requires_grad:
            plan.controls.register_hook(lambda slope: stakes.append(width * float(slope.norm())))
        return plan

    vars(layer)["forward"] = watched

    def evaluate() -> Tensor:
        replay.calls = 0
        value = loss(layer)
        if not isinstance(value, Tensor) or value.numel() != 1 or value.dtype != torch.float64:
            raise TypeError("loss must return one float64 number: pass the layer float64 inputs")
        if not replay.calls:
            raise ValueError("loss did not call the layer that it was given: use its argument")
        return value.reshape(())

    probes = {name: Probe(group, evaluate, generator) for name, group in groups.items()}
    everything = Probe([t for group in groups.values() for t in group], evaluate, generator)
    try:
        paths = []
        for layer.gradient in ("cone", "kkt"):
            value, found = everything.gradients()
            paths.append(found)
        least = _LEAST_SLOPE * max(abs(value), _RANGE_SHARE * max(stakes, default=0.0))
        results = {n: _judge(probe, value, least, paths, tolerance) for n, probe in probes.items()}
    except NotUniqueError:
        unclear = GradientCheck(Verdict.NOT_DIFFERENTIABLE, reason="the optimum is not unique")
        results = dict.fromkeys(groups, unclear)
    if show:
        _print(results)
    return results


class _Replay:
    """Starts each solve where the same one first ended, so that all stay at one local optimum."""

    def __init__(self, solver: Solver) -> None:
        self.solver, self.ends, self.calls, self.width = solver, list[Tensor](), 0, 0.0

    def solve(self, problem: ControlProblem, start: Tensor | None) -> Solution:
        if self.calls < len(self.ends):
            start = problem.controls(self.ends[self.calls].clamp(problem.lower, problem.upper))
        solution = self.solver.solve(problem, start)
        if solution.ok.all():
            # One more step takes it from the solver's tolerance down to rounding.
            again = self.solver.solve(problem, problem.controls(solution.point.variables))
            solution = again if again.ok.all() else solution
        if self.calls == len(self.ends):
            self.ends.append(solution.point.variables)
        self.calls, self.width = self.calls + 1, float(problem.scale.min())
        return solution


def _judge(
    probe: Probe, value: float, least: float, paths: list[dict[int, Tensor]], tolerance: float
) -> GradientCheck:
    cone, kkt = (probe.terms(path) for path in paths)
    ends = (float(cone.sum()), float(kkt.sum()))
    size = max(float(kkt.norm()), abs(ends[1]), least)
    tried: list[tuple[float, float, Slopes]] = []

    def attempt(steps: tuple[float, ...]) -> None:
        for step in steps:
            if (slopes := probe.slopes(value, step)) is None:
                continue
            scale = max(size, abs(slopes.central)) or 1.0
            distances = [float((cone - kkt).norm()), *(abs(end - slopes.central) for end in ends)]
            tried.append((max(distances) / scale, abs(slopes.jump) / scale, slopes))
            if tried[-1][0] <= tolerance / 100 and tried[-1][1] <= 10 * tolerance:
                break

    attempt(_STEPS)
    if not tried:
        return GradientCheck(Verdict.NOT_DIFFERENTIABLE, *ends, reason="one side has no plan")
    smooth = [entry for entry in tried if entry[0] <= tolerance and entry[1] <= 10 * tolerance]
    # Curvature's share of the jump shrinks with the step, and rounding's grows. A corner's stays.
    for (_, jump, longer), (_, _, shorter) in list(pairwise(tried))[-2:]:
        if not smooth and jump > tolerance and abs(shorter.jump / longer.jump - 1) < 0.3:
            reason = (
                f"the slope is {shorter.backward:.4g} on one side, {shorter.forward:.4g} beyond"
            )
            return GradientCheck(Verdict.NOT_DIFFERENTIABLE, *ends, shorter.central, reason=reason)
    if not smooth:
        attempt(_LONG_STEPS)
    error, _, slopes = min(smooth or tried, key=lambda entry: entry[0])
    verdict = Verdict.AGREE if error <= tolerance else Verdict.DISAGREE
    return GradientCheck(verdict, *ends, slopes.central, error)


def _checked(name: str, group: Tensor | Iterable[Tensor]) -> list[Tensor]:
    tensors = (
        list(group) if isinstance(group, Iterable) and not isinstance(group, Tensor) else [group]
    )
    if not tensors or not all(isinstance(t, Tensor) and t.dtype == torch.float64 for t in tensors):
        raise TypeError(f"{name} must be float64 tensors, for exact differences: use .double()")
    if not all(tensor.is_leaf for tensor in tensors):
        raise ValueError(
            f"{name} is computed from other tensors: pass those, and compute it in loss"
        )
    return tensors


def _print(results: Mapping[str, GradientCheck]) -> None:
    rows = []
    for name, check in results.items():
        formats = zip((check.cone, check.kkt, check.difference, check.error), "6661", strict=True)
        numbers = [
            "" if math.isnan(number) else f"{number:.{digits}g}" for number, digits in formats
        ]
        rows.append([name, *numbers, ": ".join(filter(None, (check.verdict, check.reason)))])
    print_table(["Input", "Cone", "KKT", "Differences", "Error", "Verdict"], rows)
