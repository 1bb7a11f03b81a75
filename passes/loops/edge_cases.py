"""Tensor overrides for routings that a router rarely produces, but for which a loop could take another path."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_compile.passes.analysis.verification import RoutingCases
from moe_compile.passes.fx_utils import get_numel
from moe_compile.passes.loops.layer_tracer import TensorOverride
from moe_compile.passes.loops.program_slicing import VariableRef
from moe_compile.passes.loops.variable_search import LoopBoundary, VariableSearch

# Factors of consecutive tokens' weights. They distinguish the tests of `LoopRoutingFormat.weight_test`.
WEIGHT_FACTORS = ((1, 0, -1, 1, -1, 0, 1), (1, math.nan, 1, 0), (0,), (-1,))


def get_top_k(search: VariableSearch, boundary: LoopBoundary) -> int:
    columns = get_numel(search.get_node(search.graph, boundary.ids)) // search.token_count
    return columns // (search.trace.layer.num_experts if boundary.routing_format.one_hot else 1)


def _create_override(
    search: VariableSearch, variable: VariableRef | None, label: str, create: Callable[[Tensor], Tensor]
) -> list[TensorOverride]:
    return (
        [TensorOverride(search.steps.get_step_id(variable.position), variable.name, label, create)] if variable else []
    )


def _override_ids(
    search: VariableSearch, boundary: LoopBoundary, label: str, create_ids: Callable[[RoutingCases], Tensor]
) -> list[TensorOverride]:
    """Override the ids with the result of `create_ids`. An expert-choice layer gets no override."""
    if boundary.routing_format.layout == "tokens":
        return []
    num_experts, top_k = search.trace.layer.num_experts, get_top_k(search, boundary)

    def convert_ids(ids: Tensor) -> Tensor:
        token_count = ids.numel() // top_k // (num_experts if boundary.routing_format.one_hot else 1)
        topk_ids = create_ids(RoutingCases(token_count, top_k, num_experts))
        return (F.one_hot(topk_ids, num_experts) if boundary.routing_format.one_hot else topk_ids).view(ids.shape)

    return _create_override(search, boundary.ids, label, convert_ids) + _create_override(
        search, boundary.valid_mask, "all", torch.ones_like
    )


def balance_ids(search: VariableSearch, boundary: LoopBoundary, first_expert: int = 0) -> list[TensorOverride]:
    return _override_ids(
        search, boundary, f"balanced {first_expert}", lambda cases: cases.create_balanced(first_expert)
    )


def imbalance_ids(
    search: VariableSearch, boundary: LoopBoundary, first_expert: int = 0, shifts_last: bool = False
) -> list[TensorOverride]:
    label = f"imbalanced {first_expert} {shifts_last}"
    return _override_ids(
        search, boundary, label, lambda cases: cases.create_rotated_imbalance(first_expert, shifts_last)
    )


def _override_weights(
    search: VariableSearch, boundary: LoopBoundary, label: str, get_factors: Callable[[Tensor, Tensor], Tensor]
) -> list[TensorOverride]:
    """Multiply each nonzero weight by `get_factors(token_index, choice_index)`, if the loop tests the weights."""
    if not boundary.weight_tests:
        return []
    row_size = max(get_numel(search.get_node(search.graph, boundary.weights)) // search.token_count, 1)

    def apply_factors(weights: Tensor) -> Tensor:
        is_nonzero, tokens = weights != 0, torch.arange(weights.numel()) // row_size
        counts = is_nonzero.flatten().cumsum(0).cpu()
        factors = get_factors(tokens, counts - counts[tokens * row_size])
        return torch.where(is_nonzero, weights * factors.view(weights.shape).to(weights), 0)

    return _create_override(search, boundary.weights, label, apply_factors)


def scale_weights(
    search: VariableSearch, boundary: LoopBoundary, factors: Sequence[float], zeroes_last: bool = False
) -> list[TensorOverride]:
    """Multiply each token's weights by the next of `factors`. With `zeroes_last`, the last token's are zero."""

    def get_factors(tokens: Tensor, choices: Tensor) -> Tensor:
        return torch.tensor(factors)[tokens % len(factors)].masked_fill((tokens == tokens.max()) & zeroes_last, 0)

    return _override_weights(search, boundary, f"{factors} {zeroes_last}", get_factors)


def mix_weight_signs(search: VariableSearch, boundary: LoopBoundary) -> list[TensorOverride]:
    """Give adjacent choices of nine tokens every pair of a positive, a zero and a negative weight."""
    return _override_weights(
        search, boundary, "mixed", lambda tokens, choices: (tokens + choices * (tokens // 3)) % 3 - 1
    )


def isolate_weights(search: VariableSearch, boundary: LoopBoundary) -> Iterator[list[TensorOverride]]:
    """Yield routings in which only one token has nonzero weights, which a mask or a capacity may drop.

    They show whether a test of an expert's weights includes its dropped assignments.
    """

    def isolate_token(index: int) -> list[TensorOverride]:
        return _override_weights(
            search, boundary, f"only {index}", lambda tokens, _: tokens == index % (tokens.max() + 1)
        )

    drops_assignments = boundary.valid_mask or boundary.capacity or boundary.routing_format.one_hot
    for index in (0, -1, -2) if drops_assignments and " " in boundary.routing_format.weight_test else ():
        yield imbalance_ids(search, boundary) + _invalidate_masks(search, boundary) + isolate_token(index)


def invalidate_assignments(search: VariableSearch, boundary: LoopBoundary) -> list[TensorOverride]:
    """Invalidate the last token, and at most a quarter of an expert's other assignments, by masks and weights."""
    return _invalidate_masks(search, boundary) + scale_weights(
        search, boundary, (1, 1, 0, 1, 1, 1, 1), zeroes_last=True
    )


def _invalidate_masks(search: VariableSearch, boundary: LoopBoundary) -> list[TensorOverride]:
    row_size = (
        get_numel(search.get_node(search.graph, boundary.valid_mask)) // search.token_count
        if boundary.valid_mask
        else 1
    )

    def mask_entries(valid_mask: Tensor) -> Tensor:
        index = torch.arange(valid_mask.numel()).view(valid_mask.shape)
        return (index % (4 * row_size + 1) != 0) & (index < valid_mask.numel() - row_size)

    def mask_rows(mask: Tensor) -> Tensor:
        rows = torch.arange(mask.numel()).view(mask.shape) // mask.shape[-1]
        return mask * (rows % (4 * get_top_k(search, boundary) + 1) != 1).to(mask)

    one_hot_mask = boundary.ids if boundary.routing_format.one_hot else None
    overrides = _create_override(search, boundary.valid_mask, "invalid", mask_entries)
    return overrides + _create_override(search, one_hot_mask, "invalid", mask_rows)


def clear_masks(search: VariableSearch, boundary: LoopBoundary) -> list[TensorOverride]:
    """Invalidate all assignments, if `boundary` has a validity mask or a one-hot mask."""
    one_hot_mask = boundary.ids if boundary.routing_format.one_hot else None
    return _create_override(search, boundary.valid_mask or one_hot_mask, "cleared", torch.zeros_like)


def repeat_ids(search: VariableSearch, boundary: LoopBoundary) -> list[TensorOverride]:
    return _override_ids(search, boundary, "repeated", RoutingCases.create_repeated)


def insert_ids(search: VariableSearch, boundary: LoopBoundary, new_ids: Sequence[int]) -> list[TensorOverride]:
    """Replace the first id of each of the first tokens by one of `new_ids`."""

    def replace_first_ids(ids: Tensor) -> Tensor:
        rows = ids.reshape(-1, get_top_k(search, boundary)).clone()
        rows[: len(new_ids), 0] = torch.tensor(new_ids).to(rows)
        return rows.view(ids.shape)

    return _create_override(search, boundary.ids, str(new_ids), replace_first_ids)
