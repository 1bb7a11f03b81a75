"""Finds the token counts at which a layer's index computation could change its behavior."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from moe_compile import torch_compat
from moe_compile.passes.analysis.op_table import Op, get_op_names, has_category
from moe_compile.passes.fx_utils import get_argument, get_fake_value, get_op_name, is_float, is_index

# These are matched by name without underscores, which includes the in-place variants.
_FILLS, _COUNTING, _INDEXING = map(get_op_names, (Op.FILL, Op.COUNT, Op.INDEXING))
_QUOTIENTS, _SUBLINEAR = map(get_op_names, (Op.QUOTIENT, Op.SUBLINEAR))


@dataclass(frozen=True)
class SizeThreshold:
    size: float  # infinite if it cannot be determined
    is_per_dimension: bool  # it applies to the batch or the sequence dimension, rather than to all tokens


@dataclass(frozen=True)
class _TokenScale:
    """Describes an integer value that needs `offset + scale · n` tokens to reach n."""

    scale: float
    offset: float
    grows: bool  # with the token count; otherwise it is a constant that such a value may be compared with


def find_size_thresholds(
    nodes: Iterable[Node], token_symbols: Collection[Any], token_count: int
) -> Iterator[SizeThreshold]:
    """Yield the thresholds in `nodes`. `token_count` is the hint of the product of `token_symbols`."""
    scales: dict[Node, _TokenScale] = {}
    for node in sorted(nodes):
        op_name, sources = get_op_name(node).strip("_"), node.all_input_nodes
        data_inputs = sources[:1] if op_name in _INDEXING else sources
        input_scales = [scales[source] for source in data_inputs if source in scales]
        scale = max((entry.scale for entry in input_scales), default=1)
        offset = max((entry.offset for entry in input_scales), default=0)
        sizes = [size for source in (node, *sources) for size in _get_sizes(source) if _has_symbol(size, token_symbols)]
        unflattened = any(torch_compat.get_hint(size) < token_count for size in sizes)
        for scalar in _get_constants(node, token_symbols):
            size = 1 / scalar if op_name == "mul" and 0 < scalar < 1 else 2**scalar if op_name == "rshift" else scalar
            is_per_dimension = unflattened and bool(input_scales or _slices_tokens(node, token_symbols))
            yield SizeThreshold(offset + scale * size, is_per_dimension)
            if op_name in ("add", "sub", "rsub"):
                offset += scale * size
            elif op_name in _QUOTIENTS or size != scalar or (op_name == "mul" and not sizes):
                scale *= max(size, 1)
        grows = any(entry.grows for entry in input_scales)
        if grows and _is_sublinear(node):
            yield SizeThreshold(math.inf, True)
        counts_tokens = bool(sizes) and op_name in _COUNTING and not is_float(node)
        grows |= counts_tokens or _has_symbol(get_fake_value(node), token_symbols)
        if (input_scales or grows or (not sizes and op_name in ("full", "tensor", "mul"))) and _is_count(node, scales):
            scales[node] = _TokenScale(scale, offset, grows)


def _is_sublinear(node: Node) -> bool:
    """Return True if a small result of `node` may need any number of tokens."""
    op_name, exponent = get_op_name(node).strip("_"), get_argument(node, 1, "exponent")
    return op_name in _SUBLINEAR or (op_name == "pow" and not (isinstance(exponent, int | float) and exponent >= 1))


def _get_sizes(node: Node) -> Iterable[Any]:
    return get_fake_value(node).shape if isinstance(get_fake_value(node), Tensor) else [get_fake_value(node)]


def _has_symbol(scalar: Any, symbols: Collection[Any]) -> bool:
    return any(symbol in symbols for symbol in torch_compat.get_free_symbols(scalar))


def _is_count(node: Node, scales: Collection[Node]) -> bool:
    """Return False for masks, scores and data, which encode no token position whatever their inputs are."""
    if not isinstance(get_fake_value(node), Tensor) or is_index(node):
        return True
    data = (source for source in node.all_input_nodes if is_float(source) and source not in scales)
    reads_tuple = any(isinstance(get_fake_value(source), tuple) for source in node.all_input_nodes)
    return is_float(node) and not any(data) and not reads_tuple


def _slices_tokens(node: Node, token_symbols: Collection[Any]) -> bool:
    if get_op_name(node) != "setitem" and not has_category(node, Op.SLICE):
        return False
    before, after = (
        {str(size) for size in _get_sizes(tensor) if _has_symbol(size, token_symbols)}
        for tensor in (node.all_input_nodes[0], node)
    )
    return bool(before - after)


def _get_constants(node: Node, token_symbols: Collection[Any]) -> Iterator[float]:
    """Yield the magnitudes of the constant arguments of `node`."""
    for arg in torch_compat.tree_leaves((node.args, node.kwargs)):
        for leaf in (arg.start, arg.stop) if isinstance(arg, slice) else (arg,):
            scalar = get_fake_value(leaf) if isinstance(leaf, Node) else leaf
            if _has_symbol(scalar, token_symbols):
                continue
            scalar = torch_compat.get_hint(scalar)
            if not isinstance(scalar, int | float) or (scalar < 0 and get_op_name(node).strip("_") in _FILLS):
                continue
            magnitude = 1 / abs(scalar) if get_op_name(node) == "mul" and 0 < abs(scalar) < 1 else abs(scalar)
            if magnitude < (1 << 30 if isinstance(scalar, int) else 1 << 15):  # larger values mean "no limit"
                yield abs(scalar)
