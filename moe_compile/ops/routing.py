"""The formats in which user code stores its routing, and their conversion to the operator's ids and weights."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor


class RoutingFormat(NamedTuple):
    """`layout` is one of:

    "choices"   weights [T, k], or none
    "matrix"    weights [T, ..., E, ...], to be summed over all but the tokens and dimension `expert_dim`, which
                is negative; or [E, T, ...], if that is 0
    "tokens"    expert choice: ids and weights [..., E, C] or [..., C, E], with the experts at `expert_dim`
    """

    layout: str
    num_experts: int
    expert_dim: int = -1
    drops: bool = False  # a weight of zero marks an assignment that the layer's own capacity dropped
    repeats: bool = False  # a token's ids may repeat, though a matrix has each weight once
    below: str = "none"  # what a negative id means: "none", "wrap" or "clamp"
    above: str = "none"  # what an id of E or more means: "none" or "clamp"


def create_assignments(
    ids: list[Tensor], weights: Tensor | None, x: Tensor, *fields: object, kept: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return ids [T, k] and weights [T, k] for x [T, H]. `fields` are a RoutingFormat's, as graph constants.

    `kept` is false for the assignments that the layer's own capacity dropped.
    """
    routing_format = RoutingFormat(*fields)  # type: ignore[arg-type]
    token_count, num_experts = x.shape[0], routing_format.num_experts
    if routing_format.layout == "tokens":
        return _from_expert_choice(ids[0], weights, x, routing_format)
    columns = [tensor.reshape(token_count, -1) for tensor in ids]
    topk_ids = torch.cat(columns, 1) if len(columns) > 1 else columns[0]
    topk_ids = topk_ids if topk_ids.dtype in (torch.int32, torch.int64) else topk_ids.long()
    if routing_format.below != "none":
        topk_ids = torch.where(topk_ids < 0, topk_ids + num_experts if routing_format.below == "wrap" else 0, topk_ids)
    if routing_format.above == "clamp":
        topk_ids = topk_ids.clamp(max=num_experts - 1)
    if kept is not None:
        topk_ids = topk_ids.masked_fill(~kept.reshape(topk_ids.shape), num_experts)

    if weights is None:
        return topk_ids, x.new_ones(topk_ids.shape)
    if routing_format.layout == "matrix":
        if routing_format.expert_dim == 0:
            matrix = weights.reshape(num_experts, token_count, -1).sum(2).T
        else:
            inner_size = math.prod(weights.shape[weights.dim() + routing_format.expert_dim + 1 :])
            matrix = weights.reshape(token_count, -1, num_experts, inner_size).sum((1, 3))
        weights = matrix.gather(1, topk_ids.long().clamp(0, num_experts - 1))
    weights = weights.reshape(topk_ids.shape)
    weights = weights if weights.is_floating_point() else weights.to(x.dtype)
    if routing_format.repeats:
        topk_ids = topk_ids.masked_fill((topk_ids[:, :, None] == topk_ids[:, None, :]).tril(-1).any(2), num_experts)
    return (topk_ids.masked_fill(weights == 0, num_experts) if routing_format.drops else topk_ids), weights


def compute_range_scale(weights: Tensor, score_hidden: bool) -> Tensor:
    """Return a float32 power of two [1] such that the sum under `weights / scale` [T, k] fits the experts' dtype.

    With `score_hidden`, only the weighted terms are known to fit. All tokens share the scale, so that it does not
    change their priority under a capacity. The bound has 1% of slack: normalized weights sum to 1 up to rounding,
    and must get the same scale in torch and in onnxruntime.
    """
    bounds = 0.99 * weights.detach().float().abs().clamp(min=float(score_hidden)).sum(1).nan_to_num(1, 1)
    return torch.cat([bounds, bounds.new_ones(1)]).amax(0, keepdim=True).log2().ceil().exp2()


def _from_expert_choice(
    token_ids: Tensor, weights: Tensor | None, x: Tensor, routing_format: RoutingFormat
) -> tuple[Tensor, Tensor]:
    """Return one column per expert (k = E). The id is E wherever the expert did not choose the token."""
    num_experts = routing_format.num_experts
    weights = x.new_ones(token_ids.shape) if weights is None else weights.reshape(token_ids.shape)
    token_ids, weights = (tensor.movedim(routing_format.expert_dim, -1) for tensor in (token_ids.long(), weights))
    # The result is [groups, C, E].
    token_ids, weights = (tensor.reshape(-1, tensor.shape[-2], num_experts) for tensor in (token_ids, weights))
    size = (token_ids.shape[0], x.shape[0] // token_ids.shape[0], num_experts)
    experts = torch.arange(num_experts, device=x.device).expand_as(token_ids)
    ids = token_ids.new_full(size, num_experts).scatter(1, token_ids, experts)
    return ids.reshape(-1, num_experts), weights.new_zeros(size).scatter(1, token_ids, weights).reshape(-1, num_experts)
