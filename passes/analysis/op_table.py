"""The properties of each operator that the passes distinguish. To support another operator, add it to `_TABLE`.

The table is indexed by operator name, so it applies to both Dynamo's graphs and ATen traces.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from moe_compile.passes.fx_utils import (
    find_reachable_nodes,
    find_users_where,
    get_argument,
    get_fake_value,
    get_op_name,
    is_float,
    is_index,
)


class Op(enum.Flag):
    """The categories of an operator."""

    MOVE = enum.auto()  # ATen only: each result element is a constant or a copy of an element of `data_args`
    RATIONAL = enum.auto()  # sums, products and quotients, which a comparison on random inputs identifies
    POINTWISE = enum.auto()  # needed only where `torch.Tag.pointwise` is missing
    MATMUL = enum.auto()
    GROUPED = enum.auto()  # a matmul with one weight matrix for each group of rows
    SELECTION = enum.auto()  # returns indices, chosen by the scores in its first argument
    MODULO = enum.auto()
    RESHAPE = enum.auto()
    TRANSPOSE = enum.auto()
    SLICE = enum.auto()
    COPY = enum.auto()  # includes casts
    LOOKUP = enum.auto()  # reads whole rows by index
    INDEXING = enum.auto()  # no value of its index arguments appears in the result
    REORDER = enum.auto()  # may permute the elements along `dim_arg`
    ACCUMULATE = enum.auto()  # may add to indexed elements of its first argument
    FILL = enum.auto()  # writes a scalar argument into the result
    JOIN = enum.auto()  # combines its operands without multiplying them
    COUNT = enum.auto()  # its integer results grow with the input's size
    QUOTIENT = enum.auto()
    SUBLINEAR = enum.auto()  # a large argument may give a small result
    POSITIVE = enum.auto()  # the result is positive for any input
    KEEPS_SIGN = enum.auto()  # the result is positive if the operands are
    DETACH = enum.auto()
    HOST_SYNC = enum.auto()  # returns Python values or a data-dependent shape
    PURE = enum.auto()  # writes to no tensor, so a dense layer may be moved ahead of it
    # How a result depends on the values of counts and indices, which a loop's size coverage needs
    COMPARISON = enum.auto()
    BOUND = enum.auto()  # the smaller or the larger of its operands
    ROUNDING = enum.auto()
    ZERO_TEST = enum.auto()
    REGULAR = enum.auto()  # has no special behavior at any particular value of its operands

    VIEW = RESHAPE | TRANSPOSE | SLICE


class AxisRule(enum.Enum):
    """How the axes of an operator's inputs correspond to those of its result."""

    RESHAPE = enum.auto()
    MATMUL = enum.auto()
    PERMUTE = enum.auto()
    REDUCE = enum.auto()  # removes `dim_arg`
    INSERT = enum.auto()  # writes its second argument at one position of `dim_arg`
    INDEX = enum.auto()  # advanced indexing
    INDEX_VECTOR = enum.auto()  # a 1-D index along `dim_arg`
    INDEX_ELEMENTS = enum.auto()  # an index along `dim_arg` for each element
    RESIZE = enum.auto()  # keeps every axis, and changes the size of one
    FLIP = enum.auto()


class OpInfo(NamedTuple):
    categories: Op = Op(0)
    axis_rule: AxisRule | None = None  # None: pointwise and MOVE operators broadcast, and others keep no axis
    data_args: tuple[int, ...] = ()  # the positions of the arguments that supply values, as opposed to indices
    dim_arg: int | None = None  # the position of the argument `dim`
    preserves_zero: bool = False  # a result element is zero if all elements of `data_args` that reach it are


def _create_move(categories: Op, axis_rule: AxisRule | None, *data_args: int, dim_arg: int | None = None) -> OpInfo:
    return OpInfo(Op.MOVE | categories, axis_rule, data_args, dim_arg, preserves_zero=True)


_SUM_AT_INDEX = Op.RATIONAL | Op.ACCUMULATE
# A key lists the operators that share an entry.
_TABLE = {
    # Data movement in ATen
    "view": _create_move(Op.RESHAPE | Op.PURE, AxisRule.RESHAPE, 0),
    "permute": _create_move(Op.TRANSPOSE, AxisRule.PERMUTE, 0),
    "expand repeat": _create_move(Op(0), None, 0),
    "select": _create_move(Op.SLICE, AxisRule.REDUCE, 0, dim_arg=1),
    "slice": _create_move(Op.SLICE, AxisRule.RESIZE, 0, dim_arg=1),
    "flip": _create_move(Op.REORDER, AxisRule.FLIP, 0, dim_arg=1),
    "clone": _create_move(Op.COPY, None, 0),
    "_to_copy": _create_move(Op.COPY | Op.POINTWISE, None, 0),
    "cat": _create_move(Op.JOIN, AxisRule.RESIZE, 0),
    "constant_pad_nd": _create_move(Op(0), None, 0, 2),
    "index": _create_move(Op.LOOKUP | Op.INDEXING, AxisRule.INDEX, 0),
    "index_select": _create_move(Op.LOOKUP | Op.INDEXING | Op.REORDER, AxisRule.INDEX_VECTOR, 0, dim_arg=1),
    "gather": _create_move(Op.INDEXING | Op.REORDER, AxisRule.INDEX_ELEMENTS, 0, dim_arg=1),
    "slice_scatter": _create_move(Op(0), AxisRule.RESIZE, 0, 1, dim_arg=2),
    "select_scatter": _create_move(Op(0), AxisRule.INSERT, 0, 1, dim_arg=2),
    "scatter": _create_move(Op.INDEXING, AxisRule.INDEX_ELEMENTS, 0, 3, dim_arg=1),
    "index_copy index_fill": _create_move(Op(0), AxisRule.INDEX_VECTOR, 0, 3, dim_arg=1),
    "index_put": _create_move(_SUM_AT_INDEX | Op.INDEXING, AxisRule.INDEX, 0, 2),
    "masked_fill": _create_move(Op.FILL | Op.POINTWISE, None, 0, 2),
    "where": _create_move(Op.FILL, None, 1, 2),
    # Data movement in Dynamo's graphs
    "reshape": OpInfo(Op.RESHAPE | Op.PURE),
    "view_as flatten squeeze unsqueeze": OpInfo(Op.RESHAPE),
    "transpose": OpInfo(Op.TRANSPOSE | Op.PURE),
    "swapaxes swapdims movedim moveaxis t getattr rearrange": OpInfo(Op.TRANSPOSE),
    "narrow": OpInfo(Op.SLICE),
    "getitem": OpInfo(Op.SLICE | Op.LOOKUP | Op.INDEXING | Op.KEEPS_SIGN),
    "setitem": OpInfo(Op.INDEXING),
    "embedding": OpInfo(Op.LOOKUP),
    "roll take_along_dim": OpInfo(Op.REORDER | Op.REGULAR, dim_arg=2),
    "to contiguous": OpInfo(Op.COPY | Op.PURE),
    "type type_as float half bfloat16 double int long": OpInfo(Op.COPY),
    "full full_like new_full": OpInfo(Op.FILL),
    "detach detach_ _get_data_attr": OpInfo(Op.DETACH),
    # Arithmetic
    "mm bmm": OpInfo(Op.MATMUL | Op.RATIONAL, AxisRule.MATMUL),
    "_grouped_mm grouped_mm_fallback": OpInfo(Op.MATMUL | Op.GROUPED | Op.RATIONAL, AxisRule.MATMUL),
    "add": OpInfo(Op.RATIONAL | Op.JOIN | Op.PURE),
    "sub": OpInfo(Op.RATIONAL | Op.JOIN),
    "iadd isub stack": OpInfo(Op.JOIN),
    "neg": OpInfo(Op.RATIONAL),
    "mul": OpInfo(Op.RATIONAL | Op.KEEPS_SIGN | Op.PURE, data_args=(0, 1)),
    "div": OpInfo(Op.RATIONAL | Op.KEEPS_SIGN | Op.QUOTIENT, data_args=(0, 1)),
    "floordiv floor_divide truediv": OpInfo(Op.QUOTIENT),
    "remainder fmod mod": OpInfo(Op.MODULO),
    "sum": OpInfo(Op.RATIONAL | Op.KEEPS_SIGN | Op.COUNT, AxisRule.REDUCE, (0,), 1, preserves_zero=True),
    "index_add": OpInfo(_SUM_AT_INDEX | Op.INDEXING, AxisRule.INDEX_VECTOR, (0, 3), 1, preserves_zero=True),
    "scatter_add": OpInfo(_SUM_AT_INDEX, AxisRule.INDEX_ELEMENTS, (0, 3), 1, preserves_zero=True),
    "scatter_reduce": OpInfo(_SUM_AT_INDEX, AxisRule.INDEX_ELEMENTS, (0, 3), 1),
    "linear pow": OpInfo(Op.PURE),
    "mean": OpInfo(Op.PURE | Op.REGULAR),
    # Nonlinear functions
    "celu elu gelu hardshrink hardsigmoid hardswish hardtanh": OpInfo(Op.POINTWISE),
    "leaky_relu mish softshrink threshold": OpInfo(Op.POINTWISE),
    "softplus": OpInfo(Op.POINTWISE | Op.POSITIVE),
    "_softmax exp": OpInfo(Op.POSITIVE),
    "sigmoid": OpInfo(Op.POSITIVE | Op.SUBLINEAR),
    "log log2 log10 log1p sqrt reciprocal tanh": OpInfo(Op.SUBLINEAR),
    "rsqrt": OpInfo(Op.SUBLINEAR | Op.PURE),
    # Selecting and counting
    "topk": OpInfo(Op.SELECTION | Op.KEEPS_SIGN, dim_arg=2),
    "max": OpInfo(Op.SELECTION | Op.KEEPS_SIGN, dim_arg=1),
    "sort": OpInfo(Op.SELECTION | Op.KEEPS_SIGN | Op.COUNT, dim_arg=1),
    "argsort": OpInfo(Op.SELECTION | Op.COUNT, dim_arg=1),
    "argmax argmin min": OpInfo(Op.SELECTION, dim_arg=1),
    "multinomial": OpInfo(Op.SELECTION),
    "arange cumsum histc searchsorted": OpInfo(Op.COUNT | Op.REGULAR),
    "bincount": OpInfo(Op.COUNT | Op.HOST_SYNC | Op.REGULAR),
    "item tolist unique": OpInfo(Op.HOST_SYNC),
    "masked_select": OpInfo(Op.HOST_SYNC | Op.REGULAR),
    "nonzero": OpInfo(Op.HOST_SYNC | Op.ZERO_TEST),
    "any all logical_not logical_and logical_or count_nonzero": OpInfo(Op.ZERO_TEST),
    "eq ne lt le gt ge": OpInfo(Op.COMPARISON),
    "clamp clamp_min clamp_max minimum maximum fmin fmax": OpInfo(Op.BOUND),
    "floor ceil round trunc": OpInfo(Op.ROUNDING),
    "amax amin _unique2 unique_consecutive unique_dim repeat_interleave rsub opaque": OpInfo(Op.REGULAR),
}
_OP_INFOS = {op_name: info for op_names, info in _TABLE.items() for op_name in op_names.split()}
_UNKNOWN_OP = OpInfo()


def get_op_names(categories: Op) -> frozenset[str]:
    """Return the names of the operators that have any of `categories`."""
    return frozenset(op_name for op_name, info in _OP_INFOS.items() if info.categories & categories)


_MOVES = get_op_names(Op.MOVE)
_BITCAST = torch.ops.aten.view.dtype


def get_op_info(node: Node) -> OpInfo:
    return _OP_INFOS.get(get_op_name(node), _UNKNOWN_OP)


def has_category(node: Node, categories: Op) -> bool:
    """Return True if the operator of `node` has any of `categories`."""
    return bool(get_op_info(node).categories._value_ & categories._value_)  # `Flag.__and__` is slow


def get_dim_argument(node: Node) -> Any:
    """Return the argument `dim` or `dims` of `node`, or None if the call omits it."""
    index = get_op_info(node).dim_arg
    return None if index is None else get_argument(node, index, "dims", node.kwargs.get("dim"))


def get_data_arguments(node: Node) -> list[Any]:
    """Return the nodes and scalars at the operator's `data_args`, or the operands of a `cat`."""
    args: Any = node.args
    operands = [args[index] for index in get_op_info(node).data_args if index < len(args)]
    return list(operands[0]) if operands and isinstance(operands[0], (list, tuple)) else operands


def get_data_inputs(node: Node) -> list[Node] | None:
    """Return the inputs whose elements `node` copies, or None if it is not a data-movement op."""
    op_name = get_op_name(node)
    if op_name not in _MOVES or node.target is _BITCAST:
        return None
    if "reduce" in node.kwargs or (op_name == "index_put" and get_argument(node, 3, "accumulate")):
        return None
    if op_name == "_to_copy" and is_float(node) != is_float(node.all_input_nodes[0]):
        return None
    return [operand for operand in get_data_arguments(node) if isinstance(operand, Node)]


def get_data_ancestors(nodes: Iterable[Node]) -> set[Node]:
    """Return `nodes` and every node whose elements reach them through data movement alone."""
    return find_reachable_nodes(nodes, lambda node: get_data_inputs(node) or ())


def get_data_descendants(root: Node) -> set[Node]:
    """Return `root` and its transitive users that only move data."""
    return find_users_where([root], lambda user: get_data_inputs(user) is not None)


def get_data_sources(node: Node) -> set[Node]:
    """Return the nodes that compute the elements which data movement brings to `node`, except for constant fills."""
    ancestors = get_data_ancestors([node])
    return {source for source in ancestors if get_data_inputs(source) is None and get_op_name(source) != "full"}


def is_rational(node: Node) -> bool:
    """Return True if `node` is `Op.RATIONAL`, and no argument selects a rounding or another reduction than a sum."""
    if get_op_name(node) == "scatter_reduce":
        return str(node.args[4]) == "sum"
    return has_category(node, Op.RATIONAL) and node.kwargs.get("rounding_mode") is None


def is_multiplication(node: Node) -> bool:
    return get_op_name(node) == "mul" or has_category(node, Op.MATMUL)


def is_positive(node: Node) -> bool:
    """Return True if no input of the graph can make an element of `node` negative."""

    def get_operands(source: Node) -> list[Node]:
        if any(isinstance(arg, int | float) and arg < 0 for arg in get_data_arguments(source)):
            return []
        return source.all_input_nodes if has_category(source, Op.KEEPS_SIGN) else get_data_inputs(source) or []

    upstream = find_reachable_nodes([node], get_operands)
    return all(has_category(leaf, Op.POSITIVE) for leaf in upstream if not get_operands(leaf))


def is_pointwise(node: Node) -> bool:
    if getattr(node.target, "namespace", None) != "aten" or is_random(node):
        return False
    return torch.Tag.pointwise in node.target.tags or has_category(node, Op.POINTWISE)  # type: ignore[union-attr]


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def get_selection_scores(node: Node) -> Node | None:
    """Return the float scores that `node` reads if it is a top-k, sort or argmax. Accepts Dynamo's nodes too."""
    if not has_category(node, Op.SELECTION) or not node.all_input_nodes or not is_float(node.all_input_nodes[0]):
        return None
    if get_op_name(node) in ("max", "min") and not any(is_index(user) and user.users for user in node.users):
        return None
    return None if is_float(node) else node.all_input_nodes[0]


def is_hash(node: Node) -> bool:
    """Return True if `node` reduces integers, such as token positions, modulo a size. Accepts Dynamo's nodes too."""
    return has_category(node, Op.MODULO) and is_index(node)


def get_selection_dim(node: Node) -> int:
    """Return the dimension of the scores along which `node` selects."""
    dim = get_dim_argument(node)
    return (dim if isinstance(dim, int) else -1) % max(get_fake_value(node.all_input_nodes[0]).dim(), 1)
