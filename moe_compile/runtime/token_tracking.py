"""Records how eager code reorders tokens on their way to a layer, which the graph of that layer alone cannot show."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.utils.weak import WeakIdKeyDictionary

from moe_compile import torch_compat
from moe_compile.passes.analysis.op_table import Op, has_category
from moe_compile.passes.fx_utils import get_fake_value
from moe_compile.passes.graph.token_order import TokenOrder, find_token_orders
from moe_compile.torch_compat import module_calls


class TokenTracker:
    """Builds a graph of one call's operators, whose values are meta tensors."""

    def __init__(self) -> None:
        self._graph, self._nodes, self._is_paused = Graph(), WeakIdKeyDictionary(), False

    def observe_operators(self) -> contextlib.AbstractContextManager[Any]:
        return torch_compat.observe_aten(self._record_operator)

    def find_order(self, x: Tensor) -> TokenOrder:
        with self.pause_recording():
            node = self._get_node(x)
            return find_token_orders(self._graph, math.prod(x.shape[:-1])).get(node, TokenOrder.UNCHANGED)

    @contextlib.contextmanager
    def pause_recording(self) -> Iterator[None]:
        previous, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = previous

    def record_layer(self, x: Tensor, result: Any) -> None:
        """Record that the tensors in `result` have the tokens of `x`, in the same order."""
        with self.pause_recording():
            self._add_nodes(torch.clone, (self._get_node(x),), {}, result)

    def _record_operator(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if not self._is_paused and not module_calls.is_being_traced():
            with self.pause_recording():
                node_args, node_kwargs = torch_compat.tree_map(self._convert_argument, (args, kwargs))
                self._add_nodes(op, node_args, node_kwargs, result)

    def _convert_argument(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return self._get_node(argument)
        return argument if isinstance(argument, int) else None

    def _add_nodes(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        for tensor in (leaf for leaf in torch_compat.tree_leaves(result) if isinstance(leaf, Tensor)):
            node = self._nodes[tensor] = self._graph.create_node("call_function", op, tuple(args), kwargs, "operator")
            node.meta["val"] = value = _create_meta_tensor(tensor)
            source = get_fake_value(args[0]) if has_category(node, Op.TRANSPOSE) else None
            if source is not None and value is not None:  # a view, which shares its storage
                with torch_compat.disable_dispatch_modes():
                    node.meta["val"] = source.as_strided(value.shape, value.stride())

    def _get_node(self, tensor: Tensor) -> Node:
        if tensor not in self._nodes:
            node = self._nodes[tensor] = self._graph.placeholder(f"input_{len(self._graph.nodes)}")
            value = _create_meta_tensor(tensor)
            if isinstance(tensor, nn.Parameter) and value is not None:
                with torch_compat.disable_dispatch_modes():
                    value = nn.Parameter(value, requires_grad=False)
            node.meta["val"] = value
        return self._nodes[tensor]


def _create_meta_tensor(tensor: Tensor) -> Tensor | None:
    if tensor.is_nested or not torch_compat.has_plain_memory(tensor):
        return None
    with torch_compat.disable_dispatch_modes():  # a selective checkpoint would count the operator
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
