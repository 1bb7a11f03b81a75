"""Access to torch's intra-op threads, through `torch_parallel_for` of its stable C interface."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

_forking_thread: int | None = None  # in a forked child, the thread that called `fork`
_replacement_thread: ThreadPoolExecutor | None = None


@functools.cache
def find_parallel_for() -> int | None:
    """Return the address of `torch_parallel_for`, or None if this build of torch does not export it."""
    for name in ("libtorch_cpu.so", "libtorch_cpu.dylib"):
        try:
            function = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name)).torch_parallel_for
        except (OSError, AttributeError):
            continue
        return ctypes.cast(function, ctypes.c_void_p).value
    return None


def run_parallel_program(program: Callable[[int], int], argument: int, thread_count: int) -> int:
    """Call a function that opens parallel regions of `thread_count` threads.

    GNU OpenMP keeps a pool for each calling thread. After `fork`, the forking thread's pool has no threads left and a
    parallel region would wait for them forever, so another thread makes the call.
    """
    if _replacement_thread is not None and thread_count > 1 and threading.get_ident() == _forking_thread:
        return _replacement_thread.submit(program, argument).result()
    return program(argument)


def _record_fork() -> None:
    global _forking_thread, _replacement_thread
    _forking_thread, _replacement_thread = threading.get_ident(), ThreadPoolExecutor(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)
