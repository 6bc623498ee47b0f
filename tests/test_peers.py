"""The speed benchmark's peers solve our problems, and its tables say what was measured."""

import importlib
import json
import multiprocessing
import os
import time
from dataclasses import replace
from functools import cache

import pytest
import torch

from benchmarks import baselines
from benchmarks.common import draw_case
from benchmarks.speed import command, formulas, summary
from benchmarks.speed.race import CONTESTANTS
from benchmarks.speed.rows import ROWS
from benchmarks.speed.tasks import ACCURACY, NotApplicableError, Referee, draw_task
from benchmarks.speed.workers import Job, Worker

# mpc.pytorch and qpth use parts of torch that are deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

# On this draw, every limit binds even with three heaters.
SEED = 4
PACKAGES = {"mpc": "mpc", "ipopt": "casadi", "qpth": "qpth"}
SMOOTH = ["paper", "warm", "batch", "total", "slew", "price", "joule", "radiating"]
EVERY = [*SMOOTH, "shortfall", "excess", "peak", "floor", "ceiling", "budget", "rate"]
RACES = {
    "lbfgsb": ["paper", "batch", "excess"],
    "cvxpylayers": EVERY,
    "mpc": SMOOTH,
    "ipopt": EVERY,
    "qpth": ["qp", "batch-qp"],
}


@cache
def tiny(key):
    row = ROWS[key]
    task = draw_task(replace(row, nodes=3, horizon=3, batch=(2,) * len(row.batch)), SEED)
    return task, task.layer()(*task.arguments)


def run(name, key, setting=0):
    pytest.importorskip(PACKAGES.get(name, "scipy"))
    (task, plan), (_, module, settings) = tiny(key), CONTESTANTS[name]
    chosen = {k: v for k, v in [*settings.values()][setting].items() if k != "threads"}
    solve = importlib.import_module(f"benchmarks.speed.peers.{module}").prepare(task, **chosen)
    controls, gradient = solve(Referee(task, plan.cost))
    controls = controls.detach().reshape(plan.controls.shape)
    states = task.rollout()(controls)
    assert (task.cost(states, controls) - plan.cost).div(plan.cost).abs().max() <= ACCURACY
    assert formulas.violation(states, controls, task.data).max() <= formulas.LIMIT_TOLERANCE
    return gradient


@pytest.mark.parametrize(("name", "key"), [(name, key) for name in RACES for key in RACES[name]])
def test_a_peer_reaches_our_cost(name, key):
    run(name, key)


@pytest.mark.parametrize("name", ["cvxpylayers", "ipopt"])
def test_a_peers_other_setting_reaches_our_cost(name):
    run(name, "paper", setting=1)


@pytest.mark.parametrize("name", ["cone", "cvxpylayers", "mpc"])
@pytest.mark.parametrize("key", ["paper-gradient", "batch-gradient"])
def test_a_peers_gradient_is_ours(name, key):
    """A peer stops once its cost is accurate, a little short of the optimum."""
    ours = run("ours", key)
    assert (run(name, key, setting=-1) - ours).norm() < 1e-4 * ours.norm()


def test_the_gradient_of_qpth_is_near_ours():
    """An interior point stops short of the bounds."""
    ours = run("ours", "qp-gradient")
    assert (run("qpth", "qp-gradient") - ours).norm() < 1e-2 * ours.norm()


@pytest.mark.parametrize("key", [key for key in EVERY if key not in SMOOTH[:3] + SMOOTH[-2:]])
def test_a_rows_term_or_limit_moves_the_plan(key):
    assert (tiny(key)[1].controls - tiny("paper")[1].controls).abs().max() > 1


@pytest.mark.parametrize(("key", "goal"), [("paper", "Tracking"), ("shortfall", "Shortfall")])
def test_the_baselines_get_the_cost_that_they_were_defined_with(key, goal):
    task, _ = tiny(key)
    cost, start = baselines.objective(task.model, draw_case(goal, SEED, 3, 3, 3))
    torch.testing.assert_close(task.cost(task.rollout()(task.start), task.start), cost(start))


def test_a_peer_refuses_a_limit_that_it_cannot_keep():
    with pytest.raises(NotApplicableError, match="bounds only"):
        run("lbfgsb", "floor")


def prepare(task, fault):
    """A peer for the test below."""
    return lambda _: time.sleep(60) if fault == "hang" else os._exit(1)


def test_a_run_outlives_its_peers_and_resumes(tmp_path, monkeypatch, capsys):
    multiprocessing.set_forkserver_preload([__name__])
    (task, plan), worker = tiny("paper"), Worker()
    job = Job(__name__, {"fault": "hang"}, task, plan.cost, 0.01, 300, False)
    assert worker.run(job)["late"]
    assert worker.run(job._replace(settings={"fault": "die"})) == {"note": "its process died"}
    assert worker.run(job._replace(module="no_such_peer")) == {"note": "not installed"}
    worker.stop()

    monkeypatch.setitem(ROWS, "2x2", replace(ROWS["2x2"], horizon=2))
    command.report(1, ["2x2"], ["lbfgsb"], 1, False, tmp_path)
    outcomes = json.loads((tmp_path / "speed-1.json").read_text())["2x2"]["outcomes"]
    assert [outcomes[name][0]["state"] for name in ("ours", "lbfgsb")] == ["accurate"] * 2
    first = capsys.readouterr().out
    monkeypatch.setattr(command, "race", None)
    command.report(1, ["2x2"], ["lbfgsb"], 1, True, tmp_path)
    assert capsys.readouterr().out == first
    assert (tmp_path / "speed-1.png").exists()


def test_only_an_accurate_or_stopped_peer_counts_against_a_target(capsys):
    def result(**entries):
        outcomes = {
            name: [{"state": s, "seconds": t, "gap": 0.1}] for name, (s, t) in entries.items()
        }
        return {"outcomes": outcomes, "effect": 0}

    ours = ("accurate", 1)
    rows = {
        "2x2": result(ours=ours, lbfgsb=("inaccurate", 0.1), mpc=("accurate", 3)),
        "10x10": result(ours=ours, mpc=("accurate", 9), ipopt=("stopped", 4)),
        "80x80": result(ours=ours, ipopt=("accurate", 1.5)),
        "rate": result(ours=("inaccurate", 1), ipopt=("accurate", 5)),
    }
    summary.print_tables(rows, {})
    text = capsys.readouterr().out
    for part in ("ends 1e-01 above", "mpc.pytorch, 3.0x", "IPOPT, > 4.0x", "NO: on 2 of 4 rows"):
        assert part in text
    assert "| 1.5x | NO |" in text
    assert "| 5.0x | NO: ours is not accurate |" in text
