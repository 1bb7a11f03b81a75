"""Decomposes a router's `topk` on a GPU into reductions that Inductor fuses with the scores into one kernel.

It applies where Inductor has no such decomposition: on ROCm, and in torch 2.11.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_compile import torch_compat

_MAX_K = 16  # the kernel makes one pass over a row for each choice
_MAX_ROW_LENGTH = 1024  # the longest row that Inductor keeps in registers
_BIT_TYPES = {torch.bfloat16: torch.int16, torch.float16: torch.int16, torch.float32: torch.int32}


def get_decompositions() -> dict[Any, Callable[..., Any]]:
    """Return the decompositions to add to Inductor's for a graph with a fused layer on a GPU."""
    top_k = torch.ops.aten.topk.default
    is_decomposed = top_k in torch_compat.get_inductor_decompositions() and not torch.version.hip
    return {} if is_decomposed else {top_k: _decompose_top_k}


def _decompose_top_k(scores: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    is_rowwise = largest and scores.dim() > 0 and dim in (-1, scores.dim() - 1)
    if not (is_rowwise and scores.is_cuda and scores.dtype in _BIT_TYPES):
        return NotImplemented
    row_length = scores.shape[-1]
    if torch_compat.is_symbolic(k) or torch_compat.is_symbolic(row_length) or not 0 < k <= min(_MAX_K, row_length):
        return NotImplemented
    return select_top_k(scores, k) if row_length <= _MAX_ROW_LENGTH else NotImplemented


def select_top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return `scores.topk(k)` as ATen's CUDA kernel does: NaN is the largest, and the lowest index wins a tie."""
    bit_count, row_length = 8 * scores.element_size(), scores.shape[-1]
    largest, key_type = 2 ** (bit_count - 1) - 1, torch.int32 if bit_count == 16 else torch.int64
    bits = scores.view(_BIT_TYPES[scores.dtype]).to(key_type)
    # A key orders by the score, and then by the index in reverse, so the keys of a row are distinct.
    ordered = torch.where(scores.isnan(), largest, torch.where(bits < 0, bits ^ largest, bits))
    keys = ordered * 2**bit_count + torch.arange(row_length - 1, -1, -1, dtype=key_type, device=scores.device)
    keys = torch_compat.realize_tensor(keys)  # each pass must see the same rounding of the scores
    top_keys = [keys.amax(-1, keepdim=True)]
    while len(top_keys) < k:
        top_keys.append(torch.where(keys < top_keys[-1], keys, torch.iinfo(key_type).min).amax(-1, keepdim=True))
    indices = row_length - 1 - (torch.cat(top_keys, -1) & largest).long()
    return scores.gather(-1, indices), indices
