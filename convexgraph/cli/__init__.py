"""The `convexgraph` command."""

import sys
from importlib import metadata
from typing import Annotated

import typer

from convexgraph.cli.experiments import reproduce, train
from convexgraph.cli.fitting import fit
from convexgraph.cli.planning import plan
from convexgraph.cli.plates import compare, demo, design
from convexgraph.layers import SolveError

app = typer.Typer(
    help="Input-convex graph networks as differentiable MPC layers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo, fit, plan, design, compare, reproduce, train):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"convexgraph {metadata.version('convexgraph')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """The options that come before a command."""


def main() -> None:
    """Run the command, and show what users can mend as one line and no traceback."""
    try:
        app()
    except (ValueError, OSError, FloatingPointError, SolveError) as error:
        sys.exit(f"error: {error}")
