"""Builds the template of a `KernelCall`: the fields that depend on the description, the shapes and the thread count."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from moe_compile.description import ExpertsSpec, ExpertWeight
from moe_compile.kernels.cpu import heuristics, library, thread_pool
from moe_compile.kernels.cpu.element_format import ElementFormat
from moe_compile.kernels.cpu.heuristics import ProductShape
from moe_compile.kernels.cpu.instruction_set import InstructionSet, get_host_processor
from moe_compile.kernels.cpu.structs import (
    CACHE_LINE,
    GRADIENT,
    MATRIX_COUNT,
    KernelCall,
    Matrix,
    RowBuffer,
    SlotBlock,
    Worker,
)
from moe_compile.kernels.gate_up_layout import GateUpLayout, find_gate_up_layout
from moe_compile.kernels.integer_math import divide_up, round_up


class LayoutKey(NamedTuple):
    experts: ExpertsSpec
    instruction_set: InstructionSet
    dtype: str
    routing_dtype: str  # `dtype` or "float32"
    id_size: int
    token_count: int
    top_k: int
    thread_count: int
    # The rest is for a backward.
    is_backward: bool = False
    # With each one's expert stride, in the order of their addresses.
    gradients: tuple[tuple[ExpertWeight, int], ...] = ()
    has_result: bool = True
    min_wave_rows: int = 0


class CallLayout(NamedTuple):
    template: KernelCall
    run_call: Callable[[int], int]
    workspace_size: int
    matrices: Any = None  # owns the memory of `template.matrices`


class _Allocator:
    """Lays buffers out one after another, on cache lines of their own."""

    def __init__(self) -> None:
        self.size = 0

    def allocate(self, size: int) -> int:
        offset = self.size
        self.size += round_up(size, CACHE_LINE)
        return offset

    def allocate_rows(self, row_count: int, row_size: int) -> RowBuffer:
        """Allocate rows whose stride is an odd number of cache lines, so that a column maps to all cache sets."""
        stride = (divide_up(row_size, CACHE_LINE) | 1) * CACHE_LINE
        return RowBuffer(self.allocate(row_count * stride), stride)


def _choose_up_layout(experts: ExpertsSpec) -> GateUpLayout:
    """Join gate and up only if they alternate element by element, since neither alone is contiguous then."""
    layout = find_gate_up_layout(experts)
    if layout.is_interleaved and layout.matrices[0].strides[0] == 1:
        return layout
    return GateUpLayout(tuple(up.weight for up in experts.ups))


def _list_weights(experts: ExpertsSpec) -> list[ExpertWeight | None]:
    """Return the weights and biases in the order of `KernelCall.matrices`."""
    weights, biases = (*_choose_up_layout(experts).matrices, None), (*(up.bias for up in experts.ups), None)
    return [*weights[:2], experts.down.weight, *biases[:2], experts.down.bias]


def _build_matrices(key: LayoutKey, itemsize: int) -> Any:
    """Return the array of Matrix. It indexes `KernelCall.tensors`, which lists the gradients, then the parameters."""
    matrices = (Matrix * MATRIX_COUNT)()
    for index, weight in enumerate(_list_weights(key.experts)):
        if weight is None:
            continue
        strides = [stride * itemsize for stride in weight.strides]
        source, (source_step, expert_stride) = len(key.gradients) + weight.param_index, weight.expert_steps
        offset = weight.offset * itemsize
        matrices[index] = Matrix(True, source, source_step, offset, expert_stride * itemsize, *strides)
        for source, (other, stride) in enumerate(key.gradients):
            if (other.param_index, other.offset) == (weight.param_index, weight.offset):
                matrices[GRADIENT + index] = Matrix(True, source, 0, 0, stride * itemsize, *strides)
    return matrices


def _bind_kernels(call: KernelCall, instruction_set: InstructionSet, dtype: str, depths: Sequence[int]) -> None:
    """Select the kernels. `depths` are the matmuls' reduction sizes, which must be even to pair bf16 elements."""
    is_paired = dtype == "bfloat16" and instruction_set.has_bf16_dot and not any(depth % 2 for depth in depths)
    emulates_dot = is_paired and not get_host_processor().has_feature("avx512bf16")
    call.stored_kernels = library.load_kernels(instruction_set, ElementFormat(dtype, is_paired, emulates_dot))
    call.float_kernels = library.load_kernels(instruction_set, ElementFormat("float32"))
    call.operand_kernels = call.stored_kernels if is_paired else call.float_kernels
    call.parallel_for = thread_pool.find_parallel_for() or 0
    call.blocking = heuristics.choose_blocking(instruction_set, is_paired)


def _bind_code(call: KernelCall, key: LayoutKey) -> None:
    _bind_kernels(call, key.instruction_set, key.dtype, (call.in_features, call.intermediate, call.out_features))
    routing_kernels = call.float_kernels if key.routing_dtype == "float32" else call.stored_kernels
    call.load_topk_weights, call.topk_weight_size = routing_kernels.load_row, routing_kernels.itemsize
    activation = library.load_activation(key.experts.activation, key.instruction_set.lanes)
    call.activate, call.differentiate = activation["activate"], activation["differentiate"]


def _choose_sizes(call: KernelCall, key: LayoutKey) -> None:
    experts, blocking, assignment_count = key.experts, call.blocking, key.token_count * key.top_k
    H, I, out_features = call.in_features, call.intermediate, call.out_features
    product_count = assignment_count * I * (call.arity * H + out_features)
    call.thread_count = heuristics.choose_thread_count(product_count, key.thread_count)
    call.block_rows = min(heuristics.BLOCK_ROWS, assignment_count)
    wave_width = (1 + call.arity) * I + H + out_features if key.is_backward else I
    row_size = wave_width * call.operand_kernels.itemsize
    wave_rows = heuristics.choose_wave_rows(row_size, call.block_rows, assignment_count, call.thread_count)
    call.wave_rows = max(wave_rows, key.min_wave_rows)

    mean_load = divide_up(assignment_count, experts.num_experts)
    up_strides, down_strides = experts.ups[0].weight.strides, experts.down.weight.strides
    if key.is_backward:
        hidden = ProductShape(I, down_strides[0] == 1, mean_load)
        combine = ProductShape(H, up_strides[0] == call.interleave, mean_load)
    else:
        hidden = ProductShape(I, up_strides[1] == 1, mean_load)
        combine = ProductShape(out_features, down_strides[1] == 1, mean_load)
    block_count = divide_up(call.wave_rows, min(mean_load, call.block_rows))
    call.hidden_task_width = heuristics.choose_hidden_task_width(hidden, blocking, block_count, call.thread_count)
    call.combine_split_count = 1
    if not key.is_backward:
        call.combine_split_count = heuristics.choose_combine_split_count(combine, block_count, call.thread_count)
        ups = find_gate_up_layout(experts)
        if ups.is_joined and not ups.is_interleaved and call.hidden_task_width == I and hidden.prefers_whole_rows:
            call.multiplies_ups_together, call.is_swapped = True, ups.is_swapped
    call.combine_task_width, call.combine_task_tokens = heuristics.choose_combine_task(
        combine, blocking, key.token_count, divide_up(call.thread_count, call.combine_split_count)
    )
    if key.is_backward:
        call.gradient_task_rows = heuristics.GRADIENT_TASK_ROWS
        call.gradient_task_width = heuristics.choose_gradient_task_width(blocking, mean_load)
        call.grad_term_count = 1 + max(divide_up(I, call.hidden_task_width), divide_up(H, call.combine_task_width))


def _lay_out_worker(call: KernelCall) -> None:
    allocator, blocking, worker = _Allocator(), call.blocking, call.worker

    def get_packed_size(width: int, word_count: int) -> int:
        return divide_up(width, blocking.panel_width) * (4 * word_count * blocking.panel_width + CACHE_LINE)

    allocator.allocate(ctypes.sizeof(Worker))
    table_size = 8 * max(call.block_rows, call.gradient_task_rows)
    worker.a_table, worker.c_table, worker.slots = (allocator.allocate(table_size) for _ in range(3))
    width = max(call.hidden_task_width, call.in_features, call.intermediate, call.out_features)
    worker.first_input, worker.second_input, worker.hidden = (allocator.allocate(4 * width) for _ in range(3))
    worker.packed_a = allocator.allocate(get_packed_size(call.gradient_task_rows, blocking.gradient_words))
    worker.packed_b = allocator.allocate(
        max(
            get_packed_size(blocking.transposing_width, blocking.transposing_words),
            get_packed_size(blocking.copying_width, blocking.copying_words),
            get_packed_size(call.gradient_task_width, blocking.gradient_words),
        )
    )
    product_width = max(call.arity * call.hidden_task_width, call.combine_task_width * call.score_first)
    worker.products = allocator.allocate(
        max(
            call.block_rows * (4 * product_width + CACHE_LINE),
            call.gradient_task_rows * (4 * call.gradient_task_width + CACHE_LINE),
        )
    )
    call.worker_size = allocator.size


def _lay_out_workspace(call: KernelCall, key: LayoutKey) -> int:
    """Return the size of the workspace."""
    allocator, assignment_count = _Allocator(), key.token_count * key.top_k
    itemsize, operand_size = call.stored_kernels.itemsize, call.operand_kernels.itemsize
    call.float_topk_weights = allocator.allocate(4 * assignment_count)
    call.assignments = allocator.allocate(8 * assignment_count)
    call.expert_starts = allocator.allocate(8 * (call.num_experts + 1))
    max_block_count = min(assignment_count, call.num_experts + assignment_count // call.block_rows)
    call.blocks = allocator.allocate(max_block_count * ctypes.sizeof(SlotBlock))
    call.hidden = allocator.allocate_rows(call.wave_rows, call.intermediate * operand_size)
    if key.is_backward:
        call.inputs = allocator.allocate_rows(call.wave_rows, call.in_features * operand_size)
        call.grad_outputs = allocator.allocate_rows(call.wave_rows, call.out_features * operand_size)
        call.grad_products = allocator.allocate_rows(call.wave_rows, call.arity * call.intermediate * operand_size)
        call.grad_terms = allocator.allocate(4 * call.wave_rows * call.grad_term_count)
    elif itemsize == operand_size:
        call.inputs = RowBuffer(-1, call.in_features * itemsize)
    else:
        call.inputs = allocator.allocate_rows(key.token_count, call.in_features * operand_size)
    width = call.in_features if key.is_backward else call.out_features
    padded_width = round_up(width, call.blocking.panel_width)
    if key.has_result and itemsize == 4 and width == padded_width and call.combine_split_count == 1:
        call.sums = RowBuffer(-1, 4 * width)
    else:
        call.sums = allocator.allocate_rows(call.combine_split_count * key.token_count, 4 * padded_width)
    call.workers = allocator.allocate(call.thread_count * call.worker_size)
    return allocator.size


@functools.lru_cache(maxsize=64)  # identical layers share a layout, and each token count has its own
def build_layout(key: LayoutKey) -> CallLayout:
    experts, ups = key.experts, _choose_up_layout(key.experts)
    loops = library.load_loops("backward" if key.is_backward else "forward")
    call = KernelCall(
        num_experts=experts.num_experts,
        in_features=experts.in_features,
        intermediate=experts.intermediate_size,
        out_features=experts.out_features,
        arity=len(experts.ups),
        score_first=experts.score_first,
        interleave=2 if ups.is_interleaved else 1,
        is_swapped=ups.is_swapped,
        run_tasks=loops.run_tasks,
        token_count=key.token_count,
        top_k=key.top_k,
        id_size=key.id_size,
    )
    _bind_code(call, key)
    matrices = _build_matrices(key, call.stored_kernels.itemsize)
    call.matrices = ctypes.addressof(matrices)
    _choose_sizes(call, key)
    _lay_out_worker(call)
    return CallLayout(call, loops.run_call, _lay_out_workspace(call, key), matrices)


@functools.lru_cache(maxsize=256)
def build_linear_layout(
    instruction_set: InstructionSet, dtype: str, row_count: int, depth: int, width: int, thread_count: int
) -> CallLayout:
    """Return the layout of `linear.py` for x [row_count, depth] and weights that have `width` rows in all."""
    loops, allocator = library.load_loops("linear"), _Allocator()
    call = KernelCall(
        run_tasks=loops.run_tasks, token_count=row_count, block_rows=row_count, in_features=depth, arity=1
    )
    _bind_kernels(call, instruction_set, dtype, (depth,))
    call.thread_count = heuristics.choose_thread_count(row_count * depth * width, thread_count)
    shape = ProductShape(width, True, row_count)
    call.hidden_task_width = heuristics.choose_hidden_task_width(shape, call.blocking, 1, call.thread_count)
    _lay_out_worker(call)
    call.inputs = allocator.allocate_rows(row_count, depth * call.operand_kernels.itemsize)
    call.workers = allocator.allocate(call.thread_count * call.worker_size)
    return CallLayout(call, loops.run_call, allocator.size)
