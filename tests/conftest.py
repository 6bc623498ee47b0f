import sys

import pytest
import torch

from convexgraph.cli import main

# The problems here are small, and a second thread only waits, most of all on a busy machine.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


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
