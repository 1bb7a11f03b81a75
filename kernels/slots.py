"""Capacity-limited slot assignment, in static-shape tensor code that compiles and exports.

The option `priority` gives every assignment a priority rank. Each expert keeps its C assignments of the lowest rank.
No result depends on how a sort breaks ties, and no tensor has T·k·E elements.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_compile import torch_compat
from moe_compile.errors import MoECompileError

_REROUTING_ROUNDS = 2
_MAX_TOKENS = 2**31


def _rank_by_position(weights: Tensor, choice_ranks: Tensor) -> Tensor:
    return _make_row_indices(weights)[:, None] * weights.shape[1] + choice_ranks


def _rank_by_choice(weights: Tensor, choice_ranks: Tensor) -> Tensor:
    return choice_ranks * weights.shape[0] + _make_row_indices(weights)[:, None]


def _rank_by_score(weights: Tensor, choice_ranks: Tensor) -> Tensor:
    return _compute_ranks(weights.flatten()).view(weights.shape)


def _rank_by_token(weights: Tensor, choice_ranks: Tensor) -> Tensor:
    return choice_ranks * weights.shape[0] + _compute_ranks(weights.amax(1))[:, None]


# The values of the option `priority`. The options, the tuner and the export all read this table.
# Each maps the weights [T, k] and their ranks within a token to the priority ranks [T, k], a permutation of range(T·k).
_PRIORITY_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "position": _rank_by_position,
    "choice": _rank_by_choice,
    "score": _rank_by_score,
    "token": _rank_by_token,
}
PRIORITIES = tuple(_PRIORITY_FUNCTIONS)
CAUSAL_PRIORITIES = ("position",)  # under the others, a later token can take an earlier one's slot


@dataclass(frozen=True)
class Capacity:
    """The capacity options of one call. Exactly one of `capacity_factor` and `expert_capacity` is set."""

    capacity_factor: float | None = None
    expert_capacity: int | None = None
    rounding: str = "floor"
    min_capacity: int = 1
    priority: str = "position"
    overflow: str = "drop"
    renormalize: bool = False
    scope: str = "batch"
    batch_first: bool = True  # False if the tokens are rows of [length, sequences]
    training: bool = False  # whether it is the capacity of training mode
    decoding: bool = False  # the call has one token for each sequence, although the tokens' shape does not show it

    def __post_init__(self) -> None:
        # Precomputed, because Dynamo cannot trace the parsing of a float.
        self._decimal: tuple[int, int]
        object.__setattr__(self, "_decimal", Fraction(str(self.capacity_factor or 0)).as_integer_ratio())

    def as_decoding_step(self) -> Capacity:
        return replace(self, decoding=True)

    def is_decoding_step(self, sequence_length: int) -> bool:
        """Return whether a call has one token for each sequence, and is not a training step."""
        return not (self.training and torch.is_grad_enabled()) and (self.decoding or bool(sequence_length == 1))

    def compute_capacity(self, token_count: int, sequence_length: int, top_k: int, num_experts: int) -> int:
        """Return C, per sequence under that scope. The first two sizes may be symbolic, and get no guard."""
        if self.expert_capacity is not None:
            return self.expert_capacity
        if self.scope == "sequence":
            token_count = sequence_length
        if self.is_decoding_step(sequence_length):
            return token_count
        return self._apply_factor(token_count, top_k, num_experts)

    def compute_usable_capacity(self, token_count: int, sequence_length: int, top_k: int, num_experts: int) -> int:
        """Return C, clamped to the number of assignments that compete for the slots. A token's ids may repeat."""
        capacity = self.compute_capacity(token_count, sequence_length, top_k, num_experts)
        if self.expert_capacity is None:
            return capacity
        return torch_compat.sym_min(capacity, (sequence_length if self.scope == "sequence" else token_count) * top_k)

    def compute_document_capacities(self, documents: Tensor, top_k: int, num_experts: int) -> Tensor:
        """Return [T]: the usable C of each document index. `documents` [T] has each token's document, in [0, T)."""
        lengths = torch.zeros_like(documents).scatter_add(0, documents, torch.ones_like(documents))
        if self.expert_capacity is not None:
            return (lengths * top_k).clamp(max=min(self.expert_capacity, torch.iinfo(torch.int64).max))
        capacities = self._apply_factor(lengths, top_k, num_experts)
        return torch.where(lengths == 1, lengths, capacities) if self.is_decoding_step(1) else capacities

    def _apply_factor(self, token_count: Any, top_k: int, num_experts: int) -> Any:
        """Return the C that `capacity_factor` gives for `token_count`, which is a size or an int64 tensor."""
        numerator = self._decimal[0] * operator.index(top_k)
        denominator = self._decimal[1] * operator.index(num_experts)
        if numerator >= denominator:
            return token_count
        rounds_up = self.rounding == "ceil"
        numerator, denominator = _limit_denominator(numerator, denominator, rounds_up)
        capacity = (token_count * numerator + (denominator - 1 if rounds_up else 0)) // denominator
        if isinstance(token_count, Tensor):
            return capacity.clamp(min=self.min_capacity).minimum(token_count)
        return torch_compat.sym_min(torch_compat.sym_max(capacity, self.min_capacity), token_count)


def _limit_denominator(numerator: int, denominator: int, rounds_up: bool) -> tuple[int, int]:
    """Return a fraction whose multiples round like this one's for every T, but do not overflow int64 in compiled code.

    It is the nearest one on the side of the rounding with a denominator of at most `_MAX_TOKENS`: a convergent or a
    semiconvergent of the continued fraction.
    """
    (p0, q0), (p1, q1), is_above = (0, 1), (1, 0), True
    while denominator:
        quotient = numerator // denominator
        if q0 + quotient * q1 > _MAX_TOKENS:
            steps = (_MAX_TOKENS - q0) // q1
            return (p1, q1) if is_above == rounds_up else (p0 + steps * p1, q0 + steps * q1)
        (p0, q0), (p1, q1), is_above = (p1, q1), (p0 + quotient * p1, q0 + quotient * q1), not is_above
        numerator, denominator = denominator, numerator - quotient * denominator
    return p1, q1


class SlotAssignment(NamedTuple):
    topk_ids: Tensor  # [T, k], int64. E where dropped, at padding, and where there was no expert
    topk_weights: Tensor  # [T, k]. Zero where the id is E
    slots: Tensor  # [T, k], int64: unique within the expert, in [0, max_expert_load). Zero where the id is E
    max_expert_load: int  # an upper bound on every expert's load, summed over all sequences
    dropped_count: Tensor  # 0-d, int64


def assign_slots(
    topk_ids: Tensor,
    topk_weights: Tensor,
    num_experts: int,
    config: Capacity,
    sequence_length: int,
    router_scores: Tensor | None = None,
    padding: Tensor | None = None,
    documents: Tensor | None = None,
) -> SlotAssignment:
    """Apply the capacity of `config` to the router's `topk_ids` and `topk_weights` [T, k].

    An id outside [0, E) and its weight are ignored. A NaN weight has the lowest priority. Rerouting reads
    `router_scores` [T, E], and never selects an expert whose score is -inf or NaN. `padding` [T] is True at pad tokens.
    Under scope="sequence", `documents` [T] replaces the rows as sequences: it has an index in [0, T) for each token,
    equal within a document and in ascending order of the documents.
    """
    documents = documents if config.scope == "sequence" else None
    is_length_first = not config.batch_first and sequence_length != 0
    if is_length_first:
        topk_ids, topk_weights, router_scores, padding, documents = _transpose_rows(
            sequence_length, topk_ids, topk_weights, router_scores, padding, documents
        )
    if config.overflow == "reroute" and router_scores is None:
        raise MoECompileError(
            'overflow="reroute" needs a score for every token and expert, and this router\'s top-k reads none: '
            'use overflow="drop"'
        )
    # operator.index specializes a symbolic size, which k and E are under dynamic=True.
    token_count, top_k, num_experts = topk_ids.shape[0], operator.index(topk_ids.shape[1]), operator.index(num_experts)
    capacity: int | Tensor
    if documents is None:
        capacity = config.compute_usable_capacity(token_count, sequence_length, top_k, num_experts)
        sequence_count = token_count // sequence_length if config.scope == "sequence" and sequence_length != 0 else 1
        sequence_ids = topk_ids.new_zeros(1, 1, dtype=torch.int64)
        if config.scope == "sequence":
            sequence_ids = (_make_row_indices(topk_ids) // sequence_length)[:, None].long()
        first_slot, max_expert_load = sequence_ids * capacity, sequence_count * capacity
    else:
        capacities = config.compute_document_capacities(documents, top_k, num_experts)
        sequence_count, sequence_ids = token_count, documents[:, None]
        capacity, first_slot = capacities[sequence_ids], (capacities.cumsum(0) - capacities)[sequence_ids]
        max_expert_load = token_count if config.expert_capacity is None else token_count * top_k
    topk_ids = topk_ids.long()
    valid_mask = (topk_ids >= 0) & (topk_ids < num_experts)
    if padding is not None:
        valid_mask = valid_mask & ~padding[:, None]
    topk_ids = torch.where(valid_mask, topk_ids, num_experts)

    selection_scores = torch.where(valid_mask, _make_comparable(topk_weights), -math.inf)
    choice_ranks = _compute_row_ranks(selection_scores)
    priority_ranks = _PRIORITY_FUNCTIONS[config.priority](selection_scores, choice_ranks)
    # Each sequence has a bucket for each expert, and one more for the invalid assignments.
    first_bucket = sequence_ids * (num_experts + 1)
    bucket_sizes = topk_ids.new_zeros(sequence_count * (num_experts + 1))
    positions, bucket_sizes = append_to_buckets(first_bucket + topk_ids, priority_ranks, bucket_sizes)
    kept_mask = valid_mask & (positions < capacity)

    if config.overflow == "reroute" and router_scores is not None:
        fallback_experts = _find_fallback_experts(router_scores, topk_ids, min(_REROUTING_ROUNDS * top_k, num_experts))
        attempt_counts = topk_ids.new_zeros(token_count, 1)
        for _ in range(_REROUTING_ROUNDS):
            overflow_mask = valid_mask & ~kept_mask
            overflow_ranks = (overflow_mask[:, None, :] & (choice_ranks[:, None, :] < choice_ranks[:, :, None])).sum(2)
            columns = (attempt_counts + overflow_ranks).clamp(max=fallback_experts.shape[1] - 1)
            new_ids = torch.where(overflow_mask, fallback_experts.gather(1, columns), num_experts)
            attempt_counts = attempt_counts + overflow_mask.sum(1, keepdim=True)
            new_positions, bucket_sizes = append_to_buckets(first_bucket + new_ids, priority_ranks, bucket_sizes)
            rerouted_mask = (new_ids < num_experts) & (new_positions < capacity)
            topk_ids = torch.where(rerouted_mask, new_ids, topk_ids)
            positions, kept_mask = torch.where(rerouted_mask, new_positions, positions), kept_mask | rerouted_mask

    topk_ids, slots = torch.where(kept_mask, topk_ids, num_experts), torch.where(kept_mask, first_slot + positions, 0)
    if config.renormalize:
        topk_weights = _renormalize_weights(topk_weights, valid_mask, kept_mask)
    else:
        topk_weights = torch.where(kept_mask, topk_weights, 0)
    if is_length_first:
        topk_ids, topk_weights, slots = _transpose_rows(token_count // sequence_length, topk_ids, topk_weights, slots)
    return SlotAssignment(topk_ids, topk_weights, slots, max_expert_load, dropped_count=(valid_mask & ~kept_mask).sum())


def _transpose_rows(outer_size: int, *tensors: Tensor | None) -> list[Any]:
    """Reorder the rows [a·b, ...] of each tensor from [a, b] to [b, a], where a is `outer_size`. None stays None."""

    def transpose_tensor(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (outer_size, rows.shape[0] // outer_size)).transpose(0, 1).flatten(0, 1).contiguous()

    return [None if rows is None else transpose_tensor(rows) for rows in tensors]


def count_loads(topk_ids: Tensor, num_experts: int) -> Tensor:
    """Return [E], int64: the number of occurrences of each expert. Unlike `bincount`, it needs no host sync."""
    flat_ids = topk_ids.flatten().long()
    flat_ids = torch.where((flat_ids >= 0) & (flat_ids < num_experts), flat_ids, num_experts)
    return flat_ids.new_zeros(num_experts + 1).scatter_add(0, flat_ids, torch.ones_like(flat_ids))[:num_experts]


def append_to_buckets(buckets: Tensor, priority_ranks: Tensor, bucket_sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Append assignments [T, k] to their buckets in priority order. Return their positions and the new bucket sizes."""
    flat_buckets = buckets.flatten()
    added_counts = torch.zeros_like(bucket_sizes).scatter_add(0, flat_buckets, torch.ones_like(flat_buckets))
    bucket_sizes = bucket_sizes + added_counts
    order = (flat_buckets * flat_buckets.shape[0] + priority_ranks.flatten()).sort().indices
    positions = _invert_permutation(order) + (bucket_sizes - added_counts.cumsum(0)).gather(0, flat_buckets)
    return positions.view(buckets.shape), bucket_sizes


def _find_fallback_experts(router_scores: Tensor, topk_ids: Tensor, fallback_count: int) -> Tensor:
    """Return [T, fallback_count + 1]: each token's best unselected experts, the lower id first on a tie, and then E."""
    num_experts = router_scores.shape[1]
    router_scores = F.pad(_make_comparable(router_scores), (0, 1)).scatter(1, topk_ids, -math.inf)[:, :num_experts]
    threshold = router_scores.topk(fallback_count).values[:, -1:]
    tiers = (router_scores > threshold).int() + (router_scores >= threshold).int()
    sort_keys = tiers * num_experts - torch.arange(num_experts, dtype=torch.int32, device=topk_ids.device)
    experts = sort_keys.topk(fallback_count).indices
    best_scores = router_scores.gather(1, experts)
    fallbacks = topk_ids.new_full((topk_ids.shape[0], fallback_count + 1), num_experts)
    ranks = _compute_row_ranks(best_scores)
    return fallbacks.scatter(1, ranks, torch.where(best_scores > -math.inf, experts, num_experts))


def _renormalize_weights(topk_weights: Tensor, valid_mask: Tensor, kept_mask: Tensor) -> Tensor:
    upcast_weights = topk_weights.to(torch.promote_types(topk_weights.dtype, torch.float32))
    kept_weights = torch.where(kept_mask, upcast_weights, 0)
    valid_sum = torch.where(valid_mask, upcast_weights, 0).sum(1, keepdim=True)
    kept_sum = kept_weights.sum(1, keepdim=True)
    scale = torch.where(kept_sum == 0, 1, valid_sum) / torch.where(kept_sum == 0, 1, kept_sum)
    return torch.where(kept_mask, kept_weights * scale, 0).to(topk_weights.dtype)


def _make_comparable(values: Tensor) -> Tensor:
    values = values.detach().to(torch.promote_types(values.dtype, torch.float32))
    return torch.where(values > -math.inf, values, -math.inf)  # not isnan, which OpenVINO miscompiles after a division


def _compute_ranks(values: Tensor) -> Tensor:
    """Return the index of each of `values` [N] in a stable descending sort."""
    sorted_values, order = values.sort(descending=True)
    previous_values = sorted_values.gather(0, (_make_row_indices(values) - 1).clamp(min=0))
    tie_groups = (sorted_values != previous_values).long().cumsum(0)
    return _invert_permutation(order.gather(0, (tie_groups * values.shape[0] + order).sort().indices))


def _compute_row_ranks(values: Tensor) -> Tensor:
    """Return the ranks within each row of `values` [T, k]. Rows are short, so it compares all pairs, without a sort."""
    columns = torch.arange(values.shape[1], device=values.device)
    left, right = values[:, :, None], values[:, None, :]
    return ((right > left) | ((right == left) & (columns < columns[:, None]))).sum(2)


def _invert_permutation(permutation: Tensor) -> Tensor:
    return torch.zeros_like(permutation).scatter(0, permutation, _make_row_indices(permutation))


def _make_row_indices(rows: Tensor) -> Tensor:
    return torch.arange(rows.shape[0], device=rows.device)
