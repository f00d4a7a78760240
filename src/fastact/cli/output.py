"""Print tables and progress bars for the subcommands."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from ..costs import render

_REFRESH_SECONDS = 0.1


def print_tables(tables: Iterable[render.Table], output_format: str) -> None:
    if output_format == "markdown":
        print(render.format_markdown(tables))
    else:
        render.print_tables(tables)


@contextmanager
def show_progress(total: float | None = 1) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a progress bar on stderr, if that is a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    # `auto_refresh` would start a thread, which disturbs the timing.
    with Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as progress:
        task, last_refresh = progress.add_task("Measuring", total=total), 0.0

        def advance(step: float) -> None:
            nonlocal last_refresh
            progress.advance(task, step)
            if time.monotonic() - last_refresh > _REFRESH_SECONDS:
                progress.refresh()
                last_refresh = time.monotonic()

        yield advance
