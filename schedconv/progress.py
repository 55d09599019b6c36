"""A progress bar in a terminal or a notebook, and nothing elsewhere."""

import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import ModuleType
from typing import TypeVar

T = TypeVar("T")
_INTERVAL = 0.2
_PATIENCE, _FEW = 0.5, 8  # the seconds and the items that need no bar
_SCREEN = threading.Lock()  # which holds one bar at a time


def counted(title: str, items: Collection[T]) -> Iterator[T]:
    """The items, with a bar once the work on them has taken a while. An error ends it only in a `for` statement."""
    start, show = time.monotonic(), None
    with ExitStack() as bar:
        for done, item in enumerate(items):
            if not show and len(items) > _FEW and time.monotonic() > start + _PATIENCE:
                show = bar.enter_context(progress(title, len(items)))
            if show:
                show(done, f"{done} of {len(items)}")
            yield item


@contextmanager
def progress(title: str, total: float) -> Iterator[Callable[[float, str], None]]:
    """Gives the function that redraws it, from how much is done and a status. A thread would disturb timings."""
    in_notebook = hasattr(sys.stderr, "parent_header")
    display = sys.modules.get("IPython.display") if in_notebook else None
    if not (display or (sys.stderr and sys.stderr.isatty())) or not _SCREEN.acquire(blocking=False):
        yield lambda done, status: None
        return
    try:
        yield from _drawn(title, total, display)
    finally:
        _SCREEN.release()


def _drawn(title: str, total: float, display: ModuleType | None) -> Iterator[Callable[[float, str], None]]:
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
