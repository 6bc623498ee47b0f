"""Each example opens as a notebook, runs at a small size, and shows what it says."""

from pathlib import Path

import jupytext
import matplotlib.pyplot as plt
import nbformat
import pytest
import torch
from matplotlib.figure import Figure

import convexgraph as cg

ROOT = Path(__file__).parents[1]
NAMES = sorted(path.stem for path in (ROOT / "examples").glob("*.py"))
# cvxpylayers hands tensors to numpy.array when it calls diffcp.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


@pytest.fixture
def run(request, tmp_path, monkeypatch):
    """Run the example that the test is named after, cell by cell, with other parameters."""
    name, saved = request.node.name.removeprefix("test_"), []
    monkeypatch.chdir(tmp_path)
    # Drawing takes longer than most of the examples, and the first test does it once.
    if name != NAMES[0]:
        monkeypatch.setattr(Figure, "savefig", lambda _, path: saved.append(path))
    plt.switch_backend("agg")

    def cells(**parameters):
        names = {}
        for cell in jupytext.read(ROOT / "examples" / f"{name}.py").cells:
            if cell.cell_type == "code":
                exec(compile(cell.source, name, "exec"), names)
            if "parameters" in cell.metadata.get("tags", ()):
                assert parameters.keys() <= names.keys()
                names |= parameters
        assert f"{name}.png" in [*saved, *(path.name for path in tmp_path.iterdir())]
        return names

    yield cells
    torch.set_default_dtype(torch.float32)
    plt.close("all")


@pytest.mark.parametrize("name", NAMES)
def test_an_example_is_a_notebook_with_a_test_and_a_place_in_the_docs(name):
    notebook = jupytext.read(ROOT / "examples" / f"{name}.py")
    nbformat.validate(notebook)
    assert notebook.metadata.jupytext.text_representation["format_name"] == "percent"
    assert notebook.cells[0].cell_type == "markdown"
    assert f"test_{name}" in globals()
    assert f"(../examples/{name}.py)" in (ROOT / "docs" / "course.md").read_text("utf-8")
    assert (ROOT / "docs" / "examples" / f"{name}.png").is_file()


def test_convex_layer(run):
    found = run(rows=8, size=5)
    assert [e.is_dpp() for e in found["expressions"].values()] == [True, True, False, False]
    assert found["bend"] < 1e-14
    assert 0 < (found["solution"] > 1e-6).sum() < 5
    assert found["errors"]["diffcp, tight"] < 1e-8 < found["errors"]["diffcp, defaults"]
    ends = [found["solve"]([*found["values"][:2], 0.5 + step]).sum() for step in (1e-5, -1e-5)]
    assert found["by_hand"][-1] == pytest.approx((ends[0] - ends[1]) / 2e-5, rel=1e-5)


def test_data_poisoning(run):
    found = run(budgets=[0.3], trials=5)
    assert found["slope"] == pytest.approx(found["measured_slope"], rel=2e-3)
    assert found["attacked"][0] > 2 * found["by_chance"][0] > 0


def test_adp_policy(run):
    found = run(iterations=14, steps=10, batch=8, held_out=40)
    costs = found["costs"]
    assert costs["learned"] < min(0.2 * costs["no control"], 1.3 * costs["clipped LQR"])
    assert found["thrust"].max() == pytest.approx(1, abs=1e-6)


def test_not_convex(run):
    found = run()
    assert found["readings"].diff(n=2).min() > 0 > found["tracking"].diff(n=2).min()
    assert found["half"].status is cg.Status.OPTIMAL
    assert not found["half"].controls.any()
    plans = found["plans"]
    assert list(plans.status) == [cg.Status.LOCAL_OPTIMUM] * 2
    assert (plans.controls[:, 0] > 30).tolist() == [[True, False], [False, True]]
    assert plans.cost[0] < 0.99 * plans.cost[1]


def test_imitation(run):
    found = run(demonstrations=4)
    expert = {"offset": 0.2, "slope": 0.6, "effort": 1e-6, "slew": 4e-6}
    assert found["learned"] == pytest.approx(expert, rel=1e-3)
    assert found["errors"][1] < 1e-3 * found["errors"][0]


def test_fine_tuning(run):
    found = run(iterations=4, steps=6, batch=2, held_out=4)
    costs = found["costs"]
    assert costs["fine-tuned"].mean() < 0.95 * costs["linear plate's model"].mean()


def test_cone_against_adam(run):
    outcomes = run(sensors=6, heaters=3, horizon=3, adam_steps=[4, 32], rates=[0.05])["outcomes"]
    assert max(outcomes[name].gradient_error for name in ("cone", "newton")) < 1e-8
    short, long = outcomes["Adam(4, 0.05)"], outcomes["Adam(32, 0.05)"]
    assert short.above > long.above > 1e-6 > outcomes["cone"].above
    assert long.gradient_error > 0.01


def test_heater_placement(run):
    found = run(steps=15, starts=1, scenarios=2, held_out=3)
    assert found["errors"]["designed"].mean() < 0.8 * found["errors"]["random"].mean()
    assert found["best"].disagreement < 1e-7


def test_log_to_controller(run):
    found = run(logged_hours=150, test_hours=22, window=2, horizon=6)
    errors, scores = found["fitted"].errors, found["scores"]
    assert (errors[found["fitted"].chosen] < 0.2 * errors["persistence"]).all()
    assert scores["MPC"][0] < 0.9 * scores["thermostat"][0]
    assert scores["MPC"][1] < 0.1
