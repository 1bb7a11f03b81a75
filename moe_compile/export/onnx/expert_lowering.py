"""Lowers expert MLPs to ONNX nodes. Matrices are always [out, in], so that graphs can share one external data file."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from moe_compile.description import Activation, ExpertWeight, Projection
from moe_compile.export.onnx.builder import GraphBuilder
from moe_compile.export.onnx.translation import DTYPES, trace_subgraph
from moe_compile.ops.layer_call import MoECall

_MAX_GATHER_BYTES = 4 << 20  # bytes per Gather from a weight matrix, so that the Gemm finds them in the cache


class ExpertLowering:
    """Emits the nodes that run one layer's experts."""

    def __init__(self, op: GraphBuilder, layer: MoECall) -> None:
        self.op, self.experts, self.dtype, self._params = op, layer.experts, layer.dtype, layer.params
        self.token_count, self.top_k = layer.x.shape[0], int(layer.topk_ids.shape[1])  # T may be symbolic
        # If True, the last column of the methods' `rows` is the routing weight.
        self.scales_hidden = self.experts.requires_scaled_hidden(self.dtype)
        # The number of consecutive assignments that share an input row.
        self.assignments_per_row = 1 if self.scales_hidden or self.experts.score_first else self.top_k
        self._get_table = functools.cache(self._add_table)
        self._get_range = functools.cache(lambda start, stop: op("Range", start, stop, 1))

    def run_static_expert(self, rows: ir.Value, expert: int) -> ir.Value:
        """Run `expert` on `rows` [n, H]. Its matrices are constants, which runtimes prepack at load time."""
        return self._run_mlp(rows, lambda rows, projection: self._project_rows(rows, expert, projection))

    def run_grouped_experts(self, rows: ir.Value, loads: ir.Value) -> list[ir.Value]:
        """Run each expert on its segment of the sorted `rows`, with two nodes per expert but a copy of the rows.

        `loads` is [E + 1], and ends with the number of rows that have no expert. Those come last, and get no result.
        """
        op, num_experts, ups = self.op, self.experts.num_experts, self.experts.ups
        rows, routing_weights = self._split_routing_weights(rows)
        if routing_weights is not None:
            routing_weights = op("Slice", routing_weights, [0], op("ReduceSum", op("Slice", loads, [0], [num_experts])))
        segments = op.add_node("Split", num_experts + 1, rows, loads)
        outputs = [self._project_rows(segments[expert], expert, *ups) for expert in range(num_experts)]
        concatenated = op("Concat", *outputs, axis=0)
        up_outputs = op.add_node("Split", len(ups), concatenated, [self.experts.intermediate_size] * len(ups), axis=1)
        hidden = self._apply_activation(up_outputs, routing_weights)
        segments = op.add_node("Split", num_experts, hidden, op("Slice", loads, [0], [num_experts]))
        return [self._project_rows(segments[expert], expert, self.experts.down) for expert in range(num_experts)]

    def run_dynamic_expert(self, rows: ir.Value, expert: ir.Value) -> ir.Value:
        """Run the expert whose index is the scalar `expert`, and read only its weights.

        Its matrices are gathered by row, since onnxruntime parallelizes a Gather over its indices.
        """
        op = self.op

        @functools.cache
        def get_row_indices(out_features: int, start: int, stop: int) -> ir.Value:
            return op("Add", op("Mul", expert, out_features), self._get_range(start, stop))

        def apply_projection(rows: ir.Value, projection: Projection) -> ir.Value:
            out_features, in_features = projection.weight.shape
            block_count = math.ceil(out_features * in_features * self.dtype.itemsize / _MAX_GATHER_BYTES)
            block_size = math.ceil(out_features / block_count)
            tables = [self._get_table(view) for view in (projection.weight, projection.bias) if view is not None]
            blocks = [
                get_row_indices(out_features, start, min(start + block_size, out_features))
                for start in range(0, out_features, block_size)
            ]
            gemms = [op("Gemm", rows, *(op("Gather", table, block) for table in tables), transB=1) for block in blocks]
            return op("Concat", *gemms, axis=1) if len(gemms) > 1 else gemms[0]

        return self._run_mlp(rows, apply_projection)

    def _run_mlp(self, rows: ir.Value, apply_projection: Callable[[ir.Value, Projection], ir.Value]) -> ir.Value:
        rows, routing_weights = self._split_routing_weights(rows)
        hidden = self._apply_activation([apply_projection(rows, up) for up in self.experts.ups], routing_weights)
        return apply_projection(hidden, self.experts.down)

    def _split_routing_weights(self, rows: ir.Value) -> Sequence[Any]:
        if not self.scales_hidden:
            return rows, None
        return self.op.add_node("Split", 2, rows, [self.experts.in_features, 1], axis=1)

    def _apply_activation(self, ups: Sequence[ir.Value], routing_weights: ir.Value | None) -> ir.Value:
        op = self.op
        if routing_weights is None:
            return op.inline_graph(_trace_activation(self.experts.activation, self.dtype), *ups)[0]
        routing_weights, *ups = (op("Cast", values, to=DTYPES[torch.float32]) for values in (routing_weights, *ups))
        hidden = op.inline_graph(_trace_activation(self.experts.activation, torch.float32), *ups)[0]
        return op("Cast", op("Mul", hidden, routing_weights), to=DTYPES[self.dtype])

    def _project_rows(self, rows: ir.Value, expert: int, *projections: Projection) -> ir.Value:
        """Apply one expert's `projections` to `rows`, and concatenate the results along axis 1."""
        matrices = [projection.weight.select(self._params, expert) for projection in projections]
        operands = [self.op.add_weight(matrices)]
        if any(projection.bias for projection in projections):
            zeros = matrices[0].new_zeros(len(matrices[0]))
            views = [projection.bias for projection in projections]
            biases = [view.select(self._params, expert) if view else zeros for view in views]
            operands.append(self.op.add_weight(biases))
        return self.op("Gemm", rows, *operands, transB=1)

    def _add_table(self, view: ExpertWeight) -> ir.Value:
        """Add an initializer with all experts' rows: [E·out, in] for a matrix, [E·out] for a bias."""
        return self.op.add_weight([view.select(self._params, expert) for expert in range(self.experts.num_experts)])


@functools.lru_cache(maxsize=64)
def _trace_activation(activation: Activation, dtype: torch.dtype) -> ir.Graph:
    """Trace `activation` on [1, 1] inputs, so that its constants broadcast to any number of rows."""
    inputs = [torch.zeros(1, 1, dtype=dtype) for _ in range(activation.arity)]
    return trace_subgraph(lambda *ups: activation(*ups).to(dtype), inputs)
