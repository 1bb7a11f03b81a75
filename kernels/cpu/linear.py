"""Dense layers that share one block of input rows, in Numba. A task computes some output columns of one weight."""

from __future__ import annotations

import ctypes

from moe_compile.kernels.cpu.dispatch import claim_task, claim_task_early, create_worker, run_phase
from moe_compile.kernels.cpu.grouped_gemm import multiply_rows
from moe_compile.kernels.cpu.numba_support import as_call, as_int64s, as_linear, compile_function, divide_up, invoke
from moe_compile.kernels.cpu.structs import CACHE_LINE, KernelCall, LinearArgs, Worker

_LINEAR_SIZE = ctypes.sizeof(LinearArgs)


@compile_function
def _compute_columns(call: KernelCall, worker: Worker, task: int, next_task: int) -> None:
    kernels, task_width = call.stored_kernels, call.hidden_task_width
    row_size, linear, column, next_b = call.in_features * kernels.itemsize, as_linear(call.matrices), 0, 0
    for index in range(call.linear_count):
        candidate = as_linear(call.matrices + index * _LINEAR_SIZE)
        if task >= 0:
            linear, column = candidate, task * task_width
        if next_task >= 0:
            next_b = candidate.weight + next_task * task_width * row_size
        task_count = divide_up(candidate.width, task_width)
        task, next_task = task - task_count, next_task - task_count
    width = min(task_width, linear.width - column)
    multiply_rows(
        kernels, call.blocking, worker, call.token_count, 0, linear.weight + column * row_size, next_b, row_size,
        kernels.itemsize, width, call.in_features, 0, False,
    )  # fmt: skip
    for row in range(call.token_count):
        products, itemsize = as_int64s(worker.c_table)[row], kernels.itemsize
        if linear.bias:
            invoke(kernels.add_row, (linear.bias + column * itemsize, itemsize, width, products, 1.0))
        address = linear.result + (row * linear.width + column) * itemsize
        invoke(kernels.store_row, (address, itemsize, width, products, 1.0))


def run_tasks(thread: int, end_thread: int, call_address: int) -> int:
    """Run tasks until the queue is empty. This is the callback of `torch_parallel_for`."""
    call = as_call(call_address)
    worker, task = create_worker(call, thread), claim_task(call)
    for row in range(call.token_count):
        as_int64s(worker.a_table)[row] = call.inputs.address + row * call.inputs.stride
        as_int64s(worker.c_table)[row] = worker.products + row * (4 * call.hidden_task_width + CACHE_LINE)
    while task < call.task_count:
        next_task = claim_task_early(call, task)
        _compute_columns(call, worker, task, next_task if 0 <= next_task < call.task_count else task)
        task = next_task if next_task >= 0 else claim_task(call)
    return 0


def run_call(call_address: int) -> int:
    call = as_call(call_address)
    call.workers += call.workspace
    call.inputs.address += call.workspace
    itemsize, depth = call.stored_kernels.itemsize, call.in_features
    if itemsize == call.operand_kernels.itemsize:
        call.inputs.address, call.inputs.stride = call.x, depth * itemsize
    else:
        for row in range(call.token_count):
            floats = call.inputs.address + row * call.inputs.stride
            invoke(call.stored_kernels.load_row, (call.x + row * depth * itemsize, itemsize, depth, floats, 1.0))
    task_count = 0
    for index in range(call.linear_count):
        task_count += divide_up(as_linear(call.matrices + index * _LINEAR_SIZE).width, call.hidden_task_width)
    run_phase(call, 0, task_count)
    return 0
