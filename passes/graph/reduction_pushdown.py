"""Sums a tensor over one dimension without materializing it, by pushing the sum down into its operands.

A one-hot layer's combine tensor is [T, E, C], and the fused operator needs only its sum over C.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from moe_compile import torch_compat
from moe_compile.passes.analysis.op_table import Op, has_category
from moe_compile.passes.fx_utils import emit_call, get_argument, get_fake_value, get_op_name, get_shape, is_float


def push_down_sum(node: Node, dim: int, can_rewrite: Callable[[Node], bool]) -> Node:
    """Emit the equivalent of `node.sum(dim, keepdim=True)` at the insertion point; `dim` is negative.

    `can_rewrite` returns True for the nodes that may be recomputed: neither they nor their operands are mutated.
    """
    graph, op_name = node.graph, get_op_name(node)

    def sum_operand(operand: Any, dim: int = dim) -> Any:
        return push_down_sum(operand, dim, can_rewrite)

    def has_dim(operand: Any) -> bool:
        fake: Any = get_fake_value(operand) if isinstance(operand, Node) else None
        is_in_range = isinstance(fake, torch.Tensor) and fake.dim() >= -dim
        return is_in_range and not torch_compat.is_always_equal(fake.shape[dim], 1)

    result = None
    if can_rewrite(node) and is_float(node) and has_dim(node):
        operands: Any = (*node.args, None, None)
        left, right = operands[:2]
        binary = len(node.args) == 2 and not node.kwargs
        if has_category(node, Op.COPY) and is_float(node.all_input_nodes[0]):
            result = sum_operand(left)
        elif op_name == "add" and binary and all(has_dim(term) or term == 0 for term in node.args):
            result = emit_call(graph, torch.add, *(sum_operand(term) if has_dim(term) else term for term in node.args))
        elif op_name == "mul" and binary and has_dim(left) != has_dim(right):
            summand, factor = (left, right) if has_dim(left) else (right, left)
            result = emit_call(graph, torch.mul, sum_operand(summand), factor)
        elif op_name in ("matmul", "bmm") and binary and dim == -1 and min(map(len, map(get_shape, operands[:2]))) > 1:
            result = emit_call(graph, torch.matmul, left, sum_operand(right))
        elif op_name == "sum" and not get_argument(node, 2, "keepdim"):
            sum_dim = get_argument(node, 1, "dim")
            if isinstance(sum_dim, int) and sum_dim % get_fake_value(left).dim() - get_fake_value(left).dim() < dim:
                result = emit_call(graph, torch.sum, sum_operand(left), sum_dim)
        elif op_name == "einsum" and isinstance(left, str) and "->" in left and "." not in left:
            inputs, output = left.replace(" ", "").split("->")
            reduced = emit_call(graph, torch.einsum, f"{inputs}->{output.replace(output[dim], '')}", *node.args[1:])
            result = emit_call(graph, torch.unsqueeze, reduced, dim)
    if result is None:
        return emit_call(graph, torch.sum, node, dim, True)
    return emit_call(graph, torch.ops.aten.to.dtype, result, get_fake_value(node).dtype)
