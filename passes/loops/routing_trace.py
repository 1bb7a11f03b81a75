"""Proves, on the graph that Dynamo traces, the properties of its inputs that a lifted loop requires.

The code that computes the ids is not replaced, so Dynamo traces it again whenever it may take another path.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Collection, Hashable

import torch
from torch import Tensor, nn
from torch.fx import Node

from moe_compile import torch_compat
from moe_compile.ops.loop_runtime import LoopRoutingFormat
from moe_compile.passes.analysis.op_table import Op, get_op_names, has_category
from moe_compile.passes.fx_utils import find_reachable_nodes, get_argument, get_fake_value, get_op_name, get_shape
from moe_compile.passes.loops.isolation import is_user_module

# These keep the row-major order of their input's elements.
_RESHAPES = get_op_names(Op.RESHAPE | Op.COPY) | {"reshape_as", "unflatten", "detach", "bool"}


class Precondition(enum.Flag):
    DISTINCT = enum.auto()  # no token has an expert twice
    IN_RANGE = enum.auto()  # each id is in [0, E)
    BINARY = enum.auto()  # the mask comes from `one_hot`


def _create_node_check(predicate: Callable[..., bool]) -> Callable[..., bool]:
    """Return `check(module, *tensors)`, which applies `predicate` to the tensors' nodes.

    Without a Dynamo graph, the check passes in non-strict export, and fails in a frame that Dynamo has skipped.
    """

    @torch_compat.evaluate_at_trace_time
    def check_nodes(module: nn.Module) -> bool:
        nodes = torch_compat.take_traced_nodes()
        return torch.compiler.is_compiling() if nodes is None else predicate(*nodes)

    def check_tensors(module: nn.Module, *tensors: Tensor) -> bool:
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            return False
        torch_compat.record_traced_nodes(*tensors)
        return check_nodes(module)

    return check_tensors


def create_ids_check(
    preconditions: Precondition, routing_format: LoopRoutingFormat, num_experts: int, top_k: int
) -> Callable[..., bool]:
    """Return `check(module, ids)`, which is True if the graph proves `preconditions`."""
    return _create_node_check(
        lambda ids: preconditions in _prove_preconditions(ids, routing_format, num_experts, top_k)
    )


def create_disjointness_check(pairs: Collection[tuple[int, int]]) -> Callable[..., bool]:
    """Return `check(module, *tensors)`, which is True if none of the index `pairs` shares a storage."""
    return _create_node_check(
        lambda *nodes: all(_get_storage_key(nodes[first]) != _get_storage_key(nodes[second]) for first, second in pairs)
    )


@torch_compat.evaluate_at_trace_time
def _are_library_types(module: nn.Module, *tensor_types: type) -> bool:
    classes = (*tensor_types, *torch_compat.get_function_mode_types())
    return not any(is_user_module(base.__module__) for cls in classes for base in cls.__mro__)


def is_unintercepted(module: nn.Module, *tensors: Tensor) -> bool:
    """Return False if a torch function mode or the subclass of one of `tensors` is user code, which no trace ran."""
    return _are_library_types(module, *[type(tensor) for tensor in tensors])


def _get_storage_key(node: Node) -> Hashable:
    # An inactive dropout returns its input, but its fake kernel returns a copy.
    while get_op_name(node) == "dropout" and (
        get_argument(node, 1, "p") == 0 or get_argument(node, 2, "training") is False
    ):
        node = node.all_input_nodes[0]
    return torch_compat.get_storage_key(get_fake_value(node))


def _is_copy_of_graph_input(node: Node) -> bool:
    return any(source.op == "placeholder" and not _is_written(source) for source in node.all_input_nodes)


# `check(module, copy)`: whether the copied tensor has crossed a graph break, and the current graph has not written it.
has_crossed_graph_break = _create_node_check(_is_copy_of_graph_input)


def _prove_preconditions(ids: Node, routing_format: LoopRoutingFormat, num_experts: int, top_k: int) -> Precondition:
    if routing_format.layout == "tokens":
        dim = -1 if routing_format.expert_dim == -2 else -2
        return _prove_selection(ids, get_shape(ids)[dim], 1 if dim == -1 else num_experts, math.inf)
    if not routing_format.one_hot:
        return _prove_selection(ids, top_k, 1, num_experts)
    proved = Precondition.DISTINCT if top_k == 1 else Precondition(0)
    while not _is_written(ids) and get_op_name(ids) in (*_RESHAPES, "mul", "and_"):
        if (
            get_op_name(ids) not in _RESHAPES
            and getattr(get_fake_value(ids.all_input_nodes[-1]), "dtype", None) != torch.bool
        ):
            break
        ids = ids.all_input_nodes[0]
    if get_op_name(ids) == "one_hot" and not _is_written(ids):
        return proved | Precondition.BINARY | _prove_selection(ids.all_input_nodes[0], top_k, 1, num_experts)
    return proved


def _prove_selection(ids: Node, size: int, inner_size: int, bound: float) -> Precondition:
    """Return the properties of the axis of `ids` with `size` elements, `inner_size` apart in row-major order."""
    trivial = Precondition.DISTINCT if size == 1 else Precondition(0)
    proved = Precondition.DISTINCT | Precondition.IN_RANGE
    while ids.all_input_nodes and not _is_written(ids):
        source, result = ids.all_input_nodes[0], get_fake_value(ids)
        if has_category(ids, Op.SELECTION):
            scores, dim = get_fake_value(source), get_argument(ids, 2 if get_op_name(ids) == "topk" else 1, "dim")
            if get_op_name(ids) == "multinomial":
                dim, proved = -1, proved & ~Precondition.DISTINCT if get_argument(ids, 2, "replacement") else proved
            elif dim is None and get_op_name(ids) in ("topk", "sort", "argsort"):
                dim = -1
            if not isinstance(dim, int) or isinstance(dim, bool):
                break
            is_single = get_op_name(ids) in ("argmax", "argmin", "max", "min")
            indices = result[1] if isinstance(result, tuple | list) else result
            if is_single or _find_dim(indices, size, inner_size) != dim % scores.dim():
                proved &= ~Precondition.DISTINCT
            return trivial | (proved if scores.shape[dim] <= bound else proved & ~Precondition.IN_RANGE)
        if isinstance(get_fake_value(source), tuple | list):
            if get_op_name(ids) not in ("getitem", "getattr") or ids.args[1] not in (1, -1, "indices"):
                break
        elif get_op_name(ids) == "masked_fill" and isinstance(fill := ids.args[-1], int) and not 0 <= fill < bound:
            proved &= ~Precondition.IN_RANGE
        elif get_op_name(ids) in _RESHAPES:
            if not _represents_ids(result.dtype, bound):
                break
        elif _is_alias(ids, source):
            dim, strides = _find_dim(result, size, inner_size), get_fake_value(source).stride()
            dims = [
                index
                for index, stride in enumerate(strides)
                if dim is not None and stride == result.stride(dim) and get_shape(source)[index] >= size
            ]
            if dims:
                size, inner_size = get_shape(source)[dims[0]], math.prod(get_shape(source)[dims[0] + 1 :])
            else:
                proved &= ~Precondition.DISTINCT
        else:
            break
        ids = source
    return trivial


def _represents_ids(dtype: torch.dtype, bound: float) -> bool:
    """Return True if `dtype` represents each index below `bound` exactly."""
    if dtype.is_floating_point:
        return bound <= 2 / torch.finfo(dtype).eps
    return dtype != torch.bool and min(bound, 1 << 31) <= 1 << (8 * dtype.itemsize - 1)


def _find_dim(tensor: Tensor, size: int, inner_size: int) -> int | None:
    dims = reversed(range(tensor.dim()))
    return next(
        (dim for dim in dims if math.prod(tensor.shape[dim + 1 :]) == inner_size and tensor.shape[dim] == size), None
    )


def _is_alias(node: Node, source: Node) -> bool:
    result, tensor = get_fake_value(node), get_fake_value(source)
    if not isinstance(result, Tensor) or not isinstance(tensor, Tensor):
        return False
    return torch_compat.get_storage_key(result) == torch_compat.get_storage_key(tensor)


def _is_written(node: Node) -> bool:
    """Return True if the traced code has written to the memory of `node`. `Tensor.data` has its own version."""
    aliases = find_reachable_nodes([node], lambda source: (user for user in source.users if _is_alias(user, source)))
    return any(
        isinstance(fake, Tensor) and torch_compat.has_been_written(fake) for fake in map(get_fake_value, aliases)
    )
