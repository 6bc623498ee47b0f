"""The `speed` section: its options, and the file that lets a run resume."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common import OUTPUT, timed
from benchmarks.speed import summary
from benchmarks.speed.others import OTHERS, arithmetic
from benchmarks.speed.race import CONTESTANTS, race
from benchmarks.speed.rows import ROWS
from benchmarks.speed.workers import Worker
from convexgraph.checks import check_count
from convexgraph.files import write_whole

OPTIONS = ("rows", "peers", "draws", "resume", "folder")


def add_options(parser: argparse.ArgumentParser) -> None:
    group, rows, peers = parser.add_argument_group("speed"), [*ROWS, *OTHERS], [*CONTESTANTS][1:]
    for option, names, count in (("--rows", rows, "+"), ("--peers", peers, "*")):
        listed = {"choices": names, "default": names, "help": ", ".join(names)}
        group.add_argument(option, nargs=count, metavar="NAME", **listed)
    group.add_argument("--draws", type=int, default=3, help="the problems drawn for each row")
    group.add_argument(
        "--resume", action="store_true", help="measure only rows that are not stored"
    )
    group.add_argument("--folder", type=Path, default=OUTPUT, help="for speed-SEED.json and .png")


def report(
    seed: int, rows: Sequence[str], peers: Sequence[str], draws: int, resume: bool, folder: Path
) -> None:
    """Measure `rows`, and store each as it ends. The other rows in the file are kept."""
    check_count("draws", draws)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"speed-{seed}.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    workers = {name: Worker() for name in CONTESTANTS}

    def measure(key: str, rivals: list[str]) -> dict:
        if key in OTHERS:
            return OTHERS[key](seed)
        result = race(ROWS[key], rivals, range(seed, seed + draws), workers)
        return result | ({"rates": arithmetic()} if key == "paper" else {})

    try:
        for key in rows:
            rivals = [name for name in ROWS[key].peers if name in peers] if key in ROWS else []
            if resume and key in stored and set(rivals) <= set(stored[key].get("outcomes", ())):
                continue
            seconds, stored[key] = timed(lambda: measure(key, rivals))  # noqa: B023
            write_whole(path, json.dumps(stored, indent=1).encode())
            print(f"{key}: measured in {seconds:.0f} s", file=sys.stderr)
    finally:
        for worker in workers.values():
            worker.stop()
    solves = {key: stored[key] for key in rows if key in ROWS}
    others = {job: time for key in rows if key in OTHERS for job, time in stored[key].items()}
    summary.print_tables(solves, others)
    if solves:
        summary.plot(solves, path.with_suffix(".png"))
        print(f"\nThe plot is {path.with_suffix('.png')}", file=sys.stderr)
