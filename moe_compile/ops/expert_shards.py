"""One rank's shard of a layer's experts: E / rank_count consecutive experts."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from moe_compile.description import ExpertsSpec, ExpertWeight, Projection


def shard_experts[Param](
    experts: ExpertsSpec, params: Sequence[Param], rank: int, rank_count: int
) -> tuple[ExpertsSpec, list[Param]]:
    """Return the description and the parameters of the experts of `rank`. Stacked `params` are already sharded."""
    experts_per_rank = experts.num_experts // rank_count
    local_params: list[Param] = []
    local_indices: dict[int, int] = {}

    def shard_weight(weight: ExpertWeight) -> ExpertWeight:
        index_step, expert_stride = weight.expert_steps
        if weight.param_index not in local_indices:
            local_indices[weight.param_index] = len(local_params)
            start = rank * experts_per_rank * index_step
            local_params.extend(params[start + index] for index in weight.get_param_indices(experts_per_rank))
        weight = dataclasses.replace(weight, param_index=local_indices[weight.param_index])
        if not weight.is_stacked:
            return weight
        span = experts.num_experts * expert_stride  # a stride over all experts, which shrinks with the shard

        def shard_stride(stride: int) -> int:
            return stride // span * (span // rank_count) + stride % span

        strides, offset = tuple(map(shard_stride, weight.strides)), shard_stride(weight.offset)
        return dataclasses.replace(weight, strides=strides, offset=offset)

    *ups, down = (
        Projection(shard_weight(projection.weight), projection.bias and shard_weight(projection.bias))
        for projection in (*experts.ups, experts.down)
    )
    return dataclasses.replace(experts, num_experts=experts_per_rank, ups=tuple(ups), down=down), local_params


def find_expert_dimension(
    weight: ExpertWeight, num_experts: int, shape: Sequence[int], strides: Sequence[int]
) -> int | None:
    """Return the dimension of a stacked tensor whose `num_experts` equal chunks are the experts, or None."""
    assert weight.expert_stride is not None
    span = num_experts * weight.expert_stride
    axes = zip(weight.shape, weight.strides, strict=True)
    extent = weight.offset % span + sum((size - 1) * (stride % span) for size, stride in axes)
    dims = [dim for dim, size in enumerate(shape) if size % num_experts == 0 and size * strides[dim] == span]
    return dims[0] if dims and extent < weight.expert_stride else None
