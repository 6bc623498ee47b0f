import re
import subprocess
import sys

import pytest

import convexgraph as cg
from convexgraph.reproduce import EXPERIMENTS


def test_the_demo_controls_the_plant_and_draws_it(run, tmp_path):
    code, output = run("demo", "--steps", "12")
    assert code == 0
    assert "12 of 12" in output
    assert float(re.search(r"([\d.]+)% of the reference", output)[1]) < 2
    assert float(re.search(r"(\S+) \(relative\)", output)[1]) < 1e-6
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_the_version_is_printed(run):
    code, output = run("--version")
    assert code == 0
    assert re.fullmatch(r"convexgraph \d+\.\d+\S*\n", output)


def test_train_is_seeded_and_replaces_nothing_unasked(run, tmp_path):
    path = tmp_path / "heat.safetensors"
    assert run("train", "--steps", "2")[0] == 0
    first = path.read_bytes()
    assert cg.load(path).scales.control_range.tolist() == [0, 50]
    assert "heat.safetensors exists" in run("train", "heat", "--steps", "2")[0]
    assert run("train", "--steps", "2", "--force")[0] == 0
    assert path.read_bytes() == first
    assert list(tmp_path.iterdir()) == [path]


def test_design_improves_a_layout_file_and_replaces_nothing_unasked(run, tmp_path):
    cg.save_layout(start := cg.Layout.random(8, 3), "start.csv")
    code, output = run("design", "--layout", "start.csv", "--steps", "5")
    before, after = map(float, re.search(r"(\S+) at first, (\S+) at best", output).groups())
    assert (code, after < before) == (0, True)
    assert cg.load_layout("design.csv").sensors.tolist() == start.sensors.tolist()
    assert (tmp_path / "design.png").exists()
    assert "design.csv exists" in run("design")[0]
    assert "neither a file nor" in run("design", "--force", "--model", "hot")[0]


def test_compare_prints_each_solver(run, tmp_path):
    code, output = run("compare", "newton", "adam", "adam+polish", "--adam-steps", "5")
    assert (code, output.count("LOCAL_OPTIMUM"), output.count("APPROXIMATE")) == (0, 2, 1)
    assert (tmp_path / "compare.png").exists()
    assert "a solver is 'lbfgs'" in run("compare", "lbfgs")[0]


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_each_experiment_has_a_quick_run(name, run, tmp_path):
    code, output = run("reproduce", name, "--quick", "--seed", "1")
    assert code == 0
    assert re.search(r"\d\.\d", output)
    assert "nan" not in output
    assert (tmp_path / f"{name}.png").exists()


def test_a_bad_output_path_is_refused_before_the_work(run):
    assert run("demo", "-o", "absent/a.png") == (
        "error: cannot write absent/a.png: the folder absent does not exist",
        "",
    )
    assert "end its name in .png" in run("demo", "-o", "figure.txt")[0]


def test_importing_leaves_the_slow_libraries_for_later():
    script = "import sys, convexgraph; print({'cvxpy', 'matplotlib', 'pandas'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
