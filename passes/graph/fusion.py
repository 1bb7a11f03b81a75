"""The entry point of the graph passes: replaces each MoE layer of a graph with the fused operator."""

from __future__ import annotations

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from moe_compile import torch_compat
from moe_compile.description import ExpertsSpec, decode_spec
from moe_compile.ops import fused_experts
from moe_compile.passes.analysis.op_table import Op, get_selection_dim, get_selection_scores, has_category
from moe_compile.passes.errors import DeclineError
from moe_compile.passes.fx_utils import (
    find_ancestors,
    get_argument,
    get_fake_value,
    get_op_name,
    get_shape,
    get_source_location,
)
from moe_compile.passes.graph.candidates import find_candidate, find_router_nodes, may_be_routed
from moe_compile.passes.graph.matcher import LayerMatch, guard_constants, match_layer
from moe_compile.passes.graph.module_scopes import (
    ExecutionMode,
    ModuleScope,
    find_static_nodes,
    get_call_spans,
    infer_modes,
    iter_module_calls,
)
from moe_compile.passes.graph.replacement import replace_subgraph
from moe_compile.passes.graph.shard_placeholders import merge_shard_placeholders
from moe_compile.passes.graph.subgraphs import copy_graph_module, get_subgraphs, inline_compile_regions


@dataclass
class FusedCallSite:
    """One call of the fused operator in a graph."""

    node: Node
    callers: tuple[Node, ...]  # the enclosing higher-order calls, outermost first
    identifying_params: list[Node]  # parameters of the outermost graph: the experts' first, then the router's

    @property
    def experts(self) -> ExpertsSpec:
        return decode_spec(self.node.args[4])  # type: ignore[arg-type]

    @property
    def top_k(self) -> int:
        return torch_compat.get_hint(get_fake_value(self.node.all_input_nodes[1]).shape[1])

    def find_selection(self) -> Node | None:
        """Return the router's top-k if it selected the ids as the largest of one score per expert, or else None."""
        node = self.node.all_input_nodes[1]
        while _forwards_ids(node) and node.all_input_nodes:
            node = node.all_input_nodes[0]
        scores = get_selection_scores(node)
        order_argument = (3, "largest", True) if get_op_name(node) == "topk" else (2, "descending", False)
        is_descending = get_op_name(node) in ("argmax", "max") or get_argument(node, *order_argument)
        if scores is None or not is_descending or get_selection_dim(node) != get_fake_value(scores).dim() - 1:
            return None
        return node if torch_compat.get_hint(get_fake_value(scores).shape[-1]) == self.experts.num_experts else None

    def find_batch(self) -> Node:
        """Return the nearest ancestor of x that has the tokens as [sequences, ..., H], or else x."""
        x = self.node.all_input_nodes[0]
        token_count = get_fake_value(x).shape[0]
        return _find_nearest([x], lambda node: has_rows(node, token_count) and get_fake_value(node).dim() > 2, 64) or x

    def find_outer_batch(self) -> Node | None:
        """Return a node of the outermost graph with one row per token, preferably in the shape of `find_batch`."""
        batch = self.find_batch()
        if not self.callers:
            return batch
        token_count = get_fake_value(self.node).shape[0]
        operands = [node for node in self.callers[0].all_input_nodes if has_rows(node, token_count)]
        token_shape = str(get_fake_value(batch).shape[:-1])
        return min(operands, key=lambda node: str(get_fake_value(node).shape[:-1]) != token_shape, default=None)


@dataclass(frozen=True)
class DeclinedScope:
    """A layer that is not fused."""

    reason: str
    source: str
    layer_class: str
    identifying_params: list[Node]


@dataclass
class FusionResult:
    sites: list[FusedCallSite] = field(default_factory=list)  # in the order in which they run
    declined: list[DeclinedScope] = field(default_factory=list)


def has_rows(node: Node, token_count: int) -> bool:
    """Return True if `node` is a tensor with `token_count` rows."""
    fake = get_fake_value(node)
    is_matrix = isinstance(fake, Tensor) and fake.dim() > 1
    return is_matrix and torch_compat.is_always_equal(fake.numel(), token_count * fake.shape[-1])


def fuse_layers(module: GraphModule, lifted: Collection[Node] = ()) -> FusionResult:
    """Fuse the layers of a Dynamo or torch.export graph in place. `lifted` are the latter's parameter inputs."""
    parameters = {
        node: node
        for node in module.graph.nodes
        if node in lifted or torch_compat.is_parameter(node, get_fake_value(node))
    }
    fuser = _LayerFuser()
    fuser.fuse_graph(module, parameters, ExecutionMode.get_current(), ())
    fuser.layers.sites.sort(key=lambda site: (*site.callers, site.node))
    return fuser.layers


def _forwards_ids(node: Node) -> bool:
    """Return True if `node` passes on the ids in its first input, some of which it may remove."""
    may_remove_ids = get_op_name(node) in ("create_assignments", "masked_fill")
    return may_remove_ids or has_category(node, Op.RESHAPE | Op.SLICE | Op.COPY | Op.DETACH)


def _find_nearest(roots: list[Node], predicate: Callable[[Node], bool], max_nodes: int) -> Node | None:
    """Return the nearest ancestor that satisfies `predicate`, by breadth-first search over `max_nodes` nodes."""
    pending, seen = deque(roots), set(roots)
    while pending and len(seen) <= max_nodes + len(pending):
        node = pending.popleft()
        if predicate(node):
            return node
        pending += [source for source in node.all_input_nodes if source not in seen]
        seen.update(node.all_input_nodes)
    return None


class _LayerFuser:
    def __init__(self) -> None:
        self.layers = FusionResult()
        self._matches: dict[Hashable, LayerMatch | tuple[str, int | None] | None] = {}

    def fuse_graph(
        self, module: GraphModule, parameters: dict[Node, Node], mode: ExecutionMode, callers: tuple[Node, ...]
    ) -> set[Node]:
        """Fuse the layers of `module` and its subgraphs, and return the outermost parameters that layers claimed.

        `parameters` maps the parameters of `module` to those of the outermost graph.
        """
        graph = module.graph
        inline_compile_regions(module, parameters)
        merge_shard_placeholders(graph)
        node_modes, static = infer_modes(graph, mode), find_static_nodes(graph.nodes, parameters)
        nested_claims: set[Node] = set()
        for node in list(graph.nodes):
            if subgraph := torch_compat.get_body(node):
                body, operands = subgraph
                body_params = {inner: parameters[outer] for inner, outer in operands.items() if outer in parameters}
                body_mode = _get_body_mode(node, node_modes[node])
                nested_claims |= self.fuse_graph(body, body_params, body_mode, (*callers, node))
            elif torch_compat.is_control_flow(node):
                self._decline_control_flow(module, node, parameters, node_modes[node])

        claimed = {node for node in parameters if parameters[node] in nested_claims}
        for node in graph.find_nodes(op="call_function", target=fused_experts.layer):
            claimed |= _get_claimed_nodes(node)
        if any(get_selection_scores(node) or _may_be_stack(node, static) for node in graph.nodes):
            calls, nodes = list(iter_module_calls(graph)), get_call_spans(graph)
            for needs_router, (key, module_class) in itertools.product((True, False), calls):
                while key in nodes:
                    scope = ModuleScope.from_nodes(nodes[key], static, node_modes, module_class)
                    if not self._fuse_scope(scope, needs_router, claimed, parameters):
                        break
                    nodes = get_call_spans(graph)

        for node in graph.find_nodes(op="call_function", target=fused_experts.layer):
            name_params = _find_name_params([node.args[3][0], node.args[3][-1]], node.args[1], parameters)
            self.layers.sites.append(FusedCallSite(node, callers, name_params))
        module.recompile()
        return nested_claims | {parameters[node] for node in claimed if node in parameters}

    def _decline_control_flow(
        self, module: GraphModule, call: Node, parameters: dict[Node, Node], mode: ExecutionMode
    ) -> None:
        """Decline the layers in the subgraphs of `call`, since the runtime could not report whether they ran."""
        reason = f"it runs inside the control flow operator `{get_op_name(call)}`"
        # A subgraph's placeholder has the same fake tensor as its operand.
        operands = {id(get_fake_value(node)): parameters[node] for node in call.all_input_nodes if node in parameters}
        for body in map(copy_graph_module, get_subgraphs(module, call)):
            fake_ids = {node: id(get_fake_value(node)) for node in body.graph.find_nodes(op="placeholder")}
            body_params = {node: operands[fake_id] for node, fake_id in fake_ids.items() if fake_id in operands}
            fuser = _LayerFuser()
            fuser.fuse_graph(body, body_params, mode, ())
            self.layers.declined += fuser.layers.declined
            self.layers.declined += [
                DeclinedScope(reason, get_source_location(site.node), "", site.identifying_params)
                for site in fuser.layers.sites
            ]

    def _fuse_scope(
        self, scope: ModuleScope, needs_router: bool, claimed: set[Node], parameters: dict[Node, Node]
    ) -> bool:
        """Fuse or decline the first layer of `scope` whose weights are not `claimed`. Return True if it was fused."""
        excluded = claimed - _find_reused_weights(scope, claimed)
        candidate = find_candidate(scope, excluded) if needs_router else []
        if not (candidate if needs_router else may_be_routed(scope, excluded)):
            return False
        try:
            if scope.quantized.intersection(candidate):
                raise DeclineError("its experts are quantized", candidate[0])
            match = self._match_scope(scope)
            if match is None and not candidate:
                return False
            if match is None:
                reason = "its experts are not two matmuls with a pointwise function between them"
                raise DeclineError(reason, candidate[0])
            mode = scope.modes[scope.members[match.y.after_index]]
            layer = replace_subgraph(scope, match)
        except DeclineError as error:
            weights = candidate[1:] or sorted(scope.weights)
            name_params = _find_name_params([weights[0], weights[-1]], candidate[0] if candidate else None, parameters)
            location = get_source_location(error.node or scope.nodes[0])
            self.layers.declined.append(DeclinedScope(error.reason, location, scope.module_class, name_params))
            claimed |= scope.weights | scope.quantized | set(scope.nodes)
            return False
        claimed |= _get_claimed_nodes(layer)
        for node in layer.graph.nodes:
            scope.modes.setdefault(node, mode)
        return True

    def _match_scope(self, scope: ModuleScope) -> LayerMatch | None:
        """Return the match for `scope`, cached by the scope's signature."""
        key = scope.get_signature()
        if key not in self._matches:
            try:
                self._matches[key] = match_layer(scope)
            except DeclineError as error:
                self._matches[key] = error.reason, scope.members.index(error.node) if error.node else None
        cached = self._matches[key]
        if isinstance(cached, tuple):
            raise DeclineError(cached[0], None if cached[1] is None else scope.members[cached[1]])
        if cached is not None:
            guard_constants(scope, cached)
        return cached


def _get_claimed_nodes(layer: Any) -> set[Node]:
    """Return the weights and selections of `layer`, which must not make a scope a candidate for another layer."""
    return find_ancestors(layer.args[3]) | set(filter(get_selection_scores, find_router_nodes(layer.args[1])))


def _find_reused_weights(scope: ModuleScope, claimed: set[Node]) -> set[Node]:
    """Return the weights that unclaimed nodes of `scope` still use, as a second call of a layer does."""
    calls = (node for node in scope.nodes if node not in claimed and node.target is not fused_experts.layer)
    live_calls = (node for node in calls if node.users and not torch_compat.get_body(node))
    readers = (node for node in live_calls if not scope.weights.isdisjoint(node.all_input_nodes))
    tensor_readers = (node for node in readers if torch_compat.has_tensors(get_fake_value(node)))
    return scope.weights & {source for node in tensor_readers for source in node.all_input_nodes}


def _may_be_stack(node: Node, static: Collection[Node]) -> bool:
    fake = get_fake_value(node)
    return isinstance(fake, Tensor) and fake.dim() > 2 and (node in static or node.op == "placeholder")


def _get_body_mode(call: Node, mode: ExecutionMode) -> ExecutionMode:
    if get_op_name(call) == "wrap_with_set_grad_enabled":
        return dataclasses.replace(mode, grad=bool(call.args[0]))
    return mode.with_autocast(*call.args[:3]) if get_op_name(call) == "wrap_with_autocast" else mode  # type: ignore[arg-type]


def _find_name_params(weights: list[Node], routing: Node | None, parameters: dict[Node, Node]) -> list[Node]:
    """Return parameters that determine the layer's name, which is that of the smallest module with all of them."""
    nearest = [_find_nearest([node], parameters.__contains__, 32) for node in weights]
    router = routing and _find_nearest([routing], lambda node: node in parameters and len(get_shape(node)) == 2, 64)
    return [parameters[node] for node in (*nearest, router) if node is not None]
