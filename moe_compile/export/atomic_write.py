"""Atomic replacement of an export's files: either all of them are written or none."""

from __future__ import annotations

import contextlib
import os
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

_FATAL_SIGNALS = [signum for signum in signal.Signals if signum.name in ("SIGTERM", "SIGHUP")]


@contextlib.contextmanager
def create_staging_directory(directory: Path, file_names: Sequence[str]) -> Iterator[Path]:
    """Yield a temporary directory inside `directory` for `file_names`. On failure, remove the directories created."""
    missing_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    if not (ancestor := missing_directories[-1].parent if missing_directories else directory).is_dir():
        raise NotADirectoryError(f"{ancestor} is not a directory, so the export cannot be written into it")
    for name in file_names:
        _require_replaceable(directory / name)
    with _defer_termination():
        try:
            directory.mkdir(parents=True, exist_ok=True)
            # Not a hidden directory, because SIGKILL leaves it behind and it may contain gigabytes.
            with tempfile.TemporaryDirectory(prefix="unfinished-export-", dir=directory) as staging_directory:
                yield Path(staging_directory)
        except BaseException as error:
            for path in missing_directories:
                with contextlib.suppress(OSError):
                    path.rmdir()
            if isinstance(error, OSError) and error.errno and not error.filename:
                error.filename = str(directory)  # the OSError of a failed write has no path
            raise


def publish_files(files: Sequence[Path]) -> list[Path]:
    """Move `files` from the staging directory to its parent. On failure or interruption, restore the replaced files.

    The graphs must be last in `files`. They are moved in last and moved out first, so that a graph is never next to the
    weights of another export.
    """
    staging_directory = files[0].parent
    destinations = [staging_directory.parent / file.name for file in files]
    # Backups are outside the staging directory, which is deleted even if restoring them fails.
    backups = [staging_directory.with_name(f"{staging_directory.name}.backup.{file.name}") for file in files]
    moves = list(zip(files, destinations, backups, strict=True))
    for file, destination, _ in moves:
        _require_replaceable(destination)
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())
    try:
        for _, destination, backup in reversed(moves):
            if os.path.lexists(destination):
                os.replace(destination, backup)
        for file, destination, _ in moves:
            os.replace(file, destination)
    except BaseException:
        for file, destination, _ in reversed(moves):
            if not file.exists():
                destination.unlink()
        for _, destination, backup in moves:
            if os.path.lexists(backup):
                os.replace(backup, destination)
        raise
    for backup in backups:
        backup.unlink(missing_ok=True)
    return destinations


def _require_replaceable(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory, but the export writes a file of that name")
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} is not a regular file, so the export does not replace it")


@contextlib.contextmanager
def _defer_termination() -> Iterator[None]:
    """On SIGTERM or SIGHUP with the default handler, unwind the block first and then raise the signal again."""
    received_signals: list[int] = []

    def handle_signal(signum: int, _: object) -> None:
        received_signals.append(signum)
        if len(received_signals) == 1:
            raise SystemExit(128 + signum)

    is_main_thread = threading.current_thread() is threading.main_thread()
    signums = [signum for signum in _FATAL_SIGNALS if is_main_thread and signal.getsignal(signum) == signal.SIG_DFL]
    try:
        for signum in signums:
            signal.signal(signum, handle_signal)
        yield
    finally:
        for signum in signums:
            signal.signal(signum, signal.SIG_DFL)
        if received_signals:
            signal.raise_signal(received_signals[0])
