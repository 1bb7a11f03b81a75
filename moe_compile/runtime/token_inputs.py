"""The padding and the document indices that a graph takes after Dynamo's own inputs.

A graph may be a fragment that never sees the attention mask, so they are computed before it is called. As inputs,
they are copied into a CUDA graph at each replay and saved for a checkpoint's recomputation.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from moe_compile import documents, torch_compat
from moe_compile.errors import MoECompileError
from moe_compile.kernels.slots import Capacity
from moe_compile.padding import MaskError, flatten_grid, get_token_grid, has_query_axis, read_mask
from moe_compile.passes.fx_utils import get_fake_value, get_source_location
from moe_compile.passes.graph.fusion import FusedCallSite
from moe_compile.passes.graph.token_order import TokenOrder, find_token_orders
from moe_compile.runtime.call_context import CallContext
from moe_compile.runtime.token_arguments import DOCUMENT_OFFSETS, POSITION_IDS, is_in_decoder
from moe_compile.utils.devices import can_synchronize

InputGetter = Callable[[Node], Node]


@dataclass(frozen=True)
class _TokenLayout:
    """The tokens of one or more layers."""

    evaluate_shape: Callable[..., list[int]]  # from Dynamo's inputs
    order: TokenOrder
    device: torch.device
    param_indices: Sequence[int]  # of the first layer's parameters among Dynamo's inputs
    source: str


class TokenInputs:
    """One placeholder for each input type (padding or documents) and each distinct token layout."""

    def __init__(
        self, graph: Graph, sites: Sequence[FusedCallSite], param_indices: Sequence[Sequence[int]], call: CallContext
    ) -> None:
        """Must run before any site is lowered. `param_indices` has one entry per site."""
        self._graph, self._param_indices = graph, param_indices
        self._dynamo_inputs = [get_fake_value(node) for node in graph.find_nodes(op="placeholder")]
        self._placeholders: dict[Hashable, Node] = {}
        self._input_specs: list[tuple[torch.dtype, _TokenLayout]] = []
        self._checked_masks: set[Hashable] = set()
        self._arguments = call.wrapper.arguments
        self._capacity, self._input_grid = call.capacity, call.tokens.input_grid
        self._has_masks, self._has_boundaries = bool(call.tokens.masks), bool(call.tokens.boundaries)
        self._is_padding_required = call.capacity is not None or call.wrapper.options.collect_routing_stats
        self._is_flattened = [self._has_flattened_input(site) for site in sites]
        self._has_known_shape = [
            (batch := site.find_outer_batch()) is not None and self._make_evaluator(batch) is not None
            for site in (sites if self._has_masks else ())
        ]
        find_orders = functools.cache(find_token_orders)
        self._orders = [
            _find_order(site, find_orders) if self._has_masks or self._has_boundaries else TokenOrder.UNCHANGED
            for site in sites
        ]

    def _has_flattened_input(self, site: FusedCallSite) -> bool:
        """Return whether the site's tokens are the call's input flattened to [T, H], as in a graph fragment."""
        if self._capacity is None or self._input_grid is None or get_fake_value(batch := site.find_batch()).dim() > 2:
            return False
        token_count = torch_compat.get_hint(get_fake_value(batch).shape[0])
        return token_count == math.prod(self._input_grid) and bool(self._make_evaluator(batch))

    def get_capacity(self, site_index: int) -> Capacity | None:
        if self._capacity and self._input_grid and self._input_grid[1] == 1 and self._is_flattened[site_index]:
            return self._capacity.as_decoding_step()
        return self._capacity

    def make_getters(self, site_index: int, layer_path: str) -> tuple[InputGetter | None, InputGetter | None]:
        """Return the `padding` and `documents` arguments of `lower_call_site`."""
        get_input = functools.partial(self._get_placeholder, site_index, layer_path)
        has_padding = self._has_masks and (self._is_padding_required or self._has_known_shape[site_index])
        is_per_sequence = self._capacity is not None and self._capacity.scope == "sequence"
        has_documents = self._has_boundaries or (is_per_sequence and self._is_flattened[site_index])
        return (
            functools.partial(get_input, torch.bool) if has_padding else None,
            functools.partial(get_input, torch.int64) if has_documents else None,
        )

    def _make_evaluator(self, batch: Node) -> Callable[..., list[int]] | None:
        return torch_compat.make_shape_evaluator(get_fake_value(batch).shape[:-1], self._dynamo_inputs)

    def _get_placeholder(self, site_index: int, layer_path: str, dtype: torch.dtype, batch: Node) -> Node:
        """Return the graph input for the padding (`dtype` bool) or for the document indices (int64)."""
        shape, device, order = get_fake_value(batch).shape[:-1], get_fake_value(batch).device, self._orders[site_index]
        key = dtype, str(shape), device, order, is_in_decoder(layer_path)
        if key not in self._placeholders:
            evaluate_shape = self._make_evaluator(batch)
            if evaluate_shape is None:
                reason = f"the token count at {get_source_location(batch)} is data-dependent"
                if dtype == torch.bool:
                    raise MaskError(str(self._arguments.get_mask_name(layer_path)), reason)
                raise _make_document_error(POSITION_IDS, reason)
            name = f"moe_{'padding' if dtype == torch.bool else 'documents'}_{len(self._input_specs)}"
            node = torch_compat.append_graph_input(self._graph, name, [math.prod(shape)], dtype, device)
            indices, self._placeholders[key] = self._param_indices[site_index], node
            layout = _TokenLayout(evaluate_shape, order, device, indices, get_source_location(batch))
            self._input_specs.append((dtype, layout))
        return self._placeholders[key]

    def get_example_inputs(self) -> list[Tensor]:
        return [get_fake_value(node) for node in self._placeholders.values()]

    def compute_inputs(self, call: CallContext, dynamo_inputs: Sequence[Any]) -> list[Tensor]:
        results = []
        for dtype, layout in self._input_specs:
            shape, layer_path = layout.evaluate_shape(dynamo_inputs), ""
            if call.wrapper.has_decoder:  # the layers of an encoder and of a decoder may share a graph
                layer_path = call.wrapper.find_layer_path([dynamo_inputs[index] for index in layout.param_indices])
            grid = self._read_padding(call, layout, shape, layer_path)
            if dtype != torch.bool:
                grid = _read_documents(call, layout, shape, layer_path, grid)
            if grid is None:
                results.append(torch.zeros(math.prod(shape), dtype=dtype, device=layout.device))
            else:
                results.append(flatten_grid(grid, call.wrapper.options.batch_first).to(layout.device).contiguous())
        return results

    def _read_padding(
        self, call: CallContext, layout: _TokenLayout, shape: list[int], layer_path: str
    ) -> Tensor | None:
        """Return the padding mask, [sequences, length], or None if the layer has no mask."""
        options, mask_name = call.wrapper.options, call.wrapper.arguments.get_mask_name(layer_path)
        if mask_name is None or (mask := call.tokens.masks.get(mask_name)) is None:
            return None
        # Reading values synchronizes with an accelerator, so there each mask dtype and rank is checked only once.
        mask_key = (id(call.wrapper), mask.dtype, mask.dim()) if isinstance(mask, Tensor) and not mask.is_cpu else None
        check_values = mask_key is None or (mask_key not in self._checked_masks and can_synchronize(mask.device))
        try:
            padding = read_mask(mask, shape, mask_name, options.batch_first, check_values)
            if reason := _find_axis_error(call, layout, mask, padding.shape, layer_path):
                raise MaskError(mask_name, reason)
        except MaskError:
            if call.capacity is not None or options.collect_routing_stats:
                raise
            return None  # a dry run without a capacity, whose result does not depend on the padding
        if check_values and mask_key is not None:
            self._checked_masks.add(mask_key)
        return padding


def _find_order(site: FusedCallSite, find_orders: Callable[[Graph, int], dict[Node, TokenOrder]]) -> TokenOrder:
    token_count = torch_compat.get_hint(get_fake_value(site.node).shape[0])
    nodes = [site.node.all_input_nodes[0], site.find_outer_batch() if site.callers else None]
    return max(find_orders(node.graph, token_count).get(node, TokenOrder.UNCHANGED) for node in nodes if node)


def _find_order_error(call: CallContext, layout: _TokenLayout, grid: Sequence[int]) -> str | None:
    """Return an error reason if the layer's tokens may not be in the order of `grid`, although the sizes match."""
    order = call.token_order.apply_change(layout.order)
    if order == TokenOrder.PERMUTED:
        return f"the tokens are reordered before they reach the layer at {layout.source}"
    if order == TokenOrder.TRANSPOSED and call.wrapper.options.batch_first and grid[0] == grid[1]:
        return (
            f"the tokens at {layout.source} are transposed, and both axes have size {grid[0]}: "
            "pass batch_first=False if the layer takes [length, batch, H]"
        )
    return None


def _find_axis_error(
    call: CallContext, layout: _TokenLayout, mask: Tensor, grid: Sequence[int], layer_path: str
) -> str | None:
    """Return an error reason if `mask` may describe other tokens, although its shape matches."""
    if reason := _find_order_error(call, layout, grid):
        return reason
    (sequence_count, length), key_count = grid, mask.shape[-1]
    is_decoder, has_decoder_mask = is_in_decoder(layer_path), call.wrapper.arguments.has_decoder
    is_cached = key_count != length and not has_query_axis(mask, length)
    if not is_cached and (has_decoder_mask or not is_decoder):
        return None
    # An input is [sequences, length, ...], or [length, sequences, ...] under batch_first=False.
    step = 1 if call.wrapper.options.batch_first else -1
    matches, is_full_length_first = [], False
    for tensor in call.tokens.inputs:
        axes = tensor.shape[:2], tensor.shape[:2][::step]
        if (sequence_count, length) in axes:
            matches.append(tensor)
        elif (sequence_count, key_count) in axes and not matches:
            is_full_length_first = True
    if is_cached and (not matches or (is_full_length_first and not is_decoder)):
        return (
            f"it has {key_count} columns, and the layer at {layout.source} has {length} tokens per sequence, which "
            "are not the call's input: the columns cannot be those of a cache"
        )
    if is_decoder and not has_decoder_mask and len(matches) > 1 and matches[0].dtype == matches[1].dtype:
        return f"it may describe the encoder's input, and not the tokens of {layer_path}"
    return None


def _read_documents(
    call: CallContext, layout: _TokenLayout, shape: list[int], layer_path: str, padding: Tensor | None
) -> Tensor | None:
    """Return each token's document index, [sequences, length], or None if there are no tokens."""
    if (token_count := math.prod(shape)) == 0:
        return None
    batch_first, prefix = call.wrapper.options.batch_first, call.wrapper.arguments.get_prefix(layer_path)
    name = next((name for name in (DOCUMENT_OFFSETS, prefix + POSITION_IDS) if name in call.tokens.boundaries), None)
    boundaries = call.tokens.boundaries.get(name or "")
    input_grid, row_count = call.tokens.input_grid, 1 if padding is None else len(padding)
    if input_grid is not None and math.prod(input_grid) == token_count:
        row_count = input_grid[0]
    if boundaries is not None and name != DOCUMENT_OFFSETS and boundaries.dim() and boundaries.numel():
        row_count = token_count // boundaries.shape[-1]
    grid = get_token_grid(shape, row_count, batch_first)
    if boundaries is None or name is None or grid[1] == 1:
        return documents.compute_document_indices(torch.zeros(grid, dtype=torch.bool, device=layout.device))
    if reason := _find_order_error(call, layout, grid):
        raise _make_document_error(name, reason)
    if name == DOCUMENT_OFFSETS:
        return documents.compute_document_indices(documents.find_offset_starts(boundaries, token_count).view(grid))
    position_ids = boundaries[None] if boundaries.dim() == 1 else boundaries
    has_grid_shape = position_ids.dim() in (2, 3) and position_ids.shape[-2:] in (grid, (1, grid[1]))
    if not has_grid_shape or math.prod(grid) != token_count:
        reason = f"shape {tuple(boundaries.shape)} does not describe tokens of shape {tuple(shape)}"
        raise _make_document_error(name, f"{reason} under batch_first={batch_first}")
    padding = None if padding is None else padding.to(position_ids.device)
    restarts = documents.find_restarts(position_ids.expand(*position_ids.shape[:-2], *grid), padding)
    return documents.compute_document_indices(restarts)


def _make_document_error(argument_name: str, reason: str) -> MoECompileError:
    return MoECompileError(f'under scope="sequence", documents are read from {argument_name}, but {reason}')
