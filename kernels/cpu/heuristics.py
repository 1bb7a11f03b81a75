"""Block and task sizes, as pure functions of the instruction set, the shapes and the thread count."""

from __future__ import annotations

from typing import NamedTuple

from moe_compile.kernels.cpu.instruction_set import InstructionSet
from moe_compile.kernels.cpu.structs import DOT_TILE_ROWS, OUTER_TILE_ROWS, Blocking
from moe_compile.kernels.integer_math import divide_up, round_up

BLOCK_ROWS = 288  # the slots that share one packing of an expert's weight
WAVE_SIZE_PER_THREAD, MAX_WAVE_SIZE = 4 << 20, 32 << 20  # bytes of the rows that a wave keeps between its phases
GRADIENT_TASK_ROWS = 192
MIN_PRODUCTS_PER_THREAD = 1 << 16  # multiply-adds that amortize waking a thread
MATRIX_UNIT_MIN_LOAD = 16  # the mean load that fills a tile of AMX
_TASKS_PER_THREAD = 4
_MAX_STREAMED_WIDTH, _MAX_STREAMED_LOAD = 4096, 64
_MAX_COMBINE_SPLITS = 16


def choose_thread_count(product_count: int, max_thread_count: int) -> int:
    return max(1, min(max_thread_count, product_count // MIN_PRODUCTS_PER_THREAD))


def choose_blocking(instruction_set: InstructionSet, is_paired: bool) -> Blocking:
    # With 32 registers the dot tile needs half the loads of A for each FMA, so packing pays off later.
    dot_max_rows = 24 if instruction_set.register_count < 32 else 192 if is_paired else 96
    return Blocking(
        lanes=instruction_set.lanes,
        panel_width=instruction_set.panel_width,
        dot_columns=instruction_set.dot_tile_columns,
        dot_max_rows=dot_max_rows,
        dot_words=1024,
        direct_max_rows=24,
        direct_words=16,
        transposing_width=64,
        transposing_words=512,
        copying_width=512,
        copying_words=64,
        gradient_words=256,
    )


class ProductShape(NamedTuple):
    """The matrix product of one phase."""

    width: int
    is_depth_contiguous: bool
    mean_load: int

    @property
    def prefers_whole_rows(self) -> bool:
        """Whether it streams B along the columns. The hardware would prefetch past a task's columns in every row."""
        return not self.is_depth_contiguous and self.mean_load <= OUTER_TILE_ROWS


def _split_width(width: int, max_width: int, min_task_count: int, blocking: Blocking) -> int:
    task_count = max(divide_up(width, max_width), min_task_count)
    return round_up(divide_up(width, task_count), max(blocking.panel_width, 16))  # whole cache lines


def _get_max_task_width(shape: ProductShape, blocking: Blocking) -> int:
    if shape.is_depth_contiguous:
        return (4 if shape.mean_load <= DOT_TILE_ROWS else 2) * blocking.transposing_width
    # With few rows the matmul is memory-bound, and long contiguous reads are fastest.
    return _MAX_STREAMED_WIDTH if shape.mean_load <= _MAX_STREAMED_LOAD else blocking.copying_width


def choose_hidden_task_width(shape: ProductShape, blocking: Blocking, block_count: int, thread_count: int) -> int:
    """Return the columns of a hidden task. `block_count` is the number of blocks that a wave is expected to have."""
    tasks_per_thread = 1 if shape.prefers_whole_rows or thread_count == 1 else _TASKS_PER_THREAD
    min_task_count = divide_up(thread_count * tasks_per_thread, block_count)
    return _split_width(shape.width, _get_max_task_width(shape, blocking), min_task_count, blocking)


def choose_combine_split_count(shape: ProductShape, block_count: int, thread_count: int) -> int:
    """Return the number of ways in which a forward's combine splits the blocks, before it splits the columns."""
    return min(thread_count, block_count, _MAX_COMBINE_SPLITS) if shape.prefers_whole_rows else 1


def choose_combine_task(
    shape: ProductShape, blocking: Blocking, token_count: int, thread_count: int
) -> tuple[int, int]:
    """Return the columns and the tokens of a task. Tokens are split only where columns leave threads without work."""
    task_count = round_up(divide_up(shape.width, _get_max_task_width(shape, blocking)), thread_count)
    width = _split_width(shape.width, shape.width, task_count, blocking)
    if shape.mean_load > blocking.dot_max_rows:
        width = max(width, min(blocking.transposing_width, round_up(shape.width, blocking.panel_width)))
    token_splits = min(max(thread_count // divide_up(shape.width, width), 1), divide_up(shape.mean_load, 12))
    return width, divide_up(token_count, token_splits)


def choose_gradient_task_width(blocking: Blocking, mean_load: int) -> int:
    """Return the columns of a gradient task: fewer for a large load, so that its block stays in the L2 cache."""
    is_deep = mean_load > blocking.gradient_words // 2
    return round_up(blocking.copying_width // (4 if is_deep else 2), blocking.panel_width)


def choose_wave_rows(row_size: int, block_rows: int, assignment_count: int, thread_count: int) -> int:
    wave_size = min(WAVE_SIZE_PER_THREAD * thread_count, MAX_WAVE_SIZE)
    return min(max(wave_size // row_size, block_rows), assignment_count)
