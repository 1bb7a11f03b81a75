"""A line on the terminal that shows the stage and the elapsed time of a long compile."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

DELAY_SECONDS = 2.0  # a shorter compile shows nothing

_lock = threading.RLock()  # owned by the thread whose compile is shown
_displays: list[Progress] = []  # at most one


@contextlib.contextmanager
def show_progress(stage: str) -> Iterator[None]:
    """Show `stage` on standard error, if that is a terminal. A nested call replaces the text until it exits."""
    if sys.stderr is None or not sys.stderr.isatty() or not _lock.acquire(blocking=False):
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.callback(_lock.release)
        display = _displays[0] if _displays else stack.enter_context(_open_display())
        (task,) = display.tasks
        stack.callback(display.update, task.id, description=task.description)
        display.update(task.id, description=stage)
        yield


@contextlib.contextmanager
def _open_display() -> Iterator[Progress]:
    columns = SpinnerColumn(), TextColumn("moe-compile: {task.description}", markup=False), TimeElapsedColumn()
    settings = {"transient": True, "redirect_stdout": False, "redirect_stderr": False}
    display = Progress(*columns, console=Console(stderr=True), refresh_per_second=2, **settings)  # type: ignore[arg-type]
    display.add_task("compiling", total=None)
    timer = threading.Timer(DELAY_SECONDS, display.start)
    _displays.append(display)
    timer.start()
    try:
        yield display
    finally:
        timer.cancel()
        timer.join()
        _displays.clear()
        if display.live.is_started:
            display.stop()
