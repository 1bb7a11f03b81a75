"""How generated code loads, stores and multiplies the elements of one dtype.

Tiles multiply 32-bit *words*. A word is one fp32 element or, with the bf16 dot product, two bf16 elements that are
adjacent along the depth. Words have the IR type of fp32 in both cases.
"""

from __future__ import annotations

from dataclasses import dataclass

from llvmlite import ir

from moe_compile.kernels.cpu.ir_builder import FLOAT, HALF, INT16, INT32, IRFunction, Operand, Value

WORD_SIZE = 4


class _BFloatType(ir.Type):
    """LLVM's `bfloat`, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloatType()


@dataclass(frozen=True)
class ElementFormat:
    dtype: str  # "float32", "bfloat16" or "float16"
    is_paired: bool = False  # a word is two bf16 elements
    emulates_dot: bool = False  # the processor lacks the bf16 dot product, so its definition replaces it

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def elements_per_word(self) -> int:
        return 2 if self.is_paired else 1

    def load_floats(self, function: IRFunction, lanes: int, address: Value, offset: Operand = 0) -> Value:
        """Load `lanes` adjacent elements as fp32."""
        if self.dtype == "float32":
            return function.load(ir.VectorType(FLOAT, lanes), address, offset)
        if self.dtype == "float16":
            return function.load(ir.VectorType(HALF, lanes), address, offset).convert("fpext", FLOAT)
        bits = function.load(ir.VectorType(INT16, lanes), address, offset).convert("zext", INT32)
        return (bits << 16).convert("bitcast", FLOAT)

    def store_floats(self, values: Value, address: Value, offset: Operand = 0) -> None:
        """Round fp32 values to the nearest element, ties to even, and store them."""
        if self.dtype == "float16":
            values = values.convert("fptrunc", HALF)
        elif self.dtype == "bfloat16":
            bits = values.convert("bitcast", INT32)
            rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            values = values.differs_from(values).select(0x7FC0, rounded).convert("trunc", INT16)
        values.function.store(values, address, offset)

    def load_words_along_depth(self, function: IRFunction, lanes: int, address: Value, offset: Operand) -> Value:
        if self.is_paired:
            return function.load(ir.VectorType(FLOAT, lanes), address, offset)
        return self.load_floats(function, lanes, address, offset)

    def load_words_across_columns(
        self, function: IRFunction, lanes: int, address: Value, offset: Operand, depth_stride: Value
    ) -> Value:
        """Load one word of each of `lanes` adjacent columns."""
        if not self.is_paired:
            return self.load_floats(function, lanes, address, offset)
        first, second = (
            function.load(ir.VectorType(INT16, lanes), row, offset).convert("zext", INT32)
            for row in (address, address + depth_stride)
        )
        return (first | (second << 16)).convert("bitcast", FLOAT)

    def split_into_words(self, stored: Value) -> list[Value]:
        """Convert lanes of 32 stored bits to the one or two words that each holds, in depth order."""
        if self.dtype == "float32" or self.is_paired:
            return [stored]
        if self.dtype == "bfloat16":
            return _split_bf16_pairs(stored)
        bits = stored.convert("bitcast", INT32)
        halves = (element.convert("trunc", INT16).convert("bitcast", HALF) for element in (bits, bits >> 16))
        return [half.convert("fpext", FLOAT) for half in halves]

    def multiply_add(self, left: Value, right: Value, accumulator: Value) -> Value:
        if not self.is_paired:
            return left.call_intrinsic("fma", right, accumulator)
        if self.emulates_dot:
            (left_even, left_odd), (right_even, right_odd) = _split_bf16_pairs(left), _split_bf16_pairs(right)
            return left_even.call_intrinsic("fma", right_even, left_odd.call_intrinsic("fma", right_odd, accumulator))
        pairs = (words.bitcast(ir.VectorType(_BFLOAT, 2 * words.lanes)) for words in (left, right))
        name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * left.lanes}"
        return left.function.call(name, accumulator.raw.type, accumulator, *pairs)


def _split_bf16_pairs(pairs: Value) -> list[Value]:
    bits = pairs.convert("bitcast", INT32)
    return [element.convert("bitcast", FLOAT) for element in (bits << 16, bits & -0x10000)]
