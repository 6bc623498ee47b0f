"""`check_gradients` tells a right gradient from a wrong one, and both from none."""

import pytest
import torch

import convexgraph as cg
from benchmarks.common import frozen_model
from convexgraph.layers import implicit
from convexgraph.nn.pieces import Piece
from tests.helpers import DOUBLE, heat_case, normal

exact_solvers = pytest.mark.parametrize("solver", ["newton", "cone"])


def check_joule(**options):
    layout, past, reference = heat_case(0)
    mpc = cg.MPCLayer(frozen_model("joule"), cg.Tracking() + cg.Effort(1e-6), horizon=4)
    inputs = {"heaters [red]": layout.actuators, "history": [past.states, past.controls]}
    before = layout.actuators.clone()
    results = cg.check_gradients(
        mpc,
        lambda mpc: (mpc(layout, past, reference).controls * normal(4, 3)).sum(),
        inputs,
        **options,
    )
    assert torch.equal(layout.actuators, before)
    assert not layout.actuators.requires_grad
    return results


def test_right_gradients_agree_in_a_table(capsys):
    results = check_joule()
    assert [result.verdict for result in results.values()] == ["agree", "agree"]
    table = capsys.readouterr().out
    assert "heaters [red]" in table
    assert f"{results['history'].difference:.6g}" in table


def test_a_gauss_newton_hessian_disagrees_though_both_paths_share_it(monkeypatch):
    exact = implicit.active_problem

    def biased(problem, point):
        with monkeypatch.context() as patch:
            patch.setattr(Piece, "derivatives", lambda piece, *_: (piece.jacobian(), None))
            return exact(problem, point)

    monkeypatch.setattr(implicit, "active_problem", biased)
    result = check_joule(show=False)["heaters [red]"]
    assert result.verdict is cg.Verdict.DISAGREE
    assert result.cone == pytest.approx(result.kkt)


@pytest.mark.parametrize("path", ["cone", "kkt"])
def test_one_wrong_path_disagrees(path, monkeypatch):
    right = implicit.ADJOINTS[path]
    monkeypatch.setitem(implicit.ADJOINTS, path, lambda a, cotangent: right(a, 1.001 * cotangent))
    assert {result.verdict for result in check_joule(show=False).values()} == {"disagree"}


@exact_solvers
@pytest.mark.parametrize(("level", "verdict"), [(19.9, "agree"), (20, "not differentiable here")])
def test_an_active_bound_with_no_multiplier_has_no_derivative(solver, level, verdict):
    target, case = torch.tensor(level, dtype=DOUBLE), heat_case(0)
    mpc = cg.MPCLayer(frozen_model("heat"), horizon=4, bounds=(0, 20), solver=solver)

    def loss(mpc):
        return mpc(*case, cost=cg.Effort(1, target)).controls.sum()

    assert (
        cg.check_gradients(mpc, loss, {"target": target}, show=False)["target"].verdict == verdict
    )


@exact_solvers
def test_an_optimum_that_is_not_unique_has_no_derivative(solver):
    level, past = torch.tensor(1.0, dtype=DOUBLE), cg.History(normal(1, 1), normal(1, 2))
    mpc = cg.MPCLayer(
        cg.LinearModel([[0.5]], [[1.0, 1.0]]), cg.Tracking(), horizon=2, solver=solver
    )
    for loss, verdict in (
        (lambda mpc: mpc(None, past, level).controls[0, 0], cg.Verdict.NOT_DIFFERENTIABLE),
        (lambda mpc: mpc(None, past, level).controls.sum(), cg.Verdict.AGREE),
    ):
        assert cg.check_gradients(mpc, loss, {"r": level}, show=False)["r"].verdict is verdict


@pytest.mark.parametrize(
    ("loss", "inputs", "message"),
    [
        (lambda mpc: mpc(*heat_case(0)).cost, {}, "inputs is empty"),
        (lambda mpc: mpc(*heat_case(0)).cost, {"x": torch.ones(1)}, "x must be float64"),
        (lambda mpc: mpc(*heat_case(0)).controls, {"x": normal(1)}, "one float64 number"),
        (lambda mpc: normal(1), {"x": normal(1)}, "did not call the layer"),
    ],
)
def test_a_check_that_could_mean_nothing_is_refused(loss, inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cg.check_gradients(
            cg.MPCLayer(frozen_model("heat"), cg.Tracking(), horizon=4), loss, inputs
        )
