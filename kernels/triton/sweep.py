"""Tunes the tile table for the current GPU: `python -m moe_compile.kernels.triton.sweep tiles.json`.

The search is a hill climb: it changes one field of one tile at a time, and keeps a change that gives the same results
faster.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
from moe_compile.description import Activation, Ref, Step, describe_stacked_experts
from moe_compile.kernels.integer_math import divide_up
from moe_compile.kernels.interface import Gradients, KernelArgs
from moe_compile.kernels.triton import device_properties, target
from moe_compile.kernels.triton.heuristics import (
    GEMV_MAX_LOAD,
    TIERS,
    DeviceProperties,
    LayerTiles,
    TileTable,
    choose_tiles,
    read_table,
    write_table,
)
from moe_compile.kernels.triton.kernel_spec import make_kernel_spec
from moe_compile.utils.device_lock import hold_device_lock

_SWIGLU = Activation(2, (Step("silu.default", (Ref(0),)), Step("mul.Tensor", (Ref(2), Ref(1)))))
_TIER_LOADS = {"gemv": 0, "decode": 2 * GEMV_MAX_LOAD, "small": 6, "medium": 32, "large": 1024}
_INFERENCE_TIERS = ("gemv", "decode")
_MAX_TIME_RATIO = 0.99  # a smaller gain counts as noise
_TOLERANCE = 2e-2
_CHOICES = {
    "persistent": (False, True),
    "block_n": (32, 64, 128, 256),
    "block_k": (16, 32, 64, 128, 256),
    "warps": (2, 4, 8),
    "stages": (2, 3, 4, 5, 6),
    "tma": (False, True),
    "block_m": (16, 32, 64, 128, 256),
    "group": (1, 4, 8, 16),
}
_GEMV_CHOICES = {
    "block_n": (1, 2, 4, 8, 16, 32),
    "block_k": (128, 256, 512, 1024, 2048),
    "warps": (1, 2, 4, 8),
    "stages": (1, 2, 4, 8),
}

PassFunction = Callable[[DeviceProperties], list[Tensor]]


class LayerSizes(NamedTuple):
    H: int
    I: int
    E: int
    k: int


class SweepWorkload:
    """A SwiGLU layer with random values, at a token count that selects `tier`."""

    def __init__(self, layer: LayerSizes, tier: str, params: list[Tensor]) -> None:
        H, I, E, k = layer
        experts = describe_stacked_experts(E, H, I, _SWIGLU)
        T = max(1, int(_TIER_LOADS[tier] * E / k))
        x = params[0].new_empty(T, H).normal_()
        topk_weights, topk_ids = torch.randn(T, E, device=x.device).softmax(-1).topk(k)
        self.args = KernelArgs(x, topk_ids, topk_weights, params, experts, None)
        is_aligned, precision = not (H | I) * x.itemsize % 16, device_properties.get_dot_precision(x.dtype)
        self.shape = make_kernel_spec(experts).create_shape(x.itemsize, precision, k, is_aligned)
        self.saved = None if tier in _INFERENCE_TIERS else x.new_empty(T * k, 2 * I)
        self.passes: list[PassFunction] = [self.forward] if self.saved is None else [self.forward, self.backward]

    def forward(self, gpu: DeviceProperties) -> list[Tensor]:
        return [target.forward(self.args, self.saved, gpu)]

    def backward(self, gpu: DeviceProperties) -> list[Tensor]:
        args, experts = self.args, self.args.experts
        grad_x, grad_topk_weights, *grads = results = [
            torch.empty_like(tensor) for tensor in (args.x, args.topk_weights, *args.params)
        ]
        views = {view: view.stack(grads, experts.num_experts) for view in experts.get_weights()}
        assert self.saved is not None
        target.backward(args, self.saved, args.x, Gradients(grad_x, grad_topk_weights, views), gpu)
        return results


def generate_neighbors(tiles: LayerTiles, tier: str) -> Iterator[LayerTiles]:
    """Yield the variants of `tiles` in which one field has the next smaller or the next larger value."""
    for field, choices in (_GEMV_CHOICES if tier == "gemv" else _CHOICES).items():
        is_shared = field in ("block_m", "group")
        role_groups = [("up", "down", "hidden")] if is_shared else [("up",), ("down",), ("hidden",)]
        for roles in role_groups + [("weight",)] * (field not in ("group", "tma")):
            is_unused = tier in _INFERENCE_TIERS and roles[0] in ("hidden", "weight")
            if is_unused or (field, roles) == ("persistent", ("hidden",)):
                continue
            current = getattr(getattr(tiles, roles[0]), field)
            smaller = [choice for choice in choices if choice < current]
            larger = [choice for choice in choices if choice > current]
            for value in smaller[-1:] + larger[:1]:
                yield tiles._replace(**{role: getattr(tiles, role)._replace(**{field: value}) for role in roles})


def measure_milliseconds(run_pass: PassFunction, gpu: DeviceProperties) -> float:
    """Time `run_pass`. On a GPU, time a CUDA graph replay with a cold L2, which excludes Python's overhead."""
    if device_properties.INTERPRETED:
        start = time.perf_counter()
        run_pass(gpu)
        return 1000 * (time.perf_counter() - start)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_pass(gpu)
    return triton.testing.do_bench(graph.replay, warmup=10, rep=50, return_mode="median")


def _replace_tiles(gpu: DeviceProperties, tier: str, tiles: LayerTiles) -> DeviceProperties:
    return dataclasses.replace(gpu, table={**gpu.table, tier: tiles})


def _hill_climb(
    gpu: DeviceProperties, tier: str, workloads: Sequence[SweepWorkload]
) -> Iterator[tuple[LayerTiles, dict[str, Any]]]:
    """Yield the best tiles so far and a log record after each trial, until no neighbor is faster."""
    passes = [run_pass for workload in workloads for run_pass in workload.passes]

    def get_fitted_tiles(candidate: DeviceProperties) -> tuple[Any, ...]:
        """Return a key that is equal for two tables if the workloads get the same tiles from both."""
        return tuple(choose_tiles(candidate, item.shape, tier, item.args.topk_ids.numel()) for item in workloads)

    def sample_results(candidate: DeviceProperties) -> Iterator[Tensor]:
        # A sample, since a large layer's gradients would not fit in memory twice for each tier.
        outputs = (out for run_pass in passes for out in run_pass(candidate))
        return (out.flatten()[:: divide_up(out.numel(), 2**20) | 1].float() for out in outputs)

    def measure_passes(candidate: DeviceProperties) -> float:
        return statistics.geometric_mean(measure_milliseconds(run_pass, candidate) for run_pass in passes)

    def run_trial(candidate: DeviceProperties) -> dict[str, Any]:
        try:
            for actual, expected_sample in zip(sample_results(candidate), expected, strict=True):
                if not (actual - expected_sample).norm() <= _TOLERANCE * expected_sample.norm():
                    return {"error": "the results differ"}
        except (triton.errors.TritonError, RuntimeError) as error:  # a compile error, or out of resources
            return {"error": str(error)[-200:]}
        return {"ms": measure_passes(candidate), "best_ms": measure_passes(gpu)}  # back to back, since clocks drift

    expected = [result.clone() for result in sample_results(gpu)]
    visited = {get_fitted_tiles(gpu)}
    while True:
        candidates = (_replace_tiles(gpu, tier, tiles) for tiles in generate_neighbors(gpu.table[tier], tier))
        candidate = next((candidate for candidate in candidates if get_fitted_tiles(candidate) not in visited), None)
        if candidate is None:
            return
        visited.add(get_fitted_tiles(candidate))
        record = run_trial(candidate)
        record["kept"] = "ms" in record and record["ms"] < _MAX_TIME_RATIO * record["best_ms"]
        gpu = candidate if record["kept"] else gpu
        yield gpu.table[tier], {"tier": tier, **record, "tiles": candidate.table[tier]._asdict()}


def run_sweep(
    path: Path,
    layers: Sequence[LayerSizes],
    tiers: Sequence[str],
    seconds: float,
    dtype: torch.dtype,
    lock_path: Path | None,
) -> None:
    """Run trials for `tiers` round-robin. After each trial, write the table to `path` and append to `path`.log.

    Start from the table in `path` if that file exists, and change only the entries of `tiers`.
    """
    deadline = time.monotonic() + seconds
    device = torch.device("cpu") if device_properties.INTERPRETED else torch.device("cuda", torch.cuda.current_device())
    gpu = device_properties.get_device_properties(device)

    def update_table(changes: TileTable) -> TileTable:
        table = {**gpu.table, **(read_table(path) if path.exists() else {}), **changes}
        write_table(table, path)
        return table

    def create_weight(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=dtype).mul_(shape[-1] ** -0.5)

    with hold_device_lock(lock_path):
        gpu = dataclasses.replace(gpu, table=update_table({}))
        params = [[create_weight(E, 2 * I, H), create_weight(E, H, I)] for H, I, E, _ in layers]
        searches = {}
        for tier in tiers:
            workloads = [SweepWorkload(layer, tier, tensors) for layer, tensors in zip(layers, params, strict=True)]
            searches[tier] = _hill_climb(gpu, tier, workloads)
    with path.with_name(path.name + ".log").open("a") as log:
        while searches and time.monotonic() < deadline:
            tier = next(iter(searches))
            search = searches.pop(tier)
            with hold_device_lock(lock_path):
                if outcome := next(search, None):
                    searches[tier], (tiles, record) = search, outcome
                    update_table({tier: tiles})
                    print(json.dumps(record), file=log, flush=True)
                    if record["kept"]:
                        print(f"{tier}: {record['best_ms']:.4g} -> {record['ms']:.4g} ms", flush=True)
    print(f"Reached the time limit for {', '.join(searches)}." if searches else "No single change is faster.")
    print(f"Use the table with {device_properties.TILES_ENV_VAR}={path}")


def _parse_layer(text: str) -> LayerSizes:
    sizes = [int(size) if size.isdecimal() else 0 for size in text.split(",")]
    if len(sizes) != 4 or min(sizes) < 1 or sizes[3] > sizes[2]:
        raise argparse.ArgumentTypeError(f"{text!r} is not H,I,E,k with k at most E")
    return LayerSizes(*sizes)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Tune the tile table for the current GPU.")
    parser.add_argument("path", type=Path, help="the JSON file to write")
    parser.add_argument("--layer", action="append", type=_parse_layer, help="H,I,E,k; may be repeated")
    parser.add_argument("--tier", action="append", choices=TIERS, help="may be repeated; by default all")
    parser.add_argument("--seconds", type=float, default=480, help="no trial starts after this time")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--lock", type=Path, help="a lock file that serializes GPU use between processes")
    args = parser.parse_args(argv)
    if not (device_properties.INTERPRETED or torch.cuda.is_available()):
        parser.error("no GPU is available")
    try:
        if args.path.exists():
            read_table(args.path)
    except (OSError, ValueError) as error:
        parser.error(f"{args.path} is not a tile table: {error}")
    layers = args.layer or [LayerSizes(2048, 768, 128, 8)]
    run_sweep(args.path, layers, args.tier or TIERS[::-1], args.seconds, getattr(torch, args.dtype), args.lock)


if __name__ == "__main__":
    main()
