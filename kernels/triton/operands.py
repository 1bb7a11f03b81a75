"""Kernel operands: weights, biases and activations, passed by pointer, by address table or by TMA descriptor."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl
from moe_compile.description import ExpertWeight
from moe_compile.kernels.triton.helpers import is_in_bounds
from moe_compile.kernels.triton.heuristics import Tile
from moe_compile.kernels.triton.kernel_spec import KernelSpec
from moe_compile.kernels.triton.launch import BufferRef, LaunchPlan, TmaDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor


class MatrixLayout(NamedTuple):
    """The shape and strides of a weight view, as a kernel's compile-time constant."""

    out_features: int
    in_features: int
    out_stride: int
    in_stride: int
    offset: int
    expert_stride: int
    table_index: int = -1  # the index of expert 0 in the address table, or -1 for stacked weights
    is_aligned: bool = False  # every address in the table is a multiple of 16
    tma: bool = False
    is_paired: bool = False  # the descriptor's tiles have half of their columns from the next matrix in memory


class Operand(NamedTuple):
    """A pair of kernel arguments: a source and its `MatrixLayout`. Both are None for an absent weight or bias."""

    source: Any = None
    layout: Any = None

    def transpose(self) -> Operand:
        if self.layout is None:
            return self
        out_features, in_features, out_stride, in_stride, *rest = self.layout
        return Operand(self.source, MatrixLayout(in_features, out_features, in_stride, out_stride, *rest))


class RowMatrix(NamedTuple):
    """A matrix with a row for each token or slot, `stride` elements apart."""

    buffer: BufferRef
    row_count: int
    column_count: int
    stride: int

    @property
    def is_tma_addressable(self) -> bool:
        return self.buffer.is_aligned and self.row_count > 0 and self.stride * self.buffer.dtype.itemsize % 16 == 0

    def split_columns(self, slice_count: int) -> list[RowMatrix]:
        column_count = self.column_count // slice_count
        return [
            self._replace(buffer=self.buffer.advance(index * column_count), column_count=column_count)
            for index in range(slice_count)
        ]

    def describe_tiles(self, tile: Tile) -> TmaDescriptor:
        """Return the TMA descriptor of this matrix as the left operand of a matmul."""
        shape = [self.row_count, self.column_count]
        return describe_tiles(self.buffer, shape, [self.stride, 1], [tile.block_m, tile.block_k])


class TmaView(NamedTuple):
    """One matrix of every expert as TMA addresses it: [experts, outer axis, contiguous axis]."""

    buffer: BufferRef
    shape: list[int]
    strides: list[int]


class LayerCall(NamedTuple):
    """The arguments of a forward or backward while its launches are planned, with `BufferRef`s for tensors."""

    launches: LaunchPlan
    spec: KernelSpec
    token_count: int
    top_k: int
    capacity: int | None
    precision: str  # of tl.dot on fp32
    x: RowMatrix
    topk_ids: BufferRef
    topk_weights: BufferRef
    stacked_params: dict[int, BufferRef]
    address_table: BufferRef | None = None  # the entries of the AddressTable
    is_table_aligned: bool = False

    @property
    def assignment_count(self) -> int:
        return self.token_count * self.top_k

    @property
    def slot_count(self) -> int:
        return self.assignment_count if self.capacity is None else self.spec.experts.num_experts * self.capacity

    @property
    def scales_hidden(self) -> bool:
        """Whether the forward applies the routing weights to the down projection's input."""
        return self.spec.experts.requires_scaled_hidden(self.x.buffer.dtype)

    @property
    def scales_output(self) -> bool:
        """Whether the forward applies the routing weights in the combine."""
        return not (self.spec.experts.score_first or self.scales_hidden)

    def get_up_scales(self, scales: BufferRef) -> tuple[BufferRef | None, BufferRef | None]:
        """Return the up kernels' (preactivation_scales, hidden_scales), each the routing weights `scales` or None."""
        return scales if self.spec.experts.score_first else None, scales if self.scales_hidden else None

    def allocate_rows(self, row_count: int, column_count: int) -> RowMatrix:
        buffer = self.launches.allocate(self.x.buffer.dtype, row_count, column_count)
        return RowMatrix(buffer, row_count, column_count, column_count)

    def get_operand(self, view: ExpertWeight | None) -> Operand:
        if view is None:
            return Operand()
        out_features, in_features = (*view.shape, 1)[:2]
        out_stride, in_stride = (*view.strides, 0)[:2]
        layout = MatrixLayout(out_features, in_features, out_stride, in_stride, view.offset, view.expert_steps[1])
        if view.is_stacked:
            return Operand(self.stacked_params[view.param_index], layout)
        layout = layout._replace(table_index=view.param_index, is_aligned=self.is_table_aligned)
        return Operand(self.address_table, layout)

    def find_tma_view(self, weight: Operand) -> TmaView | None:
        """Return the TMA view of `weight`, or None if TMA cannot address it."""
        layout, itemsize = weight.layout, self.x.buffer.dtype.itemsize
        axes = [(layout.out_features, layout.out_stride), (layout.in_features, layout.in_stride)]
        (outer_size, outer_stride), (inner_size, inner_stride) = axes if layout.in_stride == 1 else axes[::-1]
        base, expert_stride = weight.source.advance(layout.offset), layout.expert_stride
        overlaps = outer_stride < inner_size or expert_stride < outer_size * outer_stride
        if layout.table_index >= 0 or inner_stride != 1 or overlaps:
            return None
        if not base.is_aligned or (outer_stride | expert_stride) * itemsize % 16:
            return None
        return TmaView(base, [self.spec.experts.num_experts, outer_size, inner_size], [expert_stride, outer_stride, 1])

    def use_tma(self, weight: Operand, block_n: int, block_k: int) -> Operand:
        """Return `weight` as a TMA descriptor of [block_k, block_n] tiles, or unchanged if TMA cannot address it."""
        view = self.find_tma_view(weight)
        if view is None:
            return weight
        block_shape = [1, block_n, block_k] if weight.layout.in_stride == 1 else [1, block_k, block_n]
        return Operand(describe_tiles(*view, block_shape), weight.layout._replace(tma=True))


def describe_tiles(buffer: BufferRef, shape: list[int], strides: list[int], block_shape: list[int]) -> TmaDescriptor:
    return TmaDescriptor(buffer, lambda base: TensorDescriptor(base, shape, strides, block_shape))


def flatten_pair(operands: list[Operand]) -> tuple[Any, ...]:
    """Return the four kernel arguments of one or two operands. Triton 3.6 rejects a descriptor in a tuple."""
    return (*operands[0], *(operands[1] if len(operands) > 1 else Operand()))


@triton.jit
def select_expert(source: tl.tensor, LAYOUT: tl.constexpr, expert: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return a pointer to the first element of `expert`, or `source` itself if it is a descriptor."""
    if LAYOUT.tma:
        base = source
    elif LAYOUT.table_index < 0:
        base = source + (expert.to(tl.int64) * LAYOUT.expert_stride + LAYOUT.offset)
    else:
        base = tl.load(source + LAYOUT.table_index + expert).to(tl.pointer_type(DTYPE))
        if LAYOUT.is_aligned:
            base = tl.multiple_of(base, 16)
        base += tl.cast(LAYOUT.offset, tl.int64)
    return base


@triton.jit
def _get_offset(LAYOUT: tl.constexpr, k_index: tl.tensor, n_index: tl.tensor) -> tl.tensor:
    return tl.cast(k_index, tl.int64) * LAYOUT.in_stride + tl.cast(n_index, tl.int64) * LAYOUT.out_stride


@triton.jit
def load_weight_tile(
    base: tl.tensor, LAYOUT: tl.constexpr, expert: tl.tensor, k_start: tl.tensor, n_start: tl.tensor,
    BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr, expert_mask: tl.tensor = None,
) -> tl.tensor:  # fmt: skip
    """Load the [BLOCK_K, BLOCK_N] tile at (k_start, n_start) from `select_expert`'s `base`, padded with zeros.

    If `base` and `expert_mask` have the shape [n, 1, 1], the result has the tiles of n experts.
    """
    if not LAYOUT.tma:
        k_offsets, n_offsets = tl.arange(0, BLOCK_K)[:, None], tl.arange(0, BLOCK_N)[None, :]
        tile_base = base + _get_offset(LAYOUT, k_start, n_start)
        mask = is_in_bounds(k_start + k_offsets, LAYOUT.in_features, BLOCK_K)
        mask = mask & is_in_bounds(n_start + n_offsets, LAYOUT.out_features, BLOCK_N)
        if expert_mask is not None:
            mask = mask & expert_mask
        tile = tl.load(tile_base + _get_offset(LAYOUT, k_offsets, n_offsets), mask=mask, other=0.0)
    elif LAYOUT.is_paired:
        tile = tl.trans(base.load([expert, 0, n_start, k_start]).reshape(BLOCK_N, BLOCK_K))
    elif LAYOUT.in_stride == 1:
        tile = tl.trans(base.load([expert, n_start, k_start]).reshape(BLOCK_N, BLOCK_K))
    else:
        tile = base.load([expert, k_start, n_start]).reshape(BLOCK_K, BLOCK_N)
    return tile


@triton.jit
def load_bias(base: tl.tensor, LAYOUT: tl.constexpr, columns: tl.tensor) -> tl.tensor:
    return tl.load(base + _get_offset(LAYOUT, 0, columns), mask=columns < LAYOUT.out_features, other=0.0).to(tl.float32)


@triton.jit
def add_bias(
    values: tl.tensor, bias: tl.tensor, LAYOUT: tl.constexpr, expert: tl.tensor, columns: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Add the bias of `expert` to `values`, if the layer has one."""
    if LAYOUT is not None:
        values += load_bias(select_expert(bias, LAYOUT, expert, DTYPE), LAYOUT, columns)
    return values
