"""Matches a module scope against the fused operator, and verifies the match at other dynamic sizes."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from moe_compile import torch_compat
from moe_compile.description import ExpertsSpec
from moe_compile.ops.routing import RoutingFormat
from moe_compile.passes.analysis.dataflow_check import get_compute_dtype
from moe_compile.passes.analysis.expert_matmuls import NodeRoles, find_routed_experts
from moe_compile.passes.analysis.weight_layout import get_memory_order
from moe_compile.passes.errors import DeclineError
from moe_compile.passes.fx_utils import find_ancestors, find_reachable_nodes, get_fake_value, get_op_name
from moe_compile.passes.graph.aten_trace import TensorVersion, trace_scope
from moe_compile.passes.graph.boundary_search import find_boundary
from moe_compile.passes.graph.module_scopes import ModuleScope
from moe_compile.passes.graph.size_thresholds import find_size_thresholds

log = logging.getLogger(__name__)

_SOFT_MAX_TOKENS, _MAX_TOKENS = 1 << 16, 1 << 18  # the soft and the hard limit for a verification


@dataclass(frozen=True)
class LayerMatch:
    """A layer, as indices into `ModuleScope.members`, so that it applies to every scope with the same signature."""

    experts: ExpertsSpec
    routing_format: RoutingFormat
    dtype: torch.dtype
    top_k: int
    x: TensorVersion
    topk_ids: tuple[TensorVersion, ...]
    topk_weights: TensorVersion | None
    valid_mask: TensorVersion | None
    base: TensorVersion | None
    y: TensorVersion
    params: tuple[tuple[TensorVersion, tuple[int, ...]], ...]  # each with the permutation that makes it contiguous
    capacity: int | None = dataclasses.field(compare=False)  # the capacity that the user's code applies
    matmuls: frozenset[int] = dataclasses.field(compare=False)
    region: frozenset[int] = dataclasses.field(compare=False)  # all members inside the boundary
    index_nodes: frozenset[int] = dataclasses.field(compare=False)  # those with no feature size in their arguments
    writes: Mapping[int, list[int]] = dataclasses.field(compare=False)
    untraced: frozenset[int] = dataclasses.field(compare=False)


def match_layer(scope: ModuleScope) -> LayerMatch | None:
    """Return the first layer of `scope`, or None if it has no routed experts. A DeclineError has a node of `scope`."""
    match = _match_at_sizes(scope, {})
    if match is None:
        return None
    last = scope.members[match.y.after_index]
    fakes = _get_fake_values(scope, match.x, match.y, *(version for version, _ in match.params))
    for fake in fakes:
        if not torch_compat.has_plain_memory(fake):
            subject = f"the layer's tensors are a {type(fake).__name__}"
            raise DeclineError(f"{subject} or inside a torch.func transform, not plain tensors", last)
    routing = _get_fake_values(scope, *match.topk_ids, match.topk_weights, match.valid_mask)
    if len({fake.device for fake in fakes + routing}) > 1:
        raise DeclineError("the layer's tokens, routing and expert weights are not all on one device", last)
    guard_constants(scope, match)
    for sizes in _propose_sizes(scope, match):
        other = _match_at_sizes(scope, sizes)
        if other is None or not _is_same_layer(match, other):
            raise DeclineError("the layer behaves differently on longer inputs", last)
        match = match if other == match else dataclasses.replace(other, capacity=match.capacity)
    return match


def _get_fake_values(scope: ModuleScope, *versions: TensorVersion | None) -> list[Any]:
    return [get_fake_value(scope.members[version.node_index]) for version in versions if version]


def _is_same_layer(short: LayerMatch, long: LayerMatch) -> bool:
    """Return True if both matches describe one layer.

    With `tokens[:512]`, only a trace at T > 512 drops tokens, so `topk_ids` and `topk_weights` may differ;
    `experts`, `x` and `y` must not.
    """
    has_same_boundary = (short.experts, short.x, short.y) == (long.experts, long.x, long.y)
    return short == long or (long.capacity is not None and has_same_boundary)


def guard_constants(scope: ModuleScope, match: LayerMatch) -> None:
    """Add guards for the symbolic values that the description stores as constants."""
    x, *params = _get_fake_values(scope, match.x, *(version for version, _ in match.params))
    for param in params:
        for size in param.shape:
            int(size)
    for ids in _get_fake_values(scope, *match.topk_ids) if match.routing_format.layout != "tokens" else ():
        if ids.dim() > 1 and torch_compat.get_hint(ids.shape[-1]) == match.top_k:
            int(ids.shape[-1])
    _unify_token_sizes(scope, match)
    token_symbols = {symbol for size in x.shape[:-1] for symbol in torch_compat.get_free_symbols(size)}
    for node in _add_symbolic_inputs(scope, match.region):
        scalar = get_fake_value(node)
        is_token_count = set(torch_compat.get_free_symbols(scalar)) <= token_symbols
        if is_token_count or get_op_name(node) not in ("placeholder", "item"):
            continue
        is_float = isinstance(scalar, torch.SymFloat)
        if not is_float and node not in _add_symbolic_inputs(scope, match.index_nodes):
            continue
        try:
            float(scalar) if is_float else int(scalar)
        except RuntimeError:
            if is_float or match.capacity is None:  # the user's code still applies its capacity at any value
                raise DeclineError("the layer uses a number that it reads from a tensor", node) from None


def _unify_token_sizes(scope: ModuleScope, match: LayerMatch) -> None:
    """Guard that the routing among the scope's inputs has x's leading sizes, for which Dynamo has other symbols."""
    members = scope.members

    def find_input_shapes(*versions: TensorVersion | None) -> list[Any]:
        ancestors = find_ancestors(members[version.node_index] for version in versions if version)
        fakes = (get_fake_value(node) for node in scope.inputs if node in ancestors and node not in scope.weights)
        return [fake.shape[:-1] or fake.shape for fake in fakes if isinstance(fake, torch.Tensor)]

    routing_shapes = find_input_shapes(*match.topk_ids, match.topk_weights, match.valid_mask)
    for token_shape, routing_shape in itertools.product(find_input_shapes(match.x)[:1], routing_shapes):
        for token_size, size in zip(token_shape, routing_shape, strict=False):
            is_dynamic = torch_compat.is_symbolic(token_size) and torch_compat.is_symbolic(size)
            if is_dynamic and torch_compat.get_hint(token_size) == torch_compat.get_hint(size):
                bool(token_size == size)


def _add_symbolic_inputs(scope: ModuleScope, indices: Iterable[int]) -> set[Node]:
    """Return the members at `indices`, and the symbolic scalars that they transitively depend on."""
    members = scope.members
    return find_reachable_nodes(
        (members[index] for index in indices),
        lambda node: (source for source in node.all_input_nodes if torch_compat.is_symbolic(get_fake_value(source))),
    )


def _match_at_sizes(scope: ModuleScope, sizes: Mapping[Any, int]) -> LayerMatch | None:
    with torch_compat.outside_tracing():
        try:
            trace = trace_scope(scope, sizes)
            roles = NodeRoles(trace.nodes, trace.weights)
            mlps = find_routed_experts(trace.nodes, roles)
            if not mlps:
                return None
            boundary, result = find_boundary(trace, mlps, roles)
            for source in result.extracted.sources:
                if source not in trace.versions:
                    raise DeclineError("the experts' weights are intermediate results of another operator", source)
        except DeclineError as error:
            raise DeclineError(error.reason, error.node and error.node.meta.get("owner")) from None
        except Exception as error:
            log.debug("the analysis failed", exc_info=True)
            raise DeclineError(f"the layer could not be analyzed ({type(error).__name__}: {error})") from error

    indices = {node: index for index, node in enumerate(scope.members)}

    def get_owner_indices(nodes: Any) -> frozenset[int]:
        return frozenset(indices[node.meta["owner"]] for node in nodes if "owner" in node.meta)

    versions, sources = trace.versions, result.extracted.sources
    return LayerMatch(
        result.extracted.experts,
        result.routing_format,
        get_compute_dtype(mlps),
        result.top_k,
        versions[boundary.x],
        tuple(versions[node] for node in boundary.topk_ids),
        versions[boundary.topk_weights] if boundary.topk_weights else None,
        versions[boundary.valid_mask] if boundary.valid_mask else None,
        versions[boundary.base] if boundary.base else None,
        versions[boundary.y],
        tuple((versions[source], tuple(get_memory_order(get_fake_value(source)))) for source in sources),
        result.capacity,
        get_owner_indices(matmul.node for mlp in mlps for matmul in (*mlp.ups, mlp.down)),
        get_owner_indices(result.nodes),
        get_owner_indices(result.nodes) - get_owner_indices(result.resized_nodes),
        trace.writes,
        frozenset(trace.untraced),
    )


def _propose_sizes(scope: ModuleScope, match: LayerMatch) -> Iterator[dict[Any, int]]:
    """Yield for each dynamic size a value above every threshold at which the index computation could change."""
    members = scope.members
    x = get_fake_value(members[match.x.node_index])
    token_count = torch_compat.get_hint(x.numel() // x.shape[-1])
    symbols = {symbol: None for size in x.shape[:-1] for symbol in torch_compat.get_free_symbols(size)}
    thresholds = list(find_size_thresholds(_add_symbolic_inputs(scope, match.index_nodes), symbols, token_count))
    for symbol in symbols:
        hint, max_size = torch_compat.get_hint_and_max(x, symbol)
        min_size = 2 * math.ceil(min(max([1, *(threshold.size for threshold in thresholds)]), 1 << 31))
        if token_count // hint * min_size > _SOFT_MAX_TOKENS:
            # Exceeding every threshold in this dimension alone is too slow. The total token count still exceeds them.
            constants = {2, 3, match.top_k, *range(match.experts.num_experts - 1, match.experts.num_experts + 2)}
            unexplained = [item.size for item in thresholds if item.is_per_dimension or item.size not in constants]
            min_size = max(min_size * hint // token_count, 2 * math.ceil(min(max([0, *unexplained]), 1 << 31)))
        new_size = min(hint * (min_size // hint + 2), max_size)
        if token_count // hint * new_size > max(_MAX_TOKENS, 3 * token_count):
            last = members[match.y.after_index]
            raise DeclineError("the layer has a size threshold that is too large to verify", last)
        if new_size != hint:
            yield {symbol: new_size}
