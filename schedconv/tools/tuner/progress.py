"""A progress bar in a terminal or a notebook, and nothing elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

_INTERVAL = 0.2


@contextmanager
def progress(seconds: float) -> Iterator[Callable[[str], None]]:
    """Gives the function that redraws it with a status. No thread does that, since one would disturb the timing."""
    display = (
        sys.modules.get("IPython.display") if hasattr(sys.stderr, "parent_header") else None
    )  # a notebook's stream
    if not (display or (sys.stderr and sys.stderr.isatty())):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn

    columns = "tuning", BarColumn(), TaskProgressColumn(), "{task.description}"
    bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
    task, start, drawn = bar.add_task("", total=seconds), time.monotonic(), 0.0
    # In a notebook, rich's own live display would need ipywidgets.
    element = display and display.display(bar.make_tasks_table(bar.tasks), display_id=True)

    def show(status: str) -> None:
        nonlocal drawn
        if (now := time.monotonic()) > drawn + _INTERVAL:
            drawn = now
            bar.update(task, completed=now - start, description=status, refresh=not element)
            if element:
                element.update(bar.make_tasks_table(bar.tasks))

    try:
        with nullcontext() if element else bar:
            yield show
    finally:
        if element:
            element.update({"text/plain": ""}, raw=True)
