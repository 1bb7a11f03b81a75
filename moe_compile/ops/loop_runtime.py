"""The functions that lifted code calls in place of a loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moe_compile import torch_compat
from moe_compile.kernels.slots import append_to_buckets, count_loads
from moe_compile.ops import fused_experts, routing

# The tests by which a loop may select its assignments. They differ for a negative weight or NaN.
WEIGHT_TESTS: dict[str, Callable[[Tensor], Tensor]] = {
    "positive": lambda weights: weights > 0,
    "not_nonpositive": lambda weights: ~(weights <= 0),
    "nonzero": lambda weights: weights != 0,
}


class LoopRoutingFormat(NamedTuple):
    """How a loop's variables encode the routing. The first two fields mean the same as in `RoutingFormat`."""

    layout: str
    expert_dim: int = -1
    one_hot: bool = False  # the ids come as a mask [T, k, E], in which a row may be empty
    queue: str = ""  # the priority order under the loop's own capacity: by "tokens", or by "columns" of the ids
    scale: float = 1.0
    # The keys in WEIGHT_TESTS that an assignment must pass, joined by commas. With the prefix "row ", a test applies to
    # the sum of its token's weights. With "sum " or "any ", it applies to the sum of the weights that its expert has
    # retained, or to any of them. "early sum " and "early any " include the weights of dropped assignments.
    weight_test: str = ""


def create_assignments(
    routing_format: LoopRoutingFormat,
    num_experts: int,
    x: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    valid_mask: Tensor | None,
    capacity: int | None,
) -> tuple[Tensor, Tensor]:
    """Return ids [T, k] and weights [T, k] for x [T, H]. `valid_mask`, [T] or [T, k], is zero to drop one."""
    token_count = x.shape[0]
    if routing_format.one_hot:
        mask = (ids.reshape(-1, num_experts) != 0).long()
        ids = torch.where(mask.sum(1) > 0, mask.argmax(1), num_experts)
    ids, weights = routing.create_assignments(
        [ids], weights, x, routing_format.layout, num_experts, routing_format.expert_dim
    )
    tests = [test for test in routing_format.weight_test.split(",") if test]
    late_tests = [test for test in tests if test.startswith(("sum ", "any "))]
    ids = _apply_tests([test for test in tests if test not in late_tests], ids, weights, num_experts)
    if valid_mask is not None:
        ids = torch.where(valid_mask.reshape(token_count, -1) != 0, ids, num_experts)
    if capacity is not None:
        bucket_ids = torch.where((ids >= 0) & (ids < num_experts), ids, num_experts).long()
        ranks = torch.arange(ids.numel(), device=ids.device)
        ranks = ranks.view(-1, token_count).T if routing_format.queue == "columns" else ranks.view(token_count, -1)
        ids = torch.where(
            append_to_buckets(bucket_ids, ranks, bucket_ids.new_zeros(num_experts + 1))[0] < capacity, ids, num_experts
        )
    return _apply_tests(late_tests, ids, weights, num_experts), weights


def _apply_tests(tests: list[str], ids: Tensor, weights: Tensor, num_experts: int) -> Tensor:
    for mask in [_test_weights(test, ids, weights, num_experts) for test in tests]:
        ids = ids.masked_fill(~mask, num_experts)
    return ids


def _test_weights(test: str, ids: Tensor, weights: Tensor, num_experts: int) -> Tensor:
    """Return the mask [T, k] of the assignments that pass one test of `LoopRoutingFormat.weight_test`."""
    reduction, _, key = test.removeprefix("early ").rpartition(" ")
    if not reduction:
        return WEIGHT_TESTS[key](weights)
    if reduction == "row":
        return WEIGHT_TESTS[key](weights.sum(1, keepdim=True))
    index = torch.where((ids >= 0) & (ids < num_experts), ids, num_experts).long()
    terms = (weights.detach() if reduction == "sum" else WEIGHT_TESTS[key](weights)).float()
    totals = terms.new_zeros(num_experts + 1).index_add(0, index.flatten(), terms.flatten())
    return (WEIGHT_TESTS[key](totals) if reduction == "sum" else totals > 0)[index]


def run_layer(
    fields: tuple[str, int, bool, str, float, str],
    sizes: tuple[int, int],
    experts: str,
    dtype: torch.dtype,
    upcasts_sum: bool,
    params: list[Tensor],
    x: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    valid_mask: Tensor | None,
    base: Tensor | None,
    capacity: int | None,
) -> Tensor:
    """Return the layer's output [T, out_features]. `fields` are a LoopRoutingFormat's, and `sizes` are E and H.

    With `upcasts_sum`, the result is float32: the operator computes a convex combination, which fits `dtype`.
    """
    routing_format, (num_experts, in_features) = LoopRoutingFormat(*fields), sizes
    x = x.reshape(-1, in_features)
    ids, weights = create_assignments(routing_format, num_experts, x, ids, weights, valid_mask, capacity)
    max_expert_load = None if capacity is None else torch_compat.sym_max(torch_compat.sym_min(capacity, ids.numel()), 1)
    if upcasts_sum:
        scale = routing.compute_range_scale(weights, False)
        y = fused_experts.layer(x, ids, weights / scale, params, experts, max_expert_load, "auto", dtype) * scale
    else:
        y = fused_experts.layer(x, ids, weights, params, experts, max_expert_load, "auto", dtype)
    y = y if routing_format.scale == 1 else y * routing_format.scale
    return y if base is None else base.reshape(y.shape) + y


def update_load_counter(counter: Tensor, ids: Tensor, accumulates: bool) -> None:
    expert_loads = count_loads(ids, len(counter)).to(counter)
    with torch.no_grad():
        counter.copy_(counter + expert_loads if accumulates else expert_loads)


def get_autocast_dtype(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None
