"""Starts on two worker processes give what they give in one."""

import os
import threading

import joblib
import pytest
import torch

import convexgraph as cg
from convexgraph.design.starts import ROUND
from tests.helpers import DOUBLE, heat_case
from tests.test_design import design, integrator, layer

SHARE = torch.tensor(1.0, dtype=DOUBLE)


@pytest.fixture(scope="module")
def workers():
    yield lambda: joblib.parallel_config("loky", n_jobs=2, inner_max_num_threads=1)
    joblib.externals.loky.get_reusable_executor(reuse=True).shutdown()


def test_processes_and_threads_give_the_serial_result(workers, tmp_path):
    (layout, past, reference), budget = heat_case(0), torch.tensor(40.0)
    before = layout.actuators.fill_(0.49).clone()

    def loss(plan, _):
        (tmp_path / f"{os.getpid()}.seen").touch()
        return plan.cost + 1e-5 * budget

    def run(name):
        move = {"heaters": layout.actuators, "budget": budget}
        settings = {"move": move, "within": {"budget": (5, 90)}, "loss": loss, "budget": budget}
        settings |= {"starts": 3, "steps": ROUND + 1, "output": tmp_path / name}
        return design(layer(gradient="kkt"), layout, past, reference, **settings)

    serial = run("serial.csv")
    with joblib.parallel_config("threading", n_jobs=2):
        threads = run("threads.csv")
    with workers():
        processes = run("processes.csv")
    assert {path.stem for path in tmp_path.glob("*.seen")} - {str(os.getpid())}
    assert not torch.equal(serial.path["heaters"][0], before), "a random start should win"
    for name, found in {"threads": threads, "processes": processes}.items():
        torch.testing.assert_close(found.path, serial.path, rtol=0, atol=0)
        assert torch.equal(found.losses, serial.losses)
        assert torch.equal(found.plan.controls, serial.plan.controls)
        assert found.disagreements == serial.disagreements
        assert found.initial_loss == serial.initial_loss
        assert (tmp_path / f"{name}.csv").read_text() == (tmp_path / "serial.csv").read_text()
    assert torch.equal(layout.actuators, before)
    assert (budget.item(), budget.requires_grad) == (40, False)


def reads_a_global(plan, _):
    return plan.cost + SHARE


def test_a_function_that_a_worker_cannot_follow_is_refused(workers):
    settings = {"move": {"share": SHARE}, "within": (0, 2), "budget": SHARE, "check_every": None}
    lock = threading.Lock()
    with workers():
        with pytest.raises(ValueError, match="global of an imported module"):
            design(*integrator(), 9.0, loss=reads_a_global, starts=2, **settings)
        with pytest.raises(TypeError, match="cannot be sent to a worker"):
            design(
                *integrator(), 9.0, loss=lambda plan, _: lock and plan.cost, starts=2, **settings
            )
    assert SHARE == 1


def test_an_interrupt_keeps_the_rounds_that_were_reported(workers, tmp_path, monkeypatch):
    call, rounds = joblib.Parallel.__call__, []

    def interrupted(parallel, jobs):
        if rounds:
            raise KeyboardInterrupt
        rounds.append(call(parallel, jobs))
        return rounds[0]

    monkeypatch.setattr(joblib.Parallel, "__call__", interrupted)
    settings = {"starts": 2, "steps": 99, "check_every": None, "output": tmp_path / "a.csv"}
    with workers(), pytest.warns(UserWarning, match="interrupted"):
        best = design(layer(gradient="kkt"), *heat_case(0), **settings)
    assert best.interrupted
    assert best.loss < best.initial_loss
    assert ROUND // 2 < len(best.losses) <= ROUND + 1
    assert torch.equal(cg.load_layout(tmp_path / "a.csv").actuators, best.layout.actuators)
