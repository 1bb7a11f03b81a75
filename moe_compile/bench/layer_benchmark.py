"""Benchmarks one layer at each token count and routing distribution."""

from __future__ import annotations

import itertools
import logging
import math
import statistics
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from moe_compile import torch_compat
from moe_compile.bench import hardware, runner, timer
from moe_compile.bench.baselines import BenchmarkVariant, Implementation
from moe_compile.bench.inputs import LayerWeights
from moe_compile.bench.results import LayerResult
from moe_compile.bench.runner import BenchmarkConfig, LayerStep
from moe_compile.bench.shapes import BenchmarkShape
from moe_compile.errors import MoECompileError
from moe_compile.inspection import explain
from moe_compile.utils.device_lock import hold_device_lock
from moe_compile.utils.numerics import compute_relative_error

log = logging.getLogger(__name__)

_MAX_WEIGHT_COPIES = 16
_COMPUTE_BOUND_RATIO = 4  # of the matmuls' time to the weights' load time, from which cached weights gain little
# A weight-gathering baseline this much slower is skipped at larger T, where the others reuse the weights.
_MAX_GATHER_SLOWDOWN = 2.0


def time_layer(
    config: BenchmarkConfig,
    variant: BenchmarkVariant,
    shape: BenchmarkShape,
    dtype: torch.dtype,
    report_progress: Callable[[str], None],
) -> Iterator[LayerResult]:
    """Yield a result per token count and routing. `report_progress` is called before each token count."""
    with hold_device_lock(config.lock_path):
        sweep = _TokenSweep(config, variant, shape, dtype)
    for token_count in config.token_counts:
        report_progress(f"{shape.name}, {sweep.dtype_name}, T = {token_count}")
        torch.compiler.reset()  # each token count is compiled with static shapes
        torch.manual_seed(token_count)
        with (
            hold_device_lock(config.lock_path),
            torch_compat.patch_dynamo_config(disable_recompile_limit=True),
            torch.set_grad_enabled(config.backward),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("error", "moe-compile: ")  # the warning of a declined layer
            results = sweep.time_token_count(token_count)
        yield from results


class _TokenSweep:
    def __init__(
        self, config: BenchmarkConfig, variant: BenchmarkVariant, shape: BenchmarkShape, dtype: torch.dtype
    ) -> None:
        self.config, self.variant, self.shape, self.dtype = config, variant, shape, dtype
        self.dtype_name = str(dtype).removeprefix("torch.")
        self.work_factor = 3 if config.backward else 1  # a backward costs two forwards
        self.ours = variant.ours
        self.implementations = [self.ours, *variant.baselines, *variant.extra_baselines]
        self.bandwidth = self.matmul_rate = 0.0
        self._measure_rates()
        self.layer_bytes = shape.E * shape.expert_size * dtype.itemsize
        self.copies: list[LayerWeights] = []  # of the same weights
        self.slow_reasons: dict[str, str] = {}
        self.is_fusion_checked = self.ours.backend is None

    def time_token_count(self, token_count: int) -> list[LayerResult]:
        results = [self._create_result(token_count, routing) for routing in self.config.routings]
        activation_bytes = token_count * self.shape.k * (2 * self.shape.H + 3 * self.shape.I) * self.dtype.itemsize
        gradient_bytes = (activation_bytes + 2 * self.layer_bytes) * self.config.backward
        weight_bytes = 0 if self.copies else self.layer_bytes
        if memory_error := self._check_memory(activation_bytes + gradient_bytes + weight_bytes):
            for result in results:
                result.skipped[self.ours.name] = memory_error
            return results
        copies = self._resize_copies(token_count)
        x = copies[0].sample_input_without_ties(token_count).requires_grad_(self.config.backward)
        steps, skipped, failed = self._warm_up(copies, x)
        for result in results:
            result.skipped, result.failed = dict(skipped), failed
            if self.ours.name in steps:
                self._measure_times(result, steps)
        if self.config.backward and self.ours.name in steps:
            saved_bytes = steps[self.ours.name].measure_saved_bytes(x)
            min_saved_bytes = token_count * (self.shape.H + 2 * self.shape.k * self.shape.I) * self.dtype.itemsize
            for result in results:
                result.saved_bytes, result.least_saved_bytes = saved_bytes, min_saved_bytes
        for name in (implementation.name for implementation in self.implementations if implementation.gathers_weights):
            if all(result.compute_slowdown(name) > _MAX_GATHER_SLOWDOWN for result in results):
                self.slow_reasons[name] = f"over {_MAX_GATHER_SLOWDOWN:g}× the best peer's time from T = {token_count}"
        return results

    def _measure_rates(self) -> None:
        """Update the bandwidth and matmul rate. Keep the maximum, since other processes can only lower them."""
        self.bandwidth = max(self.bandwidth, hardware.measure_bandwidth(self.config.device))
        self.matmul_rate = max(self.matmul_rate, hardware.measure_matmul_rate(self.config.device, self.dtype))

    def _create_result(self, token_count: int, routing: str) -> LayerResult:
        title = f"{self.variant.title}, {'forward + backward' if self.config.backward else 'forward'}"
        if self.ours.options:
            title += f" ({runner.format_options(self.ours.options)})"
        baselines = [baseline.name for baseline in self.variant.baselines]
        machine = hardware.describe_environment(self.config.device)
        case = self.shape.name, self.dtype_name, token_count, routing
        return LayerResult(title, machine, *case, self.ours.name, baselines)

    def _check_memory(self, required_bytes: float) -> str | None:
        """Return a reason to skip if `required_bytes` exceeds 80% of the free memory, else None."""
        free_bytes = hardware.get_free_bytes(self.config.device)
        return f"needs {required_bytes / 1e9:,.0f} GB of memory" if required_bytes > 0.8 * free_bytes else None

    def _resize_copies(self, token_count: int) -> list[LayerWeights]:
        """Return enough weight copies to exceed the cache, or one copy if the layer is compute-bound."""
        memory_seconds = self.layer_bytes / self.bandwidth
        compute_seconds = self.shape.count_flops(token_count) * self.work_factor / self.matmul_rate
        uncached_count = math.ceil(hardware.get_uncached_bytes(self.config.device) / self.layer_bytes)
        is_compute_bound = compute_seconds >= _COMPUTE_BOUND_RATIO * memory_seconds
        copy_count = 1 if is_compute_bound else min(uncached_count, _MAX_WEIGHT_COPIES)
        if not self.copies:
            self.copies = [LayerWeights.create_random(self.shape, self.dtype, self.config.device)]
        del self.copies[copy_count:]
        self.copies += [self.copies[0].clone() for _ in range(copy_count - len(self.copies))]
        return self.copies

    def _warm_up(self, copies: list[LayerWeights], x: Tensor) -> tuple[dict[str, LayerStep], dict[str, str], bool]:
        """Compile and check each implementation.

        Return the steps of those that passed, the skip reasons of the others, and whether ours failed.
        """
        steps: dict[str, LayerStep] = {}
        skipped = dict(self.slow_reasons)
        expected: dict[object, dict[str, Tensor]] = {}
        call_counter, grad_y = itertools.count(), torch.randn_like(x) if self.config.backward else None
        for implementation in self.implementations:
            name, create_reference = implementation.name, implementation.create_reference
            extra_bytes = implementation.count_extra_elements(self.shape, x.shape[1]) * self.dtype.itemsize
            if memory_error := extra_bytes and self._check_memory(extra_bytes * self.work_factor):
                skipped.setdefault(name, memory_error)
            if name not in skipped:
                with runner.record_failure(name, skipped):
                    if create_reference not in expected:
                        reference_step = LayerStep([create_reference(copies[0])], call_counter, grad_y)
                        expected[create_reference] = reference_step.compute_outputs(x)
                    step = LayerStep(list(map(implementation.create_compiled_layer, copies)), call_counter, grad_y)
                    self._check_implementation(implementation, step, x, expected[create_reference])
                    steps[name] = step
            if self.ours.name in skipped:
                return {}, skipped, skipped[self.ours.name] not in (memory_error, runner.OUT_OF_MEMORY)
        return steps, skipped, False

    def _check_implementation(
        self, implementation: Implementation, step: LayerStep, x: Tensor, expected: dict[str, Tensor]
    ) -> None:
        if not self.is_fusion_checked:
            report = explain(implementation.create_layer(self.copies[0]), (x,), options=implementation.options)
            if not report.fused:
                raise MoECompileError(f"not fused: {report.declined[0] if report.declined else report}")
            self.is_fusion_checked = True
        for _ in self.copies if implementation.backend == "moe" else range(1):
            for name, actual in step.compute_outputs(x).items():
                runner.check_error(name, compute_relative_error(actual, expected[name]), self.dtype)

    def _measure_times(self, result: LayerResult, steps: dict[str, LayerStep]) -> None:
        config, weights, token_count = self.config, self.copies[0], result.tokens
        inputs = [x.requires_grad_(config.backward) for x in weights.sample_inputs(token_count, result.routing)]
        loads = [weights.compute_loads(x) for x in inputs]
        active_fraction = statistics.mean(float((load > 0).float().mean()) for load in loads)
        # If a call reads few experts, implementations get different inputs, so that none finds weights that another
        # left in the cache. Otherwise all get the same inputs, since there may be few rounds.
        shared_inputs = itertools.cycle(inputs) if active_fraction < 0.5 else None
        functions = {name: step.bind_inputs(shared_inputs or itertools.cycle(inputs)) for name, step in steps.items()}
        if config.device.type == "cuda" and not config.backward and token_count <= config.max_graph_tokens:
            for name, step in steps.items():
                try:
                    if replay := step.capture_cuda_graph(inputs):
                        functions[name] = replay
                        result.graphed.append(name)
                except RuntimeError as error:
                    log.warning("%s runs without a CUDA graph: %s", name, runner.describe_error(error))
        samples = timer.time_interleaved(functions, config.device, config.time_limit, result.rivals)
        for name, times in samples.items():
            result.record_samples(name, times, len(inputs) if name in result.graphed else 1)

        result.imbalance = statistics.mean(float(load.max() / load.float().mean()) for load in loads)
        if not self.variant.drops_tokens:
            # A backward reads the weights again, and writes a gradient.
            weight_passes = 2 * active_fraction + 1 if config.backward else active_fraction
            result.flops = self.shape.count_flops(token_count) * self.work_factor
            self._record_roofline(result, weight_passes * self.layer_bytes, result.flops)

    def _record_roofline(self, result: LayerResult, traffic_bytes: float, flops: int) -> None:
        """Record the roofline time. If a measured time is lower, remeasure the rates; if it still is, use it."""

        def compute_roofline() -> float:
            return max(traffic_bytes / self.bandwidth, flops / self.matmul_rate)

        best_seconds, buffer_bytes = min(result.seconds.values()), hardware.get_uncached_bytes(self.config.device)
        if best_seconds < compute_roofline() and not self._check_memory(buffer_bytes):
            self._measure_rates()
        result.floor, result.floor_beaten = min(compute_roofline(), best_seconds), best_seconds < compute_roofline()
        result.bandwidth, result.matmul_rate = self.bandwidth, self.matmul_rate
