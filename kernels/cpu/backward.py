"""The backward, in Numba.

It runs in waves of whole experts, since a weight's gradient sums over all the slots of its expert. A wave gathers its
rows, differentiates the activation, writes its experts' gradients, and adds to the gradient of x as the forward adds
to y. The gradient of a routing weight is a sum of terms, each of which one task writes.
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
from moe_compile.kernels.cpu.grouped_gemm import multiply_packed_block, multiply_rows, start_prefetch
from moe_compile.kernels.cpu.numba_support import (
    as_call,
    as_floats,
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
    GRADIENT,
    OUTER_TILE_ROWS,
    PACKED_UNROLL,
    TOKENS_PER_TASK,
    UP,
    UP_BIAS,
    KernelCall,
    Worker,
)

_CLEAR, _GATHER, _HIDDEN, _WEIGHT, _BIAS, _COMBINE, _FINISH = range(7)


@compile_function
def _gather_rows(call: KernelCall, worker: Worker, task: int) -> None:
    """Copy x and the gradient of y to the slots of the wave, and start the gradients of the routing weights."""
    kernels, operand_kernels, floats = call.stored_kernels, call.operand_kernels, worker.hidden
    block, bias = get_block(call, call.first_block + task), get_matrix(call, DOWN_BIAS)
    for slot in range(block.first_slot, block.first_slot + block.row_count):
        assignment, row = as_int64s(call.assignments)[slot], slot - call.first_slot
        token, grad_terms = assignment // call.top_k, call.grad_terms + 4 * row * call.grad_term_count
        fill_zeros(grad_terms, 4 * call.grad_term_count)

        source, destination = call.x + token * call.in_features * kernels.itemsize, call.inputs.address
        scale = as_floats(call.float_topk_weights)[assignment] if call.score_first else 1.0
        invoke(kernels.load_row, (source, kernels.itemsize, call.in_features, floats, scale))
        destination += row * call.inputs.stride
        invoke(operand_kernels.store_row, (destination, operand_kernels.itemsize, call.in_features, floats, 1.0))

        source, destination = call.grad_y + token * call.out_features * kernels.itemsize, call.grad_outputs.address
        invoke(kernels.load_row, (source, kernels.itemsize, call.out_features, floats, 1.0))
        destination += row * call.grad_outputs.stride
        invoke(operand_kernels.store_row, (destination, operand_kernels.itemsize, call.out_features, floats, 1.0))
        if bias.is_present and not call.score_first:
            address = get_expert_address(call, bias, block.expert)
            invoke(kernels.dot_row, (address, bias.out_stride, call.out_features, floats, grad_terms))


@compile_function
def _get_input_offset(call: KernelCall, index: int) -> int:
    """Return the byte offset of the activation's input `index` in a row of `grad_products`."""
    column = index ^ call.is_swapped if call.interleave == 2 else index * call.intermediate
    return column * call.operand_kernels.itemsize


@compile_function
def _get_down_address(call: KernelCall, task: int) -> int:
    tasks_per_block, matrix = divide_up(call.intermediate, call.hidden_task_width), get_matrix(call, DOWN)
    expert = get_block(call, call.first_block + task // tasks_per_block).expert
    return get_expert_address(call, matrix, expert) + task % tasks_per_block * call.hidden_task_width * matrix.in_stride


@compile_function
def _differentiate_hidden(call: KernelCall, worker: Worker, task: int, next_task: int) -> None:
    """Write some columns of one block's `hidden`, times its routing weights, and of its `grad_products`."""
    kernels, task_width, matrix = call.stored_kernels, call.hidden_task_width, get_matrix(call, DOWN)
    tasks_per_block = divide_up(call.intermediate, task_width)
    block, column_task = get_block(call, call.first_block + task // tasks_per_block), task % tasks_per_block
    column, first_row = column_task * task_width, block.first_slot - call.first_slot
    width, store_row = min(task_width, call.intermediate - column), call.operand_kernels.store_row
    itemsize = call.operand_kernels.itemsize
    for row in range(block.row_count):
        as_int64s(worker.a_table)[row] = call.grad_outputs.address + (first_row + row) * call.grad_outputs.stride
        as_int64s(worker.c_table)[row] = worker.products + row * (4 * task_width + CACHE_LINE)
    multiply_rows(
        kernels, call.blocking, worker, block.row_count, 0, _get_down_address(call, task),
        _get_down_address(call, next_task), matrix.in_stride, matrix.out_stride, width, call.out_features, 0, False,
    )  # fmt: skip

    for row in range(first_row, first_row + block.row_count):
        slot, grad = call.first_slot + row, as_int64s(worker.c_table)[row - first_row]
        scale = 1.0 if call.score_first else get_slot_weight(call, slot)
        for index in range(call.arity):
            address = call.saved + ((slot * call.arity + index) * call.intermediate + column) * kernels.itemsize
            values = worker.second_input if index else worker.first_input
            invoke(kernels.load_row, (address, kernels.itemsize, width, values, 1.0))
        invoke(call.differentiate, (width, worker.first_input, worker.second_input, worker.hidden, grad, scale))
        if not call.score_first:
            sum_address = call.grad_terms + 4 * (row * call.grad_term_count + 1 + column_task)
            invoke(call.float_kernels.dot_row, (grad, 4, width, worker.hidden, sum_address))
        address = call.hidden.address + row * call.hidden.stride + column * itemsize
        invoke(store_row, (address, itemsize, width, worker.hidden, scale))
        stride = itemsize * call.interleave
        address = call.grad_products.address + row * call.grad_products.stride + column * stride
        for index in range(call.arity):
            values = worker.second_input if index else worker.first_input
            invoke(store_row, (address + _get_input_offset(call, index), stride, width, values, 1.0))


@compile_function
def _count_weight_tasks(call: KernelCall) -> int:
    """Return the number of tasks for one expert's gradient of the matrix `call.matrix_index`."""
    is_down, gradient = call.matrix_index == DOWN, get_matrix(call, GRADIENT + call.matrix_index)
    height = call.out_features if is_down else call.intermediate * call.interleave
    width = call.intermediate if is_down else call.in_features
    if gradient.out_stride < gradient.in_stride:
        height, width = width, height
    return divide_up(height, call.gradient_task_rows) * divide_up(width, call.gradient_task_width)


@compile_function
def _write_weight_gradient(call: KernelCall, worker: Worker, task: int) -> None:
    """Write one block of Aᵀ · B, summed over an expert's slots. Its columns follow the gradient's smaller stride."""
    kernels, panel_width = call.operand_kernels, call.blocking.panel_width
    gradient, tasks_per_expert = get_matrix(call, GRADIENT + call.matrix_index), _count_weight_tasks(call)
    expert, task = call.first_expert + task // tasks_per_expert, task % tasks_per_expert
    if call.matrix_index == DOWN:
        a, a_stride, height = call.grad_outputs.address, call.grad_outputs.stride, call.out_features
        b, b_stride, width = call.hidden.address, call.hidden.stride, call.intermediate
    else:
        a = call.grad_products.address + call.matrix_index * call.intermediate * kernels.itemsize
        a_stride, height = call.grad_products.stride, call.intermediate * call.interleave
        b, b_stride, width = call.inputs.address, call.inputs.stride, call.in_features
    row_stride, column_stride = gradient.out_stride, gradient.in_stride
    if row_stride < column_stride:
        a, a_stride, height, b, b_stride, width = b, b_stride, width, a, a_stride, height
        row_stride, column_stride = column_stride, row_stride

    column_tasks = divide_up(width, call.gradient_task_width)
    row, column = task // column_tasks * call.gradient_task_rows, task % column_tasks * call.gradient_task_width
    height, width = min(call.gradient_task_rows, height - row), min(call.gradient_task_width, width - column)
    destination = get_expert_address(call, gradient, expert) + row * row_stride + column * column_stride
    a, b = a + row * kernels.itemsize, b + column * kernels.itemsize
    first_row = as_int64s(call.expert_starts)[expert] - call.first_slot
    load = as_int64s(call.expert_starts)[expert + 1] - call.first_slot - first_row
    block_depth = call.blocking.gradient_words * kernels.elements_per_word
    # fp32 results of a single block need no conversion, so the tiles store them.
    is_direct = call.stored_kernels.itemsize == column_stride == 4 and width % panel_width == 0 < load <= block_depth
    product_stride, panel_count = 4 * call.gradient_task_width + CACHE_LINE, divide_up(width, panel_width)
    panel_stride = 4 * min(call.blocking.gradient_words, load) * panel_width + CACHE_LINE
    for index in range(height):
        as_int64s(worker.a_table)[index] = (
            worker.packed_a + index // panel_width * panel_stride + index % panel_width * 4
        )
        as_int64s(worker.c_table)[index] = (
            destination + index * row_stride if is_direct else worker.products + index * product_stride
        )
    if load == 0:
        fill_zeros(worker.products, height * product_stride)
    for start in range(first_row, first_row + load, block_depth):
        depth = min(block_depth, first_row + load - start)
        words = divide_up(depth, kernels.elements_per_word)
        itemsize = kernels.itemsize
        invoke(kernels.pack, (a + start * a_stride, itemsize, a_stride, height, depth, worker.packed_a, panel_stride))
        invoke(kernels.pack, (b + start * b_stride, itemsize, b_stride, width, depth, worker.packed_b, panel_stride))
        steps = divide_up(height, OUTER_TILE_ROWS) * panel_count * (words // PACKED_UNROLL)
        if start + depth < first_row + load:
            start_prefetch(worker, b + (start + depth) * b_stride, depth, width * itemsize, b_stride, steps)
        else:
            start_prefetch(worker, destination, height, width * column_stride, row_stride, steps)
        multiply_packed_block(kernels, worker, height, 0, True, panel_stride, panel_count, words, 0, start > first_row)
    if not is_direct:
        for index in range(height):
            address, products = destination + index * row_stride, worker.products + index * product_stride
            invoke(call.stored_kernels.store_row, (address, column_stride, width, products, 1.0))


@compile_function
def _write_bias_gradient(call: KernelCall, worker: Worker, task: int) -> None:
    kernels, gradient = call.operand_kernels, get_matrix(call, GRADIENT + call.matrix_index)
    expert, is_down = call.first_expert + task, call.matrix_index == DOWN_BIAS
    if is_down:
        address, row_stride = call.grad_outputs.address, call.grad_outputs.stride
        width, stride = call.out_features, kernels.itemsize
    else:
        address = call.grad_products.address + _get_input_offset(call, call.matrix_index - UP_BIAS)
        row_stride, width, stride = call.grad_products.stride, call.intermediate, kernels.itemsize * call.interleave
    fill_zeros(worker.hidden, 4 * width)
    for slot in range(as_int64s(call.expert_starts)[expert], as_int64s(call.expert_starts)[expert + 1]):
        scale = get_slot_weight(call, slot) if is_down and not call.score_first else 1.0
        invoke(kernels.add_row, (address + (slot - call.first_slot) * row_stride, stride, width, worker.hidden, scale))
    destination = get_expert_address(call, gradient, expert)
    invoke(call.stored_kernels.store_row, (destination, gradient.out_stride, width, worker.hidden, 1.0))


@compile_function
def _combine_gradients(call: KernelCall, worker: Worker, task: int) -> None:
    """Add to some columns and tokens of the gradient of x. With `score_first` the products pass through scratch."""
    kernels, task_width, matrix_count = call.stored_kernels, call.combine_task_width, call.arity // call.interleave
    column_tasks = divide_up(call.in_features, task_width)
    column_task, first_token = task % column_tasks, task // column_tasks * call.combine_task_tokens
    column, is_scaled = column_task * task_width, call.score_first != 0
    width = min(task_width, call.in_features - column)
    for block_index in range(call.first_block, call.end_block):
        block = get_block(call, block_index)
        row_count = select_combine_rows(call, worker, block, call.grad_products, first_token)
        if row_count == 0:
            continue
        if is_scaled:
            for row in range(row_count):
                as_int64s(worker.c_table)[row] = worker.products + row * (4 * task_width + CACHE_LINE)
        for index in range(matrix_count):
            matrix, next_matrix = get_matrix(call, UP + index), get_matrix(call, UP + (index + 1) % matrix_count)
            next_block = get_block(call, min(block_index + (index + 1) // matrix_count, call.end_block - 1))
            multiply_rows(
                kernels, call.blocking, worker, row_count, index * call.intermediate * call.operand_kernels.itemsize,
                get_expert_address(call, matrix, block.expert) + column * matrix.in_stride,
                get_expert_address(call, next_matrix, next_block.expert) + column * next_matrix.in_stride,
                matrix.in_stride, matrix.out_stride, width, call.intermediate * call.interleave,
                0 if is_scaled else 4 * column, index > 0 or not is_scaled,
            )  # fmt: skip
        for row in range(row_count if is_scaled else 0):
            slot, products = as_int64s(worker.slots)[row], as_int64s(worker.c_table)[row]
            assignment = as_int64s(call.assignments)[slot]
            token, topk_weight = assignment // call.top_k, as_floats(call.float_topk_weights)[assignment]
            x = call.x + (token * call.in_features + column) * kernels.itemsize
            sum_address = call.grad_terms + 4 * ((slot - call.first_slot) * call.grad_term_count + 1 + column_task)
            invoke(kernels.dot_row, (x, kernels.itemsize, width, products, sum_address))
            sums = call.sums.address + token * call.sums.stride + 4 * column
            invoke(call.float_kernels.add_row, (products, 4, width, sums, topk_weight))


def run_tasks(thread: int, end_thread: int, call_address: int) -> int:
    """Run tasks until the queue is empty. This is the callback of `torch_parallel_for`."""
    call = as_call(call_address)
    worker, task = create_worker(call, thread), claim_task(call)
    while task < call.task_count:
        next_task = claim_task_early(call, task)
        first_token, end_token = task * TOKENS_PER_TASK, min((task + 1) * TOKENS_PER_TASK, call.token_count)
        if call.phase == _CLEAR:
            fill_zeros(call.sums.address + first_token * call.sums.stride, (end_token - first_token) * call.sums.stride)
        elif call.phase == _GATHER:
            _gather_rows(call, worker, task)
        elif call.phase == _HIDDEN:
            _differentiate_hidden(call, worker, task, next_task if 0 <= next_task < call.task_count else task)
        elif call.phase == _WEIGHT:
            _write_weight_gradient(call, worker, task)
        elif call.phase == _BIAS:
            _write_bias_gradient(call, worker, task)
        elif call.phase == _COMBINE:
            _combine_gradients(call, worker, task)
        else:
            store_results(call, first_token, end_token, call.in_features)
        task = next_task if next_task >= 0 else claim_task(call)
    return 0


def run_call(call_address: int) -> int:
    """Return the largest load. If it exceeds `call.capacity` or `call.wave_rows`, nothing is computed."""
    call = as_call(call_address)
    max_load, starts = sort_assignments(call), as_int64s(call.expert_starts)
    if max_load > min(call.capacity, call.wave_rows):
        return max_load
    token_tasks = divide_up(call.token_count, TOKENS_PER_TASK)
    column_tasks = divide_up(call.in_features, call.combine_task_width)
    needs_combine = call.result != 0 or (call.score_first != 0 and call.grad_weights != 0)
    if needs_combine:
        run_phase(call, _CLEAR, token_tasks)
    if call.grad_weights:
        fill_zeros(call.grad_weights, 4 * call.token_count * call.top_k)
    while call.end_expert < call.num_experts:
        call.first_expert, call.first_block, call.first_slot = call.end_expert, call.end_block, starts[call.end_expert]
        while call.end_expert < call.num_experts and starts[call.end_expert + 1] - call.first_slot <= call.wave_rows:
            call.end_expert += 1
        while call.end_block < call.block_count and get_block(call, call.end_block).expert < call.end_expert:
            call.end_block += 1
        block_count, expert_count = call.end_block - call.first_block, call.end_expert - call.first_expert
        run_phase(call, _GATHER, block_count)
        run_phase(call, _HIDDEN, block_count * divide_up(call.intermediate, call.hidden_task_width))
        if needs_combine:
            run_phase(call, _COMBINE, column_tasks * divide_up(call.token_count, call.combine_task_tokens))
        for index in range(GRADIENT):
            call.matrix_index = index
            if get_matrix(call, GRADIENT + index).is_present:
                is_weight = index <= DOWN
                tasks_per_expert = _count_weight_tasks(call) if is_weight else 1
                run_phase(call, _WEIGHT if is_weight else _BIAS, expert_count * tasks_per_expert)
        for row in range(starts[call.end_expert] - call.first_slot if call.grad_weights else 0):
            assignment = as_int64s(call.assignments)[call.first_slot + row]
            for term in range(row * call.grad_term_count, (row + 1) * call.grad_term_count):
                as_floats(call.grad_weights)[assignment] += as_floats(call.grad_terms)[term]
    if call.result and call.sums.address != call.result:
        run_phase(call, _FINISH, token_tasks)
    return max_load
