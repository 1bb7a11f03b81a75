"""Replaces `F.linear` with the CPU kernels where BLAS is slower: for few rows, and in a dtype that the CPU emulates.

Layers with the same input, such as attention's q, k and v projections, are merged into one call.
"""

from __future__ import annotations

import math
import operator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from moe_compile import torch_compat
from moe_compile.kernels.registry import LINEAR_TARGET, TARGETS
from moe_compile.kernels.torch.blas import get_matmul_dtype
from moe_compile.ops.linear import linears
from moe_compile.passes.analysis.op_table import Op, has_category
from moe_compile.passes.fx_utils import emit_call, get_argument, get_fake_value

MAX_ROWS = 16
# The minimum for one call with one row: below it, the kernel's Python overhead exceeds the gain over BLAS. With more
# rows BLAS repacks the weight, so the size counts once per row, for up to `_MAX_COUNTED_ROWS` rows.
MIN_WEIGHT_BYTES = 2 << 20
_MAX_COUNTED_ROWS = 4


def replace_dense_layers(module: GraphModule) -> None:
    if torch_compat.is_forward_mode_active() or torch_compat.is_tracing_forward_mode():
        return  # the operator has no derivative
    groups: list[list[Node]] = []
    open_groups: dict[Node, list[Node]] = {}  # by input
    for node in module.graph.nodes:
        if _is_replaceable(node):
            x = get_argument(node, 0, "input")
            if x not in open_groups:
                groups.append(open_groups.setdefault(x, []))
            open_groups[x].append(node)
        elif not has_category(node, Op.PURE) or "out" in node.kwargs or not torch_compat.is_plain_call(node):
            open_groups.clear()
    for group in groups:
        weights = [get_fake_value(get_argument(node, 1, "weight")) for node in group]
        row_count = torch_compat.get_hint(math.prod(get_fake_value(group[0]).shape[:-1]))
        weight_bytes = sum(weight.numel() * weight.itemsize for weight in weights)
        if weight_bytes * min(row_count, _MAX_COUNTED_ROWS) >= MIN_WEIGHT_BYTES:
            _replace_group(module.graph, group)
    module.recompile()


def _is_replaceable(node: Node) -> bool:
    if node.op != "call_function" or node.target is not F.linear or "out" in node.kwargs:
        return False
    x, weight, bias = (get_argument(node, index, keyword) for index, keyword in enumerate(("input", "weight", "bias")))
    parameters, result = [weight] if bias is None else [weight, bias], get_fake_value(node)
    if any(parameter.op != "placeholder" for parameter in parameters):
        return False
    tensors = [result, *map(get_fake_value, (x, *parameters))]
    if not all(isinstance(tensor, Tensor) and torch_compat.has_plain_memory(tensor) for tensor in tensors):
        return False
    if not all(isinstance(size, int) and size > 0 for tensor in parameters for size in get_fake_value(tensor).shape):
        return False
    if result.requires_grad or any(tensor.dtype != result.dtype or not tensor.is_cpu for tensor in tensors):
        return False  # the dtypes differ under autocast
    if get_fake_value(weight).dim() != 2 or (bias is not None and get_fake_value(bias).shape != result.shape[-1:]):
        return False
    row_count, is_emulated = math.prod(result.shape[:-1]), get_matmul_dtype(result.dtype, "cpu") != result.dtype
    is_faster = is_emulated or torch_compat.is_always_true(row_count <= MAX_ROWS)
    is_contiguous = all(get_fake_value(tensor).is_contiguous() for tensor in parameters)
    if not (torch_compat.is_always_true(row_count > 0) and is_faster and is_contiguous):
        return False
    return result.is_contiguous() and not TARGETS[LINEAR_TARGET].find_unsupported_reason(result.device, result.dtype)


def _replace_group(graph: Graph, group: list[Node]) -> None:
    x = get_argument(group[0], 0, "input")
    weights, biases = ([get_argument(node, *key) for node in group] for key in ((1, "weight"), (2, "bias")))
    with graph.inserting_before(group[0]), torch.no_grad():
        rows = emit_call(graph, torch.reshape, x, (-1, get_fake_value(weights[0]).shape[1]))
        results = emit_call(graph, linears, rows, weights, biases)
        batch_shape = [
            emit_call(graph, torch.ops.aten.sym_size.int, x, dim) if torch_compat.is_symbolic(size) else int(size)
            for dim, size in enumerate(get_fake_value(x).shape[:-1])
        ]
        for index, node in enumerate(group):
            rows = emit_call(graph, operator.getitem, results, index)
            shape = (*batch_shape, get_fake_value(rows).shape[1])
            node.replace_all_uses_with(emit_call(graph, torch.reshape, rows, shape))
    for node in group:
        graph.erase_node(node)
