"""The structures that Python, the Numba loops and the generated tiles share.

Every field is an int64. Addresses, offsets, strides and sizes count bytes. Widths, depths and counts count elements.
"""

from __future__ import annotations

import ctypes
import inspect
from typing import Any

CACHE_LINE = 64
DOT_TILE_ROWS, OUTER_TILE_ROWS = 3, 6
DEPTH_STREAM_COUNT = 4  # rows of B that the direct streaming tile reads side by side
PACKED_UNROLL = 4  # words between two prefetches of the packed tile
TOKENS_PER_TASK = 32  # in the phases that only convert or clear rows

# Indices into `KernelCall.matrices`. The second up projection follows the first. A gradient is at index + GRADIENT.
UP, DOWN, UP_BIAS, DOWN_BIAS, GRADIENT = 0, 2, 3, 5, 6
MATRIX_COUNT = 2 * GRADIENT


def define_struct[T: type](declaration: T) -> T:
    """Give a `ctypes.Structure` one field for each annotation."""
    annotations = inspect.get_annotations(declaration, eval_str=True)
    fields: Any = [
        (name, ctypes.c_int64 if field_type is int else field_type) for name, field_type in annotations.items()
    ]
    declaration._fields_ = fields  # type: ignore[attr-defined]
    return declaration


@define_struct
class Prefetcher(ctypes.Structure):
    """A cursor over the rows of the next block of B. Tiles advance it by `step` as they multiply."""

    address: int
    step: int
    row_end: int
    row_size: int
    row_stride: int


@define_struct
class Kernels(ctypes.Structure):
    """The generated functions for one element format."""

    itemsize: int
    elements_per_word: int
    dot_tile: int
    streaming_tile: int
    direct_tile: int
    direct_streaming_tile: int
    packed_tile: int
    pack: int
    load_row: int
    add_row: int
    store_row: int
    dot_row: int


@define_struct
class Blocking(ctypes.Structure):
    """The thresholds that select a matmul's tile, and the block sizes in which it reads B."""

    lanes: int
    panel_width: int
    dot_columns: int
    dot_max_rows: int
    dot_words: int
    direct_max_rows: int
    direct_words: int
    transposing_width: int  # a packed block of a B that is contiguous along the depth
    transposing_words: int
    copying_width: int  # a packed block of any other B
    copying_words: int
    gradient_words: int  # the slots in a packed block of a weight gradient


@define_struct
class Matrix(ctypes.Structure):
    """One weight, bias or gradient of every expert. Expert e starts at
    `tensors[source + e · source_step] + offset + e · expert_stride`."""

    is_present: int
    source: int
    source_step: int
    offset: int
    expert_stride: int
    out_stride: int
    in_stride: int


@define_struct
class SlotBlock(ctypes.Structure):
    """Consecutive slots of one expert."""

    expert: int
    first_slot: int
    row_count: int


@define_struct
class LinearArgs(ctypes.Structure):
    """One contiguous weight [width, depth] of `linear.py`, with its bias or 0, and its result [rows, width]."""

    weight: int
    bias: int
    result: int
    width: int


@define_struct
class RowBuffer(ctypes.Structure):
    address: int
    stride: int


@define_struct
class Worker(ctypes.Structure):
    """One thread's scratch memory. `KernelCall.worker` has the addresses as offsets from the thread's Worker."""

    prefetcher: Prefetcher
    a_table: int
    c_table: int
    slots: int  # the slot of each row in the tables
    packed_a: int
    packed_b: int
    products: int
    first_input: int  # this and the next two are fp32 rows for the activation
    second_input: int
    hidden: int


@define_struct
class KernelCall(ctypes.Structure):
    """One forward or backward. `call_layout.py` fills in a template, and `target.py` adds the addresses of a call."""

    # The layer.
    num_experts: int
    in_features: int
    intermediate: int
    out_features: int
    arity: int
    score_first: int
    interleave: int  # 2 if gate and up form one matrix with alternating rows, else 1
    is_swapped: int  # the matrix that joins gate and up starts with the activation's second input
    matrices: int  # an array of Matrix, or of LinearArgs
    linear_count: int

    # The code.
    stored_kernels: Kernels  # for x, y, the parameters and their gradients
    operand_kernels: Kernels  # for rows that tiles read as A
    float_kernels: Kernels
    load_topk_weights: int
    activate: int
    differentiate: int
    parallel_for: int
    run_tasks: int

    # The sizes.
    token_count: int
    top_k: int
    id_size: int
    topk_weight_size: int
    capacity: int
    thread_count: int
    blocking: Blocking
    block_rows: int
    wave_rows: int
    hidden_task_width: int
    combine_task_width: int
    combine_task_tokens: int
    combine_split_count: int  # of a forward: each split of the blocks has its own `token_count` rows of `sums`
    multiplies_ups_together: int  # of a forward: a hidden task reads adjacent gate and up as one matrix
    gradient_task_width: int
    gradient_task_rows: int
    grad_term_count: int
    worker: Worker
    worker_size: int

    # The tensors. An address of 0 means that there is none.
    tensors: int  # the addresses of the gradients of parameters, then of the parameters
    x: int
    topk_ids: int
    topk_weights: int
    saved: int
    grad_y: int
    grad_weights: int  # fp32
    result: int  # y, or the gradient of x

    # The workspace. The template holds offsets from `workspace`, or -1 where a tensor is used in place.
    workspace: int
    workers: int
    float_topk_weights: int  # in fp32
    assignments: int  # by slot: token · top_k + choice
    expert_starts: int  # [E + 1] slots
    blocks: int
    grad_terms: int  # fp32 [wave_rows, grad_term_count]: terms of the gradient of each slot's routing weight
    inputs: RowBuffer  # x as operands: by token in the forward, by slot of the wave in the backward
    sums: RowBuffer  # `result` in fp32
    hidden: RowBuffer  # by slot of the wave, as are the next two
    grad_outputs: RowBuffer
    grad_products: RowBuffer

    # The state of the current wave and phase.
    block_count: int
    first_block: int
    end_block: int
    first_expert: int
    end_expert: int
    first_slot: int
    matrix_index: int
    phase: int
    task_count: int
    next_task: int
