"""Transparent huge pages, which speed up the first write to a large, newly allocated buffer."""

from __future__ import annotations

import ctypes
import mmap

from torch import Tensor

from moe_compile.kernels.integer_math import round_up

_HUGE_PAGE_SIZE = 1 << 21


def prefer_huge_pages(buffer: Tensor) -> None:
    """Request huge pages for `buffer`. Faulting in a gradient by 4 KB pages can take longer than computing it."""
    if not buffer.is_cpu or not hasattr(mmap, "MADV_HUGEPAGE"):
        return
    storage = buffer.untyped_storage()
    start = round_up(storage.data_ptr(), _HUGE_PAGE_SIZE)
    length = (storage.data_ptr() + storage.nbytes() - start) // _HUGE_PAGE_SIZE * _HUGE_PAGE_SIZE
    if length >= 2 * _HUGE_PAGE_SIZE:  # `madvise` is a hint, so its failure is ignored
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
