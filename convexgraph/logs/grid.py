"""From uneven rows with holes to unbroken runs of even steps."""

from dataclasses import dataclass

import numpy as np

from convexgraph.logs.log import Schema
from convexgraph.logs.rows import MAX_CELLS, Rows


@dataclass(frozen=True, eq=False)
class Grid:
    """A file's runs, each as its times and its values. The rest is as in a `Log`."""

    runs: list[tuple[np.ndarray, np.ndarray]]
    notes: list[str]
    unfinished: str


def usual_step(spacings: np.ndarray) -> float:
    """The median, rounded to as few digits as the clock's jitter allows."""
    median = float(np.median(spacings))
    jitter = float(np.quantile(np.abs(spacings - median), 0.75))
    slack = median * min(max(2 * jitter / median, 1e-6), 0.02)
    rounded = (float(f"{median:.{digits}e}") for digits in range(17))
    return next(step for step in rounded if abs(step - median) <= slack)


def resample(rows: Rows, schema: Schema, max_gap: float) -> Grid:
    """Interpolate the readings, and average the held inputs over each step."""
    path, n = rows.sheet.path, len(schema.sensors)
    times = np.arange(len(rows.lines)) * schema.step if rows.times is None else rows.times
    values, usable, notes, causes = rows.values.copy(), np.ones(len(times), bool), [], []
    for column, name in enumerate(schema.names):
        if not (empty := np.isnan(values[:, column])).any():
            continue
        held = "" if column < n else schema.controls_act
        bridged = _fill(times, values[:, column], max_gap, held)
        usable &= bridged
        where = f"{path}, line {rows.lines[empty.argmax()]}, column {name!r} is empty"
        if not bridged[-1]:
            causes.append(f"{path} ends at line {rows.lines[-1]} with no value of {name!r}")
        if empty.all():
            raise ValueError(f"{where}, as are all its other cells: leave the column out")
        notes.append(
            f"{where}. Of its {empty.sum()} empty cells, {(empty & bridged).sum()} were filled "
            "from their neighbours, and the rows of any others were left out."
        )
    kept = np.flatnonzero(usable)
    breaks = np.flatnonzero((np.diff(kept) > 1) | (np.diff(times[kept]) > max_gap)) + 1
    if len(breaks):
        notes.append(
            f"{path}, line {rows.lines[kept[breaks[0]]]} follows a gap of over {max_gap:g}. "
            f"The file is split at each such gap, into {len(breaks) + 1} runs."
        )
    firsts, lasts = np.append(0, breaks), np.append(breaks, len(kept)) - 1
    spans = times[kept[lasts]] - times[kept[firsts]] if len(kept) else np.zeros(1)
    if spans.sum() / schema.step * values.shape[1] > MAX_CELLS:
        raise ValueError(f"step={schema.step:g} would give {path} over {MAX_CELLS:,} values")
    # A first row that came a little late still counts.
    counts = np.floor(spans / schema.step + 0.05).astype(int) + (schema.controls_act == "before")
    if not (counts > (schema.controls_act == "before")).any():
        raise ValueError(
            f"{path} has no stretch of complete rows that lasts a step of {schema.step:g} with no "
            f"gap over {max_gap:g}: check step and max_gap (--step, --max-gap). {' '.join(notes)}"
        )
    if not counts[-1]:
        causes.append(f"{path} ends at line {rows.lines[-1]}, less than a step after a gap")
    runs = [
        _run(times[run := slice(kept[first], kept[last] + 1)], values[run], count, schema)
        for first, last, count in zip(firsts, lasts, counts, strict=True)
        if count
    ]
    return Grid(runs, notes, causes[0] if causes else "")


def _fill(times: np.ndarray, values: np.ndarray, max_gap: float, held: str) -> np.ndarray:
    """Fill the empty cells in place, and tell which rows lie in no long gap."""
    if not len(known := np.flatnonzero(~np.isnan(values))):
        return np.zeros(len(times), bool)
    before = np.searchsorted(times[known], times, side="right") - 1
    after = np.searchsorted(times[known], times)
    inside = (before >= 0) & (after < len(known))
    before, after = known[before.clip(0)], known[after.clip(max=len(known) - 1)]
    bridged = inside & (times[after] - times[before] <= max_gap)
    if held == "after":
        bridged[-1] = bridged[-2:].any()  # the last row's inputs have not acted yet
    if held:
        values[:] = values[before]
    else:
        values[:] = np.interp(times, times[known], values[known])
    return bridged


def _run(
    times: np.ndarray, values: np.ndarray, count: int, schema: Schema
) -> tuple[np.ndarray, np.ndarray]:
    """The last step ends on the last row, so that a plan starts from the newest reading."""
    n, step, end = len(schema.sensors), schema.step, times[-1]
    times, inputs = (times - end) / step, values[:, n:]
    if schema.controls_act == "before":
        times, values = np.append(times[0] - 1, times), np.vstack([values[:1], values])
    else:
        inputs = inputs[:-1]
    # Now inputs[i] acts from times[i] to times[i + 1], in steps. Rounding is no unevenness.
    times = np.where(np.abs(times - times.round()) < 1e-5, times.round(), times)
    edges = np.arange(-count, 1.0).clip(times[0])
    readings = [np.interp(edges[1:], times, column) for column in values[:, :n].T]
    cuts = np.union1d(edges, times[times > edges[0]])
    pieces = inputs[np.searchsorted(times, cuts[:-1], side="right") - 1]
    firsts = np.searchsorted(cuts, edges[:-1])
    means = np.add.reduceat(pieces * np.diff(cuts)[:, None], firsts) / np.diff(edges)[:, None]
    # The clip keeps a constant exactly constant.
    means = means.clip(np.minimum.reduceat(pieces, firsts), np.maximum.reduceat(pieces, firsts))
    return end + step * edges[1:], np.column_stack([*readings, means])
