"""Benchmarks exported ONNX models in onnxruntime, on the CPU."""

from __future__ import annotations

import contextlib
import io
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from moe_compile.bench import hardware, layers, timer
from moe_compile.bench.inputs import LayerWeights
from moe_compile.bench.results import BenchmarkResult, LayerResult, ModelResult
from moe_compile.bench.runner import BenchmarkConfig, check_error, format_options, record_failure
from moe_compile.bench.shapes import BenchmarkShape
from moe_compile.export.api import PROMPT_FILE, STEP_FILE, export_onnx, export_onnx_generation
from moe_compile.export.onnx.translation import OPSET, translate_program
from moe_compile.export.signature import NamedTensors
from moe_compile.export.verification import create_session, run_session, to_arrays
from moe_compile.inspection import reference
from moe_compile.options import parse_options
from moe_compile.utils.numerics import compute_relative_error

_CPU = torch.device("cpu")
_DROPLESS, _CAPPED, _DENSE, _MICROSOFT = "ours, dropless", "ours, capped", "every expert", "com.microsoft.MoE"
BASELINES = (_DENSE, _MICROSOFT)


def _get_capped_options(config: BenchmarkConfig) -> dict[str, Any]:
    return {**({} if parse_options(config.options).has_capacity else {"capacity_factor": 1.25}), **config.options}


def time_layer(
    config: BenchmarkConfig, shape: BenchmarkShape, report_progress: Callable[[str], None]
) -> Iterator[BenchmarkResult]:
    """Compare the capped export with a dense static export, and the dropless export with `com.microsoft.MoE`."""
    machine = hardware.describe_environment(_CPU, "onnxruntime")
    torch.manual_seed(0)
    weights, capped_options = LayerWeights.create_random(shape, torch.float32, _CPU), _get_capped_options(config)
    layer, reference_layer = layers.AllExpertsLayer(weights).eval(), layers.ExpertLoopLayer(weights)
    exporters: dict[str, Callable[[Tensor, Path], object]] = {
        _CAPPED: lambda x, path: export_onnx(layer, (x,), path, options=capped_options),
        _DENSE: lambda x, path: _save_model(translate_program(torch.export.export(layer, (x,))), path),
        _DROPLESS: lambda x, path: export_onnx(
            layer, (weights.sample_input(max(x.shape[1], 2)),), path, dynamic_shapes=({1: "T"},)
        ),
        _MICROSOFT: lambda x, path: _save_model(_build_microsoft_moe(weights), path),
    }
    pairs = {
        f"onnxruntime, static shapes ({format_options(capped_options)})": (_CAPPED, _DENSE),
        "onnxruntime, dropless": (_DROPLESS, _MICROSOFT),
    }
    for token_count in config.token_counts:
        report_progress(f"{shape.name}, T = {token_count}")
        x = weights.sample_input_without_ties(token_count)
        sessions: dict[str, Any] = {}
        skipped: dict[str, str] = {}
        with tempfile.TemporaryDirectory() as directory, torch.no_grad():
            for index, name in enumerate(name for name in exporters if name not in config.skipped_names):
                path = Path(directory, f"{index}.onnx")
                timing = ModelResult("ONNX, export and load", machine, f"{name}, {shape.name}, T = {token_count}")
                with record_failure(name, skipped):
                    _, timing.export = _time_call(exporters[name], x, path)
                    session, timing.load = _time_call(_load_session, path)
                    y, *_ = run_session(session, {"x": x}).values()
                    expected = (reference(layer, capped_options) if name == _CAPPED else reference_layer)(x)
                    check_error("y", compute_relative_error(y, expected), torch.float32)
                    sessions[name] = session
                    yield timing
            for routing in config.routings:
                feeds = [{"x": sample} for sample in weights.sample_inputs(token_count, routing)]
                functions = {name: _create_session_runner(session, feeds) for name, session in sessions.items()}
                samples = timer.time_interleaved(functions, _CPU, config.time_limit)
                for title, (ours, baseline) in pairs.items():
                    result = LayerResult(title, machine, shape.name, "float32", token_count, routing, ours, [baseline])
                    for name in filter(samples.get, (ours, baseline)):
                        result.record_samples(name, samples[name])
                    result.skipped = {name: skipped[name] for name in (ours, baseline) if name in skipped}
                    result.failed = ours in skipped
                    yield result


def time_model(
    config: BenchmarkConfig, name: str, model: nn.Module, prompt: Tensor, report_progress: Callable[[str], None]
) -> Iterator[BenchmarkResult]:
    """Export, load and time a language model, dropless and then capped. Each export verifies its outputs."""
    from moe_compile.export.kv_cache import CachedDecoder

    (batch_size, length), capped_options = prompt.shape, _get_capped_options(config)
    title = f"{name} in onnxruntime, {batch_size} × {length} tokens ({format_options(capped_options)})"
    sizes = {"batch_size": batch_size, "prompt_length": length, "max_length": length + config.new_tokens}
    for implementation, options in ((_DROPLESS, None), (_CAPPED, capped_options)):
        report_progress(implementation)
        result = ModelResult(title, hardware.describe_environment(_CPU, "onnxruntime"), implementation)
        with tempfile.TemporaryDirectory() as directory:
            _, result.export = _time_call(export_onnx_generation, model, directory, options=options, **sizes)
            decoder = CachedDecoder(model, sizes["max_length"] if options else None)
            _time_graphs(result, Path(directory), decoder, prompt, config.time_limit)
        yield result


def _time_graphs(result: ModelResult, directory: Path, decoder: Any, prompt: Tensor, time_limit: float) -> None:
    """Record the load, prefill and decode times. Each decode call is the first step, with a different token."""
    paths = directory / PROMPT_FILE, directory / STEP_FILE
    (prompt_session, step_session), result.load = _time_call(lambda: list(map(_load_session, paths)))
    feed = {**decoder.create_random_prompt(*prompt.shape), "input_ids": prompt}
    outputs = run_session(prompt_session, feed)
    step_feeds = [decoder.pad_to_cache_length(decoder.create_random_step(feed, outputs)) for _ in range(8)]
    functions = {
        "prompt": _create_session_runner(prompt_session, [feed]),
        "step": _create_session_runner(step_session, step_feeds),
    }
    seconds = timer.compute_medians(timer.time_interleaved(functions, _CPU, time_limit))
    result.forward, result.tokens_per_second = seconds["prompt"], len(prompt) / seconds["step"]


def _time_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    """Return the result of `function` and its duration in seconds. Discard what it prints."""
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        return function(*args, **kwargs), time.perf_counter() - start


def _load_session(path: Path) -> Any:
    # Otherwise one session's idle threads would spin while the next session is timed.
    return create_session(path, "session.force_spinning_stop")


def _create_session_runner(session: Any, feeds: Sequence[NamedTensors]) -> Callable[[], object]:
    """Warm up `session`, and return a function that runs it on the next of `feeds`."""
    arrays = itertools.cycle(list(map(to_arrays, feeds)))
    for _ in range(2):
        session.run(None, next(arrays))
    return lambda: session.run(None, next(arrays))


def _save_model(model: ir.Model, path: Path) -> None:
    ir.save(model, path, external_data=f"{path.name}.data")


def _build_microsoft_moe(weights: LayerWeights) -> ir.Model:
    """Return the layer as `com.microsoft.MoE`, which takes the router logits and interleaved gate and up rows."""
    shape = weights.shape
    interleaved = weights.gate_up.unflatten(1, (2, shape.I)).transpose(1, 2).flatten(1, 2)
    tensors = {"router": weights.router.T, "gate_up": interleaved, "down": weights.down}
    tensors["rows"] = torch.tensor([-1, shape.H])
    router, gate_up, down, token_shape = constants = [
        ir.Value(name=name, const_value=ir.tensor(tensor.contiguous().numpy())) for name, tensor in tensors.items()
    ]
    x = ir.val("x", ir.DataType.FLOAT, [1, "T", shape.H])
    reshape = ir.node("Reshape", [x, token_shape])
    logits = ir.node("MatMul", [reshape.outputs[0], router])
    attributes: dict[str, Any] = {"k": shape.k, "normalize_routing_weights": 1, "activation_type": "swiglu"}
    attributes |= {"swiglu_fusion": 1, "activation_alpha": 1.0, "activation_beta": 0.0}
    y = ir.val("y", ir.DataType.FLOAT, [1, "T", shape.H])
    moe = ir.node("MoE", [x, logits.outputs[0], gate_up, None, down], attributes, domain="com.microsoft", outputs=[y])
    opsets = {"": OPSET, "com.microsoft": 1}
    graph = ir.Graph([x], [y], nodes=[reshape, logits, moe], initializers=constants, opset_imports=opsets, name="moe")
    return ir.Model(graph, ir_version=10)
