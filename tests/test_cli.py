import re
import subprocess
import sys

import pytest

import convexgraph as cg
from convexgraph.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run the command in an empty folder, and return its exit value and what it printed."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["convexgraph", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().out

    return command


def test_the_demo_controls_the_plant_and_draws_it(run, tmp_path):
    code, output = run("demo", "--steps", "12")
    assert code == 0
    assert "12 of 12" in output
    assert float(re.search(r"([\d.]+)% of the reference", output)[1]) < 2
    assert float(re.search(r"(\S+) \(relative\)", output)[1]) < 1e-6
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_train_is_seeded_and_replaces_nothing_unasked(run, tmp_path):
    path = tmp_path / "heat.safetensors"
    assert run("train", "--steps", "2")[0] == 0
    first = path.read_bytes()
    assert cg.load(path).scales.control_range.tolist() == [0, 50]
    assert "heat.safetensors exists" in run("train", "heat", "--steps", "2")[0]
    assert run("train", "--steps", "2", "--force")[0] == 0
    assert path.read_bytes() == first
    assert list(tmp_path.iterdir()) == [path]


def test_a_bad_output_path_is_refused_before_the_work(run):
    assert run("demo", "-o", "absent/a.png") == (
        "error: cannot write absent/a.png: the folder absent does not exist",
        "",
    )
    assert "end its name in .png" in run("demo", "-o", "figure.txt")[0]


def test_importing_leaves_the_slow_libraries_for_later():
    script = "import sys, convexgraph; print({'cvxpy', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
