"""One thread's matrix product, in Numba: chooses a tile, and walks B in blocks while it prefetches the next block.

A and C are the first `row_count` rows of the worker's tables. B is [width, depth] with any strides. `next_b` is where
the thread's next product starts, which is assumed to have the same strides. It is used only to prefetch.
"""

from __future__ import annotations

from moe_compile.kernels.cpu.numba_support import (
    as_int64s,
    compile_function,
    divide_up,
    fill_zeros,
    get_address,
    invoke,
)
from moe_compile.kernels.cpu.structs import (
    CACHE_LINE,
    DEPTH_STREAM_COUNT,
    DOT_TILE_ROWS,
    OUTER_TILE_ROWS,
    PACKED_UNROLL,
    Blocking,
    Kernels,
    Worker,
)


@compile_function
def start_prefetch(worker: Worker, address: int, row_count: int, row_size: int, row_stride: int, steps: int) -> None:
    """Spread the prefetch of `row_count` rows evenly over the next `steps` steps of the tiles."""
    if row_stride == row_size:
        row_count, row_size, row_stride = 1, row_count * row_size, row_count * row_size
    prefetcher = worker.prefetcher
    prefetcher.address, prefetcher.row_end = address, address + row_size
    prefetcher.row_size, prefetcher.row_stride = row_size, row_stride
    prefetcher.step = divide_up(row_size * row_count, max(steps, 1))


@compile_function
def multiply_packed_block(
    kernels: Kernels, worker: Worker, row_count: int, a_offset: int, is_a_packed: bool, panel_stride: int,
    panel_count: int, word_count: int, c_offset: int, accumulate: bool,
) -> None:  # fmt: skip
    """Multiply by `worker.packed_b`. The tiles have equal row counts, since few rows cannot hide the FMA latency."""
    row = 0
    for remaining_tiles in range(divide_up(row_count, OUTER_TILE_ROWS), 0, -1):
        tile_rows = divide_up(row_count - row, remaining_tiles)
        invoke(kernels.packed_tile, (
            tile_rows, worker.a_table + 8 * row, a_offset, is_a_packed, worker.packed_b, panel_stride, panel_count,
            word_count, worker.c_table + 8 * row, c_offset, accumulate, get_address(worker),
        ))  # fmt: skip
        row += tile_rows


@compile_function
def multiply_rows(
    kernels: Kernels, blocking: Blocking, worker: Worker, row_count: int, a_offset: int, b: int, next_b: int,
    column_stride: int, depth_stride: int, width: int, depth: int, c_offset: int, accumulate: bool,
) -> None:  # fmt: skip
    """C[m, :width] = Σₖ A[m, k] · B[:, k], or += with `accumulate`. The depth is a whole number of words."""
    itemsize, panel_width, prefetcher = kernels.itemsize, blocking.panel_width, get_address(worker)
    word_count, word_stride = depth // kernels.elements_per_word, depth_stride * kernels.elements_per_word
    is_depth_contiguous, first_packed_column = depth_stride == itemsize, 0

    if is_depth_contiguous and row_count <= blocking.dot_max_rows and word_count >= blocking.lanes:
        tile_count, columns = divide_up(row_count, DOT_TILE_ROWS), blocking.dot_columns
        block_words = blocking.dot_words if tile_count > 1 else word_count
        steps = tile_count * (word_count // blocking.lanes)
        stream_length = width // columns if tile_count == 1 else 0
        if stream_length:
            invoke(kernels.streaming_tile, (
                row_count, worker.a_table, a_offset, b, column_stride, stream_length, word_count, worker.c_table,
                c_offset, accumulate,
            ))  # fmt: skip
        for column in range(stream_length * columns, width, columns):
            block = b + column * column_stride
            next_block = block + columns * column_stride if column + columns < width else next_b
            start_prefetch(worker, next_block, columns, depth * itemsize, column_stride, steps)
            for word in range(0, word_count, block_words):
                row = 0
                for remaining_tiles in range(tile_count, 0, -1):
                    tile_rows = divide_up(row_count - row, remaining_tiles)
                    invoke(kernels.dot_tile, (
                        tile_rows, worker.a_table + 8 * row, a_offset + 4 * word, block + word * word_stride,
                        column_stride, width - column, min(block_words, word_count - word), worker.c_table + 8 * row,
                        c_offset + 4 * column, accumulate or word > 0, prefetcher,
                    ))  # fmt: skip
                    row += tile_rows
        return

    if column_stride == itemsize and row_count <= blocking.direct_max_rows and width >= panel_width:
        tile_count, panel_count = divide_up(row_count, OUTER_TILE_ROWS), width // panel_width
        stream_length = word_count // DEPTH_STREAM_COUNT if tile_count == 1 else 0
        if stream_length:
            for row in range(0 if accumulate else row_count):
                fill_zeros(as_int64s(worker.c_table)[row] + c_offset, 4 * panel_count * panel_width)
            invoke(kernels.direct_streaming_tile, (
                row_count, worker.a_table, a_offset, b, depth_stride, panel_count, stream_length, worker.c_table,
                c_offset,
            ))  # fmt: skip
        for word in range(stream_length * DEPTH_STREAM_COUNT, word_count, blocking.direct_words):
            words, block = min(blocking.direct_words, word_count - word), b + word * word_stride
            next_block = block + words * word_stride if word + words < word_count else next_b
            steps = tile_count * panel_count * words
            start_prefetch(worker, next_block, words * kernels.elements_per_word, width * itemsize, depth_stride, steps)
            row = 0
            for remaining_tiles in range(tile_count, 0, -1):
                tile_rows = divide_up(row_count - row, remaining_tiles)
                invoke(kernels.direct_tile, (
                    tile_rows, worker.a_table + 8 * row, a_offset + 4 * word, block, depth_stride, panel_count, words,
                    worker.c_table + 8 * row, c_offset, accumulate or word > 0, prefetcher,
                ))  # fmt: skip
                row += tile_rows
        first_packed_column = panel_count * panel_width

    block_width = blocking.transposing_width if is_depth_contiguous else blocking.copying_width
    block_words = blocking.transposing_words if is_depth_contiguous else blocking.copying_words
    for column in range(first_packed_column, width, block_width):
        columns = min(block_width, width - column)
        panel_count = divide_up(columns, panel_width)
        for word in range(0, word_count, block_words):
            words, block = min(block_words, word_count - word), b + column * column_stride + word * word_stride
            elements, panel_stride = words * kernels.elements_per_word, 4 * words * panel_width + CACHE_LINE
            invoke(kernels.pack, (block, column_stride, depth_stride, columns, elements, worker.packed_b, panel_stride))
            if word + words < word_count:
                next_block = block + words * word_stride
            else:
                next_block = b + (column + columns) * column_stride if column + columns < width else next_b
            steps = divide_up(row_count, OUTER_TILE_ROWS) * panel_count * (words // PACKED_UNROLL)
            if is_depth_contiguous:
                start_prefetch(worker, next_block, columns, elements * itemsize, column_stride, steps)
            else:
                start_prefetch(worker, next_block, elements, columns * itemsize, depth_stride, steps)
            multiply_packed_block(
                kernels, worker, row_count, a_offset + 4 * word, False, panel_stride, panel_count, words,
                c_offset + 4 * column, accumulate or word > 0,
            )  # fmt: skip
