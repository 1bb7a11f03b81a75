"""Converts a model to an ONNX graph: lifts its loops, traces it, translates it, and builds each layer's nodes."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass
from torch import Tensor, nn
from torch.export import ExportedProgram

from moe_compile.documents import find_restarts
from moe_compile.errors import MoECompileError
from moe_compile.export.capture import PLACEHOLDER_DOMAIN, CapturedModel, capture_model
from moe_compile.export.dynamic_shapes import add_constraint_checks, format_expression, get_size_label
from moe_compile.export.onnx import layer_lowering
from moe_compile.export.onnx.builder import GraphBuilder, PendingWeights
from moe_compile.export.onnx.expert_lowering import ExpertLowering
from moe_compile.export.onnx.layer_lowering import RouterValues
from moe_compile.export.onnx.translation import DTYPES, translate_program
from moe_compile.export.signature import ExportSignature
from moe_compile.inspection import explain
from moe_compile.options import Options
from moe_compile.passes.loops.api import lift_layers, lifting_lock
from moe_compile.passes.loops.layer_discovery import LayerFinder
from moe_compile.report import Declined, Fused
from moe_compile.runtime.token_arguments import DECODER_PREFIX, DOCUMENT_OFFSETS, POSITION_IDS
from moe_compile.runtime.wrapper import CompiledModelWrapper

DROPPED_OUTPUT = "moe_dropped"
_MAX_INLINE_BYTES = 1024  # shape inference reads small constants, so they stay in the graph


class LayerRouting[Value](NamedTuple):
    """One layer's routing: the names of graph values, or the tensors that onnxruntime computed for them."""

    topk_ids: Value
    topk_weights: Value
    router_scores: Value | None
    assignment_count: Value | None


@dataclass(frozen=True)
class OnnxGraph:
    model: ir.Model
    weights: PendingWeights
    layers: list[Fused]
    debug_outputs: list[LayerRouting[str] | None]  # for each layer call; None if no output depends on it


def convert_model(model: nn.Module, signature: ExportSignature, options: Options) -> tuple[ExportedProgram, OnnxGraph]:
    """Trace `model` and translate it to ONNX. `model` is modified, so it must be a replica."""
    declines = _lift_loops(model, signature)
    wrapper = CompiledModelWrapper(model, options)
    for declined in declines:
        wrapper.report_decline(declined)
    try:
        captured = capture_model(model, signature, options, wrapper.report_decline)
        return captured.program, _build_graph(captured, signature, options.eval_capacity is not None)
    except MoECompileError:
        raise
    except Exception as error:
        causes = [f"it has the declined layer {declined}" for declined in declines[:1]] + [_format_root_cause(error)]
        raise MoECompileError(f"PyTorch cannot export {type(model).__name__}: {'; '.join(causes)}") from error


def _lift_loops(model: nn.Module, signature: ExportSignature) -> list[Declined]:
    """Lift the loop layers so that they can be traced. If one cannot be lifted, return the declined layers."""
    declined: list[Declined] = []

    def lift_and_call(*args: Any, **kwargs: Any) -> Any:
        discovery = LayerFinder(model, only_loops=True)
        with lifting_lock:
            layers = discovery.discover_layers((args, kwargs)) if discovery.expert_groups else []
            outcomes = lift_layers(layers, grad=False, everywhere=True)
        if any(outcome.error is not None for outcome in outcomes):
            declined.extend(explain(model, args, kwargs).declined)
        return model(*args, **kwargs)

    signature.call_model(lift_and_call, {name: tensor.clone() for name, tensor in signature.example.items()})
    return declined


def _format_root_cause(error: BaseException) -> str:
    """Return the first paragraph of the innermost exception's message, without the exporter's generic advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    return re.split(r"\n\s*\n", str(error).strip())[0][:1000] or type(error).__name__


def _build_graph(captured: CapturedModel, signature: ExportSignature, has_capacity: bool) -> OnnxGraph:
    _check_unpacked(captured, signature)
    model = translate_program(captured.program)
    graph = model.graph
    op = GraphBuilder(graph)
    op.weights.update(_find_large_initializers(graph))
    layers, drop_counts = [], []
    debug_values: list[Any] = [None] * len(captured.layers)
    for node in [node for node in graph if node.domain == PLACEHOLDER_DOMAIN]:
        layer_index = node.attributes["layer_index"].as_int()
        name, layer = captured.layers[layer_index]
        if layer.dtype not in DTYPES:
            label = name or "the model"
            raise MoECompileError(f"the experts of {label} compute in {layer.dtype}, which is not exported")
        op.insert_before, op.prefix = node, name or "moe"
        inputs: Any = (*node.inputs, None, None)
        x, routing, lowering = inputs[0], RouterValues(*inputs[1:5]), ExpertLowering(op, layer)
        capacity = assignment_count = None
        if layer.capacity is None:
            y = layer_lowering.lower_dropless_layer(lowering, x, routing)
        elif not isinstance(lowering.token_count, int):
            raise MoECompileError(
                f"the number of tokens that reach {name} depends on the data, so the capacity is not static"
            )
        else:
            slots = layer_lowering.apply_capacity(lowering, routing, layer.capacity, layer.sequence_length)
            y = layer_lowering.lower_capped_layer(lowering, x, slots)
            capacity, assignment_count = layer.compute_capacity(), slots.assignment_count
            drop_counts.append(slots.dropped_count)
        y.type, y.shape = node.outputs[0].type, node.outputs[0].shape
        node.outputs[0].replace_all_uses_with(y, replace_graph_outputs=True)
        graph.remove(node, safe=True)
        layers.append(Fused(name, layer.experts.num_experts, lowering.top_k, capacity, "onnx"))
        debug_values[layer_index] = (routing.topk_ids, routing.topk_weights, routing.router_scores, assignment_count)
    graph.opset_imports.pop(PLACEHOLDER_DOMAIN, None)

    if constraints := add_constraint_checks(op, captured.program, signature):
        warnings.warn(f"moe-compile: the exported graph runs only for {', '.join(constraints)}", stacklevel=2)
    output_names = list(captured.output_names)
    if has_capacity:
        if not drop_counts:
            raise MoECompileError("no output depends on an MoE layer, so the capacity would have no effect")
        op.insert_before = None
        output = op("Concat", *drop_counts, axis=0)
        output.type, output.shape = ir.TensorType(ir.DataType.INT64), ir.Shape([len(drop_counts)])
        graph.outputs.append(output)
        output_names.append(DROPPED_OUTPUT)
    _name_inputs_and_outputs(model, signature, output_names)
    debug_outputs = [values and LayerRouting(*(value and value.name for value in values)) for values in debug_values]
    return OnnxGraph(model, op.weights, layers, debug_outputs)


def _check_unpacked(captured: CapturedModel, signature: ExportSignature) -> None:
    """Raise for packed documents: their slots depend on the data, so an exported graph treats a row as one sequence."""
    for name, layer in captured.layers:
        if layer.capacity is None or layer.capacity.scope != "sequence":
            continue
        mask = signature.example.get(signature.get_mask_name(name) or "")
        for argument, boundaries in signature.example.items():
            if argument == DOCUMENT_OFFSETS:
                is_packed = (boundaries % layer.sequence_length).any()
            elif argument.removeprefix(DECODER_PREFIX) == POSITION_IDS:
                padding = mask == 0 if mask is not None and mask.shape == boundaries.shape else None
                is_packed = find_restarts(boundaries, padding).any()
            else:
                continue
            if is_packed:
                raise MoECompileError(
                    f'{argument} starts a document within a row, and under scope="sequence" packed documents have no '
                    "static capacity to export: pass one document in each row"
                )


def _find_large_initializers(graph: ir.Graph) -> PendingWeights:
    weights: PendingWeights = {}
    for value in graph.initializers.values():
        if (data := value.const_value) is not None and data.nbytes > _MAX_INLINE_BYTES:
            raw = getattr(data, "raw", None)
            weights[value] = [raw.detach() if isinstance(raw, Tensor) else torch.tensor(data.numpy())]
    return weights


def _name_inputs_and_outputs(model: ir.Model, signature: ExportSignature, output_names: list[str]) -> None:
    """Name the graph's inputs and outputs, and their dynamic sizes."""
    graph = model.graph
    labels: dict[str, str] = {}
    for value, name in zip((*graph.inputs, *graph.outputs), (*signature.example, *output_names), strict=True):
        value.name = name
        for dim, size in signature.dynamic_sizes.get(name, {}).items():
            label = get_size_label(size)
            if label and value.shape is not None and value.shape.is_dynamic(dim):
                labels.setdefault(str(value.shape[dim]), label)
    NameFixPass()(model)

    def rename_size(size: Any) -> Any:
        return size if isinstance(size, int) or size.value is None else format_expression(size, labels)

    for value in (*graph.inputs, *(output for node in graph.all_nodes() for output in node.outputs)) if labels else ():
        if value.shape is not None:
            value.shape = ir.Shape(list(map(rename_size, value.shape)))
