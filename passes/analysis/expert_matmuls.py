"""Finds the experts' matmuls in an ATen trace: one or two up projections, an activation and a down projection."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch.fx import Node

from moe_compile.passes.analysis.op_table import (
    Op,
    get_data_ancestors,
    get_data_inputs,
    get_data_sources,
    get_selection_scores,
    has_category,
    is_hash,
    is_multiplication,
    is_pointwise,
)
from moe_compile.passes.errors import DeclineError
from moe_compile.passes.fx_utils import (
    find_ancestors,
    find_descendants,
    find_reachable_nodes,
    find_users_where,
    get_numel,
    get_op_name,
    get_shape,
    is_index,
)


@dataclass(frozen=True)
class WeightMatmul:
    """A matmul of data and weights."""

    node: Node
    weight_on_right: bool

    @property
    def weight(self) -> Node:
        return self.node.args[self.weight_on_right]  # type: ignore[return-value]

    @property
    def data(self) -> Node:
        return self.node.args[not self.weight_on_right]  # type: ignore[return-value]

    @property
    def is_stacked(self) -> bool:
        """Whether the weight comes from a stack of matrices, rather than from a single expert's module."""
        sources = get_data_ancestors([self.weight])
        expands = (node for node in sources if get_op_name(node) == "expand")
        broadcasts = [node for node in expands if get_shape(node) != get_shape(node.all_input_nodes[0])]
        unexpanded = sources - find_users_where(broadcasts, sources.__contains__)
        return any(sum(size > 1 for size in get_shape(node)) > 2 for node in unexpanded)

    @property
    def out_dim(self) -> int:
        """The dimension of the output features, in the weight and in the result."""
        return -1 if self.weight_on_right else -2

    @property
    def in_dim(self) -> int:
        """The dimension of the input features in the weight."""
        return -2 if self.weight_on_right else -1

    @property
    def in_features(self) -> int:
        return get_shape(self.weight)[self.in_dim]


@dataclass(frozen=True)
class ExpertMatmuls:
    """The matmuls of one MLP, which computes one expert or a stack of experts."""

    ups: tuple[WeightMatmul, ...]
    down: WeightMatmul
    activation_nodes: frozenset[Node]  # from the up projections' results to the down projection's input


class NodeRoles:
    """Classifies the nodes of an ATen trace by whether they depend on the inputs or only on weights."""

    def __init__(self, nodes: Sequence[Node], weights: Collection[Node]) -> None:
        inputs = [node for node in nodes if get_op_name(node) == "opaque" and not node.all_input_nodes]
        self.input_derived = find_descendants(node for node in inputs if node not in weights)
        self.weight_derived = find_descendants(weights) - self.input_derived

    def is_weight(self, node: Node) -> bool:
        """Return True if `node` results from weights by data movement alone, which may depend on the routing."""
        sources = get_data_sources(node)
        return bool(sources) and sources <= self.weight_derived

    def is_data(self, node: Node) -> bool:
        """Return True if `node` depends on the tokens, other than by a lookup of weights."""
        return node in self.input_derived and not self.is_weight(node)

    def adds_bias(self, node: Node) -> bool:
        return get_op_name(node) == "add" and any(map(self.is_weight, node.all_input_nodes))

    def match_matmul(self, node: Node) -> WeightMatmul | None:
        """Return `node` as a matmul of data and weights, or None if it is not one."""
        if not has_category(node, Op.MATMUL):
            return None
        left, right = (self.is_weight(operand) for operand in node.args[:2])  # type: ignore[arg-type]
        return WeightMatmul(node, right) if left != right else None


def match_expert_matmuls(down: WeightMatmul, roles: NodeRoles) -> ExpertMatmuls | None:
    """Return the MLP that ends in `down`, or None. Raise DeclineError if its activation is not pointwise."""

    def get_inputs(node: Node) -> list[Node]:
        if roles.match_matmul(node) or get_selection_scores(node):
            return []
        return node.all_input_nodes if is_pointwise(node) else get_data_inputs(node) or []

    upstream = find_reachable_nodes([down.data], get_inputs)
    ups = [matmul for node in down.node.graph.nodes if node in upstream and (matmul := roles.match_matmul(node))]
    ups = [up for up in ups if up.is_stacked == down.is_stacked and not _feeds_selection(up.node)]
    if not ups:
        return None
    activation = upstream & find_descendants(up.node for up in ups)
    up_shapes = {get_shape(up.weight) for up in ups}
    up_inputs = find_ancestors(operand for up in ups for operand in (up.data, up.weight))
    for source in sorted({source for node in activation for source in node.all_input_nodes} - activation - up_inputs):
        earlier = (roles.match_matmul(node) for node in find_ancestors([source], up_inputs) - up_inputs)
        if any(matmul and get_shape(matmul.weight) in up_shapes for matmul in earlier):
            unsupported = source.all_input_nodes[0] if get_op_name(source) == "getitem" else source
            reason = f"the expert applies `{get_op_name(unsupported)}` between its matmuls, which is not pointwise"
            raise DeclineError(reason, unsupported)
    return ExpertMatmuls(tuple(ups), down, frozenset(activation))


def _feeds_selection(root: Node) -> bool:
    downstream = find_reachable_nodes(
        [root], lambda node: node.users if node is root or is_pointwise(node) or get_data_inputs(node) else ()
    )
    return any(map(get_selection_scores, downstream))


def find_routing_roots(nodes: Sequence[Node]) -> list[Node]:
    """Return the nodes that may start a routing: selections and opaque ids, or hashes if there are neither."""
    roots = [node for node in nodes if get_selection_scores(node) or (get_op_name(node) == "opaque" and is_index(node))]
    return roots or list(filter(is_hash, nodes))


def find_routed_experts(nodes: Sequence[Node], roles: NodeRoles) -> list[ExpertMatmuls]:
    """Return the expert MLPs of the first layer in `nodes`, without routers and shared experts."""
    routed = find_users_where(find_routing_roots(nodes), lambda user: "opaque" not in user.meta or is_index(user))
    groups: dict[frozenset[Node], list[ExpertMatmuls]] = defaultdict(list)
    errors: dict[tuple[int, ...], DeclineError] = {}
    downstream: set[Node] = set()
    for node in nodes:
        down = roles.match_matmul(node)
        if down is None or node in downstream or not (node in routed or _is_combined_by_routing(node, routed, roles)):
            continue
        try:
            mlp = match_expert_matmuls(down, roles)
        except DeclineError as error:
            errors.setdefault(get_shape(down.weight), error)
            continue
        if mlp is not None:
            groups[frozenset(get_data_sources(down.weight) if down.is_stacked else ())].append(mlp)
            downstream |= find_descendants(node.users)

    def count_weights(mlps: list[ExpertMatmuls]) -> int:
        sources = {source for mlp in mlps for source in get_data_sources(mlp.down.weight)}
        return sum(get_numel(source) for source in sources)

    # Shared experts that the router also weights form a smaller stack than the routed experts.
    mlps = max(groups.values(), key=count_weights, default=[])
    for weight_shape in errors:
        if not mlps or weight_shape == get_shape(mlps[0].down.weight):
            raise errors[weight_shape]
    return [] if len(mlps) == 1 and _is_dense_mlp(mlps[0], routed, roles) else mlps


def _is_dense_mlp(mlp: ExpertMatmuls, routed: Collection[Node], roles: NodeRoles) -> bool:
    """Return True if `mlp` is not routed. A matrix contains several experts if routing applies between the matmuls."""
    is_concatenated = mlp.down.node in routed and not any(up.node in routed for up in mlp.ups)
    is_gathered = mlp.down.weight in roles.input_derived or mlp.down.weight in routed
    return not (is_concatenated or is_gathered or mlp.down.is_stacked)


def _is_combined_by_routing(down: Node, routed: Collection[Node], roles: NodeRoles) -> bool:
    """Return True if the routing weights or indexes the result of `down`, a matmul over all tokens."""

    def forwards_result(node: Node) -> bool:
        return node not in routed and (node is down or roles.adds_bias(node) or get_data_inputs(node) is not None)

    downstream = find_reachable_nodes([down], lambda node: node.users if forwards_result(node) else ())
    return any(node in routed and (is_multiplication(node) or get_data_inputs(node) is not None) for node in downstream)
