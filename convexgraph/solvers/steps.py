"""From a local problem's solution to the next point, on the true rollout."""

import torch
from torch import Tensor

from convexgraph.problems.control import ControlProblem
from convexgraph.problems.optimality import Optimality
from convexgraph.problems.point import ON_KINK, Point


def take_step(
    problem: ControlProblem,
    point: Point,
    optimality: Optimality,
    solved: tuple[Tensor, Tensor],
    lifted: Tensor,
    caps: Tensor,
) -> Point:
    """The point that the step and multipliers `solved` lead to, with the units `lifted`."""
    step, multipliers = (part.nan_to_num(0.0, 0.0, 0.0) for part in solved)
    counts = [part.shape[1] for part in (point.hinges, lifted, step)]
    hinges, kinks, bounds = multipliers.split_with_sizes(counts, dim=1)
    variables = (point.variables + step).clamp(problem.lower, problem.upper)
    # Put held controls exactly on their bounds. A multiplier that points elsewhere is rounding.
    limits = problem.lower.where(bounds < 0, problem.upper)
    bounds = bounds * ((limits - variables).abs() < 1e-4 * problem.scale)
    controls = problem.controls(limits.where(bounds != 0, variables))
    variables = problem.complete(controls)
    states, inputs = problem.dynamics.evaluate(controls)
    above = (inputs > ON_KINK) | (point.above & (inputs > -ON_KINK))
    # A held unit that ends just across its kink has its multiplier counted from the other side.
    held = (kinks > 0) & (kinks < caps)
    flipped = above.gather(1, lifted) ^ point.above.gather(1, lifted)
    kinks = (kinks - caps * flipped) * point.across(lifted) * held
    kinks = torch.zeros_like(inputs).scatter_(1, lifted, kinks)
    values, cost = problem.hinges.values(states, variables), problem.smooth_cost(states, variables)
    if values.shape[1]:
        hinges = hinges.clamp_min(0).minimum(problem.hinges.caps)
        cost = cost + problem.hinges.cost(values)
        # Where every row is met and nothing else pulls, the multipliers that are left are rounding.
        met = ((values <= ON_KINK * optimality.sizes) | (problem.hinges.weight == 0)).all(1)
        if met.any():
            on_states, _, sizes = problem.slopes(states, variables, torch.zeros_like(hinges))
            forced = (~met | on_states.any(1) | sizes.any(1)).unsqueeze(1)
            hinges, kinks = hinges * forced, kinks * forced
    return Point(variables, states, values, cost, inputs, above, hinges, kinks, bounds)
