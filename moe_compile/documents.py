"""Document boundaries in packed sequences. No function here synchronizes with the host."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def find_restarts(position_ids: Tensor, padding: Tensor | None) -> Tensor:
    """Return [sequences, length], True where the position restarts after an earlier non-pad token of the row.

    `position_ids` is [sequences, length], or [axes, sequences, length] for a multimodal rotary embedding.
    `padding` is [sequences, length]. The positions of pad tokens are arbitrary, so they are skipped.
    """
    is_multimodal = position_ids.dim() == 3
    positions = position_ids.amax(0) if is_multimodal else position_ids
    valid_mask = torch.ones_like(positions, dtype=torch.bool) if padding is None else ~padding
    columns = torch.arange(positions.shape[-1], device=positions.device)
    previous = F.pad(torch.where(valid_mask, columns, -1).cummax(-1).values, (1, -1), value=-1)
    restarts = positions == 0
    if not is_multimodal:  # the positions within an image are not monotonic
        restarts = restarts | (positions < positions.gather(-1, previous.clamp(min=0)))
    return restarts & valid_mask & (previous >= 0)


def find_offset_starts(offsets: Tensor, token_count: int) -> Tensor:
    """Return [T], True at each token whose index is among the cumulative document lengths `offsets`."""
    starts = torch.zeros(token_count + 1, dtype=torch.bool, device=offsets.device)
    return starts.index_fill(0, offsets.flatten().long().clamp(0, token_count), True)[:-1]


def compute_document_indices(starts: Tensor) -> Tensor:
    """Return each token's document index, [sequences, length]. Each row and each True in `starts` begins a document."""
    starts = F.pad(starts[:, 1:], (1, 0), value=True)
    return (starts.flatten().cumsum(0) - 1).view(starts.shape)
