import math

import pytest
import torch

import convexgraph as cg
from convexgraph.layers import implicit
from convexgraph.plots import design_figure
from tests.helpers import DOUBLE, heat_case, heat_model


def design(*arguments, **settings):
    return cg.optimize_design(*arguments, **{"progress": False, "steps": 12} | settings)


def layer(model=None, **settings):
    cost = cg.Tracking() + cg.Effort(1e-6)
    return cg.MPCLayer(model or heat_model(), cost, horizon=4, bounds=(0, 50), **settings)


def integrator(**settings):
    """x = u in one step, so a plan is min(reference, budget)."""
    one = torch.ones(1, 1, dtype=DOUBLE)
    mpc = cg.MPCLayer(cg.LinearModel(0 * one, one), cg.Tracking(), horizon=1, **settings)
    return mpc, None, cg.History(0 * one, 0 * one)


def test_a_heater_finds_the_place_that_made_the_reference():
    line = torch.linspace(-0.3, 0.3, 5, dtype=DOUBLE)
    sensors, hidden = torch.cartesian_prod(line, line), torch.tensor([[0.13, -0.16]])
    reference = cg.plants.Heat(cg.Layout(sensors, hidden)).rollout(torch.full((4, 1), 30.0))
    start = cg.Layout(sensors, torch.zeros(1, 2, dtype=DOUBLE) + 0.03)
    for model in (heat_model(), cg.plants.true_model(cg.plants.Heat)):
        mpc = cg.MPCLayer(model, cg.Tracking() + cg.Effort(1e-10), horizon=4, bounds=(0, 50))
        best = design(mpc, start, None, reference, steps=60, check_every=30)
        assert (best.layout.actuators - hidden).norm() < 0.02
        assert best.loss < 0.01 * best.initial_loss


def test_the_result_describes_its_own_layout_and_the_inputs_stay():
    layout, past, reference = heat_case(0)
    before, mpc = layout.actuators.clone(), layer(cg.pretrained("heat"))
    with torch.no_grad():
        best = design(mpc, layout, past, reference, move="both", within=(-0.5, 0.5))
    assert torch.equal(layout.actuators, before)
    assert not layout.actuators.requires_grad
    assert all(parameter.grad is None for parameter in mpc.parameters())
    assert best.loss == pytest.approx(mpc(best.layout, past, reference).cost.item())
    assert best.initial_loss == pytest.approx(mpc(layout, past, reference).cost.item())
    assert best.loss == best.losses.min() < best.initial_loss
    assert torch.equal(best.path["actuators"][0], before)
    assert torch.equal(best.path["sensors"][-1], best.layout.sensors)
    assert len(best.disagreements) == 2
    assert best.disagreement < 1e-7
    assert len(design_figure(best).axes[0].lines) == 6 + 3


def test_scenarios_add_and_the_history_may_follow_the_layout():
    layout, _, _ = heat_case(1)
    references, warm = torch.tensor([0.02, 0.05]).view(2, 1, 1), torch.full((4, 3), 20.0).double()

    def past(layout):
        return cg.History(cg.plants.Heat(layout).rollout(warm), warm)

    best = design(layer(), layout, past, references, steps=4)
    costs = [layer()(best.layout, past(best.layout), level).cost.item() for level in references]
    assert best.loss == pytest.approx(sum(costs))


def test_any_named_tensor_moves_to_the_closed_form_optimum_and_is_put_back():
    budget = torch.tensor(1.0, dtype=DOUBLE)

    def loss(plan, _):
        return (plan.controls - 5).square().sum() + 4 * budget

    settings = {"move": {"budget": budget}, "loss": loss, "budget": budget, "steps": 60, "lr": 0.05}
    best = design(*integrator(), 9.0, within={"budget": (0, 6)}, **settings)
    assert best.values["budget"].item() == pytest.approx(3, abs=0.02)
    assert design(*integrator(), 9.0, within=(0, 2), **settings).values["budget"] == 2
    assert (budget.item(), budget.requires_grad) == (1, False)


def test_a_step_with_no_plan_is_taken_back():
    budget = torch.tensor(3.0, dtype=DOUBLE)
    settings = {"move": {"budget": budget}, "within": (0, 4), "budget": budget, "lr": 0.2}
    best = design(
        *integrator(floor=1.0, bounds=(0, 9)), 9.0, loss=lambda *_: 1 * budget, **settings
    )
    assert 1 <= best.loss < 1.3
    with pytest.raises(cg.SolveError, match="INFEASIBLE"):
        design(*integrator(floor=3.5, bounds=(0, 9)), 9.0, **settings)


def test_more_starts_find_the_deeper_valley_and_are_seeded():
    x = torch.tensor(1.0, dtype=DOUBLE)
    settings = {"move": {"x": x}, "within": (-2, 2), "check_every": None, "lr": 0.05}
    settings["loss"] = lambda *_: (x * x - 1) ** 2 + 0.3 * x
    one, many, again = (design(*integrator(), 1.0, starts=k, **settings) for k in (1, 4, 4))
    assert one.values["x"] > 0.9 > -0.9 > many.values["x"]
    assert torch.equal(many.losses, again.losses)
    assert math.isnan(many.disagreement)


def test_a_wrong_adjoint_shows_although_the_cost_needs_none(monkeypatch):
    right = implicit.ADJOINTS["cone"]
    monkeypatch.setitem(implicit.ADJOINTS, "cone", lambda *given: [1.1 * p for p in right(*given)])
    assert design(layer(), *heat_case(0), steps=1).disagreement == pytest.approx(0.1)


def test_a_value_computed_beforehand_is_refused():
    share = torch.tensor(1.0, dtype=DOUBLE, requires_grad=True)
    with pytest.raises(ValueError, match="computed from share beforehand"):
        design(*integrator(), 9.0, move={"share": share}, within=(0, 2), budget=3 * share)


def test_an_interrupted_run_keeps_its_best_layout(tmp_path):
    seen = []

    def loss(plan, _):
        if len(seen) == 6:
            raise KeyboardInterrupt
        seen.append(plan.cost.item())
        return plan.cost

    with pytest.warns(UserWarning, match="interrupted"):
        best = design(
            layer(), *heat_case(0), loss=loss, check_every=None, output=tmp_path / "a.csv"
        )
    assert best.interrupted
    assert best.loss == min(seen)
    assert torch.equal(cg.load_layout(tmp_path / "a.csv").actuators, best.layout.actuators)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"move": "walls"}, "move is 'walls'"),
        ({"within": (0.4, 0.5)}, "outside its bounds"),
        ({"within": {"heaters": (0, 1)}}, "within names 'heaters'"),
        ({"within": (-math.inf, 1)}, "within holds infinity"),
        ({"move": {"x": torch.ones(1)}}, "x has no bounds"),
        ({"move": {"x": torch.ones(1)}, "within": (0, 2)}, "nothing depends on x"),
        ({"steps": 0}, "steps must be"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        design(layer(), *heat_case(0), **settings)


@pytest.mark.parametrize(
    "text",
    [
        "kind,x,y\nsensor,0.1,-0.25\nactuator,0.5,0\n",
        "\ufeffMy plate\r\n\r\nY;Kind;X;Name\r\n-0,25;Sensor;0,1;a\r\n;;;\r\n0;HEATER;0,5;b\r\n",
        'kind, x, y\nactuator, "0,5", 0\nsensor, 1e-1, -0.25',
        "kind\tx\ty\t\nsensor\t0.1\t-0.25\t\nactuator\t0.5\t0\t\n",
    ],
)
def test_a_layout_file_is_read_as_people_save_it(text, tmp_path):
    (tmp_path / "a.csv").write_bytes(text.encode())
    layout = cg.load_layout(tmp_path / "a.csv")
    assert (layout.sensors.tolist(), layout.actuators.tolist()) == ([[0.1, -0.25]], [[0.5, 0]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1,2", "no header"),
        ("kind,x,y\nsensor,0,1,0,2", "line 2 has more cells"),
        ("kind,x,y\nfan,0,1", "line 2 has the kind 'fan'"),
        ("kind,x,y\n\nsensor,0", "line 3 has the position ''"),
        ("kind,x,y\nsensor,0,0", "has no actuator"),
    ],
)
def test_a_bad_layout_file_names_the_cause(text, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        cg.load_layout(tmp_path / "a.csv")
