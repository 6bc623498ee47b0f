"""One row: our solve and the peers' take turns on the same draws, and all answers are checked."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.common import BOUNDS
from benchmarks.speed import formulas
from benchmarks.speed.formulas import LIMIT_TOLERANCE
from benchmarks.speed.rows import TRACKING, Row
from benchmarks.speed.tasks import ACCURACY, Task, draw_task
from benchmarks.speed.workers import Job, Worker

# A peer may take 30 times as long as we do, within 2 to 10 s, but always 4 times as long.
_FACTOR, _LEAST, _MOST, _ALWAYS = 30, 2.0, 10.0, 4
_PATIENCE, _UNCAPPED = 20.0, 300.0
_RESTARTS = 2

Outcome = dict[str, Any]
# How a solve can end, from best to worst. An absent peer has a note that says why.
STATES = ("accurate", "stopped", "inaccurate", "absent")


class Contestant(NamedTuple):
    """Its module in `peers`, and settings by name. A row's first draw picks the fastest."""

    title: str
    module: str
    settings: Mapping[str, Mapping[str, Any]] = {"": {}}


def _either(name: str, *values: str) -> dict[str, dict[str, str]]:
    return {value: {name: value} for value in values}


CONTESTANTS = {
    "ours": Contestant("ours", "ours"),
    "cone": Contestant('ours, "cone"', "ours", {"": {"gradient": "cone"}}),
    "adam": Contestant("Adam", "descent", {"": {"adam": True}}),
    "lbfgsb": Contestant("L-BFGS-B", "descent", {"1 thread": {"threads": 1}, "all threads": {}}),
    "cvxpylayers": Contestant(
        "cvxpylayers", "relinearised", _either("method", "interior point", "active set")
    ),
    "mpc": Contestant("mpc.pytorch", "ilqr"),
    "ipopt": Contestant("IPOPT", "ipopt", _either("hessian", "Gauss-Newton", "limited-memory")),
    # With several threads, torch's batched LU can fail in MKL.
    "qpth": Contestant("qpth", "interior", {"1 thread": {"threads": 1}, "all threads": {}}),
}


def race(row: Row, peers: list[str], seeds: Iterable[int], workers: Mapping[str, Worker]) -> Any:
    """Each contestant's outcomes. One that is stopped, or fails, skips the remaining draws."""
    outcomes: dict[str, list[Outcome]] = {name: [] for name in ("ours", *peers)}
    effects = []
    for seed in seeds:
        task = draw_task(row, seed)
        best, effect = _survey(task)
        effects.append(effect)

        def turn(name: str, cap: float, task: Task = task, best: Tensor = best) -> Outcome:
            return _turn(workers[name], name, task, best, cap, outcomes[name])

        found = {"ours": turn("ours", _UNCAPPED)}
        if "controls" not in found["ours"]:
            raise RuntimeError(f"our solve of {row.title} on seed {seed}: {found['ours']}")
        ours = [found["ours"]["seconds"]]
        for name in peers:
            if any(earlier["state"] in ("stopped", "absent") for earlier in outcomes[name]):
                continue
            cap = max(min(max(_FACTOR * ours[0], _LEAST), _MOST), _ALWAYS * ours[0])
            found[name] = turn(name, _UNCAPPED if name in row.uncapped else cap)
            if "seconds" in found[name] and ours[0] < _MOST / _FACTOR:
                ours.append(turn("ours", _UNCAPPED)["seconds"])
        found["ours"]["seconds"] = median(ours)
        for name, outcome in _judged(task, best, found).items():
            outcomes[name].append(outcome)
    return {"outcomes": outcomes, "effect": min(effects)}


@torch.no_grad()
def _survey(task: Task) -> tuple[Tensor, float]:
    """The least cost from several starts, and how far the row's term or limit moves the plan."""
    layer, generator = task.layer(on_failure="mask"), torch.Generator().manual_seed(0)
    starts = BOUNDS[1] * torch.rand(_RESTARTS, *task.start.shape, generator=generator).double()
    plans = [layer(*task.arguments, warm_start=start) for start in (None, *starts)]
    best = torch.stack([plan.cost.where(plan.ok, math.inf) for plan in plans]).amin(0)
    plain = replace(task.row, terms=TRACKING, limit=None)
    if plain == task.row or task.row.model != "heat":
        return best, 0.0
    other = replace(task, row=plain).layer()(*task.arguments).controls
    return best, float((plans[0].controls - other).norm() / other.norm())


def _turn(
    worker: Worker, name: str, task: Task, best: Tensor, cap: float, earlier: list[Outcome]
) -> Outcome:
    _, module, choices = CONTESTANTS[name]
    module, patience = f"{__package__}.peers.{module}", _UNCAPPED if module == "ours" else _PATIENCE
    tried = []
    for setting in [earlier[0]["setting"]] if earlier else choices:
        rehearse = not earlier or name == "cone"
        outcome = worker.run(Job(module, choices[setting], task, best, cap, patience, rehearse))
        if "controls" in outcome:
            with torch.no_grad():
                pair = task.rollout()(outcome["controls"]), outcome["controls"]
                outcome["costs"] = task.cost(*pair)
                outcome["violations"] = formulas.violation(*pair, task.data)
        tried.append(outcome | {"setting": setting})
        if _state(task, best, outcome) == "accurate":
            cap, patience = min(cap, outcome["seconds"]), _PATIENCE / 4 + outcome["seconds"]
    tried.sort(key=lambda one: (STATES.index(_state(task, best, one)), one.get("seconds", 0)))
    return tried[0]


def _gap(outcome: Outcome, best: Tensor) -> float:
    return float(((outcome["costs"] - best) / best.abs()).max())


def _state(task: Task, best: Tensor, outcome: Outcome) -> str:
    if "note" in outcome:
        return "absent"
    if (
        "costs" in outcome
        and (outcome["gradient"] is not None or not task.row.gradient)
        and _gap(outcome, best) <= ACCURACY
        and outcome["violations"].max() <= LIMIT_TOLERANCE
    ):
        return "accurate"
    return "stopped" if outcome["late"] else "inaccurate"


def _judged(task: Task, best: Tensor, found: dict[str, Outcome]) -> dict[str, Outcome]:
    """Plain numbers. Ours is held to the best that anyone found; a peer, to what it was told."""
    least, ours = best, found["ours"]
    for outcome in found.values():
        if "costs" in outcome:
            least = least.minimum(outcome["costs"].where(outcome["violations"] <= 1e-12, math.inf))
    judged = {}
    for name, outcome in found.items():
        aim = least if name == "ours" else best
        kept = {k: outcome[k] for k in ("seconds", "build", "setting", "note") if k in outcome}
        judged[name] = kept | {"state": _state(task, aim, outcome)}
        if "costs" in outcome:
            judged[name]["gap"] = _gap(outcome, least)
            judged[name]["violation"] = float(outcome["violations"].max())
        if outcome.get("gradient") is not None:
            error = (outcome["gradient"] - ours["gradient"]).norm() / ours["gradient"].norm()
            judged[name]["gradient error"] = float(error)
    return judged
