"""Cheap heuristics for the scopes that may contain an MoE layer. Only those are analyzed, and fused or declined."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from torch.fx import Node

from moe_compile.passes.analysis.op_table import (
    Op,
    get_op_names,
    get_selection_dim,
    get_selection_scores,
    has_category,
    is_hash,
)
from moe_compile.passes.fx_utils import (
    find_ancestors_through,
    find_descendants,
    find_reachable_nodes,
    find_users_where,
    get_example_shape,
    get_fake_value,
    get_op_name,
    is_float,
    is_index,
    writes_first_argument,
)
from moe_compile.passes.graph.module_scopes import ModuleScope, find_static_nodes

# The pattern is broad because quantization libraries define custom operators and autograd functions.
_MATMUL_PATTERN = re.compile(r"linear|matmul|gem[mv]|einsum|(^|_|add|b)m[mv]($|_)|^autograd_function_apply$")
_JOINS = get_op_names(Op.JOIN) | {"output"}


def find_candidate(scope: ModuleScope, claimed: Collection[Node]) -> list[Node]:
    """Return a selection among E options, followed by the weights of E experts that it routes to, or []."""
    nodes = set(scope.nodes)
    unfused = {node for node in nodes if get_op_name(node) != "layer"}
    parameters = scope.weights | scope.quantized
    weights = [node for node in scope.inputs if node in parameters and get_fake_value(node).dim() > 1]
    static = find_static_nodes(scope.members, parameters, scope.inputs)
    for selection in scope.nodes:
        scores = get_selection_scores(selection)
        score_shape = get_example_shape(scores) if scores else ()
        if scores is None or selection in claimed or not score_shape or 0 in score_shape:
            continue
        upstream = find_ancestors_through([selection], unfused.__contains__)
        unclaimed = [node for node in weights if node not in upstream and node not in claimed]
        num_experts = score_shape[get_selection_dim(selection)]
        sizes = {size for node in weights if node in upstream for size in get_example_shape(node)} & set(score_shape)
        has_router = num_experts in sizes - {1}
        # Sparse attention also selects, but its scores are products of two activations.
        score_nodes = find_ancestors_through([scores], lambda node: node in nodes and not _is_matmul(node))
        matmuls = [node for node in score_nodes & nodes if _is_matmul(node)]
        if upstream.isdisjoint(static) or all(static.intersection(node.all_input_nodes) for node in matmuls):
            sizes.add(num_experts)
        sizes.discard(1)
        stacks = [node for node in unclaimed if _get_stack_size(node) is not None]
        matches = [node for node in stacks if sizes & {_get_stack_size(node), *get_example_shape(node)}]
        matches = matches or _find_parallel_weights(scope, unclaimed, sizes)
        matches = matches or _find_lookup_tables(scope, unclaimed, selection, static)
        if has_router and not matches:
            matches = _find_concatenated_weights(scope, unclaimed, selection, num_experts)
        if matches and _routes_weights(scope, selection, matches):
            return [selection, *matches]
    return []


def _routes_weights(scope: ModuleScope, selection: Node, weights: list[Node]) -> bool:
    """Return True if some node depends on both `selection` and `weights`, unlike a classifier's prediction."""
    writers = [node for node in scope.nodes if writes_first_argument(node) and node.all_input_nodes]

    def get_dependents(node: Node) -> list[Node]:
        """Return the users of `node`. A mutation also reaches its target, and the base of that if it is a view."""
        written = node in writers or (has_category(node, Op.VIEW) and any(user in writers for user in node.users))
        return [*node.users, *node.all_input_nodes[:written]]

    routed = find_reachable_nodes([selection], get_dependents).intersection(scope.nodes)
    return not routed.isdisjoint(find_reachable_nodes(weights, get_dependents))


def _find_parallel_weights(scope: ModuleScope, weights: list[Node], expert_counts: set[int]) -> list[Node]:
    """Return the `weights` that are used in parallel with at least E - 1 others of the same shape."""
    depth: dict[Node, int] = defaultdict(int)  # the number of matmuls on the longest path to a node
    for node in scope.nodes:
        depth[node] = max(map(depth.__getitem__, node.all_input_nodes), default=0) + _is_matmul(node)
    groups = defaultdict(list)
    for weight in weights:
        consumers = find_reachable_nodes(
            [weight], lambda node: () if _is_matmul(node) else (user for user in node.users if user in depth)
        )
        for node in filter(_is_matmul, consumers):
            groups[str(get_fake_value(weight).shape), depth[node]].append(weight)
    parallel = {key: group for key, group in groups.items() if any(len(group) >= E for E in expert_counts)}
    # Gate and up, or query, key and value, are also parallel, but a single matrix follows them.
    levels = {level for _, level in parallel}
    has_two_stages = any(level + 1 in levels for level in levels) or (len(parallel) > 1 and len(levels) == 1)
    return [weight for group in parallel.values() for weight in group] if has_two_stages else []


def may_be_routed(scope: ModuleScope, claimed: Collection[Node]) -> bool:
    """Return True if a scope without a router has indices, and either looks up stacked weights or has no others."""
    stacks = [node for node in scope.weights if node not in claimed and _get_stack_size(node) is not None]
    if len(stacks) < 2:
        return False
    indexed = find_descendants([*filter(is_index, scope.inputs), *filter(is_hash, scope.nodes)])
    views = {node for stack in stacks for node in _find_views(stack)}
    if any(user in indexed and has_category(user, Op.LOOKUP | Op.GROUPED) for node in views for user in node.users):
        return True
    expert_counts = set(map(_get_stack_size, stacks))
    shapes = map(get_example_shape, scope.weights - set(stacks))
    only_experts = all(len(size) != 2 or size[0] in expert_counts for size in shapes)
    return only_experts and any(node in indexed for node in scope.nodes)


def _find_concatenated_weights(
    scope: ModuleScope, weights: list[Node], selection: Node, num_experts: int
) -> list[Node]:
    """Return the `weights` whose output features `selection` scales or indexes in `num_experts` equal chunks."""
    nodes = set(scope.nodes)

    def follow_to_matmul(root: Node) -> set[Node]:
        return find_users_where([root], lambda user: user in nodes and not _mixes_features(user))

    routed, after_selection, matches = follow_to_matmul(selection), find_descendants([selection]), []
    for weight in weights:
        matmuls = {user for node in _find_views(weight) for user in node.users if _is_matmul(user)}
        for matmul in matmuls - after_selection:
            features, (*_, out_features) = follow_to_matmul(matmul), (1, *get_example_shape(matmul))
            if out_features <= num_experts or out_features % num_experts:
                continue
            chunk_shapes = {(num_experts, out_features // num_experts), (num_experts, out_features // num_experts // 2)}
            routed_users = {user for node in features - routed for user in node.users if user in after_selection}
            scalings = (node for node in routed_users if get_op_name(node).strip("_") not in _JOINS)
            operands = {source for node in scalings for source in node.all_input_nodes}
            if any(get_example_shape(node)[-2:] in chunk_shapes for node in operands & features) or any(
                get_example_shape(node)[-1:] == (out_features,) for node in (operands & routed) - features
            ):
                matches.append(weight)
    return matches


def _find_lookup_tables(
    scope: ModuleScope, weights: list[Node], selection: Node, static: Collection[Node]
) -> list[Node]:
    """Return the `weights` whose rows, looked up by `selection`, multiply data, if there are at least two."""
    after_selection, tables = find_descendants([selection]).intersection(scope.nodes), []
    for weight in weights:
        rows = [user for user in weight.users if has_category(user, Op.LOOKUP | Op.GROUPED) and user in after_selection]
        matmuls = {user for row in rows for node in _find_views(row) for user in node.users if _is_matmul(user)}
        if any(not any(source in static for source in node.all_input_nodes) for node in matmuls):
            tables.append(weight)
    return tables if len(tables) > 1 else []


def _is_matmul(node: Node) -> bool:
    return bool(_MATMUL_PATTERN.search(get_op_name(node)))


def _mixes_features(node: Node) -> bool:
    return _is_matmul(node) or "attention" in get_op_name(node) or get_op_name(node).startswith("conv")


def _find_views(root: Node) -> set[Node]:
    """Return `root` and all tensors that are computed from it alone."""
    return find_users_where([root], lambda user: sum(map(bool, map(get_example_shape, user.all_input_nodes))) == 1)


def find_router_nodes(ids: Node) -> set[Node]:
    """Return the nodes from the router's matmul to `ids`."""

    def get_inputs(node: Node) -> Any:
        if _is_matmul(node):
            return ()
        return node.args[0] if get_op_name(node) == "create_assignments" else node.all_input_nodes

    return find_reachable_nodes([ids], get_inputs)


def _get_stack_size(weight: Node) -> int | None:
    """Return the leading size of a stack of matrices, which may be a view of the flat `weight`, or None."""
    views = [user for user in weight.users if get_op_name(user) in ("view", "reshape", "unflatten") and is_float(user)]
    for node in (weight, *views):
        sizes = get_example_shape(node)
        if len(sizes) > 2 and 1 not in sizes and not _is_conv_weight(node):
            return sizes[0]
    return None


def _is_conv_weight(weight: Node) -> bool:
    """Return True if a convolution uses `weight`, possibly after a cast or normalization."""
    shape = str(get_fake_value(weight).shape)
    copies = find_users_where([weight], lambda user: is_float(user) and str(get_fake_value(user).shape) == shape)
    op_names = {get_op_name(user) for node in copies for user in node.users}
    return any(op_name.startswith("conv") for op_name in op_names - {"convert_element_type"})
