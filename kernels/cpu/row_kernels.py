"""Generates the routines that convert between a strided row of one dtype and a contiguous fp32 row."""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

from moe_compile.kernels.cpu.element_format import ElementFormat
from moe_compile.kernels.cpu.ir_builder import FLOAT, IRFunction, Value, Variable


class RowKernels:
    """Each routine accesses exactly `width` elements of both rows. `stride` counts bytes."""

    def __init__(self, lanes: int, element_format: ElementFormat) -> None:
        self.lanes, self.format = lanes, element_format

    def _emit_loops(self, stride: Value, width: Value, emit_step: Callable[[Value, int], None]) -> None:
        """Call `emit_step(index, lanes)` for the vectors of a contiguous row, then for the remaining elements."""
        vector_end = stride.equals(self.format.itemsize).select(width - width % self.lanes, 0)
        with width.function.loop(0, vector_end, self.lanes) as index:
            emit_step(index, self.lanes)
        with width.function.loop(vector_end, width) as index:
            emit_step(index, 1)

    def emit_load_row(
        self, function: IRFunction, row: Value, stride: Value, width: Value, floats: Value, scale: Value
    ) -> None:
        """floats = scale · row"""

        def emit_step(index: Value, lanes: int) -> None:
            values = self.format.load_floats(function, lanes, row, index * stride)
            function.store(values * scale.broadcast(lanes), floats, 4 * index)

        self._emit_loops(stride, width, emit_step)

    def emit_add_row(
        self, function: IRFunction, row: Value, stride: Value, width: Value, floats: Value, scale: Value
    ) -> None:
        """floats += scale · row"""

        def emit_step(index: Value, lanes: int) -> None:
            values = self.format.load_floats(function, lanes, row, index * stride)
            previous = function.load(values.raw.type, floats, 4 * index)
            function.store(values.call_intrinsic("fma", scale.broadcast(lanes), previous), floats, 4 * index)

        self._emit_loops(stride, width, emit_step)

    def emit_store_row(
        self, function: IRFunction, row: Value, stride: Value, width: Value, floats: Value, scale: Value
    ) -> None:
        """row = scale · floats"""

        def emit_step(index: Value, lanes: int) -> None:
            values = function.load(ir.VectorType(FLOAT, lanes), floats, 4 * index)
            self.format.store_floats(values * scale.broadcast(lanes), row, index * stride)

        self._emit_loops(stride, width, emit_step)

    def emit_dot_row(
        self, function: IRFunction, row: Value, stride: Value, width: Value, floats: Value, out: Value
    ) -> None:
        """Add the dot product of the two rows to the fp32 number at `out`."""
        sums = {lanes: Variable(function.make_constant(0, ir.VectorType(FLOAT, lanes))) for lanes in (self.lanes, 1)}

        def emit_step(index: Value, lanes: int) -> None:
            values = self.format.load_floats(function, lanes, row, index * stride)
            others = function.load(values.raw.type, floats, 4 * index)
            sums[lanes].set(values.call_intrinsic("fma", others, sums[lanes].get()))

        self._emit_loops(stride, width, emit_step)
        result = function.load(FLOAT, out)
        for lanes, partial_sums in sums.items():
            result = function.call(f"llvm.vector.reduce.fadd.v{lanes}f32", FLOAT, result, partial_sums.get())
        function.store(result, out)
