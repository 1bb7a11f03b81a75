"""The device table of the addresses of per-expert parameters. It is written only when an address changes."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from moe_compile.kernels.triton.device_properties import get_launch_options
from moe_compile.kernels.triton.heuristics import next_power_of_two

_ADDRESSES_PER_LAUNCH = 256  # 2 KB of the 4 KB that a kernel's arguments may take
_MAX_TABLES = 1024


class AddressTable(NamedTuple):
    entries: Tensor  # int64: each parameter's address
    is_aligned: bool  # each address is a multiple of 16


_tables: dict[tuple[object, ...], AddressTable] = {}
_captured_tables: dict[tuple[object, ...], AddressTable] = {}  # never evicted: a CUDA graph may still read them
_eviction_lock = threading.Lock()


def get_address_table(params: Sequence[Tensor]) -> AddressTable:
    """Return the address table of `params`, valid on the current stream. Their device must be the current one."""
    first_param, addresses = params[0], tuple(map(Tensor.data_ptr, params))
    if not first_param.is_cuda:
        return _write_table(addresses, _allocate_entries(len(addresses), first_param.device))
    device_index = first_param.get_device()
    key = (addresses, device_index, triton.runtime.driver.active.get_current_stream(device_index))
    table = _tables.get(key)
    if torch.cuda.is_current_stream_capturing():
        if table is None:  # the graph owns this table, and writes it at each replay
            return _write_table(addresses, _allocate_entries(len(addresses), first_param.device))
        return _captured_tables.setdefault(key, table)
    if table is None:
        table = _write_table(addresses, _allocate_outside_graph_pools(len(addresses), first_param.device))
        with _eviction_lock:
            if len(_tables) >= _MAX_TABLES:
                del _tables[next(iter(_tables))]
            _tables[key] = table
    return table


def _get_chunk_size(address_count: int) -> int:
    return min(next_power_of_two(address_count), _ADDRESSES_PER_LAUNCH)


def _allocate_entries(address_count: int, device: torch.device) -> Tensor:
    return torch.empty(address_count + _get_chunk_size(address_count), dtype=torch.int64, device=device)


def _allocate_outside_graph_pools(address_count: int, device: torch.device) -> Tensor:
    """Allocate the entries in a new thread.

    Inductor's warm-up run routes the calling thread's allocations to a pool in which no tensor may outlive the run.
    """
    stream, future = torch.cuda.current_stream(device), Future[Tensor]()

    def allocate_on_stream() -> None:
        try:
            torch.cuda.set_stream(stream)  # restoring the thread's device afterwards would create a context on GPU 0
            future.set_result(_allocate_entries(address_count, device))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=allocate_on_stream).start()  # an executor rejects tasks once the main thread has exited
    return future.result()


def _write_table(addresses: tuple[int, ...], entries: Tensor) -> AddressTable:
    """Write `addresses` to `entries` through kernel arguments, which needs no host sync and can be captured."""
    chunk_size = _get_chunk_size(len(addresses))
    padded = addresses + addresses[-1:] * (-len(addresses) % chunk_size)
    for start in range(0, len(padded), chunk_size):
        _write_addresses_kernel[(1,)](
            entries, start, padded[start : start + chunk_size], chunk_size, **get_launch_options(1)
        )
    return AddressTable(entries, not any(address % 16 for address in addresses))


@triton.jit(do_not_specialize=["start"])
def _write_addresses_kernel(
    entries: tl.tensor, start: tl.tensor, addresses: tl.tuple, CHUNK_SIZE: tl.constexpr
) -> None:
    for index in tl.static_range(CHUNK_SIZE):
        tl.store(entries + start + index, addresses[index])
