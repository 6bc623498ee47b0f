"""The tables and the plot, from the stored results alone."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from benchmarks.common import print_table
from benchmarks.speed.race import CONTESTANTS, STATES, Outcome
from benchmarks.speed.rows import ROWS

_LEAST_LEAD = 2
# The fewest iterations that a dense method can take, and what a plain one takes.
_NOMINAL_ITERATIONS = (1, 5)
# The row, our entry, the peer, and how many times faster we mean to be.
_TARGETS = [
    ("paper", "ours", "adam", 300),
    ("paper", "ours", "lbfgsb", 25),
    ("warm", "ours", "adam", 1000),
    ("batch-gradient", "ours", "cvxpylayers", 30),
    ("batch-gradient", "cone", "cvxpylayers", 5),
]
_OURS = ("ours", "cone")


class Score(NamedTuple):
    """Medians over the draws in the best `state` that a contestant reached.

    Attributes:
        ratio: its time over ours on the same draw; if it was "stopped", a lower bound.
    """

    state: str
    seconds: float
    ratio: float
    draws: list[Outcome]

    @property
    def lead(self) -> str:
        digits = 0 if self.ratio >= 100 else 1
        return f"{'> ' * (self.state == 'stopped')}{self.ratio:,.{digits}f}x"


def score(result: Any, name: str, against: str = "ours") -> Score | None:
    pairs = list(zip(*(result["outcomes"].get(key, []) for key in (name, against)), strict=False))
    for state in STATES[:-1]:
        found = [(one, ours) for one, ours in pairs if one["state"] == state and "seconds" in ours]
        if found:
            ratio = median(one["seconds"] / ours["seconds"] for one, ours in found)
            draws = [one for one, _ in found]
            return Score(state, median(one["seconds"] for one in draws), ratio, draws)
    return None


def nearest_peer(result: Any) -> tuple[str, Score] | None:
    """The fastest that is accurate, or that might have been had it not been stopped."""
    scores = {name: score(result, name) for name in result["outcomes"] if name not in _OURS}
    rivals = [(name, s) for name, s in scores.items() if s and s.state != "inaccurate"]
    return min(rivals, key=lambda rival: rival[1].ratio, default=None)


def print_tables(rows: dict[str, Any], others: dict[str, float]) -> None:
    for gradient, title in ((False, "Forward"), (True, 'Forward and backward; ours is "kkt"')):
        some = {key: result for key, result in rows.items() if ROWS[key].gradient == gradient}
        names = [name for name in CONTESTANTS if any(name in r["outcomes"] for r in some.values())]
        if some:
            print(f"\n{title}: median time, and its ratio to ours")
            header = ["Row", *(CONTESTANTS[name].title for name in names), "Fastest peer"]
            print_table(header, (_line(key, result, names) for key, result in some.items()))
    if rows:
        print("\nThe fastest settings, and builds (in no time above; short where reused)")
        print_table(["Row", "Plan moved by", "L-BFGS-B", "cvxpylayers", "IPOPT"], _set_ups(rows))
    if others:
        print_table(["Job", "Time"], ([job, _time(seconds)] for job, seconds in others.items()))
    if "paper" in rows:
        rates, ours = rows["paper"]["rates"], score(rows["paper"], "ours")
        work = f"dense Gauss-Newton iteration of {rates['iteration'] / 1e9:.2f} GFLOP"
        lines = {
            f"ours, cold, nominal: {count} x a {work}": count * rates["iteration"] / ours.seconds
            for count in _NOMINAL_ITERATIONS
        }
        lines |= {f"matrix product, {name}": rates[name] for name in ("float32", "float64")}
        print_table(["Arithmetic", "GFLOP/s"], ([k, f"{v / 1e9:.0f}"] for k, v in lines.items()))
    if rows:
        print_table(["Figure", "Target", "Measured", "Met"], _targets(rows))


def _line(key: str, result: Any, names: list[str]) -> list[str]:
    nearest = nearest_peer(result)
    lead = f"{CONTESTANTS[nearest[0]].title}, {nearest[1].lead}" if nearest else "none accurate"
    return [ROWS[key].title, *(_cell(result, name) for name in names), lead]


def _cell(result: Any, name: str) -> str:
    outcomes, found = result["outcomes"].get(name), score(result, name)
    if found is None:
        return outcomes[0]["note"] if outcomes else "-"
    parts = [f"{'> ' * (found.state == 'stopped')}{_time(found.seconds)}"]
    parts += [found.lead] if name != "ours" else []

    def worst(key: str) -> float:
        return max((one[key] for one in found.draws if key in one), default=0)

    if found.state == "inaccurate":
        parts += [f"ends {worst('gap'):.0e} above"]
        parts += [f"breaks a limit by {worst('violation'):.0e}"] if worst("violation") > 0 else []
    elif len(found.draws) < len(outcomes):
        parts += [f"{found.state} on {len(found.draws)} of {len(outcomes)}"]
    if name != "ours" and any("gradient error" in one for one in found.draws):
        parts += [f"gradient off by {worst('gradient error'):.0e}"]
    return ", ".join(parts)


def _set_ups(rows: dict[str, Any]) -> Iterator[list[str]]:
    for key, result in rows.items():
        cells = []
        for name in ("lbfgsb", "cvxpylayers", "ipopt"):
            first, *_ = result["outcomes"].get(name) or [{}]
            built = f", {_time(first['build'])}" if name != "lbfgsb" and "build" in first else ""
            cells.append(first["setting"] + built if "build" in first else "-")
        if not ROWS[key].linearised:
            yield [_title(key), f"{result['effect']:.0%}" if result["effect"] else "-", *cells]


def _targets(rows: dict[str, Any]) -> Iterator[list[str]]:
    def line(key: str, ours: str, peer: str, target: int, found: Score) -> list[str]:
        right = all(one["state"] == "accurate" for one in rows[key]["outcomes"][ours])
        met = "yes" if found.ratio >= target else "unknown" if found.state == "stopped" else "NO"
        label = f"{_title(key)}: {CONTESTANTS[peer].title} over {CONTESTANTS[ours].title}"
        return [label, f"{target:,}x", found.lead, met if right else "NO: ours is not accurate"]

    for key, ours, peer, target in _TARGETS:
        if key in rows and (found := score(rows[key], peer, ours)):
            yield line(key, ours, peer, target, found)
    leads = [(key, *near) for key, result in rows.items() if (near := nearest_peer(result))]
    leads.sort(key=lambda lead: lead[2].ratio)
    lines = [line(key, "ours", peer, _LEAST_LEAD, found) for key, peer, found in leads]
    misses = [one for one in lines if one[-1] != "yes"]
    if lines:
        met = f"{'NO' if misses else 'yes'}: on {len(lines) - len(misses)} of {len(lines)} rows"
        label = "every row: the fastest accurate peer over ours"
        yield [label, f"{_LEAST_LEAD}x", f"at least {leads[0][2].lead}", met]
    yield from misses


def _title(key: str) -> str:
    return ROWS[key].title + ", with backward" * ROWS[key].gradient


def _time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def plot(rows: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(9, 1.8 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for index, (name, contestant) in enumerate(CONTESTANTS.items()):
        colour = {"ours": "black", "cone": "0.6"}.get(name, f"C{index - len(_OURS)}")
        scores = [(y, s) for y, result in enumerate(rows.values()) if (s := score(result, name))]
        for y, found in scores:
            marker = {"accurate": "o", "stopped": ">", "inaccurate": "x"}[found.state]
            shift = 0 if name in _OURS else 0.09 * (index - 4.5)
            axes.plot(found.seconds, y + shift, marker, color=colour, markersize=5)
        if scores:
            axes.plot([], [], "s", color=colour, label=contestant.title)
    for marker, label in (("o", "accurate"), (">", "stopped here"), ("x", "ended inaccurate")):
        axes.plot([], [], marker, color="black", fillstyle="none", label=label)
    axes.set_yticks(range(len(rows)), [_title(key) for key in rows])
    axes.set(xscale="log", xlabel="seconds to within 1e-6 of the best cost")
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.grid(color="0.92")
    figure.legend(loc="outside upper center", ncols=6, frameon=False, fontsize="small")
    figure.savefig(path, dpi=120)
