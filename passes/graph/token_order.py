"""Propagates the order of the tokens from a graph's inputs to each tensor that has one row per token."""

from __future__ import annotations

import enum
import math

from torch import Tensor
from torch.fx import Graph, Node

from moe_compile import torch_compat
from moe_compile.passes.analysis.op_table import Op, get_dim_argument, has_category
from moe_compile.passes.fx_utils import get_example_shape, get_fake_value, get_op_name
from moe_compile.passes.graph.module_scopes import find_static_nodes


class TokenOrder(enum.IntEnum):
    """The order of a tensor's tokens, relative to the tensor that they come from."""

    UNCHANGED = 0
    TRANSPOSED = 1  # the batch and length axes are swapped
    PERMUTED = 2

    def apply_change(self, change: TokenOrder) -> TokenOrder:
        return TokenOrder.UNCHANGED if self == change == TokenOrder.TRANSPOSED else max(self, change)


def find_token_orders(graph: Graph, token_count: int) -> dict[Node, TokenOrder]:
    """Return each node's token order. Where paths merge, the earliest one decides: that is the residual stream."""
    parameters = [node for node in graph.nodes if torch_compat.is_parameter(node, get_fake_value(node))]
    static = find_static_nodes(graph.nodes, parameters)
    paths: dict[Node, tuple[int, TokenOrder]] = {}  # the index of the node where the path starts, and the order
    for index, node in enumerate(graph.nodes):
        if node in static or not _get_token_rank(node, token_count):
            continue
        inputs = [source for source in node.all_input_nodes if source in paths]
        is_first_arg = inputs and node.args and node.args[0] is inputs[0]
        if is_first_arg and (change := _get_order_change(node, inputs[0], token_count)):
            start, order = paths[inputs[0]]
            paths[node] = start, order.apply_change(change)
        else:
            default = 0 if node.op == "placeholder" else index, TokenOrder.UNCHANGED
            paths[node] = min(map(paths.__getitem__, inputs), default=default)
    return {node: order for node, (_, order) in paths.items()}


def _get_token_rank(node: Node, token_count: int) -> int:
    """Return the number of leading token axes: all but the features, or both axes of token ids. Otherwise 0."""
    fake = get_fake_value(node)
    if not isinstance(fake, Tensor) or fake.dim() < 2 or not torch_compat.has_plain_memory(fake):
        return 0
    sizes = get_example_shape(node)
    if len(sizes) == 2 and not fake.is_floating_point() and math.prod(sizes) == token_count:
        return 2
    return len(sizes) - 1 if math.prod(sizes[:-1]) == token_count else 0


def _get_order_change(node: Node, source: Node, token_count: int) -> TokenOrder:
    """Return how `node` reorders the tokens of `source`, its first argument."""
    if has_category(node, Op.REORDER):
        dim = get_dim_argument(node)
        dims = dim if isinstance(dim, tuple | list) else [dim]
        rank = get_fake_value(source).dim()
        feature_dims = range(_get_token_rank(source, token_count), rank)
        moves_features = all(isinstance(dim, int) and dim % rank in feature_dims for dim in dims)
        return TokenOrder.UNCHANGED if moves_features else TokenOrder.PERMUTED
    if get_op_name(node) in ("getitem", "index"):
        is_indexed = any(isinstance(get_fake_value(index), Tensor) for index in node.all_input_nodes[1:])
        keeps_features = get_example_shape(node)[-1] == get_example_shape(source)[-1]
        return TokenOrder.PERMUTED if is_indexed and keeps_features else TokenOrder.UNCHANGED
    if not has_category(node, Op.TRANSPOSE):
        return TokenOrder.UNCHANGED
    before, after = _get_token_strides(source, token_count), _get_token_strides(node, token_count)
    # einops copies only to reorder.
    if torch_compat.get_storage_key(get_fake_value(node)) != torch_compat.get_storage_key(get_fake_value(source)):
        return TokenOrder.PERMUTED if before == sorted(before, reverse=True) else TokenOrder.UNCHANGED
    if before == after or len(before) != len(after):
        return TokenOrder.UNCHANGED
    return TokenOrder.TRANSPOSED if len(before) == 2 else TokenOrder.PERMUTED


def _get_token_strides(node: Node, token_count: int) -> list[int]:
    fake = get_fake_value(node)
    dims = range(_get_token_rank(node, token_count))
    return [torch_compat.get_hint(fake.stride(dim)) for dim in dims if torch_compat.get_hint(fake.shape[dim]) != 1]
