"""Tensors next to an inaccessible page, so that an out-of-bounds access is a segmentation fault."""

import ctypes
import mmap

import torch

PAGE_SIZE, PROT_NONE = mmap.PAGESIZE, 0
LIBC = ctypes.CDLL(None)


def protect_page(address):
    assert LIBC.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(PAGE_SIZE), PROT_NONE) == 0


def allocate_guarded(size, at_end):
    """Return `size` bytes, filled with NaNs, that end at a guard page if `at_end`, else start at one."""
    padded_size = -(-size // PAGE_SIZE) * PAGE_SIZE
    memory = torch.frombuffer(mmap.mmap(-1, padded_size + 2 * PAGE_SIZE), dtype=torch.uint8).fill_(255)
    protect_page(memory.data_ptr())
    protect_page(memory.data_ptr() + PAGE_SIZE + padded_size)
    start = PAGE_SIZE + (padded_size - size if at_end else 0)
    return memory[start : start + size]


def copy_guarded(tensor, at_end):
    return allocate_guarded(tensor.nbytes, at_end).view(tensor.dtype).view(tensor.shape).copy_(tensor)
