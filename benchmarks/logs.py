"""Models of measured TCLab logs beside the best ARX model, and the reading of a long log."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import torch

import convexgraph as cg
from benchmarks.common import print_table
from convexgraph.training.logs.arx import arx_errors, arx_models
from convexgraph.training.logs.fitting import HELD_OUT, HORIZON, WINDOW
from convexgraph.training.logs.windows import past_and_future, predictions, split, windows

_READ = """
import resource, sys, time, convexgraph as cg
began = time.process_time()
cg.read_log(sys.argv[1], "T1,T2,T3", "Q1,Q2", "Outside")
print(time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def report(seed: int) -> None:
    if "TCLAB_DATA" in os.environ:
        for window in (WINDOW, 4):
            _accuracy(Path(os.environ["TCLAB_DATA"]), window)
    else:
        print("Set TCLAB_DATA to a folder that holds tclab_apmonitor/ and tclab_dowling/.")
    _reading(seed)


def _cases(folder: Path, window: int) -> Iterator[tuple[cg.Log, dict[str, cg.Log]]]:
    """Each training log, with its held-out ones by name."""
    logs = {
        path.stem: cg.read_log(path, [4, 5], [2, 3], time=1)
        for path in sorted(folder.glob("tclab_apmonitor/*.txt"))
    }
    first, second = (sorted(folder.glob(f"tclab_dowling/*run_{run}.csv")) for run in (1, 2))
    training = cg.read_log(first, "T1,T2", "Q1,Q2")
    repeats = {path.stem.split("env_2_")[1]: cg.read_log(path, like=training) for path in second}
    # In the step experiment no control ever changes, so it cannot be fitted alone.
    for name, log in (logs | {k: v for k, v in repeats.items() if "step" not in k}).items():
        before, after = split(log, HELD_OUT, window)
        yield before, {f"{name}, last 30 %": after}
    yield training, {f"{name}, whole": log for name, log in repeats.items()}


def _accuracy(folder: Path, window: int) -> None:
    rows, ratios = [], []
    for training, tests in _cases(folder, window):
        began, any_test = time.process_time(), next(iter(tests.values()))
        result = cg.fit(training, held_out=any_test, window=window, progress=False)
        seconds, ranges = time.process_time() - began, result.model.ranges
        rivals = [m for order in range(1, window + 1) for m in arx_models(training, order, ranges)]
        for name, test in tests.items():
            past, future = past_and_future(windows(test, window + HORIZON), test.schema, HORIZON)
            own, fitted = (
                _rms(predictions(model, past, future) - future.states)
                for model in (result.model, result.arx)
            )
            best = min(_rms(arx_errors(model, past, future)) for model in rivals)
            ratios.append(own / best)
            errors = (_rms(past.states[:, -1:] - future.states), fitted, best, own)
            cells = [*(f"{error:.3f}" for error in errors), f"{own / best:.2f}"]
            rows.append([name, *cells, result.chosen, f"{seconds:.0f} s"])
    header = ["Persistence", "ARX of `fit`", "Best ARX", "Model", "Ratio", "Chosen", "Fit"]
    print_table([f"Held out, window {window}", *header], rows)
    print(f"\nRatio to the best ARX: median {median(ratios):.2f}, worst {max(ratios):.2f}")


def _rms(errors: torch.Tensor) -> float:
    return float(errors.square().mean().sqrt().nan_to_num(torch.inf))


def _reading(seed: int) -> None:
    rng, rows = np.random.default_rng(seed), []
    european = {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y %H:%M:%S"}
    for title, style in (("commas, ISO dates", {}), ("decimal commas, day first", european)):
        for count in (250_000, 1_000_000):
            values = rng.uniform(0, 100, (count, 6)).round(2)
            values[rng.random(values.shape) < 1e-3] = np.nan
            times = pd.date_range("2024-01-01", periods=count, freq="10s", name="time")
            table = pd.DataFrame(values, times, ["T1", "T2", "T3", "Q1", "Q2", "Outside"])
            with tempfile.TemporaryDirectory() as folder:
                table.to_csv(path := Path(folder, "log.csv"), **style)
                output = subprocess.check_output([sys.executable, "-c", _READ, path])
            seconds, kilobytes = map(float, output.split())
            rows.append([title, f"{count:,}", f"{seconds:.1f} s", f"{kilobytes / 1e6:.2f} GB"])
    print_table(["File", "Rows", "CPU time", "Peak memory"], rows)
