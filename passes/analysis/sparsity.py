"""Proves that a matrix of routing weights is zero outside the selected experts, for any router scores.

This is constant propagation: the ids are known, and NaN represents an unknown value.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from moe_compile import torch_compat
from moe_compile.passes.analysis.op_table import get_data_arguments, get_op_info, is_pointwise, is_random, is_rational
from moe_compile.passes.analysis.reduced_interpreter import ReducedInterpreter
from moe_compile.passes.fx_utils import find_ancestors, get_fake_value, get_op_name

_MASK_VALUE = -1e9  # a fill value at or below this counts as -inf, as does the minimum of a dtype


def may_be_nonzero(
    matrix: Node, ids: Mapping[Node, Tensor], interpreter: ReducedInterpreter, env: Mapping[Node, Any]
) -> Tensor:
    """Return a mask of the elements of `matrix` that may be nonzero. `env` is a run of `interpreter` on `ids`."""
    known: dict[Node, Any] = {}
    exact: set[Node] = set()
    needed = find_ancestors([matrix], interpreter.leaves)
    for node in (node for node in interpreter.nodes if node in needed):
        if node in interpreter.leaves:
            is_exact = node in ids
        else:
            inexact = [known[source] for source in node.all_input_nodes if source not in exact]
            is_exact = not is_random(node) and not any(x.isnan().any() for x in torch_compat.tree_leaves(inexact))
        if is_exact:
            known[node] = torch_compat.tree_map(Tensor.double, env[node])
            exact.add(node)
        else:
            result = None if node in interpreter.leaves else _propagate_constants(node, known, interpreter)
            known[node] = torch_compat.tree_map(_create_unknown, env[node]) if result is None else result.double()
    return known[matrix] != 0


def _create_unknown(like: Tensor) -> Tensor:
    return torch.full_like(like, math.nan, dtype=torch.float64)


def _propagate_constants(node: Node, known: Mapping[Node, Any], interpreter: ReducedInterpreter) -> Tensor | None:
    """Return the partly known result of `node`, or None if all of it is unknown."""
    op_name = get_op_name(node)
    if op_name == "getitem":
        return None
    inputs = {source: known[source] for source in node.all_input_nodes}
    operands: Any = (*map_arg(node.args, inputs.__getitem__), None, None)
    left, right = operands[:2]
    if op_name in ("mul", "logical_and") or (op_name == "bitwise_and" and get_fake_value(node).dtype == torch.bool):
        return (left * right).masked_fill((left == 0) | (right == 0), 0)
    if op_name in ("add", "sub") and not node.kwargs and isinstance(right, Tensor):
        right = right if op_name == "add" else -right
        total = left + right
        return total.masked_fill(total.isnan() & ((left <= _MASK_VALUE) | (right <= _MASK_VALUE)), -math.inf)
    if op_name in ("mm", "bmm"):
        nan_counts = left.isnan().double() @ (right != 0).double() + (left != 0).double() @ right.isnan().double()
        return (left.nan_to_num() @ right.nan_to_num()).masked_fill(nan_counts > 0, math.nan)
    if op_name == "div" and is_rational(node) and isinstance(left, Tensor):
        return (left / right).masked_fill(left == 0, 0)
    if op_name == "_softmax":
        threshold = max(_MASK_VALUE, torch.finfo(get_fake_value(node.all_input_nodes[0]).dtype).min)
        return torch.full_like(left, math.nan).masked_fill(left <= threshold, 0)
    if op_name == "where" and left.isnan().any():
        other = operands[2]
        return torch.where(left.isnan() & (right != other), math.nan, torch.where(left == 0, other, right))
    if op_name == "masked_fill" and right.isnan().any() and isinstance(fill := node.args[2], int | float):
        return torch.where(right.isnan() & (left != fill), math.nan, left.masked_fill(right == 1, fill))
    if op_name == "_to_copy":
        dtype = get_fake_value(node).dtype
        return left if dtype.is_floating_point else left.where(left.isnan(), left.to(dtype))
    if op_name == "sum" and "dtype" in node.kwargs:
        return None

    # With known indices, the operator itself propagates NaN.
    if get_op_info(node).preserves_zero and "reduce" not in node.kwargs:
        data = [arg for arg in get_data_arguments(node) if isinstance(arg, Node)]
        indices = [source for source in inputs if source not in data]
        if any(inputs[source].isnan().any() for source in indices):
            return None
        return interpreter.run_node(node, inputs | {source: _cast_back(source, inputs[source]) for source in indices})
    if is_pointwise(node):
        typed_inputs = {source: _cast_back(source, tensor) for source, tensor in inputs.items()}
        result = interpreter.run_node(node, typed_inputs).double()
        for tensor in inputs.values():
            result = result.masked_fill(tensor.isnan(), math.nan)
        return result
    return None


def _cast_back(node: Node, tensor: Tensor) -> Tensor:
    return tensor if get_fake_value(node).is_floating_point() else tensor.nan_to_num(1).to(get_fake_value(node).dtype)
