"""Hardware queries: device description, memory bandwidth, matmul throughput and memory usage."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib.metadata
import importlib.util
import math
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F

from moe_compile.bench import timer

_MIN_CACHE_BYTES = 32 << 20
_RATE_TIME_LIMIT = 0.4  # seconds
_STREAM_COUNT, _ROW_SIZE, _ROWS_PER_BAG = 8, 64, 256


def describe_environment(device: torch.device, *extra_packages: str) -> str:
    """Return the device name and the package versions, which identify the environment of a result."""
    if device.type == "cuda":
        device_name = torch.cuda.get_device_name(device)
    else:
        name = torch.cpu.get_capabilities().get("cpu_name") or torch.cpu.get_capabilities()["architecture"]
        device_name = f"{name} ({torch.backends.cpu.get_cpu_capability()}), threads: {torch.get_num_threads()}"
    versions = [f"torch {torch.__version__}"]
    for package in ("transformers", *(("triton", "liger-kernel") if device.type == "cuda" else ()), *extra_packages):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    return f"{device_name}; {', '.join(versions)}"


def get_uncached_bytes(device: torch.device) -> int:
    """Return a size in bytes that is 8 times the last-level cache."""
    if device.type == "cuda":
        sizes = [torch.cuda.get_device_properties(device).L2_cache_size]
    else:  # neither torch nor psutil reports the L3 cache
        files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        sizes = [int(file.read_text().strip().rstrip("K")) << 10 for file in files]
    return 8 * max([_MIN_CACHE_BYTES, *sizes])


def measure_bandwidth(device: torch.device) -> float:
    """Return the memory bandwidth in bytes per second, as the maximum over several access patterns.

    A few cores cannot saturate the bus with one sequential stream each: they need more streams, or prefetching as in
    `embedding_bag`.
    """
    matrix = torch.empty(get_uncached_bytes(device) // 4096, 1024, device=device).copy_(torch.randn(1024))
    vector, (source, destination) = matrix[0].clone(), matrix.chunk(2)
    rows = matrix.view(-1, _ROW_SIZE)
    row_indices = torch.arange(len(rows), dtype=torch.int32, device=device)
    bags = row_indices.view(_STREAM_COUNT, -1).T.reshape(-1, _ROWS_PER_BAG)
    patterns: dict[str, Callable[[], object]] = {
        "one stream": matrix.sum,
        "two streams": lambda: source.flatten() @ destination.flatten(),
        "many streams": lambda: F.embedding_bag(bags, rows, mode="sum"),
        "product": lambda: matrix @ vector,
        "copy": lambda: destination.copy_(source),
    }
    return matrix.nbytes / min(map(min, timer.time_interleaved(patterns, device, _RATE_TIME_LIMIT).values()))


def measure_matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s of a dense matmul. A 16-bit `dtype` can be upcast, so it gets at least float32's rate."""
    size = 1024 if device.type == "cpu" else 8192
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    rate = 2 * size**3 / min(timer.time_interleaved({"": lambda: left @ right.T}, device, _RATE_TIME_LIMIT)[""])
    return rate if dtype == torch.float32 else max(rate, measure_matmul_rate(device, torch.float32))


def get_free_bytes(device: torch.device) -> float:
    """Release unused memory, and return the number of bytes available on `device`."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    if not importlib.util.find_spec("psutil"):  # a checkout runs without `pip install`
        return math.inf
    import psutil

    available_bytes = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # the container's cgroup limit
        max_bytes = int(Path("/sys/fs/cgroup/memory.max").read_text())
        available_bytes = min(available_bytes, max_bytes - psutil.Process().memory_info().rss)
    return available_bytes


def measure_peak_bytes(function: Callable[[], object], device: torch.device) -> int | None:
    """Return the peak increase of memory usage in bytes during `function()`, or None if the OS cannot report it."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - initial_bytes
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak RSS to the current one
    except OSError:
        return None
    initial_bytes = _read_peak_rss()
    function()
    return max(_read_peak_rss() - initial_bytes, 0)


def _read_peak_rss() -> int:
    """Return the peak resident set size in bytes, which psutil does not report on Linux."""
    return int((Path("/proc/self/status").read_text().partition("VmHWM:")[2] or "0").split()[0]) << 10
