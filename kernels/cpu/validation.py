"""Checks a call's tensors against its description, since the kernels access them by raw address."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from moe_compile.description import ExpertsSpec
from moe_compile.kernels.interface import KernelArgs

_get_dtype_and_device = operator.attrgetter("dtype", "is_cpu")  # no Python frame for each tensor


@functools.lru_cache(maxsize=256)
def _compute_min_sizes(experts: ExpertsSpec) -> list[int]:
    """Return the elements that each parameter must have. Raise ValueError if the weights do not form a layer."""
    H, I = experts.in_features, experts.intermediate_size
    if len(experts.ups) != experts.activation.arity:
        raise ValueError(f"{len(experts.ups)} up projections feed an activation of {experts.activation.arity} inputs")
    for projection, shape in (*((up, (I, H)) for up in experts.ups), (experts.down, (experts.out_features, I))):
        if projection.weight.shape != shape or (projection.bias and projection.bias.shape != shape[:1]):
            raise ValueError(f"expected a projection of shape {shape}, got {projection}")
    sizes = [0] * max(weight.get_param_indices(experts.num_experts).stop for weight in experts.get_weights())
    for weight in experts.get_weights():
        _, expert_stride = weight.expert_steps
        if min(weight.param_index, weight.offset, expert_stride, *weight.strides) < 0:
            raise ValueError(f"offsets and strides must not be negative, got {weight}")
        extent = sum((size - 1) * stride for size, stride in zip(weight.shape, weight.strides, strict=True))
        for source in weight.get_param_indices(experts.num_experts):
            sizes[source] = max(sizes[source], weight.offset + (experts.num_experts - 1) * expert_stride + extent + 1)
    return sizes


def check_tensor(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_cpu:
        raise ValueError(
            f"{name} must be a CPU tensor of shape {list(shape)} and dtype {dtype}, "
            f"got shape {list(tensor.shape)} and dtype {tensor.dtype} on {tensor.device}"
        )


def check_args(args: KernelArgs) -> None:
    x, topk_ids, params = args.x, args.topk_ids, args.params
    if topk_ids.dim() != 2 or topk_ids.dtype not in (torch.int64, torch.int32) or not topk_ids.is_cpu:
        raise ValueError(
            f"ids must be a CPU tensor [T, k] of int32 or int64, got shape {list(topk_ids.shape)} "
            f"and dtype {topk_ids.dtype} on {topk_ids.device}"
        )
    check_tensor("x", x, (topk_ids.shape[0], args.experts.in_features), x.dtype)
    check_tensor("weights", args.topk_weights, topk_ids.shape, args.topk_weights.dtype)
    min_sizes = _compute_min_sizes(args.experts)
    if len(params) < len(min_sizes):
        raise ValueError(f"the description reads {len(min_sizes)} parameters, got {len(params)}")
    if set(map(_get_dtype_and_device, params)) != {(x.dtype, True)} or not all(map(Tensor.is_contiguous, params)):
        raise ValueError(f"every parameter must be a contiguous CPU tensor of x's dtype {x.dtype}")
    if any(map(operator.lt, map(Tensor.numel, params), min_sizes)):
        index = next(index for index, size in enumerate(min_sizes) if params[index].numel() < size)
        raise ValueError(f"params[{index}] has {params[index].numel()} elements, but needs {min_sizes[index]}")


def check_linears(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> None:
    tensors = [x, *weights]
    for weight, bias in zip(weights, biases, strict=True):
        check_tensor("weight", weight, (weight.shape[0], x.shape[1]), x.dtype)
        if bias is not None:
            check_tensor("bias", bias, (weight.shape[0],), x.dtype)
            tensors.append(bias)
    if not (weights and x.is_cpu and all(map(Tensor.is_contiguous, tensors)) and all(map(Tensor.data_ptr, tensors))):
        raise ValueError("x, at least one weight, and the biases must be contiguous CPU tensors that are not empty")
