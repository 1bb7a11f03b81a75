"""Runs an exported graph in onnxruntime, on the example and on random inputs, and compares it with the model."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from moe_compile import torch_compat
from moe_compile.errors import MoECompileError
from moe_compile.export.dynamic_shapes import find_constraints, get_input_shapes, shift_sizes
from moe_compile.export.model_conversion import create_exportable_model
from moe_compile.export.onnx_graph import DROPPED_OUTPUT, LayerRouting
from moe_compile.export.signature import ExportSignature, NamedTensors
from moe_compile.ops.layer_call import MoECall
from moe_compile.options import Options
from moe_compile.runtime.interpreter import intercept_layers
from moe_compile.runtime.token_arguments import POSITION_IDS
from moe_compile.utils.numerics import ONNX_TOLERANCES, compute_relative_error

_MAX_FLIP_FACTOR = 5  # times the tolerance: the fraction of tokens that may be routed differently without a tie
_ROUTING_TOLERANCE_FACTOR = 4  # times the tolerance: the error of a weight or score, relative to its row's largest


@dataclass(frozen=True)
class OnnxRun:
    outputs: NamedTensors
    routings: list[LayerRouting[Tensor] | None]
    drop_counts: list[int]

    @property
    def drop_rate(self) -> float | None:
        counts = (routing.assignment_count for routing in self.routings if routing)
        assignment_count = sum(int(count) for count in counts if count is not None)
        return sum(self.drop_counts) / max(assignment_count, 1) if self.drop_counts else None


def run_graph(
    path: Path, debug_outputs: Sequence[LayerRouting[str] | None], feeds: Sequence[NamedTensors]
) -> list[OnnxRun]:
    """Run the graph at `path` on each of `feeds`, with the routing values in `debug_outputs` as additional outputs."""
    proto = onnx.load(path, format="protobuf", load_external_data=False)
    output_names = [output.name for output in proto.graph.output]
    debug_names = {name for layer in debug_outputs if layer for name in layer if name}
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(debug_names.difference(output_names)))
    debug_path = path.with_name(f"{path.name}.debug")
    debug_path.write_bytes(proto.SerializeToString())
    del proto

    has_capacity = any(layer and layer.assignment_count for layer in debug_outputs)
    try:
        # Constant folding and prepacking would each copy the weights, which are otherwise memory-mapped.
        session = create_session(debug_path, "session.disable_prepacking", disabled_optimizers=["ConstantFolding"])
        results: list[Any] = [run_session(session, feed) for feed in feeds]
    except Exception as error:
        raise MoECompileError(f"onnxruntime cannot run the exported graph, so nothing was written: {error}") from error
    return [
        OnnxRun(
            {name: values[name] for name in (output_names[:-1] if has_capacity else output_names)},
            [layer and LayerRouting(*map(values.get, layer)) for layer in debug_outputs],
            values[DROPPED_OUTPUT].tolist() if has_capacity else [],
        )
        for values in results
    ]


def create_session(path: Path, enabled_entry: str, **kwargs: Any) -> onnxruntime.InferenceSession:
    """Load a graph on the CPU, with torch's number of threads and with the config entry `enabled_entry` set."""
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, torch.get_num_threads()
    settings.add_session_config_entry(enabled_entry, "1")
    return onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"], **kwargs)


def run_session(session: onnxruntime.InferenceSession, feed: NamedTensors) -> NamedTensors:
    arrays = session.run(None, to_arrays(feed))
    return {output.name: torch.tensor(array) for output, array in zip(session.get_outputs(), arrays, strict=True)}


def to_arrays(feed: NamedTensors) -> dict[str, Any]:
    return {name: tensor.contiguous().numpy() for name, tensor in feed.items()}


def verify_runs(
    runs: Sequence[OnnxRun],
    eager_outputs: Sequence[NamedTensors],
    replay: Callable[[Callable[..., Any]], Sequence[NamedTensors]],
    model: nn.Module,
    options: Options,
) -> float:
    """Return the largest relative error of the outputs of `runs`. Raise MoECompileError if it exceeds the tolerance.

    `replay` calls a model on the inputs of `runs`, and `eager_outputs` is its result for the unmodified model.

    Rounding can flip a near-tie in a router, and under a capacity one flip changes other tokens' slots in every later
    layer. So the reference uses the exported graph's routing, after checking that it differs only by such flips.
    """
    has_float16 = any(parameter.dtype == torch.float16 for parameter in model.parameters())
    tolerance = ONNX_TOLERANCES[torch.float16 if has_float16 else torch.float32]
    if options.eval_capacity is None and (error := _find_max_error(runs, eager_outputs)[0]) <= tolerance:
        return error
    replayer = _RoutingReplayer([routing for run in runs for routing in run.routings], tolerance)
    model = create_exportable_model(model)
    with torch.no_grad(), intercept_layers(model, options, replayer, lambda _: None) as reference:
        error, name = _find_max_error(runs, replay(reference))
    drop_counts = [count for run in runs for count in run.drop_counts]
    if replayer.flip_count > 1 + _MAX_FLIP_FACTOR * tolerance * replayer.token_count:
        mismatch = f"{replayer.flip_count} of {replayer.token_count} tokens are routed differently"
    elif error > tolerance:
        mismatch = f"{name} differs by {error:.2g} of its norm, and the tolerance is {tolerance:g}"
    elif drop_counts != replayer.drop_counts:
        mismatch = f"{DROPPED_OUTPUT} is {drop_counts}, not {replayer.drop_counts}"
    else:
        return error
    raise MoECompileError(
        f"the exported graph does not match the reference in onnxruntime, so nothing was written: {mismatch}. A model "
        "that draws random numbers, keeps state or branches on a dynamic size cannot be exported exactly"
    )


class _RoutingReplayer:
    """Computes each reference layer with the routing that onnxruntime computed for the same call."""

    def __init__(self, routings: Sequence[LayerRouting[Tensor] | None], tolerance: float) -> None:
        self._pending, self._tolerance = list(routings), tolerance
        self.token_count = self.flip_count = 0
        self.drop_counts: list[int] = []

    def __call__(self, name: str, layer: MoECall) -> Tensor:
        routing = self._pending.pop(0) if self._pending else None
        if routing is not None and routing.topk_ids.shape == layer.topk_ids.shape:
            self.token_count += len(layer.topk_ids)
            self.flip_count += int((~self._compare_routing(layer, routing)).sum())
            layer = dataclasses.replace(
                layer, topk_ids=routing.topk_ids, topk_weights=routing.topk_weights, router_scores=routing.router_scores
            )
        if routing is not None and layer.capacity is not None:
            self.drop_counts.append(int(layer.assign_slots(layer.capacity).dropped_count))
        return layer.run_reference()

    def _compare_routing(self, layer: MoECall, routing: LayerRouting[Tensor]) -> Tensor:
        """Return a [T] mask of the tokens whose experts and routing weights match, or whose experts' scores tie."""
        num_experts = layer.experts.num_experts

        def is_close(actual: Tensor, expected: Tensor) -> Tensor:
            margin = _ROUTING_TOLERANCE_FACTOR * self._tolerance * expected.nan_to_num(0, 0, 0).abs().amax(1, True)
            return ((actual == expected) | ((actual - expected).abs() <= margin) | expected.isnan()).all(1)

        def to_dense(ids: Tensor, weights: Tensor) -> Tensor:
            columns = torch.where((ids >= 0) & (ids < num_experts), ids, num_experts).long()
            return torch.zeros(len(ids), num_experts + 1).scatter_add(1, columns, weights.float())[:, :num_experts]

        matches = is_close(*(to_dense(source.topk_ids, source.topk_weights) for source in (routing, layer)))
        if (router_scores := layer.get_score_matrix()) is not None:
            columns = (ids.long().clamp(0, num_experts - 1) for ids in (routing.topk_ids, layer.topk_ids))
            topk_scores = [router_scores.float().gather(1, ids).sort().values for ids in columns]
            topk_weights = [weights.float().sort().values for weights in (routing.topk_weights, layer.topk_weights)]
            matches |= is_close(*topk_scores) & is_close(*topk_weights)
        return matches if layer.padding is None else matches | layer.padding


def _find_max_error(runs: Sequence[OnnxRun], expected: Sequence[NamedTensors]) -> tuple[float, str]:
    return max(
        (compute_relative_error(run.outputs[name], tensor, equal_nonfinite=True), name)
        for run, outputs in zip(runs, expected, strict=True)
        for name, tensor in outputs.items()
    )


def create_random_feeds(model: nn.Module, signature: ExportSignature, program: ExportedProgram) -> list[NamedTensors]:
    """Return random inputs of the example's shape, and of a larger and a smaller shape if the constraints allow."""
    generator = torch.Generator().manual_seed(0)
    traced_shapes, constraints = get_input_shapes(program), list(find_constraints(program, signature))
    shifted_sizes = (shift_sizes(program, offset) for offset in (0, 3, -sys.maxsize))
    variants = {tuple(sizes.values()): sizes for sizes in shifted_sizes}
    vocab_size = max((child.num_embeddings for child in model.modules() if isinstance(child, nn.Embedding)), default=1)
    layout_inputs = {signature.get_mask_name(path) for path, _ in model.named_modules()} | {POSITION_IDS}

    def sample_tensor(name: str, tensor: Tensor, shape: list[int]) -> Tensor:
        if "mask" in name or name in layout_inputs or tensor.dtype == torch.bool or tensor.numel() <= 1:
            for dim, size in enumerate(shape):  # take the last entries, repeated as needed
                tensor = tensor.index_select(dim, torch.arange(-size, 0) % tensor.shape[dim])
            return tensor
        low, high = tensor.min().item(), tensor.max().item()
        if not tensor.is_floating_point():
            low, high = (0, max(vocab_size, high + 1)) if low == high else (low, high + 1)
            return torch.randint(int(low), int(high), shape, generator=generator, dtype=tensor.dtype)
        noise = torch.randn(shape, generator=generator)
        sample = noise if low == high else (noise * tensor.float().std() + tensor.float().mean()).clamp(low, high)
        return sample.to(tensor.dtype)

    return [
        {
            name: sample_tensor(name, tensor, [torch_compat.get_hint(size, sizes) for size in shape])
            for (name, tensor), shape in zip(signature.example.items(), traced_shapes, strict=True)
        }
        for sizes in variants.values()
        if all(constraint.subs(sizes) for constraint in constraints)
    ]
