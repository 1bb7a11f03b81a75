"""Runs part of an ATen trace on the CPU in fp64, with its feature axes reduced to a few elements.

The token and expert axes keep their sizes, so the index computation is unchanged. The real weights are never read.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from moe_compile.passes.analysis.op_table import (
    AxisRule,
    Op,
    get_data_inputs,
    get_dim_argument,
    get_op_info,
    get_op_names,
    is_pointwise,
)
from moe_compile.passes.errors import DeclineError
from moe_compile.passes.fx_utils import get_fake_value, get_op_name, get_shape

Axis = tuple[Node, int]  # a dimension of a node, counted from the end: -1 is the last


class ReducedInterpreter:
    def __init__(self, nodes: Sequence[Node], leaves: Collection[Node], features: Iterable[tuple[Axis, int]]) -> None:
        """`nodes` are in graph order and include `leaves`. `features` pairs each known axis with its feature size."""
        self.nodes, self.leaves = nodes, leaves
        self.feature_sizes = _propagate_feature_sizes(nodes, leaves, features)
        unique_sizes = sorted(set(self.feature_sizes.values()))
        self.reduced_sizes = {size: min(size, 3 + rank) for rank, size in enumerate(unique_sizes)}
        self.resized_nodes: set[Node] = set()  # the nodes whose arguments contain a feature size
        self._calls = {node: self._prepare_call(node) for node in nodes if node not in leaves}

    def get_reduced_shape(self, node: Node) -> list[int]:
        sizes = get_shape(node)
        return [self._reduce_size(size, (node, dim - len(sizes))) for dim, size in enumerate(sizes)]

    def expand_index(self, index: int, axis: Axis) -> int:
        """Convert `index`, a coordinate or step along the reduced `axis`, to the full size."""
        if axis not in self.feature_sizes:
            return index
        block, offset = divmod(index, self.reduced_sizes[self.feature_sizes[axis]])
        return block * self.feature_sizes[axis] + offset

    def run(self, leaves: Mapping[Node, Tensor]) -> dict[Node, Any]:
        env = dict(leaves)
        for node in self._calls:
            env[node] = self.run_node(node, env)
        return env

    def run_node(self, node: Node, env: Mapping[Node, Any]) -> Any:
        function, args, kwargs = self._calls[node]
        result = function(*map_arg(args, env.__getitem__), **map_arg(kwargs, env.__getitem__))
        return result.double() if isinstance(result, Tensor) and result.is_floating_point() else result

    def _reduce_size(self, size: int, axis: Axis) -> int:
        feature_size = self.feature_sizes.get(axis)
        return size if feature_size is None else size // feature_size * self.reduced_sizes[feature_size]

    def _prepare_call(self, node: Node) -> tuple[Any, Any, dict[str, Any]]:
        op_name, args = get_op_name(node), list(node.args)
        kwargs = {key: arg for key, arg in node.kwargs.items() if key not in ("device", "pin_memory")}
        if isinstance(dtype := kwargs.get("dtype"), torch.dtype) and dtype.is_floating_point:
            kwargs["dtype"] = torch.float64
        if op_name == "get_attr":
            return functools.partial(torch.clone, getattr(node.graph.owning_module, str(node.target)).cpu()), (), {}
        if node.target is torch.ops.aten.view.dtype:
            raise DeclineError("the layer reinterprets the bits of a tensor as another dtype", node)
        if op_name in ("view", "expand", "full"):
            args[op_name != "full"] = self.get_reduced_shape(node)
        elif op_name in ("slice", "slice_scatter"):
            self._reduce_slice(node, args)
        if any(axis in self.feature_sizes for axis in _get_axes(node)) and args != list(node.args):
            self.resized_nodes.add(node)
        return _SUBSTITUTES.get(op_name, node.target), tuple(args), kwargs

    def _reduce_slice(self, node: Node, args: list[Any]) -> None:
        dim_arg: Any = get_op_info(node).dim_arg
        args += [0, None, None, 1][len(args) - dim_arg :]
        size = get_shape(args[0])[args[dim_arg]]
        axis = _get_axis(args[0], args[dim_arg])
        if axis not in self.feature_sizes:
            return
        start, end, step = slice(*args[dim_arg + 1 :]).indices(size)
        feature_size = self.feature_sizes[axis]
        if step == 1 and start % feature_size == end % feature_size == 0:
            args[dim_arg + 1 : dim_arg + 3] = self._reduce_size(start, axis), self._reduce_size(end, axis)
        elif start < step <= 2 and size == step * feature_size == step * len(range(start, end, step)):
            args[dim_arg + 1 : dim_arg + 3] = start, None
        else:
            raise create_feature_error(node)


def _grouped_mm(rows: Tensor, weights: Tensor, offs: Tensor, bias: None = None, out_dtype: object = None) -> Tensor:
    if rows.dim() != 2 or weights.dim() != 3 or bias is not None:
        raise NotImplementedError("a grouped matmul needs 2-D rows, 3-D weights and no bias")
    expert_ids = torch.searchsorted(offs.long(), torch.arange(len(rows)), right=True)
    # Rows past the last offset are zero in some implementations and unwritten in others.
    return torch.einsum("ri,rio->ro", rows, torch.cat([weights, torch.zeros_like(weights[:1])])[expert_ids])


_SUBSTITUTES: dict[str, Any] = {
    "view": torch.reshape,
    "histc": lambda x, *args, **kwargs: torch.histc(x.double(), *args, **kwargs).to(x.dtype),  # no integer CPU kernel
    **dict.fromkeys(get_op_names(Op.GROUPED), _grouped_mm),
}


def create_feature_error(node: Node) -> DeclineError:
    return DeclineError(f"`{get_op_name(node)}` does not treat all features alike", node)


def _get_axis(node: Node, dim: int) -> Axis:
    return node, dim - len(get_shape(node)) if dim >= 0 else dim


def _get_axes(node: Node) -> list[Axis]:
    return [(node, dim) for dim in range(-len(get_shape(node)), 0)] if isinstance(get_fake_value(node), Tensor) else []


def _get_size(axis: Axis) -> int:
    return get_shape(axis[0])[axis[1]]


def _propagate_feature_sizes(
    nodes: Sequence[Node], leaves: Collection[Node], features: Iterable[tuple[Axis, int]]
) -> dict[Axis, int]:
    """Propagate each feature size in `features` to every axis that contains those features."""
    neighbors: dict[Axis, list[tuple[list[Axis], list[Axis]]]] = defaultdict(list)
    computed = [node for node in nodes if node not in leaves]
    for node in computed:
        for left_side, right_side in _get_axis_links(node):
            for side, other_side in ((left_side, right_side), (right_side, left_side)):
                for axis in side:
                    neighbors[axis].append((side, other_side))

    feature_sizes: dict[Axis, int] = {}
    pending = deque(([axis], feature_size) for axis, feature_size in features)
    while pending:
        group, feature_size = pending.popleft()
        if any(feature_sizes.get(axis) == feature_size for axis in group):
            continue
        divisible = [axis for axis in group if _get_size(axis) % feature_size == 0]
        if not divisible or any(axis in feature_sizes for axis in group):
            raise create_feature_error(group[0][0])
        feature_sizes[divisible[-1]] = feature_size
        for side, other_side in neighbors[divisible[-1]]:
            if sum(axis in feature_sizes for axis in side) > 1:
                raise create_feature_error(side[0][0])
            # Visit groups of several axes last, since a one-to-one link may resolve the ambiguity.
            (pending.appendleft if len(other_side) == 1 else pending.append)((other_side, feature_size))

    for node in computed:
        linked = {axis for link in _get_axis_links(node) for side in link for axis in side}
        created = _get_axes(node) if get_op_name(node) in ("full", "expand") else []
        for axis in itertools.chain(_get_axes(node), *map(_get_axes, node.all_input_nodes)):
            if axis in feature_sizes and axis not in linked and axis not in created:
                raise create_feature_error(node)
    return feature_sizes


def _get_axis_links(node: Node) -> Iterator[tuple[list[Axis], list[Axis]]]:
    """Yield pairs of axis groups with the same elements. Axes that `node` indexes, reduces or reorders have none."""
    rule, out_axes, dims = get_op_info(node).axis_rule, _get_axes(node), get_dim_argument(node)
    inputs = [source for source in node.all_input_nodes if isinstance(get_fake_value(source), Tensor)]
    if not inputs or not isinstance(get_fake_value(node), Tensor):
        return
    in_axes = _get_axes(inputs[0])
    if rule is AxisRule.RESHAPE:
        yield from _get_reshape_links(in_axes, out_axes)
        return
    dims = [dims] if isinstance(dims, int) else dims
    args: Any = node.args
    pairs: Iterable[tuple[Axis, Axis]] = ()
    if rule is AxisRule.MATMUL:
        left, right = map(_get_axes, args[:2])
        pairs = [(left[-1], right[-2]), (left[-2], out_axes[-2]), (right[-1], out_axes[-1])]
    elif rule is AxisRule.PERMUTE:
        pairs = [(in_axes[dim], axis) for dim, axis in zip(args[1], out_axes, strict=True)]
    elif rule is AxisRule.REDUCE:
        kept = _exclude_dims(in_axes, dims) if dims else []
        keeps_dims = len(out_axes) == len(in_axes)
        pairs = [(axis, (node, axis[1])) for axis in kept] if keeps_dims else zip(kept, out_axes, strict=True)
    elif rule is AxisRule.INSERT:
        other_axes = _exclude_dims(out_axes, dims)
        pairs = [*zip(_get_axes(args[1]), other_axes, strict=True), *_align_axes(inputs[0], other_axes)]
    elif rule is AxisRule.INDEX:
        pairs = _get_index_links(node)
    elif rule in (AxisRule.INDEX_VECTOR, AxisRule.INDEX_ELEMENTS, AxisRule.FLIP):
        operands = [source for source in inputs if rule is not AxisRule.INDEX_VECTOR or source is not args[2]]
        pairs = [pair for source in operands for pair in _align_axes(source, _exclude_dims(out_axes, dims))]
    elif rule is AxisRule.RESIZE:
        pairs = [pair for source in inputs for pair in zip(_get_axes(source)[::-1], out_axes[::-1], strict=False)]
    elif is_pointwise(node) or get_data_inputs(node) is not None:
        pairs = [pair for source in inputs for pair in _align_axes(source, out_axes)]
    for left_side, right_side in pairs:
        yield [left_side], [right_side]


def _exclude_dims(axes: list[Axis], dims: Iterable[int]) -> list[Axis]:
    excluded = [axes[dim] for dim in dims]
    return [axis for axis in axes if axis not in excluded]


def _align_axes(source: Node, axes: Iterable[Axis]) -> list[tuple[Axis, Axis]]:
    """Pair each of `axes` with the axis of `source` that has the same dimension and size, if there is one."""
    sizes = {source_axis: _get_size(source_axis) for source_axis in _get_axes(source)}
    return [((source, axis[1]), axis) for axis in axes if sizes.get((source, axis[1])) == _get_size(axis)]


def _get_index_links(node: Node) -> list[tuple[Axis, Axis]]:
    source: Any = node.args[0]
    indexed: list[bool] = []
    for index in node.args[1]:  # type: ignore[union-attr]
        is_mask = isinstance(index, Node) and get_fake_value(index).dtype == torch.bool
        indexed += [index is not None] * (len(get_shape(index)) if is_mask else 1)  # type: ignore[arg-type]
    kept = [axis for axis, is_indexed in itertools.zip_longest(_get_axes(source), indexed) if not is_indexed]
    run_count = sum(is_indexed for is_indexed, _ in itertools.groupby(indexed))
    leading = indexed.index(True) if run_count == 1 else 0  # the number of axes that precede the index's axes
    if get_op_name(node) == "index":
        out_axes = _get_axes(node)
        return list(zip(kept, out_axes[:leading] + out_axes[len(out_axes) - len(kept) + leading :], strict=True))
    trailing = zip(_get_axes(node.args[2])[::-1], kept[leading:][::-1], strict=False)  # type: ignore[arg-type]
    return [*((axis, (node, axis[1])) for axis in kept), *(pair for pair in trailing if _get_size(pair[0]) > 1)]


def _get_reshape_links(before: list[Axis], after: list[Axis]) -> Iterator[tuple[list[Axis], list[Axis]]]:
    sides = [[axis for axis in axes if _get_size(axis) > 1] for axes in (before, after)]
    while all(sides):
        groups = [[side.pop(0)] for side in sides]
        while len(set(sizes := [math.prod(map(_get_size, group)) for group in groups])) > 1:
            smaller = sizes.index(min(sizes))
            groups[smaller].append(sides[smaller].pop(0))
        yield groups[0], groups[1]
