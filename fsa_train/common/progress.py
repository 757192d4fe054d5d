"""Progress bars, which share standard error with the log."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


@contextmanager
def track_progress(title: str, total: float) -> Iterator[Callable[..., None]]:
    """Show a progress bar during the block, on rank 0 and only if standard error is a terminal.

    Args:
        title: The text beside the bar.
        total: The amount of work that fills the bar.

    Yields:
        A function that advances the bar by its argument, which defaults to 1.
    """
    is_visible = console.is_terminal and os.environ.get("RANK", "0") == "0"
    with Progress(console=console, transient=True, disable=not is_visible) as progress:
        task = progress.add_task(title, total=total)
        yield lambda amount=1: progress.advance(task, amount)
