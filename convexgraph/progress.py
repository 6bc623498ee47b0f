"""The progress bar that long jobs share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn


@contextmanager
def progress_bar(
    title: str, total: int, *, shown: bool, done: int = 0
) -> Iterator[Callable[[str], None]]:
    """Yield a function that advances the bar by one and sets the note beside it."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    note = TextColumn("{task.fields[note]}", markup=False)
    console = Console(stderr=True)
    with Progress(*columns, note, console=console, disable=not shown, refresh_per_second=4) as bar:
        task = bar.add_task(title, total=total, completed=done, note="")
        yield lambda text: bar.update(task, advance=1, note=text)
