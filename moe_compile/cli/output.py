"""Command-line output: results go to stdout, and everything else to stderr."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


@contextlib.contextmanager
def reserve_stdout() -> Iterator[TextIO]:
    """Yield the stream for the result, and redirect the stdout of models, C libraries and subprocesses to stderr."""
    stdout = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        if sys.__stdout__ is None or stdout is not sys.__stdout__:  # a caller in this process captures stdout
            yield stdout
            return
        stdout.flush()
        with open(os.dup(1), "w", encoding=stdout.encoding, errors="replace") as result_stream:
            os.dup2(2, 1)
            try:
                yield result_stream
            finally:
                stdout.flush()
                os.dup2(result_stream.fileno(), 1)


def print_result(arguments: argparse.Namespace, text: object, data: object) -> None:
    """Print a subcommand's result: `data` with `--json`, else `text`."""
    if arguments.json:  # JSON has no NaN or infinity, so they become null
        text = json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None), indent=2)
    print(text, file=arguments.stdout, flush=True)


@contextlib.contextmanager
def show_progress(description: str, total: int | None = None) -> Iterator[Callable[[str], None]]:
    """Show a progress bar, and yield a function to call with the name of each step when it starts.

    If stderr is not a terminal, each step is printed on a separate line.
    """
    console = Console(stderr=True)
    count_columns = [MofNCompleteColumn()] if total else []
    columns = [TextColumn("{task.description}", markup=False), BarColumn(), *count_columns, TimeElapsedColumn()]
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=1, disable=not console.is_terminal
    ) as bar:
        task, started_count = bar.add_task(description, total=total), 0

        def report_progress(name: str) -> None:
            nonlocal started_count
            bar.update(task, description=name, completed=started_count, refresh=True)
            started_count += 1
            if not console.is_terminal:
                console.out(f"[{started_count}/{total}] {name}" if total else name, highlight=False)

        yield report_progress
