"""Joins gate and up into one matrix where they are adjacent in memory, so that one matmul computes both."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from moe_compile.description import ExpertsSpec, ExpertWeight


class GateUpLayout(NamedTuple):
    matrices: tuple[ExpertWeight, ...]  # the up projections' weights, or one matrix [2·I, H] that joins the two
    is_joined: bool = False
    is_interleaved: bool = False  # the joined matrix has alternating rows instead of two halves
    is_swapped: bool = False  # the joined matrix starts with the activation's second input

    def split_results(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        """Convert the results [n, rows] of `matrices` to one view [n, I] for each up projection."""
        if not self.is_joined:
            return results
        first, second = (results[0][:, 0::2], results[0][:, 1::2]) if self.is_interleaved else results[0].chunk(2, 1)
        return (second, first) if self.is_swapped else (first, second)


@functools.lru_cache(maxsize=256)
def find_gate_up_layout(experts: ExpertsSpec) -> GateUpLayout:
    weights = tuple(up.weight for up in experts.ups)
    if len(weights) != 2:
        return GateUpLayout(weights)
    low, high = sorted(weights, key=lambda weight: weight.offset)
    (row_count, column_count), (row_stride, column_stride) = low.shape, low.strides
    distance = high.offset - low.offset
    is_interleaved = row_stride == 2 * distance
    if distance == 0 or replace(high, offset=low.offset) != low:
        return GateUpLayout(weights)
    if not is_interleaved and distance != row_count * row_stride:
        return GateUpLayout(weights)
    strides = (distance if is_interleaved else row_stride, column_stride)
    joined = replace(low, shape=(2 * row_count, column_count), strides=strides)
    return GateUpLayout((joined,), is_joined=True, is_interleaved=is_interleaved, is_swapped=low != weights[0])
