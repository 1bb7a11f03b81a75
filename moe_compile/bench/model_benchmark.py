"""Benchmarks an entire model: generation for a causal language model, otherwise one forward pass."""

from __future__ import annotations

import copy
import statistics
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moe_compile import torch_compat
from moe_compile.bench import hardware, timer
from moe_compile.bench.baselines import create_inductor_backend
from moe_compile.bench.results import ModelResult
from moe_compile.bench.runner import BenchmarkConfig, check_error, format_options, record_failure
from moe_compile.errors import import_optional
from moe_compile.inspection import reference
from moe_compile.options import parse_options
from moe_compile.python_compat import get_signature
from moe_compile.utils.model_copy import create_replica
from moe_compile.utils.numerics import compute_relative_error

IMPLEMENTATIONS = ("eager", "ours", "inductor", "batched_mm+inductor")
_TOLERANCE_FACTOR = 3  # rounding error accumulates over a model's layers


class _ForwardWorkload:
    """One forward pass of a model on its example inputs."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], config: BenchmarkConfig) -> None:
        self.model, self.args, self.kwargs, self.config = model, args, kwargs, config

    def describe(self) -> str:
        return "forward"

    def forward(self) -> object:
        return self.model(*self.args, **self.kwargs)

    def run_to_end(self) -> object:
        return self.forward()

    def compute_rows(self) -> Tensor:
        """Return the outputs to compare, one row per token."""
        return _flatten_largest_output(self.forward())

    def compute_capped_rows(self) -> Tensor:
        """Return the expected first rows of `compute_rows` under the capacity in `config.options`."""
        return _flatten_largest_output(reference(self.model, self.config.options)(*self.args, **self.kwargs))

    def compute_errors(self, actual: Tensor, expected: Tensor) -> list[float]:
        return [compute_relative_error(*pair) for pair in zip(actual, expected, strict=False)]


def _flatten_largest_output(outputs: Any) -> Tensor:
    leaves = torch_compat.tree_leaves(outputs)
    tensors = (leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point())
    return torch.atleast_2d(max(tensors, key=Tensor.numel)).flatten(0, -2).clone()


class _GenerationWorkload(_ForwardWorkload):
    """Greedy generation that ignores the end-of-sequence token."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], config: BenchmarkConfig) -> None:
        super().__init__(model, args, kwargs, config)
        self.prompt: Tensor = args[0] if args else kwargs["input_ids"]
        self.cache = None
        self.cache_name = "cache" if "cache" in get_signature(model.forward).parameters else "past_key_values"
        if config.static_cache:
            length = self.prompt.shape[1] + config.new_tokens + 1
            self.cache = import_optional("transformers", "transformers").StaticCache(model.config, max_cache_len=length)
            self.forward()  # allocates the cache, which a CUDA graph must not do

    def describe(self) -> str:
        (batch, length), suffix = self.prompt.shape, ", static cache" * self.config.static_cache
        return f"{self.config.new_tokens} new tokens after {batch} × {length}{suffix}"

    def _generate(self, token_count: int, **kwargs: Any) -> Any:
        if self.cache is not None:
            self.cache.reset()
            kwargs[self.cache_name] = self.cache
        settings = {"do_sample": False, "eos_token_id": None, "disable_compile": True, "max_new_tokens": token_count}
        return self.model.generate(self.prompt, attention_mask=torch.ones_like(self.prompt), **settings, **kwargs)

    def forward(self) -> object:
        return self._generate(1)

    def run_to_end(self) -> object:
        return self._generate(1 + self.config.new_tokens)

    def compute_rows(self) -> Tensor:
        logits = self._generate(1 + self.config.new_tokens, output_logits=True, return_dict_in_generate=True).logits
        return torch.stack(logits)[:, 0]

    def compute_capped_rows(self) -> Tensor:
        return reference(self.model, self.config.options)(self.prompt).logits[0, -1:]

    def compute_errors(self, actual: Tensor, expected: Tensor) -> list[float]:
        """Return the errors up to the first step at which the generated tokens diverge."""
        prefix_length = (actual[: len(expected)].argmax(-1) == expected.argmax(-1)).cumprod(0).sum()
        return super().compute_errors(actual, expected)[: int(prefix_length) + 1]


def time_model(
    config: BenchmarkConfig,
    model_name: str,
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    report_progress: Callable[[str], None],
) -> list[ModelResult]:
    """Time each implementation of `model`. `report_progress` receives each one's name as it starts, then "timing"."""
    example = next(model.parameters())
    can_generate = _is_causal_language_model(model) and (bool(args) or "input_ids" in kwargs)
    skip = {*config.skipped_names, *(() if hasattr(model, "set_experts_implementation") else ["batched_mm+inductor"])}
    results: dict[str, ModelResult] = {}
    workloads: dict[str, _ForwardWorkload] = {}
    failures: dict[str, str] = {}

    def create_workload() -> _ForwardWorkload:
        return (_GenerationWorkload if can_generate else _ForwardWorkload)(_copy_model(model), args, kwargs, config)

    with (
        torch.no_grad(),
        torch_compat.patch_dynamo_config(disable_recompile_limit=True),
        tempfile.TemporaryDirectory() as cache_directory,
    ):
        eager = create_workload()
        subject = f"{model_name} in {str(example.dtype).removeprefix('torch.')}, {eager.describe()}"
        title = ", ".join(filter(None, [subject, format_options(config.options), "cold compile" * config.cold_compile]))
        eager_rows = eager.compute_rows()
        torch.compile(lambda x: x + 1)(example.new_ones(64))  # exclude the compiler's startup from the timings
        for name in (name for name in IMPLEMENTATIONS if name not in skip):
            report_progress(name)
            result = results[name] = ModelResult(title, hardware.describe_environment(example.device), name)
            with record_failure(name, failures):
                workload = create_workload()
                _compile_model(workload.model, name, config.options)
                is_capped = name == "ours" and parse_options(config.options).has_capacity
                expected = eager.compute_capped_rows() if is_capped else eager_rows
                with torch_compat.reset_compile_state(cache_directory if config.cold_compile else None):
                    result.first_call = _time_first_call(workload, expected, example)
                workloads[name] = workload
            result.skipped, result.failed = failures.get(name), name == "ours" and name in failures
        report_progress("timing")
        _time_workloads(workloads, results, config)
    return list(results.values())


def _time_first_call(workload: _ForwardWorkload, expected: Tensor, example: Tensor) -> float:
    """Run `workload` for the first time, check its output against `expected`, and return the elapsed seconds."""
    rows: list[Tensor] = []
    seconds = timer.measure_seconds(lambda: rows.append(workload.compute_rows()), example.device)
    # The median, since rounding flips a near-tie in some router for some tokens.
    error = statistics.median_low(workload.compute_errors(rows[0], expected))
    check_error("the median token's output", error, example.dtype, _TOLERANCE_FACTOR)
    return seconds


def _time_workloads(
    workloads: dict[str, _ForwardWorkload], results: dict[str, ModelResult], config: BenchmarkConfig
) -> None:
    device, time_limit = config.device, config.time_limit
    for name, workload in workloads.items():
        workload.run_to_end()  # CUDA graphs are recorded at the second call
        results[name].peak_bytes = hardware.measure_peak_bytes(workload.run_to_end, device)
    calls = {name: workload.forward for name, workload in workloads.items()}
    forward_seconds = timer.compute_medians(timer.time_interleaved(calls, device, time_limit / 4))
    generations = {name: workload for name, workload in workloads.items() if isinstance(workload, _GenerationWorkload)}
    calls = {name: workload.run_to_end for name, workload in generations.items()}
    total_seconds = timer.compute_medians(timer.time_interleaved(calls, device, time_limit))
    for name, seconds in forward_seconds.items():
        results[name].forward = seconds
        if total_seconds.get(name, 0) > seconds:
            token_count = len(generations[name].prompt) * config.new_tokens
            results[name].tokens_per_second = token_count / (total_seconds[name] - seconds)


def _compile_model(model: Any, implementation: str, options: Mapping[str, Any]) -> None:
    if implementation == "batched_mm+inductor":
        model.set_experts_implementation("batched_mm")
    if implementation == "ours":
        model.compile(backend="moe", options={**options, "strict": True})
    elif implementation != "eager":
        model.compile(backend=create_inductor_backend(options))


def _copy_model(model: nn.Module) -> nn.Module:
    """Return a replica that shares the weights of `model` but has a separate config."""
    model_copy = create_replica(model)
    memo: dict[int, Any] = {}
    for module in model_copy.modules():
        if "config" in vars(module):
            module.config = copy.deepcopy(module.config, memo)
    return model_copy


def _is_causal_language_model(model: Any) -> bool:
    return hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder
