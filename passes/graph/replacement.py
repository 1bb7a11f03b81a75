"""Replaces the subgraph of a matched layer with the fused operator, and removes the dead code."""

from __future__ import annotations

import operator
from collections.abc import Hashable

import torch
from torch import Tensor
from torch.fx import Node

from moe_compile import torch_compat
from moe_compile.ops import fused_experts
from moe_compile.ops.routing import compute_range_scale, create_assignments
from moe_compile.passes.analysis.op_table import Op, has_category
from moe_compile.passes.errors import DeclineError
from moe_compile.passes.fx_utils import emit_call, get_fake_value, get_op_name, get_shape
from moe_compile.passes.graph.aten_trace import TensorVersion
from moe_compile.passes.graph.matcher import LayerMatch
from moe_compile.passes.graph.module_scopes import ModuleScope
from moe_compile.passes.graph.reduction_pushdown import push_down_sum


def replace_subgraph(scope: ModuleScope, match: LayerMatch) -> Node:
    """Return the fused node. Raise DeclineError, with the graph unchanged, if the original matmuls are still used."""
    members = scope.members
    graph, old_y, last = scope.nodes[0].graph, members[match.y.node_index], members[match.y.after_index]
    aliases = [node for node in graph.nodes if node <= last and _is_alias(node, old_y)]
    optional = filter(None, [match.topk_weights, match.valid_mask, match.base])
    versions = [match.x, *match.topk_ids, *optional, *(version for version, _ in match.params)]
    dead = _find_dead_nodes(scope, match, aliases, versions)
    if not match.matmuls <= dead:
        live_matmul = members[min(match.matmuls - dead)]
        raise DeclineError("the experts' results are also used outside the layer's output", live_matmul)

    later_uses = [(alias, user) for alias in aliases for user in alias.users if user > last]
    needs_scale = _sums_beyond_float16(match, old_y, [user for _, user in later_uses])
    if needs_scale and match.experts.score_first:  # y is not linear in the routing weights
        raise DeclineError("the layer sums float16 experts with weighted inputs in a wider dtype", last)

    def read_version(version: TensorVersion) -> Node:
        """Return a node with the value of `version`, cloned if the tensor is mutated later."""
        node = members[version.node_index]
        if not _is_overwritten(scope, match, version):
            return node
        with graph.inserting_before(max(members[version.after_index].next, scope.nodes[0])):
            return emit_call(graph, torch.clone, node)

    written = {_get_storage(members[target]) for targets in match.writes.values() for target in targets}

    def can_rewrite(node: Node) -> bool:
        is_unmodified = written.isdisjoint(map(_get_storage, [node, *node.all_input_nodes]))
        return is_unmodified and node in scope.nodes and scope.modes[node] == scope.modes[last]

    tensors = {version: read_version(version) for version in versions}
    with graph.inserting_before(last.next):
        experts = match.experts
        x = emit_call(graph, torch.reshape, tensors[match.x], (-1, experts.in_features))
        ids = [tensors[version] for version in match.topk_ids]
        weights = match.topk_weights and tensors[match.topk_weights]
        if weights and match.routing_format.layout == "matrix":
            for dim in range(match.routing_format.expert_dim + 1, 0):
                weights = push_down_sum(weights, dim, can_rewrite)
        valid_mask = match.valid_mask and tensors[match.valid_mask]
        routing = emit_call(graph, create_assignments, ids, weights, x, *match.routing_format, kept=valid_mask)
        params = [_emit_permute(tensors[version], order) for version, order in match.params]
        topk_ids, topk_weights = (emit_call(graph, operator.getitem, routing, index) for index in range(2))
        scale = emit_call(graph, compute_range_scale, topk_weights, experts.score_hidden) if needs_scale else None
        topk_weights = emit_call(graph, torch.div, topk_weights, scale) if scale else topk_weights
        arguments = x, topk_ids, topk_weights, params, experts.encode()
        layer = emit_call(graph, fused_experts.layer, *arguments, None, "auto", match.dtype)
        layer.meta.update(own_capacity=match.capacity, stack_trace=last.stack_trace)
        base = match.base and tensors[match.base]
        sizes = {alias: _emit_sizes(alias) for alias in aliases}
        y = emit_call(graph, torch.mul, layer, scale) if scale else layer
        fake_y = get_fake_value(old_y)
        y = emit_call(graph, restore_output_layout, y, base, sizes[old_y], fake_y.dtype, fake_y.dim_order())
        reshaped = dict.fromkeys(alias for alias, _ in later_uses if alias is not old_y)
        views = {old_y: y} | {alias: emit_call(graph, torch.reshape, y, sizes[alias]) for alias in reshaped}
    for alias, user in later_uses:
        user.replace_input_with(alias, views[alias])
    for index in sorted(dead, reverse=True):
        if not members[index].users:
            graph.erase_node(members[index])
    return layer


def restore_output_layout(
    y: Tensor, base: Tensor | None, size: list[int], dtype: torch.dtype, order: tuple[int, ...]
) -> Tensor:
    """Return `base + y` in the `size`, `dtype` and memory `order` of the tensor that it replaces."""
    y = (y if base is None else base.reshape(y.shape) + y).to(dtype).reshape(size)
    return y.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def _sums_beyond_float16(match: LayerMatch, y: Node, users: list[Node]) -> bool:
    """Return True if the operator returns float16, whereas the `users` of `y` may read values outside its range."""
    if match.dtype != torch.float16 or get_fake_value(y).dtype == torch.float16:
        return False
    if match.experts.score_first and match.top_k == 1:
        return False
    is_cast_back = all(has_category(user, Op.COPY) and get_fake_value(user).dtype == torch.float16 for user in users)
    return match.base is not None or not is_cast_back


def _emit_permute(node: Node, order: tuple[int, ...]) -> Node:
    return node if list(order) == sorted(order) else emit_call(node.graph, torch.permute, node, order)


def _emit_sizes(alias: Node) -> list[int | Node]:
    """Return the shape of `alias`, with dynamic sizes read from other nodes, since `alias` is about to be removed."""
    graph, shape = alias.graph, get_shape(alias)
    dynamic = [dim for dim, size in enumerate(shape) if torch_compat.get_free_symbols(size)]
    sizes: list[int | Node] = [-1 if dim in dynamic else int(size) for dim, size in enumerate(shape)]
    for dim in dynamic[:-1]:
        expected = str(shape[dim])
        source, source_dim = next(
            (node, source_dim)
            for node in graph.nodes
            if isinstance(get_fake_value(node), Tensor)
            for source_dim, size in enumerate(get_fake_value(node).shape)
            if str(size) == expected
        )
        sizes[dim] = emit_call(graph, torch.ops.aten.sym_size.int, source, source_dim)
    return sizes


def _get_storage(node: Node) -> Hashable:
    fake = get_fake_value(node)
    if isinstance(fake, list | tuple) and fake and get_op_name(node) in ("chunk", "split", "unbind"):
        fake = fake[0]
    return torch_compat.get_storage_key(fake) if isinstance(fake, Tensor) else node


def _is_alias(node: Node, tensor: Node) -> bool:
    """Return True if `node` is `tensor`, or a view of all of it in another shape."""
    view, base = fakes = get_fake_value(node), get_fake_value(tensor)
    if node is tensor or view is base:
        return True
    if _get_storage(node) != _get_storage(tensor) or not isinstance(view, Tensor):
        return False
    extents = {(torch_compat.get_hint(fake.numel()), torch_compat.get_hint(fake.storage_offset())) for fake in fakes}
    return len(extents) == 1 and view.is_contiguous() and base.is_contiguous()


def _is_overwritten(scope: ModuleScope, match: LayerMatch, version: TensorVersion) -> bool:
    members = scope.members
    return any(
        _get_storage(members[written]) == _get_storage(members[version.node_index])
        for index, targets in match.writes.items()
        if version.after_index < index <= match.y.after_index
        for written in targets
    )


def _find_dead_nodes(
    scope: ModuleScope, match: LayerMatch, aliases: list[Node], versions: list[TensorVersion]
) -> set[int]:
    """Return the indices of the members that are dead once later nodes read the fused operator's result."""
    members = scope.members
    last, graph = members[match.y.after_index], scope.nodes[0].graph
    # A mutation is live if its storage is read afterward, through any alias, or belongs to the caller.
    live_storages = {
        _get_storage(node)
        for node in graph.nodes
        if node.op in ("placeholder", "get_attr")
        or (node <= last and node not in aliases and any(user > last for user in node.users))
    }
    needed = {members[version.node_index] for version in versions}
    dead: set[Node] = set()
    for index in range(match.y.after_index, len(scope.inputs) - 1, -1):
        node = members[index]
        read_here = (members[version.node_index] for version in versions if version.after_index == index)
        live_storages.update(map(_get_storage, read_here))
        users = [user for user in node.users if user not in dead and (user <= last or node not in aliases)]
        writes = [_get_storage(members[written]) for written in match.writes[index]]
        has_result = writes or torch_compat.has_tensors(get_fake_value(node)) or node.users
        is_pure = index not in match.untraced and has_result
        if users or node in needed or not is_pure or live_storages.intersection(writes):
            live_storages |= {_get_storage(source) for source in node.all_input_nodes}
        else:
            dead.add(node)
    return {index for index, node in enumerate(members) if node in dead}
