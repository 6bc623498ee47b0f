"""The table that reports share."""

from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text


def print_table(
    header: Iterable[str] | None, rows: Iterable[Iterable[Any]], title: str = ""
) -> None:
    """Print the cells as plain text, whatever they hold."""
    table = Table(title=Text(title), show_header=header is not None)
    for name in header or ():
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    Console().print(table)
