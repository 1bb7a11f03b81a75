"""Traces a module scope to functional ATen at fixed sizes, and maps the traced nodes back to the scope's nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from moe_compile import torch_compat
from moe_compile.passes.analysis.decompositions import DECOMPOSITIONS
from moe_compile.passes.analysis.op_table import Op, has_category
from moe_compile.passes.fx_utils import get_fake_value, get_op_name, writes_first_argument
from moe_compile.passes.graph.module_scopes import ModuleScope


def _allocate_opaque(
    inputs: list[Tensor], size: list[int], stride: list[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Represent a tensor that the analysis cannot inspect."""
    return torch.empty_strided(size, stride, dtype=dtype, device=device)


_create_opaque = torch.library.custom_op("moe_compile::opaque", _allocate_opaque, mutates_args=())
_create_opaque.register_fake(_allocate_opaque)


@dataclass(frozen=True)
class TensorVersion:
    """The value of member `node_index` just after member `after_index` has run. Both index `ModuleScope.members`."""

    node_index: int
    after_index: int


@dataclass
class AtenTrace:
    """A scope's trace. A node's meta has "owner", the scope's node that it came from, and "grad", its grad mode.

    The scope's inputs are `opaque` nodes without inputs. Any other `opaque` node has its reason in meta["opaque"].
    """

    module: GraphModule = field(init=False)
    versions: dict[Node, TensorVersion] = field(default_factory=dict)
    weights: set[Node] = field(default_factory=set)  # the inputs that may be expert weights
    writes: dict[int, list[int]] = field(default_factory=dict)  # by member, the members it mutates
    untraced: set[int] = field(default_factory=set)  # the members that were not traced

    @property
    def nodes(self) -> list[Node]:
        return [node for node in self.module.graph.nodes if node.op != "output"]


def trace_scope(scope: ModuleScope, sizes: Mapping[Any, int] | None = None) -> AtenTrace:
    """Trace `scope`, with the symbols in `sizes` set to those values instead of their hints."""
    trace = AtenTrace()
    indices = {node: index for index, node in enumerate(scope.members)}
    env: dict[Node, Any] = {}

    def create_opaque(node: Node, inputs: list[Tensor], reason: str | None) -> Any:
        def convert_fake(fake: Any) -> Any:
            if not isinstance(fake, Tensor):
                return torch_compat.get_hint(fake, sizes)
            size, stride = ([torch_compat.get_hint(n, sizes) for n in values] for values in (fake.shape, fake.stride()))
            tensor = torch_compat.to_functional_tensor(_create_opaque(inputs, size, stride, fake.dtype, fake.device))
            if reason:
                torch_compat.get_traced_node(tensor).meta["opaque"] = reason
            return tensor

        return torch_compat.tree_map(convert_fake, get_fake_value(node))

    def run_node(node: Node) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), env.__getitem__)
        tensors = [leaf for leaf in torch_compat.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        reason = _find_decline_reason(node, scope)
        if reason is None and (tensors or isinstance(get_fake_value(node), Tensor)):
            with contextlib.ExitStack() as stack:
                for device, dtype in scope.modes[node].autocast:
                    stack.enter_context(torch_compat.force_autocast(device, dtype))
                try:
                    if node.op == "call_method":
                        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
                    return node.target(*args, **kwargs)  # type: ignore[operator]
                except Exception:
                    reason = f"`{get_op_name(node)}`, which cannot be analyzed"
        if reason:
            trace.untraced.add(indices[node])
        # Omit the inputs of a fused layer, so that the next layer does not appear to depend on its routing.
        result = create_opaque(node, [] if get_op_name(node) in ("layer", "compute_range_scale") else tensors, reason)
        if reason and args and isinstance(args[0], Tensor) and writes_first_argument(node):
            return args[0].copy_(create_opaque(node.all_input_nodes[0], tensors, reason))
        return result

    def run_scope() -> None:
        for node in scope.inputs:
            env[node] = create_opaque(node, [], None)
            record_version(node, node)
            if node in scope.weights:
                trace.weights.add(get_traced(node))
        for node in scope.nodes:
            before = {source: get_traced(source) for source in node.all_input_nodes if isinstance(env[source], Tensor)}
            is_symbolic = torch_compat.is_symbolic(get_fake_value(node))
            env[node] = create_opaque(node, [], None) if is_symbolic else run_node(node)
            written = [source for source, traced in before.items() if get_traced(source) is not traced]
            trace.writes[indices[node]] = [indices[source] for source in written]
            for member in (*written, node):
                record_version(member, node)
            for traced in torch_compat.iterate_traced_nodes_reversed():
                if "owner" in traced.meta:
                    break
                traced.meta.update(owner=node, grad=scope.modes[node].grad)

    def record_version(member: Node, after: Node) -> None:
        if isinstance(env[member], Tensor):
            trace.versions.setdefault(get_traced(member), TensorVersion(indices[member], indices[after]))

    def get_traced(member: Node) -> Node:
        return torch_compat.get_traced_node(env[member])

    trace.module = torch_compat.trace_functional(run_scope, DECOMPOSITIONS)
    return trace


def _find_decline_reason(node: Node, scope: ModuleScope) -> str | None:
    """Return why `node` cannot be traced, or None."""
    if get_op_name(node) == "autograd_function_apply":
        return "a custom backward"
    if has_category(node, Op.DETACH):
        # `detach_` removes the tensor's history even inside a `no_grad` block.
        modes = scope.modes.values() if writes_first_argument(node) else [scope.modes[node]]
        if any(mode.grad for mode in modes):
            return "a detach"
    if has_category(node, Op.HOST_SYNC):
        return f"`{get_op_name(node)}`, which depends on the data"
    if not torch_compat.is_plain_call(node) or getattr(node.target, "namespace", None) == "moe_compile":
        return f"`{get_op_name(node)}`, which cannot be analyzed"
    return None
