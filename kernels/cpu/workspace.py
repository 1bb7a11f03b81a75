"""The scratch memory of a call. Each calling thread keeps a small one, since each new page costs a page fault."""

from __future__ import annotations

import threading
from typing import NamedTuple

import numpy as np

from moe_compile.kernels.cpu.structs import CACHE_LINE

_MAX_KEPT_SIZE = 32 << 20
_thread_state = threading.local()


class Workspace(NamedTuple):
    address: int
    size: int
    owner: object


def get_workspace(size: int) -> Workspace:
    """Return at least `size` bytes that start on a cache line. They stay valid while the result is referenced."""
    workspace = getattr(_thread_state, "workspace", None)
    if workspace is not None and workspace.size >= size:
        return workspace
    memory = np.empty(size + CACHE_LINE, np.uint8)
    workspace = Workspace(memory.ctypes.data + -memory.ctypes.data % CACHE_LINE, size, memory)
    if size <= _MAX_KEPT_SIZE:
        _thread_state.workspace = workspace
    return workspace
