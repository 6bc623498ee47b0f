"""Second-order corrections, which let a long step follow a curved valley or limit."""

from collections.abc import Callable
from dataclasses import replace

from convexgraph.problems.control import ControlProblem
from convexgraph.problems.linearisation import Slopes
from convexgraph.problems.local import Local
from convexgraph.problems.point import Point
from convexgraph.solvers.forecast import Forecast

_ROUNDS = 3
# Another round follows one that left less than this share of the surprise.
_PROGRESS = 0.7


def correct(attempt: Callable[[Point], Point], trial: Point, forecast: Forecast) -> Point:
    """Improve a disappointing `trial`. `attempt` repeats the step, knowing how one turned out."""
    gain, surprise = forecast.outcome(trial)
    hopeful = surprise > gain.maximum(forecast.rounding)
    for _ in range(_ROUNDS):
        if not hopeful.any():
            break
        other, before = attempt(trial), surprise
        trial = other.where(hopeful & (forecast.outcome(other)[1] < before), trial)
        gain, surprise = forecast.outcome(trial)
        hopeful &= (surprise > gain.maximum(forecast.rounding)) & (surprise < _PROGRESS * before)
    return trial


def shifted(
    problem: ControlProblem, local: Local, slopes: Slopes, point: Point, trial: Point
) -> Local:
    """The problem `local` at `point`, shifted so that its readings are the true ones at `trial`."""
    step, gradient, offsets = trial.variables - point.variables, local.gradient, local.offsets
    if problem.smooth.tracking:
        error = trial.states - point.states - slopes.push(step)
        gradient = gradient + slopes.pull(problem.smooth.tracking.curvature * error)
    if count := len(problem.hinges):
        offsets = offsets.clone()
        offsets[:, :count] = trial.values - local.moves(step)[:, :count]
    return replace(local, gradient=gradient, offsets=offsets)
