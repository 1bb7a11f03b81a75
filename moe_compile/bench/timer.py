"""Times several functions round-robin, so that drift in the machine's speed affects them equally."""

from __future__ import annotations

import gc
import math
import statistics
import time
from collections.abc import Callable, Collection, Mapping

import torch

from moe_compile import torch_compat
from moe_compile.utils.devices import read_clock

_MIN_ROUNDS = 3
_MAX_RETRIES = 8
_MIN_SAMPLE_SECONDS = 5e-3  # faster calls are timed several in a row, as a model would enqueue them
# A baseline's slowdown relative to the fastest baseline's median, at which `_should_stop` ends its sampling.
_MAX_SLOWDOWN_AFTER_LIMIT = 1.5
_MAX_SLOWDOWN = 4.0  # halved once there are `_MIN_ROUNDS` samples


def measure_seconds(function: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Return the mean seconds of `repeats` consecutive calls, synchronizing `device` before and after."""
    start = read_clock(device)
    for _ in range(repeats):
        function()
    return (read_clock(device) - start) / repeats


def time_interleaved(
    functions: Mapping[str, Callable[[], object]],
    device: torch.device,
    time_limit: float,
    baselines: Collection[str] = (),
) -> dict[str, list[float]]:
    """Return samples of each function's seconds per call, taken for about `time_limit` seconds in total.

    The caller warms the functions up. Sampling stops early for any of `baselines` that is much slower than the fastest
    baseline, or is slower and has exceeded `time_limit`.
    """
    samples: dict[str, list[float]] = {name: [] for name in functions}
    repeats = dict.fromkeys(functions, 1)
    active, round_count, deadline = list(functions), 0, time.perf_counter() + time_limit
    gc.collect()
    while active and (round_count < _MIN_ROUNDS or time.perf_counter() < deadline):
        first_index = round_count % len(active)
        for name in active[first_index:] + active[:first_index]:
            samples[name].append(_take_sample(functions[name], device, repeats[name]))
            repeats[name] = math.ceil(_MIN_SAMPLE_SECONDS / samples[name][-1])
        round_count += 1
        best_time = min((statistics.median(samples[name]) for name in functions if name in baselines), default=math.inf)
        stopped = {name for name in active if name in baselines and _should_stop(samples[name], best_time, time_limit)}
        active = [name for name in active if name not in stopped]
    return samples


def compute_medians(samples: Mapping[str, list[float]]) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in samples.items()}


def _take_sample(function: Callable[[], object], device: torch.device, repeats: int) -> float:
    """Time `function`, retrying if it compiled: under Dynamo, new routing gives a Python loop new shapes."""
    for _ in range(_MAX_RETRIES):
        graph_count, elapsed = torch_compat.count_compiled_graphs(), measure_seconds(function, device, repeats)
        if torch_compat.count_compiled_graphs() == graph_count:
            break
    return elapsed


def _should_stop(times: list[float], best_time: float, time_limit: float) -> bool:
    if len(times) >= _MIN_ROUNDS:
        return min(times) > best_time * _MAX_SLOWDOWN / 2
    if sum(times) > time_limit:  # the fastest baseline continues, or the speedup would depend on one sample
        return min(times) > best_time * _MAX_SLOWDOWN_AFTER_LIMIT
    return len(times) > 1 and min(times) > best_time * _MAX_SLOWDOWN  # a single sample may be an outlier
