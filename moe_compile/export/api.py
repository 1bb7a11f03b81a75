"""`export_onnx` and `export_onnx_generation`.

The modules that need the ONNX packages are imported after `require_onnx`, whose error names the extra to install.
"""

from __future__ import annotations

import contextlib
import gc
import operator
import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from moe_compile.errors import OptionError, check_argument, import_optional
from moe_compile.export.atomic_write import create_staging_directory, publish_files
from moe_compile.export.model_conversion import create_exportable_model, describe_conversion, isolate_torch_state
from moe_compile.export.signature import NamedTensors, create_signature
from moe_compile.options import Options, parse_options
from moe_compile.report import Fused
from moe_compile.utils.model_copy import check_inputs
from moe_compile.utils.modules import check_and_unwrap_module

if TYPE_CHECKING:
    from moe_compile.export.onnx_graph import OnnxGraph

# Weights of at least this many bytes go to a separate file: embedded weights are copied several times on loading.
_MIN_EXTERNAL_BYTES = 64 << 20
PROMPT_FILE, STEP_FILE, WEIGHTS_FILE = "decoder_model.onnx", "decoder_with_past_model.onnx", "weights.data"


@dataclass(frozen=True)
class ExportSummary:
    files: list[Path]
    layers: list[Fused]  # in the order of `moe_dropped`
    drop_rate: float | None  # the fraction of the example's assignments that were dropped; None if dropless
    example: str  # describes the input on which `drop_rate` was measured
    error: float  # the largest relative error of an output during verification
    converted: str | None  # describes the upcast from bfloat16, if any

    def __str__(self) -> str:
        lines = [f"wrote {file}" for file in self.files]
        layer_counts = Counter((layer.num_experts, layer.top_k, layer.capacity) for layer in self.layers)
        for (num_experts, top_k, capacity), count in layer_counts.items():
            mode = "dropless" if capacity is None else f"capacity {capacity}"
            lines.append(f"{count} MoE layer{'s' * (count > 1)}: {num_experts} experts, top-{top_k}, {mode}")
        if not self.layers:
            lines.append("no MoE layer was rewritten")
        if self.drop_rate is not None:
            lines.append(f"drop rate on {self.example}: {self.drop_rate:.2%} of the assignments")
        if self.converted:
            lines.append(self.converted)
        return "\n".join([*lines, f"checked in onnxruntime: the largest relative error is {self.error:.1e}"])


class _ConvertedModel(NamedTuple):
    """The graphs of an export, and the arguments of `verification.verify_runs`."""

    graphs: list[OnnxGraph]
    feeds: list[list[NamedTensors]]  # for each graph
    replay: Callable[[Callable[..., Any]], list[NamedTensors]]
    eager_outputs: list[NamedTensors]


def export_onnx(
    model: nn.Module,
    args: tuple[Any, ...],
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    capacity_factor: float | None = None,
    options: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> ExportSummary:
    """Export `model`, in eval mode, as standard-domain ONNX, and verify the file in onnxruntime.

    With a capacity every shape is static, and a last output `moe_dropped` counts each layer's dropped assignments.
    Without one no token is dropped, and `dynamic_shapes` is as in `torch.onnx.export`. Weights of 64 MiB or more go to
    a second file, `path` + ".data". The returned summary is also printed.
    """
    require_onnx()
    from moe_compile.export import onnx_graph, verification

    model, settings, path = check_and_unwrap_module(model), parse_export_options(capacity_factor, options), Path(path)
    if settings.eval_capacity is not None and dynamic_shapes is not None:
        raise OptionError("a capacity requires static shapes: omit either dynamic_shapes or the capacity")
    if path.is_dir():
        raise IsADirectoryError(f"path={path} is a directory: pass a file path, such as {path / 'model.onnx'}")
    check_inputs(args, kwargs)
    signature = create_signature(model, args, dict(kwargs or {}), dynamic_shapes, settings.attention_mask_argument)

    def call_model(model: Callable[..., Any], feed: NamedTensors) -> NamedTensors:
        return signature.call_model(model, {name: tensor.clone() for name, tensor in feed.items()})

    def convert_copy(model_copy: nn.Module) -> _ConvertedModel:
        feeds, expected = [signature.example], [call_model(model_copy, signature.example)]
        program, graph = onnx_graph.convert_model(model_copy, signature, settings)
        for feed in verification.create_random_feeds(model_copy, signature, program):
            with contextlib.suppress(Exception):  # the model may reject random inputs
                expected.append(call_model(model_copy, feed))
                feeds.append(feed)
        return _ConvertedModel([graph], [feeds], lambda model: [call_model(model, feed) for feed in feeds], expected)

    file_names = [path.name, f"{path.name}.data"]
    return _export_model(model, settings, convert_copy, path.parent, file_names, "the example", _MIN_EXTERNAL_BYTES)


def export_onnx_generation(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    batch_size: int,
    prompt_length: int,
    max_length: int,
    capacity_factor: float | None = None,
    options: Mapping[str, Any] | None = None,
) -> ExportSummary:
    """Export a transformers causal language model to the directory `folder`, and verify both graphs in onnxruntime.

    With a capacity `batch_size`, `prompt_length` and `max_length` are fixed in the graphs, and the KV cache has
    `max_length` positions. Without one the batch size and lengths are dynamic, and these arguments only size the
    verification inputs. The returned summary is also printed.
    """
    require_onnx()
    import_optional("transformers", "transformers")
    from moe_compile.export import onnx_graph
    from moe_compile.export.kv_cache import CachedDecoder

    model, settings = check_and_unwrap_module(model), parse_export_options(capacity_factor, options)
    batch_size, prompt_length, max_length = _validate_sizes(batch_size, prompt_length, max_length)
    is_static = settings.eval_capacity is not None
    decoder = CachedDecoder(model, max_length if is_static else None)

    def convert_copy(model_copy: nn.Module) -> _ConvertedModel:
        torch.default_generator.manual_seed(0)
        # torch.export may specialize a size of 1.
        traced_shape = (batch_size, prompt_length) if is_static else (max(batch_size, 2), max(prompt_length, 2))
        prompt = decoder.create_prompt_signature(decoder.create_random_prompt(*traced_shape))
        decoder.check_cache(model_copy)
        step_example = decoder.create_random_step(prompt.example, decoder.forward(model_copy, prompt.example))
        step = decoder.create_step_signature(step_example)
        graphs = [onnx_graph.convert_model(model_copy, signature, settings)[1] for signature in (prompt, step)]

        other_shape = (batch_size, prompt_length) if is_static else (1 if batch_size > 1 else 3, prompt_length // 2 + 2)
        prompts = [
            decoder.create_random_prompt(batch_size, prompt_length),
            decoder.create_random_prompt(*other_shape, padded=True),
        ]
        steps = [decoder.create_random_step(feed, decoder.forward(model_copy, feed)) for feed in prompts]

        def replay_feeds(model: Callable[..., Any]) -> list[NamedTensors]:
            return [decoder.pad_to_cache_length(decoder.forward(model, feed)) for feed in (*prompts, *steps)]

        feeds = [prompts, list(map(decoder.pad_to_cache_length, steps))]
        return _ConvertedModel(graphs, feeds, replay_feeds, [] if is_static else replay_feeds(model_copy))

    file_names = [PROMPT_FILE, STEP_FILE, WEIGHTS_FILE]
    return _export_model(model, settings, convert_copy, Path(folder), file_names, "a prompt of random tokens")


def _export_model(
    model: nn.Module,
    options: Options,
    convert_model: Callable[[nn.Module], _ConvertedModel],
    output_directory: Path,
    file_names: list[str],
    example_name: str,
    threshold: int = 0,
) -> ExportSummary:
    """Convert a copy of `model`, then write, verify and publish the graphs.

    `file_names[-1]` is the weights file, which is written only if the weights have at least `threshold` bytes.
    """
    from moe_compile.export import serialization, verification

    with create_staging_directory(output_directory, file_names) as staging, isolate_torch_state():
        *paths, weights_path = (staging / name for name in file_names)
        graphs, feeds, replay, eager_outputs = convert_model(create_exportable_model(model))
        is_static = options.eval_capacity is not None
        files = serialization.write_graphs(dict(zip(paths, graphs, strict=True)), weights_path, is_static, threshold)
        layers, debug_outputs = graphs[0].layers, [graph.debug_outputs for graph in graphs]
        del graphs  # frees the converted weights
        gc.collect()

        runs = [run for graph_runs in map(verification.run_graph, paths, debug_outputs, feeds) for run in graph_runs]
        error = verification.verify_runs(runs, eager_outputs, replay, model, options)
        files = publish_files(files)
        summary = ExportSummary(files, layers, runs[0].drop_rate, example_name, error, describe_conversion(model))
    print(summary)
    return summary


def _validate_sizes(*sizes: Any) -> list[int]:
    for name, size in zip(("batch_size", "prompt_length", "max_length"), sizes, strict=True):
        is_integer = hasattr(size, "__index__") and not isinstance(size, bool)
        check_argument(name, size, is_integer and size >= 1, "an integer of at least 1")
    if sizes[2] <= sizes[1]:
        raise OptionError(f"max_length={sizes[2]} must be greater than prompt_length={sizes[1]}")
    return list(map(operator.index, sizes))


def require_onnx() -> None:
    for package in ("onnx", "onnx_ir", "onnxscript", "onnxruntime"):
        import_optional(package, "onnx")


def parse_export_options(capacity_factor: float | None, options: Mapping[str, Any] | None) -> Options:
    settings = parse_options(options)
    if capacity_factor is None:
        return settings
    for key in ("capacity_factor", "eval_capacity_factor"):
        if options and options.get(key, capacity_factor) != capacity_factor:
            raise OptionError(f"capacity_factor={capacity_factor!r} conflicts with the option {key}={options[key]!r}")
    return parse_options({**(options or {}), "capacity_factor": capacity_factor})
