"""Lowers a layer to ONNX nodes: dropless, or capped by slot or by assignment. Slots come from `kernels.slots`.

Each lowering concatenates the expert outputs, and computes the row index of each assignment's output. An appended zero
row is the output of assignments that have no expert.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from moe_compile import torch_compat
from moe_compile.export.onnx.builder import GraphBuilder
from moe_compile.export.onnx.expert_lowering import ExpertLowering
from moe_compile.export.onnx.translation import DTYPES, trace_subgraph
from moe_compile.kernels.slots import Capacity, assign_slots

_MAX_GROUPED_LOAD = 4  # mean load up to which per-expert node overhead costs more than copying the rows

_ExpertOutputs = tuple[list[ir.Value], ir.Value]  # the outputs to concatenate, and each assignment's row index [T, k]


class RouterValues(NamedTuple):
    """The router's outputs. `topk_weights` and `router_scores` are at least float32."""

    topk_ids: ir.Value  # [T, k], int64
    topk_weights: ir.Value  # [T, k]
    router_scores: ir.Value | None  # [T, E], for rerouting
    padding_mask: ir.Value | None  # [T]


class SlotValues(NamedTuple):
    """The ONNX counterpart of the result of `kernels.slots.assign_slots`."""

    max_expert_load: int
    topk_ids: ir.Value
    topk_weights: ir.Value
    slot_indices: ir.Value
    dropped_count: ir.Value  # [1]
    assignment_count: ir.Value  # [1]: the number of assignments, including dropped ones


def apply_capacity(lowering: ExpertLowering, routing: RouterValues, capacity: Capacity, length: int) -> SlotValues:
    """Emit the slot assignment for sequences of `length` tokens."""
    dtype = next(dtype for dtype, onnx_dtype in DTYPES.items() if onnx_dtype == routing.topk_weights.dtype)
    sizes = lowering.token_count, length, lowering.top_k, lowering.experts.num_experts
    graph, max_load = _trace_assignment(capacity, sizes, dtype, routing.padding_mask is not None)
    outputs = lowering.op.inline_graph(graph, *(value for value in routing if value is not None))
    return SlotValues(max_load, *outputs)


@functools.lru_cache(maxsize=64)
def _trace_assignment(
    capacity: Capacity, sizes: tuple[int, int, int, int], dtype: torch.dtype, has_padding: bool
) -> tuple[ir.Graph, int]:
    """Return the graph of `assign_slots`, and its `max_expert_load`."""
    token_count, sequence_length, top_k, num_experts = sizes
    optional, max_loads = {}, []
    if capacity.overflow == "reroute":
        optional["router_scores"] = torch.zeros(token_count, num_experts, dtype=dtype)
    if has_padding:
        optional["padding"] = torch.zeros(token_count, dtype=torch.bool)

    def compute_slots(topk_ids: Tensor, topk_weights: Tensor, *optional_inputs: Tensor) -> tuple[Tensor, ...]:
        kwargs = dict(zip(optional, optional_inputs, strict=True))
        result = assign_slots(topk_ids, topk_weights, num_experts, capacity, sequence_length, **kwargs)
        max_loads.append(result.max_expert_load)
        assignment_count = (result.topk_ids < num_experts).sum() + result.dropped_count
        return result.topk_ids, result.topk_weights, result.slots, result.dropped_count[None], assignment_count[None]

    topk_ids = torch.zeros(token_count, top_k, dtype=torch.int64)
    graph = trace_subgraph(compute_slots, [topk_ids, topk_ids.to(dtype), *optional.values()])
    _cast_sums_to_float(graph)
    return graph, max_loads[0]


def _cast_sums_to_float(graph: ir.Graph) -> None:
    """Compute per-token integer sums in float32, which is exact since they are small.

    OpenVINO miscomputes an integer ReduceSum when it fuses the next operator into it.
    """
    op = GraphBuilder(graph)
    for node in [node for node in graph if node.op_type == "ReduceSum"]:
        (operand, *axes), (output,) = node.inputs, node.outputs
        if output.dtype == ir.DataType.INT64 and output.shape is not None and output.shape.rank():
            op.insert_before = node
            float_sum = op("ReduceSum", op("Cast", operand, to=ir.DataType.FLOAT), *axes, **node.attributes)
            output.replace_all_uses_with(op("Cast", float_sum, to=ir.DataType.INT64))
            graph.remove(node, safe=True)


def lower_capped_layer(lowering: ExpertLowering, x: ir.Value, slots: SlotValues) -> ir.Value:
    """Lower a layer with a capacity, from x [T, H] to y [T, out_features]. All intermediate shapes are static."""
    has_few_assignments = lowering.token_count * lowering.top_k < lowering.experts.num_experts
    lower_experts = _lower_by_assignment if has_few_assignments else _lower_by_slot
    topk_weights = lowering.op("Cast", slots.topk_weights, to=DTYPES[lowering.dtype])
    results, row_indices = lower_experts(lowering, _build_expert_inputs(lowering, x, topk_weights), slots)
    return _combine_outputs(lowering, results, row_indices, topk_weights)


def lower_dropless_layer(lowering: ExpertLowering, x: ir.Value, routing: RouterValues) -> ir.Value:
    """Lower a dropless layer. T may be dynamic: its value in the example affects only the speed."""
    op, num_experts, top_k = lowering.op, lowering.experts.num_experts, lowering.top_k
    valid_mask = op("And", op("GreaterOrEqual", routing.topk_ids, 0), op("Less", routing.topk_ids, num_experts))
    topk_weights = op("Where", valid_mask, routing.topk_weights, op.add_constant(0, routing.topk_weights.dtype))  # type: ignore[arg-type]
    topk_weights = op("Cast", topk_weights, to=DTYPES[lowering.dtype])
    flat_ids = op("Reshape", op("Where", valid_mask, routing.topk_ids, num_experts), [-1])  # [T·k]
    size = op("Shape", flat_ids)
    _, order = op.add_node("TopK", 2, flat_ids, size, largest=0)
    loads = op("ScatterElements", [0] * (num_experts + 1), flat_ids, op("Expand", 1, size), reduction="add")
    inputs = _build_expert_inputs(lowering, x, topk_weights)
    rows = op("Div", order, lowering.assignments_per_row)
    if torch_compat.get_hint(lowering.token_count) * top_k <= _MAX_GROUPED_LOAD * num_experts:
        results = lowering.run_grouped_experts(op("Gather", inputs, rows), loads)
    else:
        results = _run_each_expert(lowering, inputs, rows, loads)
    inverse_order = op("ScatterElements", order, order, op("Range", 0, op("Squeeze", size), 1))
    row_indices = op("Where", valid_mask, op("Reshape", inverse_order, [-1, top_k]), -1)
    return _combine_outputs(lowering, results, row_indices, topk_weights)


def _lower_by_slot(lowering: ExpertLowering, inputs: ir.Value, slots: SlotValues) -> _ExpertOutputs:
    """Run each expert on its C slots. An empty slot repeats the first token, and its output is unused."""
    op, num_experts = lowering.op, lowering.experts.num_experts
    slot_count, assignment_count = num_experts * slots.max_expert_load, lowering.token_count * lowering.top_k
    if not slot_count:
        return [], op("Mul", slots.topk_ids, 0)
    # [T, k], and `slot_count` where there is no expert.
    row_indices = op("Add", op("Mul", slots.topk_ids, slots.max_expert_load), slots.slot_indices)
    flat_indices = op("Reshape", row_indices, [-1])
    # A scatter with duplicate indices is undefined in ONNX, so each dropped assignment gets a separate extra slot.
    extra_slots = list(range(slot_count, slot_count + assignment_count))
    targets = op("Where", op("Less", flat_indices, slot_count), flat_indices, extra_slots)
    input_rows = [n // lowering.assignments_per_row for n in range(assignment_count)]
    slot_rows = op("ScatterElements", [0] * (slot_count + assignment_count), targets, input_rows)
    segment_sizes = [slots.max_expert_load] * num_experts + [assignment_count]
    return _run_each_expert(lowering, inputs, slot_rows, segment_sizes), row_indices


def _run_each_expert(
    lowering: ExpertLowering, inputs: ir.Value, rows: ir.Value, sizes: ir.Value | list[int]
) -> list[ir.Value]:
    """Split the indices `rows` into E + 1 segments of `sizes`, and run each expert on its segment of `inputs`."""
    op = lowering.op
    *segments, _ = op.add_node("Split", lowering.experts.num_experts + 1, rows, sizes)
    return [lowering.run_static_expert(op("Gather", inputs, segment), index) for index, segment in enumerate(segments)]


def _lower_by_assignment(lowering: ExpertLowering, inputs: ir.Value, slots: SlotValues) -> _ExpertOutputs:
    """Gather the weights of each assignment's expert, which reads less if there are fewer assignments than experts."""
    op, assignments_per_row = lowering.op, lowering.assignments_per_row
    assignment_count = lowering.token_count * lowering.top_k
    kept_mask = op("Less", slots.topk_ids, lowering.experts.num_experts)
    flat_ids = op("Reshape", op("Where", kept_mask, slots.topk_ids, 0), [-1])
    rows = [op("Gather", inputs, [row]) for row in range(assignment_count // assignments_per_row)]
    results = [
        lowering.run_dynamic_expert(rows[n // assignments_per_row], op("Gather", flat_ids, n))
        for n in range(assignment_count)
    ]
    row_indices = op("Reshape", list(range(assignment_count)), [lowering.token_count, lowering.top_k])
    return results, op("Where", kept_mask, row_indices, assignment_count)


def _build_expert_inputs(lowering: ExpertLowering, x: ir.Value, topk_weights: ir.Value) -> ir.Value:
    """Return the experts' input rows: one for each token, or for each assignment if they include its weight."""
    op = lowering.op
    if lowering.scales_hidden:
        repeated = op("Reshape", op("Tile", x, [1, lowering.top_k]), [-1, lowering.experts.in_features])
        return op("Concat", repeated, op("Reshape", topk_weights, [-1, 1]), axis=1)
    if not lowering.experts.score_first:
        return x
    scaled = op("Mul", op("Unsqueeze", x, [1]), op("Unsqueeze", topk_weights, [2]))  # [T, k, H]
    return op("Reshape", scaled, [-1, lowering.experts.in_features])


def _combine_outputs(
    lowering: ExpertLowering, results: Sequence[ir.Value], row_indices: ir.Value, topk_weights: ir.Value
) -> ir.Value:
    op = lowering.op
    zero_row = op.add_constant([[0] * lowering.experts.out_features], DTYPES[lowering.dtype])
    outputs = op("Gather", op("Concat", *results, zero_row, axis=0), row_indices)  # [T, k, H]
    if lowering.experts.score_first or lowering.scales_hidden:
        return op("ReduceSum", outputs, [1], keepdims=0)
    return op("Squeeze", op("MatMul", op("Unsqueeze", topk_weights, [1]), outputs), [1])
