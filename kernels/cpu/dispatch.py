"""Numba code that the forward and the backward share: the sort by expert, row tables, and the task queue."""

from __future__ import annotations

import ctypes

from moe_compile.kernels.cpu.numba_support import (
    as_block,
    as_floats,
    as_int32s,
    as_int64s,
    as_matrix,
    as_worker,
    compile_function,
    divide_up,
    fetch_and_increment,
    fill_zeros,
    get_address,
    invoke,
)
from moe_compile.kernels.cpu.structs import KernelCall, Matrix, Prefetcher, RowBuffer, SlotBlock, Worker

_BLOCK_SIZE, _MATRIX_SIZE = ctypes.sizeof(SlotBlock), ctypes.sizeof(Matrix)
_FIRST_WORKER_ADDRESS, _WORKER_FIELD_COUNT = ctypes.sizeof(Prefetcher) // 8, ctypes.sizeof(Worker) // 8
_NEXT_TASK_OFFSET = KernelCall.next_task.offset  # type: ignore[attr-defined]


@compile_function
def get_block(call: KernelCall, index: int) -> SlotBlock:
    return as_block(call.blocks + index * _BLOCK_SIZE)


@compile_function
def get_matrix(call: KernelCall, index: int) -> Matrix:
    return as_matrix(call.matrices + index * _MATRIX_SIZE)


@compile_function
def get_expert_address(call: KernelCall, matrix: Matrix, expert: int) -> int:
    source = as_int64s(call.tensors)[matrix.source + expert * matrix.source_step]
    return source + matrix.offset + expert * matrix.expert_stride


@compile_function
def get_slot_weight(call: KernelCall, slot: int) -> float:
    return as_floats(call.float_topk_weights)[as_int64s(call.assignments)[slot]]


@compile_function
def sort_assignments(call: KernelCall) -> int:
    """Resolve the workspace's offsets, sort the assignments stably, and split them into blocks.

    Return the largest load.
    """
    base = call.workspace
    call.workers, call.assignments = base + call.workers, base + call.assignments
    call.float_topk_weights += base
    call.expert_starts, call.blocks = base + call.expert_starts, base + call.blocks
    call.grad_terms += base
    call.hidden.address += base
    call.grad_outputs.address += base
    call.grad_products.address += base
    call.inputs.address = call.x if call.inputs.address < 0 else base + call.inputs.address
    call.sums.address = call.result if call.sums.address < 0 else base + call.sums.address

    assignment_count, starts = call.token_count * call.top_k, as_int64s(call.expert_starts)
    row_args = call.topk_weights, call.topk_weight_size, assignment_count, call.float_topk_weights, 1.0
    invoke(call.load_topk_weights, row_args)
    fill_zeros(call.expert_starts, 8 * (call.num_experts + 1))
    for index in range(assignment_count):
        expert = as_int64s(call.topk_ids)[index] if call.id_size == 8 else as_int32s(call.topk_ids)[index]
        if 0 <= expert < call.num_experts:
            starts[expert + 1] += 1
    slot, max_load, call.block_count = 0, 0, 0
    for expert in range(call.num_experts):
        load = starts[expert + 1]
        starts[expert + 1], max_load = slot, max(max_load, load)  # the scatter below advances it to the expert's end
        end_slot = slot + load
        for remaining_blocks in range(divide_up(load, call.block_rows), 0, -1):
            block = get_block(call, call.block_count)
            block.expert, block.first_slot, block.row_count = expert, slot, divide_up(end_slot - slot, remaining_blocks)
            slot += block.row_count
            call.block_count += 1
    for index in range(assignment_count):
        expert = as_int64s(call.topk_ids)[index] if call.id_size == 8 else as_int32s(call.topk_ids)[index]
        if 0 <= expert < call.num_experts:
            as_int64s(call.assignments)[starts[expert + 1]] = index
            starts[expert + 1] += 1
    return max_load


@compile_function
def select_combine_rows(call: KernelCall, worker: Worker, block: SlotBlock, source: RowBuffer, first_token: int) -> int:
    """Fill the tables with the block's slots whose tokens a combine task owns: A from `source`, C in `call.sums`."""
    row_count = 0
    for slot in range(block.first_slot, block.first_slot + block.row_count):
        token = as_int64s(call.assignments)[slot] // call.top_k
        if first_token <= token < first_token + call.combine_task_tokens:
            as_int64s(worker.slots)[row_count] = slot
            as_int64s(worker.a_table)[row_count] = source.address + (slot - call.first_slot) * source.stride
            as_int64s(worker.c_table)[row_count] = call.sums.address + token * call.sums.stride
            row_count += 1
    return row_count


@compile_function
def store_results(call: KernelCall, first_token: int, end_token: int, width: int) -> None:
    kernels = call.stored_kernels
    for token in range(first_token, end_token):
        row, sums = call.result + token * width * kernels.itemsize, call.sums.address + token * call.sums.stride
        invoke(kernels.store_row, (row, kernels.itemsize, width, sums, 1.0))


@compile_function
def run_phase(call: KernelCall, phase: int, task_count: int) -> None:
    """Run the tasks of a phase on the threads, and wait for them. No two tasks write the same memory."""
    call.phase, call.task_count, call.next_task = phase, task_count, 0
    if min(task_count, call.thread_count) > 1:
        invoke(call.parallel_for, (0, call.thread_count, 1, call.run_tasks, get_address(call)))
    elif task_count > 0:
        invoke(call.run_tasks, (0, 1, get_address(call)))


@compile_function
def create_worker(call: KernelCall, thread: int) -> Worker:
    address = call.workers + thread * call.worker_size
    for index in range(_FIRST_WORKER_ADDRESS, _WORKER_FIELD_COUNT):
        as_int64s(address)[index] = address + as_int64s(get_address(call.worker))[index]
    return as_worker(address)


@compile_function
def claim_task(call: KernelCall) -> int:
    return fetch_and_increment(get_address(call) + _NEXT_TASK_OFFSET)


@compile_function
def claim_task_early(call: KernelCall, task: int) -> int:
    """Claim the task to run after `task`, so that its weights can be prefetched.

    Return -1 near the end of the queue, where a task that waits for this thread would leave others idle.
    """
    return claim_task(call) if task + 3 * (call.thread_count - 1) + 1 < call.task_count else -1
