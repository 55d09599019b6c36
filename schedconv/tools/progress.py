"""A progress bar in a terminal or a notebook, and nothing elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

_INTERVAL = 0.2


@contextmanager
def progress(title: str, total: float) -> Iterator[Callable[[float, str], None]]:
    """Gives the function that redraws it, from how much is done and a status. A thread would disturb timings."""
    in_notebook = hasattr(sys.stderr, "parent_header")
    display = sys.modules.get("IPython.display") if in_notebook else None
    if not (display or (sys.stderr and sys.stderr.isatty())):
        yield lambda done, status: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn

    columns = title, BarColumn(), TaskProgressColumn(), "{task.description}"
    bar = Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
    task, drawn = bar.add_task("", total=total), 0.0
    # In a notebook, rich's own live display would need ipywidgets.
    element = display and display.display(bar.make_tasks_table(bar.tasks), display_id=True)

    def show(done: float, status: str) -> None:
        nonlocal drawn
        if (now := time.monotonic()) > drawn + _INTERVAL:
            drawn = now
            bar.update(task, completed=done, description=status, refresh=not element)
            if element:
                element.update(bar.make_tasks_table(bar.tasks))

    try:
        with nullcontext() if element else bar:
            yield show
    finally:
        if element:
            element.update({"text/plain": ""}, raw=True)
