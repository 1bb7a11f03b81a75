"""The forward, in Numba.

It runs in waves of as many slots as keep the hidden rows in the cache. In a wave, a task first computes some hidden
columns of one block. Then a task owns some columns and tokens of y, and adds every block's down projection to them in
order, so the result does not depend on which thread runs a task.
"""

from __future__ import annotations

from moe_compile.kernels.cpu.dispatch import (
    claim_task,
    claim_task_early,
    create_worker,
    get_block,
    get_expert_address,
    get_matrix,
    get_slot_weight,
    run_phase,
    select_combine_rows,
    sort_assignments,
    store_results,
)
from moe_compile.kernels.cpu.grouped_gemm import multiply_rows
from moe_compile.kernels.cpu.numba_support import (
    as_call,
    as_int64s,
    compile_function,
    divide_up,
    fill_zeros,
    invoke,
)
from moe_compile.kernels.cpu.structs import (
    CACHE_LINE,
    DOWN,
    DOWN_BIAS,
    TOKENS_PER_TASK,
    UP,
    UP_BIAS,
    KernelCall,
    Worker,
)

_PREPARE, _HIDDEN, _COMBINE, _FINISH = range(4)  # the values of `call.phase`


@compile_function
def _get_sums_address(call: KernelCall, split: int, token: int) -> int:
    return call.sums.address + (split * call.token_count + token) * call.sums.stride


@compile_function
def _prepare_tokens(call: KernelCall, first_token: int, end_token: int) -> None:
    kernels, width = call.stored_kernels, call.in_features
    for split in range(call.combine_split_count):
        fill_zeros(_get_sums_address(call, split, first_token), (end_token - first_token) * call.sums.stride)
    if call.inputs.address != call.x:
        for token in range(first_token, end_token):
            row, floats = call.x + token * width * kernels.itemsize, call.inputs.address + token * call.inputs.stride
            invoke(kernels.load_row, (row, kernels.itemsize, width, floats, 1.0))


@compile_function
def _get_up_address(call: KernelCall, task: int, index: int) -> int:
    tasks_per_block, matrix = divide_up(call.intermediate, call.hidden_task_width), get_matrix(call, UP + index)
    expert = get_block(call, call.first_block + task // tasks_per_block).expert
    row = task % tasks_per_block * call.hidden_task_width * call.interleave
    return get_expert_address(call, matrix, expert) + row * matrix.out_stride


@compile_function
def _compute_hidden(call: KernelCall, worker: Worker, task: int, next_task: int) -> None:
    kernels, task_width, interleave = call.stored_kernels, call.hidden_task_width, call.interleave
    tasks_per_block = divide_up(call.intermediate, task_width)
    block, column = get_block(call, call.first_block + task // tasks_per_block), task % tasks_per_block * task_width
    width, assignments = min(task_width, call.intermediate - column), as_int64s(call.assignments)
    for row in range(block.row_count):
        token = assignments[block.first_slot + row] // call.top_k
        as_int64s(worker.a_table)[row] = call.inputs.address + token * call.inputs.stride
        as_int64s(worker.c_table)[row] = worker.products + row * (4 * call.arity * task_width + CACHE_LINE)

    ups_per_matrix, first_index = (2, call.is_swapped) if call.multiplies_ups_together else (interleave, 0)
    matrix_count = call.arity // ups_per_matrix
    for index in range(matrix_count):
        matrix, is_last = get_matrix(call, UP + index), index + 1 == matrix_count
        next_b = _get_up_address(call, next_task if is_last else task, first_index if is_last else index + 1)
        multiply_rows(
            kernels, call.blocking, worker, block.row_count, 0, _get_up_address(call, task, first_index + index),
            next_b, matrix.out_stride, matrix.in_stride, width * ups_per_matrix, call.in_features,
            4 * index * task_width, False,
        )  # fmt: skip

    for row in range(block.row_count):
        slot = block.first_slot + row
        topk_weight = get_slot_weight(call, slot)
        input_scale, output_scale = (topk_weight, 1.0) if call.score_first else (1.0, topk_weight)
        for index in range(call.arity):
            values, bias = worker.second_input if index else worker.first_input, get_matrix(call, UP_BIAS + index)
            offset = 4 * (index ^ call.is_swapped) * (1 if interleave == 2 else task_width)
            products = as_int64s(worker.c_table)[row] + offset
            invoke(call.float_kernels.load_row, (products, 4 * interleave, width, values, input_scale))
            if bias.is_present:
                address = get_expert_address(call, bias, block.expert) + column * bias.out_stride
                invoke(kernels.add_row, (address, bias.out_stride, width, values, 1.0))
            if call.saved:
                address = call.saved + ((slot * call.arity + index) * call.intermediate + column) * kernels.itemsize
                invoke(kernels.store_row, (address, kernels.itemsize, width, values, 1.0))
        invoke(call.activate, (width, worker.first_input, worker.second_input, worker.hidden))
        itemsize = call.operand_kernels.itemsize
        address = call.hidden.address + (slot - call.first_slot) * call.hidden.stride + column * itemsize
        invoke(call.operand_kernels.store_row, (address, itemsize, width, worker.hidden, output_scale))


@compile_function
def _combine_outputs(call: KernelCall, worker: Worker, task: int, next_task: int) -> None:
    task_width, matrix, bias = call.combine_task_width, get_matrix(call, DOWN), get_matrix(call, DOWN_BIAS)
    column_tasks, split_count = divide_up(call.out_features, task_width), call.combine_split_count
    split, task, next_task = task % split_count, task // split_count, next_task // split_count
    column, first_token = task % column_tasks * task_width, task // column_tasks * call.combine_task_tokens
    width = min(task_width, call.out_features - column)
    for index in range(call.first_block + split, call.end_block, split_count):
        block, is_last = get_block(call, index), index + split_count >= call.end_block
        row_count = select_combine_rows(call, worker, block, call.hidden, first_token)
        if row_count == 0:
            continue
        for row in range(row_count):
            as_int64s(worker.c_table)[row] += split * call.token_count * call.sums.stride
        next_block = get_block(call, call.first_block if is_last else index + split_count)
        next_b = get_expert_address(call, matrix, next_block.expert)
        next_b += (next_task % column_tasks * task_width if is_last else column) * matrix.out_stride
        multiply_rows(
            call.stored_kernels, call.blocking, worker, row_count, 0,
            get_expert_address(call, matrix, block.expert) + column * matrix.out_stride, next_b,
            matrix.out_stride, matrix.in_stride, width, call.intermediate, 4 * column, True,
        )  # fmt: skip
        if bias.is_present:
            address = get_expert_address(call, bias, block.expert) + column * bias.out_stride
            for row in range(row_count):
                topk_weight = get_slot_weight(call, as_int64s(worker.slots)[row])
                sums, scale = as_int64s(worker.c_table)[row] + 4 * column, 1.0 if call.score_first else topk_weight
                invoke(call.stored_kernels.add_row, (address, bias.out_stride, width, sums, scale))


@compile_function
def _finish_tokens(call: KernelCall, first_token: int, end_token: int) -> None:
    for split in range(1, call.combine_split_count):
        for token in range(first_token, end_token):
            terms, sums = _get_sums_address(call, split, token), _get_sums_address(call, 0, token)
            invoke(call.float_kernels.add_row, (terms, 4, call.out_features, sums, 1.0))
    store_results(call, first_token, end_token, call.out_features)


def run_tasks(thread: int, end_thread: int, call_address: int) -> int:
    """Run tasks until the queue is empty. This is the callback of `torch_parallel_for`."""
    call = as_call(call_address)
    worker, task = create_worker(call, thread), claim_task(call)
    while task < call.task_count:
        next_task = claim_task_early(call, task)
        prefetched_task = next_task if 0 <= next_task < call.task_count else task
        first_token, end_token = task * TOKENS_PER_TASK, min((task + 1) * TOKENS_PER_TASK, call.token_count)
        if call.phase == _PREPARE:
            _prepare_tokens(call, first_token, end_token)
        elif call.phase == _HIDDEN:
            _compute_hidden(call, worker, task, prefetched_task)
        elif call.phase == _COMBINE:
            _combine_outputs(call, worker, task, prefetched_task)
        else:
            _finish_tokens(call, first_token, end_token)
        task = next_task if next_task >= 0 else claim_task(call)
    return 0


def run_call(call_address: int) -> int:
    """Return the largest load. If it exceeds `call.capacity`, nothing is computed."""
    call = as_call(call_address)
    max_load = sort_assignments(call)
    if max_load > call.capacity:
        return max_load
    token_tasks = divide_up(call.token_count, TOKENS_PER_TASK)
    tasks_per_block = divide_up(call.intermediate, call.hidden_task_width)
    combine_tasks = divide_up(call.out_features, call.combine_task_width) * call.combine_split_count
    run_phase(call, _PREPARE, token_tasks)
    while call.end_block < call.block_count:
        call.first_block, row_count = call.end_block, 0
        call.first_slot = get_block(call, call.first_block).first_slot
        while call.end_block < call.block_count:
            row_count += get_block(call, call.end_block).row_count
            if row_count > call.wave_rows:
                break
            call.end_block += 1
        run_phase(call, _HIDDEN, (call.end_block - call.first_block) * tasks_per_block)
        run_phase(call, _COMBINE, combine_tasks * divide_up(call.token_count, call.combine_task_tokens))
    if call.sums.address != call.result:
        run_phase(call, _FINISH, token_tasks)
    return max_load
