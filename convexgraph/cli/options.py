"""The options and the output files that several commands share."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from convexgraph.files import check_writable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Seed = Annotated[int, typer.Option(min=0, max=2**32, help="Decides every random draw.")]
Force = Annotated[bool, typer.Option("--force", help="Replace an existing file.")]
Decimal = Annotated[
    str | None, typer.Option(help='The decimal mark, "." or ",", if 1,234 could be either.')
]
DateFormat = Annotated[
    str | None, typer.Option(help='Such as "%d/%m/%Y %H:%M", if 01/02 could be either.')
]
FIGURE_HELP = "The figure: .png, .pdf or .svg."
FigureFile = Annotated[Path, typer.Option("--output", "-o", help=FIGURE_HELP)]
_FIGURE_TYPES = (".png", ".pdf", ".svg")


def check_new(path: Path, force: bool) -> None:
    check_writable(path)
    if path.exists() and not force:
        raise FileExistsError(f"{path} exists: give another --output, or replace it with --force")


def check_figure(path: Path) -> None:
    check_writable(path)
    if path.suffix.lower() not in _FIGURE_TYPES:
        raise ValueError(f"cannot draw to {path}: end its name in {', '.join(_FIGURE_TYPES)}")


def print_notes(notes: Iterable[str]) -> None:
    """They go to the error stream, so that the output stays plain data."""
    for note in notes:
        print(f"note: {note}", file=sys.stderr)


def draw(figure: "Figure", path: Path) -> None:
    figure.savefig(path, dpi=110)
    print(f"Figure: {path}")
