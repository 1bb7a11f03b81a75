"""Derives the padding mask of a layer's tokens from an attention mask, and rejects ambiguous masks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_compile.errors import MoECompileError

_MASK_THRESHOLD = -1e4  # a key is masked if its entry in an additive mask is at most this


class MaskError(MoECompileError):
    """An attention mask does not map unambiguously to a layer's tokens."""

    def __init__(self, mask_name: str, reason: str | None = None) -> None:
        super().__init__(
            mask_name  # unpickling passes the formatted message
            if reason is None
            else f"padding is read from {mask_name}, but {reason}. Set the option attention_mask_argument to the "
            "argument that marks this layer's non-pad tokens with 1, or to None if no token is padding"
        )


def get_token_grid(token_shape: Sequence[int], row_count: int, batch_first: bool) -> tuple[int, int]:
    """Return (sequence count, length). Flattened tokens are split into `row_count` sequences."""
    if len(token_shape) == 1:
        return row_count, token_shape[0] // max(row_count, 1)
    outer_size, inner_size = token_shape[0], math.prod(token_shape[1:])
    return (outer_size, inner_size) if batch_first else (inner_size, outer_size)


def flatten_grid(grid: Tensor, batch_first: bool) -> Tensor:
    """Flatten [sequences, length] in the order of the layer's tokens."""
    return (grid if batch_first else grid.T).reshape(-1)


def compute_padding(mask: Any, batch: Tensor, mask_name: str, batch_first: bool = True) -> Tensor:
    """Return [T], True at the pad tokens of `batch`, which has one row per token. Only shapes are validated."""
    return flatten_grid(read_mask(mask, batch.shape[:-1], mask_name, batch_first), batch_first).to(batch.device)


def read_mask(
    mask: Any, token_shape: Sequence[int], mask_name: str, batch_first: bool, check_values: bool = False
) -> Tensor:
    """Return [sequences, length], True at pad tokens. Only `check_values` synchronizes with the host."""
    if isinstance(mask, Tensor) and mask.dim() in (2, 4) and mask.shape[0] > 0:
        sequence_count, length = get_token_grid(token_shape, mask.shape[0], batch_first)
        has_queries = has_query_axis(mask, length)
        key_count = mask.shape[-1]
        is_broadcast = mask.shape[0] == 1 and (key_count == length or (has_queries and length > 1))
        if (
            (mask.shape[0] == sequence_count or is_broadcast)
            and sequence_count * length == math.prod(token_shape)
            and key_count >= length
            and (mask.dim() == 2 or has_queries or mask.shape[2] == 1)
        ):
            if check_values and mask.numel() and (reason := _find_value_error(mask)):
                raise MaskError(mask_name, reason)
            visible = mask if mask.dim() == 2 else _get_visibility(mask)
            if has_queries:
                valid_mask, is_certain = (_read_diagonal if key_count == length else _read_cached_queries)(visible)
                if check_values and not is_certain.all():
                    raise MaskError(mask_name, "its pattern does not show which queries attend to their own key")
            else:
                valid_mask = (visible if mask.dim() == 2 else visible[:, 0])[:, key_count - length :]
            return (valid_mask == 0).expand(sequence_count, length)
    actual = f"shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else f"type {type(mask).__name__}"
    raise MaskError(
        mask_name,
        f"a mask of {actual} does not describe tokens of shape {tuple(token_shape)} under batch_first={batch_first}: "
        "it must be [sequences, length] or [sequences, heads, length, keys]",
    )


def has_query_axis(mask: Tensor, length: int) -> bool:
    """Return whether `mask` has a row for each query. Otherwise it only marks keys."""
    return mask.dim() == 4 and mask.shape[2] == length


def _find_value_error(mask: Tensor) -> str | None:
    """Return an error reason unless `mask` is 1/0 or, for a 4-D float mask, additive."""
    if mask.dim() == 4 and mask.is_floating_point():
        if ((mask == 0) | (mask <= _MASK_THRESHOLD)).all():
            return None
        return f"a 4-D float mask must be additive, with values of 0 and of {_MASK_THRESHOLD:g} or less"
    if mask.dtype == torch.bool or mask.is_floating_point():
        if mask.is_floating_point() and not ((mask == 0) | (mask == 1)).all():
            return "it has values other than 0 and 1, as an additive mask does"
        # Without padding, an additive mask and one that is True at pad tokens look like this.
        return None if mask.any() else "it marks only padding, or follows the opposite convention"
    return "it has negative values, as an additive mask does" if mask.is_signed() and int(mask.min()) < 0 else None


def _get_visibility(mask: Tensor) -> Tensor:
    """Reduce a 4-D `mask` to bool [sequences, queries, keys]."""
    visible = mask > _MASK_THRESHOLD if mask.is_floating_point() else mask != 0
    return visible[:, 0] if visible.shape[1] == 1 else visible.any(1)


def _read_diagonal(visible: Tensor) -> tuple[Tensor, Tensor]:
    """Return (valid_mask, is_certain) without a KV cache: a valid token attends to itself, and no query to padding."""
    is_attended = visible.any(1)
    return is_attended, is_attended == visible.diagonal(dim1=1, dim2=2)


def _read_cached_queries(visible: Tensor) -> tuple[Tensor, Tensor]:
    """Return (valid_mask, is_certain) with a KV cache.

    The column of a query's own key is unknown, and differs among the sequences of a packed row. A valid token is the
    first to attend to its key. So n consecutive queries with the same last key are all valid if they add n keys. If
    they add one key, the first is valid and the others are padding.
    """
    attends = visible.any(2)
    if visible.shape[1] == 1:
        return attends, torch.ones_like(attends)
    # Some attention kernels need a pad query to attend to every key instead of none.
    is_partial = ~visible.all(2)
    is_unmasked = ~is_partial & (is_partial.long().cumsum(1) < is_partial.sum(1, keepdim=True))
    visible, attends = visible & ~is_unmasked[..., None], attends & ~is_unmasked
    key_count = visible.shape[2]
    new_key_counts = (visible & ~F.pad(visible[:, :-1], (0, 0, 1, 0))).sum(2)
    groups = torch.where(attends, visible.flip(2).to(torch.uint8).argmax(2), key_count)  # by the last key

    def sum_by_group(counts: Tensor) -> Tensor:
        return counts.new_zeros(len(groups), key_count + 1).scatter_add(1, groups, counts).gather(1, groups)

    group_sizes, group_key_counts = sum_by_group(torch.ones_like(groups)), sum_by_group(new_key_counts)
    valid_mask = attends & ((new_key_counts > 0) | (group_key_counts != 1))
    return valid_mask, ~attends | (group_sizes == 1) | (group_key_counts == 1) | (group_key_counts == group_sizes)
