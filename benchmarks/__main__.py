"""Print each measurement as a Markdown table. Name sections to run only those."""

import argparse
import platform

import torch

from benchmarks import (
    census,
    certified,
    control,
    demo,
    design,
    exactness,
    gradients,
    initialisation,
    layers,
    logs,
    prediction,
    qp,
    scale,
    shortcuts,
)
from benchmarks.speed import command as speed

SECTIONS = {
    "prediction": prediction.report,
    "speed": speed.report,
    "scale": scale.report,
    "certified": certified.report,
    "exactness": exactness.report,
    "census": census.report,
    "shortcuts": shortcuts.report,
    "gradients": gradients.report,
    "control": control.report,
    "design": design.report,
    "initialisation": initialisation.report,
    "logs": logs.report,
    "qp": qp.report,
    "layers": layers.report,
    "demo": demo.report,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--seed", type=int, default=40_000, help="the first layout's seed")
    speed.add_options(parser)
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section is called {', '.join(sorted(unknown))}")

    threads = torch.get_num_threads()
    print(
        f"torch {torch.__version__}, {threads} threads, {platform.machine()}, seed {arguments.seed}"
    )
    for name in arguments.sections or SECTIONS:
        print(f"\n## {name}")
        options = speed.OPTIONS if name == "speed" else ()
        SECTIONS[name](arguments.seed, *(getattr(arguments, option) for option in options))
