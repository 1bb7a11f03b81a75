"""Sorts the assignments by expert, and splits the slots into segments whose rows fit in the cache."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moe_compile.description import ExpertWeight, Projection
from moe_compile.kernels.interface import KernelArgs
from moe_compile.kernels.torch.blas import ROW_STEP, BlasMatmuls

_MAX_SEGMENT_ELEMENTS = 1 << 19  # the elements in a segment's largest tensor, unless one expert has more


@dataclass(slots=True)
class Segment:
    """The assignments of a few experts. Only the matmuls go expert by expert.

    Each of `row_ranges` is rounded up to a multiple of ROW_STEP, so it overlaps the next. Padding rows follow the last.
    """

    args: KernelArgs
    matmuls: BlasMatmuls
    expert_ids: list[int]
    loads: list[int]
    row_ranges: list[slice]
    slots: slice
    assignments: Tensor  # [size], without the padding rows
    tokens: Tensor  # [rows]
    row_weights: Tensor  # [rows, 1]: the routing weights, at least fp32

    @property
    def size(self) -> int:
        return self.slots.stop - self.slots.start

    def select_experts(self, expert_weight: ExpertWeight) -> list[Tensor]:
        return [expert_weight.select(self.args.params, expert) for expert in self.expert_ids]

    def apply_linear(self, rows: Tensor, matrix: ExpertWeight, allows_transposed: bool = False) -> Tensor:
        return self.matmuls.apply_linear(rows, self.row_ranges, self.select_experts(matrix), allows_transposed)

    def compute_input_gradient(self, grads: Tensor, matrix: ExpertWeight) -> Tensor:
        transposed = [weight.T for weight in self.select_experts(matrix)]
        return self.matmuls.apply_linear(grads, self.row_ranges, transposed)[: self.size]

    def add_bias(self, rows: Tensor, projection: Projection) -> Tensor:
        if projection.bias is not None:
            biases = self.select_experts(projection.bias)
            for expert_rows, bias in zip(rows[: self.size].split(self.loads), biases, strict=True):
                expert_rows += bias
        return rows

    def gather_rows(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.tokens).to(self.matmuls.dtype)

    def scatter_add(self, rows: Tensor, out: Tensor) -> None:
        """Add each row to its token's row of `out`, in a fixed order. A token may have several rows."""
        tokens, rows = self.tokens[: self.size], rows.contiguous()[: self.size].to(out.dtype)
        if out.is_cpu:
            out.index_add_(0, tokens, rows)
        else:  # `index_add_` uses atomic additions on a GPU, and this operator uses them on a CPU
            out.index_put_((tokens,), rows, accumulate=True)


def split_into_segments(args: KernelArgs) -> Iterator[Segment]:
    """Yield the segments of the experts that have assignments. NumPy's calls cost less than torch's on a few ids."""
    experts, matmuls, num_experts = args.experts, BlasMatmuls(args.x), args.experts.num_experts
    flat_ids = args.topk_ids.cpu().numpy().reshape(-1)
    # Viewed as unsigned, a negative id is large too. NumPy sorts 16-bit keys by radix.
    key_dtype = np.uint16 if num_experts < 1 << 16 else np.int64
    flat_ids = np.minimum(flat_ids.view(f"u{flat_ids.itemsize}"), num_experts).astype(key_dtype)
    loads = np.bincount(flat_ids, minlength=num_experts + 1)[:num_experts].tolist()
    args.check_max_load(max(loads, default=0))
    assignments = flat_ids.argsort(kind="stable")[: sum(loads)]  # as token · k + choice, expert by expert
    order = torch.from_numpy(np.concatenate([assignments, np.zeros(ROW_STEP, assignments.dtype)])).to(args.x.device)
    tokens = order // args.topk_ids.shape[1]
    row_weights = args.topk_weights.view(-1, 1)[order].to(torch.promote_types(args.x.dtype, torch.float32))
    max_features = max(experts.in_features, len(experts.ups) * experts.intermediate_size, experts.out_features)
    max_slots = _MAX_SEGMENT_ELEMENTS // max_features
    pending = [(expert, load) for expert, load in enumerate(loads) if load][::-1]
    end = 0
    while pending:
        start, expert_ids, segment_loads, row_ranges = end, [], [], []
        while pending and (end == start or end - start + pending[-1][1] <= max_slots):
            expert, load = pending.pop()
            expert_ids.append(expert)
            segment_loads.append(load)
            row_ranges.append(slice(end - start, end - start + load + -load % ROW_STEP))
            end += load
        slots, rows = slice(start, end), slice(start, start + max(row_range.stop for row_range in row_ranges))
        yield Segment(
            args, matmuls, expert_ids, segment_loads, row_ranges, slots, order[slots], tokens[rows], row_weights[rows]
        )
