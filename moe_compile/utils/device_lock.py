"""Lets several benchmark processes share a device: they compile in parallel, and run on it one at a time."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from moe_compile import torch_compat

_POLL_INTERVAL = 0.01  # seconds


@contextlib.contextmanager
def hold_device_lock(path: Path | None) -> Iterator[None]:
    """Hold the lock file at `path`, except while Dynamo, Inductor or Triton compiles. Do nothing if it is None."""
    if path is None:
        yield
        return
    lock, compile_depth = FileLock(path, thread_local=False), 0  # autograd's thread compiles too

    def release_lock() -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        lock.release(force=True)

    def start_compile(*_: Any, **__: Any) -> None:
        nonlocal compile_depth
        compile_depth += 1
        if compile_depth == 1:
            release_lock()

    def end_compile(*_: Any, **__: Any) -> None:
        nonlocal compile_depth
        compile_depth -= 1
        if compile_depth == 0:
            lock.acquire(poll_interval=_POLL_INTERVAL)

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch_compat.call_around_compiles(start_compile, end_compile))
        if importlib.util.find_spec("triton"):
            from triton import JITFunction

            compile_kernel = JITFunction._do_compile

            def compile_unlocked(*args: Any, **kwargs: Any) -> Any:  # Triton calls no hook after a failed compile
                start_compile()
                try:
                    return compile_kernel(*args, **kwargs)
                finally:
                    end_compile()

            stack.callback(setattr, JITFunction, "_do_compile", compile_kernel)
            JITFunction._do_compile = compile_unlocked
        lock.acquire(poll_interval=_POLL_INTERVAL)
        stack.callback(release_lock)
        yield
