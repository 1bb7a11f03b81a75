"""Generates the register tiles of C[m, n] = Σₖ A[m, k] · B[n, k], and the routine that packs B.

A is made of words and C is fp32. Both reach a tile as a table of row addresses plus a byte offset, so gathering and
scattering rows is free. A tile reads no element outside A and B, but writes all its columns: rows of C are padded to a
multiple of the panel width. It updates rows of C one after another, so a table may name a row twice.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from llvmlite import ir

from moe_compile.kernels.cpu.element_format import WORD_SIZE, ElementFormat
from moe_compile.kernels.cpu.instruction_set import InstructionSet
from moe_compile.kernels.cpu.ir_builder import (
    FLOAT,
    INT16,
    INT32,
    INT64,
    INTO_L1,
    NON_TEMPORAL,
    IRFunction,
    Operand,
    Value,
    Variable,
)
from moe_compile.kernels.cpu.structs import (
    CACHE_LINE,
    DEPTH_STREAM_COUNT,
    DOT_TILE_ROWS,
    OUTER_TILE_ROWS,
    PACKED_UNROLL,
    Prefetcher,
)

_GROUP_LANES = 4  # shuffles within 128 bits are the cheapest on every processor
_STREAM_PREFETCH_DISTANCE = 512  # bytes


class _PrefetchCursor:
    """Advances a `Prefetcher` during a tile. Within a row that takes three instructions and one register."""

    def __init__(self, function: IRFunction, prefetcher: Value) -> None:
        self._function, self._prefetcher = function, prefetcher
        self._address = Variable(self._load_field("address"))

    def _load_field(self, name: str) -> Value:
        return self._function.load(INT64, self._prefetcher, getattr(Prefetcher, name).offset)

    def _store_field(self, name: str, value: Value) -> None:
        self._function.store(value, self._prefetcher, getattr(Prefetcher, name).offset)

    def advance(self, byte_count: int) -> None:
        """Prefetch the cache lines of `byte_count` bytes, which is the largest useful step, then take one step."""
        for line_offset in range(0, byte_count, CACHE_LINE):
            self._function.prefetch(self._address.get(), line_offset)
        self._address.set(self._address.get() + self._load_field("step"))
        with self._function.branch_if(self._address.get() >= self._load_field("row_end"), likely=False):
            row_end = self._load_field("row_end") + self._load_field("row_stride")
            self._store_field("row_end", row_end)
            self._address.set(row_end - self._load_field("row_size"))

    def save(self) -> None:
        self._store_field("address", self._address.get())


def _shuffle_in_groups(first: Value, second: Value, pattern: Sequence[int]) -> Value:
    """Apply a shuffle of two 4-lane vectors to each group of 4 lanes."""
    lanes = first.lanes
    groups = range(0, lanes, _GROUP_LANES)
    return first.shuffle(second, [group + index % 4 + index // 4 * lanes for group in groups for index in pattern])


def _sum_four_vectors(vectors: Sequence[Value]) -> Value:
    """Return 4 lanes: the sum of each vector."""

    def add_adjacent(first: Value, second: Value) -> Value:
        return _shuffle_in_groups(first, second, (0, 2, 4, 6)) + _shuffle_in_groups(first, second, (1, 3, 5, 7))

    sums = add_adjacent(add_adjacent(*vectors[:2]), add_adjacent(*vectors[2:]))
    while (half := sums.lanes // 2) >= _GROUP_LANES:
        sums = sums.shuffle(sums, range(half)) + sums.shuffle(sums, range(half, 2 * half))
    return sums


def _transpose_in_groups(vectors: Sequence[Value]) -> list[Value]:
    """Transpose the 4 × 4 matrix that four vectors hold in each group of 4 lanes."""
    low, high = (
        [_shuffle_in_groups(vectors[start], vectors[start + 1], pattern) for start in (0, 2)]
        for pattern in ((0, 4, 1, 5), (2, 6, 3, 7))
    )
    return [
        _shuffle_in_groups(first, second, pattern)
        for first, second in (low, high)
        for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]


def _concatenate_vectors(vectors: Sequence[Value]) -> Value:
    if len(vectors) == 1:
        return vectors[0]
    low, high = _concatenate_vectors(vectors[: len(vectors) // 2]), _concatenate_vectors(vectors[len(vectors) // 2 :])
    return low.shuffle(high, range(2 * low.lanes))


def _load_row_addresses(function: IRFunction, table: Value, row_count: int, offset: Operand) -> list[Value]:
    return [function.load(INT64, table, 8 * row) + offset for row in range(row_count)]


def _write_results(
    function: IRFunction, results: Sequence[Sequence[Value]], c_table: Value, c_offset: Value, accumulate: Value
) -> None:
    """Add each row's vectors to C if `accumulate` is not 0, else store them."""
    with function.builder.if_else(accumulate.differs_from(0).raw) as branches:
        for branch, adds in zip(branches, (True, False), strict=True):
            with branch:
                for row, vectors in enumerate(results):
                    address = function.load(INT64, c_table, 8 * row) + c_offset
                    for index, vector in enumerate(vectors):
                        offset = index * vector.lanes * WORD_SIZE
                        total = vector + function.load(vector.raw.type, address, offset) if adds else vector
                        function.store(total, address, offset)


def _specialize_row_count(
    function: IRFunction, row_count: Value, maximum: int, emit_tile: Callable[[int], None]
) -> None:
    for tile_rows in range(maximum, 0, -1):
        with function.branch_if(row_count.equals(tile_rows)):
            emit_tile(tile_rows)
            function.builder.ret_void()


class Microkernels:
    """The generators for one instruction set and one format of B. Strides and offsets count bytes."""

    def __init__(self, instruction_set: InstructionSet, element_format: ElementFormat) -> None:
        self.instruction_set, self.format = instruction_set, element_format
        self.lanes = instruction_set.lanes
        self.vector_type = ir.VectorType(FLOAT, self.lanes)
        self.stored_word_size = element_format.itemsize * element_format.elements_per_word

    def _create_accumulators(self, function: IRFunction, row_count: int, vector_count: int) -> list[list[Variable]]:
        zero = function.make_constant(0, self.vector_type)
        return [[Variable(zero) for _ in range(vector_count)] for _ in range(row_count)]

    def _emit_dot_products(
        self, a_rows: list[Value], columns: list[Value], word_count: Value, emit_prefetch: Callable[[Value], None]
    ) -> list[list[Value]]:
        """Return each row's dot products with the columns, in vectors of 4. `emit_prefetch` takes B's byte offset.

        A full vector of words must end at `word_count`: the remainder of the depth is the last full vector with its
        leading lanes zeroed.
        """
        function, lanes, remainder = word_count.function, self.lanes, word_count % self.lanes
        accumulators = self._create_accumulators(function, len(a_rows), len(columns))

        def multiply_word(word: Value, mask: Callable[[Value], Value]) -> None:
            a_vectors = [mask(function.load(self.vector_type, row, word * WORD_SIZE)) for row in a_rows]
            for index, column in enumerate(columns):
                offset = word * self.stored_word_size
                b_vector = mask(self.format.load_words_along_depth(function, lanes, column, offset))
                for a_vector, sums in zip(a_vectors, accumulators, strict=True):
                    sums[index].set(self.format.multiply_add(a_vector, b_vector, sums[index].get()))

        with function.loop(0, word_count - remainder, lanes) as word:
            emit_prefetch(word * self.stored_word_size)
            multiply_word(word, lambda vector: vector)
        with function.branch_if(remainder > 0):
            lane_indices = Value(function, ir.Constant(ir.VectorType(INT32, lanes), list(range(lanes))))
            is_remainder = lane_indices >= (lanes - remainder).convert("trunc", INT32).broadcast(lanes)
            multiply_word(word_count - lanes, lambda vector: is_remainder.select(vector, 0))
        totals = [[accumulator.get() for accumulator in row] for row in accumulators]
        return [[_sum_four_vectors(row[start : start + 4]) for start in range(0, len(row), 4)] for row in totals]

    def emit_dot_tile(
        self, function: IRFunction, row_count: Value, a_table: Value, a_offset: Value, b: Value, column_stride: Value,
        column_count: Value, word_count: Value, c_table: Value, c_offset: Value, accumulate: Value, prefetcher: Value,
    ) -> None:  # fmt: skip
        """Emit the tile that is vectorized along the depth, for a B that is contiguous along the depth.

        Columns from `column_count` on repeat the last.
        """
        tile_columns = self.instruction_set.dot_tile_columns
        columns = [b + (column_count - 1).minimum(column) * column_stride for column in range(tile_columns)]
        step_size = tile_columns * self.lanes * self.stored_word_size

        def emit_tile(tile_rows: int) -> None:
            a_rows = _load_row_addresses(function, a_table, tile_rows, a_offset)
            cursor = _PrefetchCursor(function, prefetcher)
            results = self._emit_dot_products(a_rows, columns, word_count, lambda _: cursor.advance(step_size))
            cursor.save()
            _write_results(function, results, c_table, c_offset, accumulate)

        _specialize_row_count(function, row_count, DOT_TILE_ROWS, emit_tile)

    def emit_streaming_tile(
        self, function: IRFunction, row_count: Value, a_table: Value, a_offset: Value, b: Value, column_stride: Value,
        stream_length: Value, word_count: Value, c_table: Value, c_offset: Value, accumulate: Value,
    ) -> None:  # fmt: skip
        """Emit the dot tile for a B that is read once. Each column of it reads `stream_length` adjacent columns of B.

        Several long streams keep more reads in flight than one does, and non-temporal prefetches leave the rest of the
        program in the outer caches.
        """
        streams = range(self.instruction_set.dot_tile_columns)

        def emit_tile(tile_rows: int) -> None:
            a_rows = _load_row_addresses(function, a_table, tile_rows, a_offset)
            with function.loop(0, stream_length) as position:
                indices = [position + stream * stream_length for stream in streams]
                columns = [b + index * column_stride for index in indices]

                def emit_prefetch(offset: Value) -> None:
                    for column in columns:
                        function.prefetch(column, offset + _STREAM_PREFETCH_DISTANCE, NON_TEMPORAL)

                results = self._emit_dot_products(a_rows, columns, word_count, emit_prefetch)
                for stream, index in enumerate(indices):
                    sums = [[row[stream // 4].shuffle(row[stream // 4], [stream % 4])] for row in results]
                    _write_results(function, sums, c_table, c_offset + index * WORD_SIZE, accumulate)

        _specialize_row_count(function, row_count, DOT_TILE_ROWS, emit_tile)

    def _add_outer_product(
        self, accumulators: list[list[Variable]], a_rows: list[Value], a_offset: Value, b_vectors: list[Value]
    ) -> None:
        for row, sums in zip(a_rows, accumulators, strict=True):
            a_vector = row.function.load(FLOAT, row, a_offset).broadcast(self.lanes)
            for b_vector, accumulator in zip(b_vectors, sums, strict=True):
                accumulator.set(self.format.multiply_add(a_vector, b_vector, accumulator.get()))

    def emit_direct_tile(
        self, function: IRFunction, row_count: Value, a_table: Value, a_offset: Value, b: Value, depth_stride: Value,
        panel_count: Value, word_count: Value, c_table: Value, c_offset: Value, accumulate: Value, prefetcher: Value,
    ) -> None:  # fmt: skip
        """Emit the tile that is vectorized along the columns, over full panels of a B that is contiguous along them."""
        lanes, panel_width = self.lanes, self.instruction_set.panel_width
        offsets = range(0, panel_width * self.format.itemsize, lanes * self.format.itemsize)
        load_words = functools.partial(self.format.load_words_across_columns, function, lanes)

        def emit_tile(tile_rows: int) -> None:
            a_rows = _load_row_addresses(function, a_table, tile_rows, a_offset)
            cursor = _PrefetchCursor(function, prefetcher)
            with function.loop(0, panel_count * panel_width, panel_width) as column:
                accumulators = self._create_accumulators(function, tile_rows, len(offsets))
                with function.loop(0, word_count) as word:
                    cursor.advance(panel_width * self.stored_word_size)
                    address = b + column * self.format.itemsize + word * (depth_stride * self.format.elements_per_word)
                    b_vectors = [load_words(address, offset, depth_stride) for offset in offsets]
                    self._add_outer_product(accumulators, a_rows, word * WORD_SIZE, b_vectors)
                results = [[accumulator.get() for accumulator in row] for row in accumulators]
                _write_results(function, results, c_table, c_offset + column * WORD_SIZE, accumulate)
            cursor.save()

        _specialize_row_count(function, row_count, OUTER_TILE_ROWS, emit_tile)

    def emit_direct_streaming_tile(
        self, function: IRFunction, row_count: Value, a_table: Value, a_offset: Value, b: Value, depth_stride: Value,
        panel_count: Value, stream_length: Value, c_table: Value, c_offset: Value,
    ) -> None:  # fmt: skip
        """Emit the direct tile for a B that is read once. It sums DEPTH_STREAM_COUNT streams of `stream_length` words.

        It reads one row of each stream from end to end, so the sums stay in C instead of in registers.
        """
        lanes, panel_width, itemsize = self.lanes, self.instruction_set.panel_width, self.format.itemsize
        word_stride, row_size = depth_stride * self.format.elements_per_word, panel_count * (panel_width * itemsize)
        distance = row_size.minimum(_STREAM_PREFETCH_DISTANCE)
        load_words = functools.partial(self.format.load_words_across_columns, function, lanes)

        def emit_prefetch(b_rows: list[Value], offset: Value) -> None:
            prefetch_offset = offset + distance
            prefetch_offset = (prefetch_offset < row_size).select(
                prefetch_offset, prefetch_offset - row_size + word_stride
            )
            for b_row, element in itertools.product(b_rows, range(self.format.elements_per_word)):
                for line_offset in range(0, panel_width * itemsize, CACHE_LINE):
                    function.prefetch(b_row + depth_stride * element, prefetch_offset + line_offset, NON_TEMPORAL)

        def emit_tile(tile_rows: int) -> None:
            a_rows = _load_row_addresses(function, a_table, tile_rows, a_offset)
            c_rows = _load_row_addresses(function, c_table, tile_rows, c_offset)
            with function.loop(0, stream_length) as position:
                words = [position + stream * stream_length for stream in range(DEPTH_STREAM_COUNT)]
                b_rows = [b + word * word_stride for word in words]
                a_vectors = [
                    [function.load(FLOAT, a_row, word * WORD_SIZE).broadcast(lanes) for word in words]
                    for a_row in a_rows
                ]
                with function.loop(0, panel_count * panel_width, panel_width) as panel_column:
                    emit_prefetch(b_rows, panel_column * itemsize)
                    for column in (panel_column + start for start in range(0, panel_width, lanes)):
                        b_vectors = [load_words(b_row, column * itemsize, depth_stride) for b_row in b_rows]
                        for c_row, factors in zip(c_rows, a_vectors, strict=True):
                            total = function.load(self.vector_type, c_row, column * WORD_SIZE)
                            for a_vector, b_vector in zip(factors, b_vectors, strict=True):
                                total = self.format.multiply_add(a_vector, b_vector, total)
                            function.store(total, c_row, column * WORD_SIZE)

        _specialize_row_count(function, row_count, OUTER_TILE_ROWS, emit_tile)

    def emit_packed_tile(
        self, function: IRFunction, row_count: Value, a_table: Value, a_offset: Value, is_a_packed: Value, b: Value,
        panel_stride: Value, panel_count: Value, word_count: Value, c_table: Value, c_offset: Value, accumulate: Value,
        prefetcher: Value,
    ) -> None:  # fmt: skip
        """Emit the tile that is vectorized along the columns, over the panels of a packed B. A may be packed too."""
        panel_row_size = self.instruction_set.panel_width * WORD_SIZE
        offsets = range(0, panel_row_size, self.lanes * WORD_SIZE)
        unrolled_count = word_count - word_count % PACKED_UNROLL

        def emit_tile(a_step: int, tile_rows: int) -> None:
            a_rows = _load_row_addresses(function, a_table, tile_rows, a_offset)
            cursor = _PrefetchCursor(function, prefetcher)
            with function.loop(0, panel_count) as panel:
                panel_address, panel_offset = b + panel * panel_stride, c_offset + panel * panel_row_size
                for c_row in _load_row_addresses(function, c_table, tile_rows, panel_offset):
                    for line_offset in range(0, panel_row_size, CACHE_LINE):
                        function.prefetch(c_row, line_offset, INTO_L1)
                accumulators = self._create_accumulators(function, tile_rows, len(offsets))

                def multiply_word(word: Value) -> None:
                    start = word * panel_row_size
                    b_vectors = [function.load(self.vector_type, panel_address, start + offset) for offset in offsets]
                    self._add_outer_product(accumulators, a_rows, word * a_step, b_vectors)

                with function.loop(0, unrolled_count, PACKED_UNROLL) as word:
                    cursor.advance(panel_row_size)
                    for index in range(PACKED_UNROLL):
                        multiply_word(word + index)
                with function.loop(unrolled_count, word_count) as word:
                    multiply_word(word)
                results = [[accumulator.get() for accumulator in row] for row in accumulators]
                _write_results(function, results, c_table, panel_offset, accumulate)
            cursor.save()

        with function.branch_if(is_a_packed.differs_from(0)):
            _specialize_row_count(function, row_count, OUTER_TILE_ROWS, functools.partial(emit_tile, panel_row_size))
        _specialize_row_count(function, row_count, OUTER_TILE_ROWS, functools.partial(emit_tile, WORD_SIZE))

    def emit_pack(
        self, function: IRFunction, b: Value, column_stride: Value, depth_stride: Value, column_count: Value,
        depth: Value, packed: Value, panel_stride: Value,
    ) -> None:  # fmt: skip
        """Copy a B with any strides to panels of [words, panel width].

        Columns that pad the last panel repeat the last column, and the missing half of a last pair is zero.
        """
        lanes, panel_width, itemsize = self.lanes, self.instruction_set.panel_width, self.format.itemsize
        elements_per_word, panel_row_size = self.format.elements_per_word, panel_width * WORD_SIZE
        padded_count = (column_count + (panel_width - 1)) // panel_width * panel_width
        # The vector paths copy this many columns and words. Single elements fill in the rest.
        copied_columns, copied_words = Variable(function.make_constant(0)), Variable(function.make_constant(0))

        def get_source(column: Value) -> Value:
            return b + column.minimum(column_count - 1) * column_stride

        def get_destination(column: Value) -> Value:
            return packed + column // panel_width * panel_stride + column % panel_width * WORD_SIZE

        with function.branch_if(depth_stride.equals(itemsize)):
            group_size = _GROUP_LANES * WORD_SIZE
            group_words = group_size // self.stored_word_size
            group_count = depth * itemsize // group_size
            with function.loop(0, padded_count, lanes) as column:
                sources, destination = [get_source(column + lane) for lane in range(lanes)], get_destination(column)
                with function.loop(0, group_count) as group:
                    chunks = [function.load(ir.VectorType(FLOAT, 4), source, group * group_size) for source in sources]
                    stored = _transpose_in_groups([_concatenate_vectors(chunks[start::4]) for start in range(4)])
                    vectors = [vector for chunk in stored for vector in self.format.split_into_words(chunk)]
                    for index, vector in enumerate(vectors):
                        function.store(vector, destination, (group * group_words + index) * panel_row_size)
            copied_columns.set(padded_count)
            copied_words.set(group_count * group_words)

        with function.branch_if(column_stride.equals(itemsize) & depth_stride.differs_from(itemsize)):
            copied_columns.set(column_count - column_count % lanes)
            copied_words.set(depth // elements_per_word)
            with function.loop(0, copied_words.get()) as word, function.loop(0, copied_columns.get(), lanes) as column:
                row = b + word * elements_per_word * depth_stride
                vector = self.format.load_words_across_columns(function, lanes, row, column * itemsize, depth_stride)
                function.store(vector, get_destination(column), word * panel_row_size)

        with function.loop(0, padded_count) as column:
            source, destination = get_source(column), get_destination(column)
            first_word = (column < copied_columns.get()).select(copied_words.get(), 0)
            with function.loop(first_word, (depth + (elements_per_word - 1)) // elements_per_word) as word:
                if self.format.is_paired:
                    first = function.load(INT16, source, 2 * word * depth_stride).convert("zext", INT32)
                    second = function.load(INT16, source, (2 * word + 1).minimum(depth - 1) * depth_stride)
                    value = first | (2 * word + 1 < depth).select(second.convert("zext", INT32) << 16, 0)
                else:
                    value = self.format.load_floats(function, 1, source, word * depth_stride)
                function.store(value, destination, word * panel_row_size)
