"""A thin layer over llvmlite's IR builder: arithmetic by operators, loops as context managers, addresses as int64."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

INT8, INT16, INT32, INT64 = map(ir.IntType, (8, 16, 32, 64))
HALF, FLOAT, POINTER = ir.HalfType(), ir.FloatType(), ir.PointerType()
NON_TEMPORAL, INTO_L2, INTO_L1 = 0, 2, 3  # localities of `llvm.prefetch`

type Operand = Value | int | float


def _define_arithmetic(integer_op: str, float_op: str = "", reflected: bool = False) -> Callable[..., Value]:
    def apply_operator(self: Value, other: Operand) -> Value:
        operands = [self.raw, self.coerce(other).raw]
        emit = getattr(self.function.builder, float_op if self.is_float else integer_op)
        return Value(self.function, emit(*(operands[::-1] if reflected else operands)))

    return apply_operator


def _define_comparison(symbol: str) -> Callable[..., Value]:
    def compare(self: Value, other: Operand) -> Value:
        builder = self.function.builder
        compare_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        emit = compare_floats if self.is_float else builder.icmp_signed
        return Value(self.function, emit(symbol, self.raw, self.coerce(other).raw))

    return compare


class Value:
    """A scalar or a vector. Integers are signed, but `>>` and `//` are for values that are not negative."""

    def __init__(self, function: IRFunction, raw: Any) -> None:
        self.function, self.raw = function, raw

    @property
    def lanes(self) -> int:
        return self.raw.type.count if isinstance(self.raw.type, ir.VectorType) else 1

    @property
    def is_float(self) -> bool:
        return getattr(self.raw.type, "element", self.raw.type) == FLOAT

    def coerce(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.function.make_constant(other, self.raw.type)

    def convert(self, instruction: str, element: ir.Type) -> Value:
        """Apply a cast instruction, such as "zext", to each lane."""
        result_type = ir.VectorType(element, self.lanes) if isinstance(self.raw.type, ir.VectorType) else element
        return Value(self.function, getattr(self.function.builder, instruction)(self.raw, result_type))

    def bitcast(self, result_type: ir.Type) -> Value:
        return Value(self.function, self.function.builder.bitcast(self.raw, result_type))

    def shuffle(self, other: Value, indices: Sequence[int]) -> Value:
        """Select lanes from the concatenation of this vector and `other`."""
        mask = ir.Constant(ir.VectorType(INT32, len(indices)), list(indices))
        return Value(self.function, self.function.builder.shuffle_vector(self.raw, other.raw, mask))

    def broadcast(self, lanes: int) -> Value:
        vector = self.bitcast(ir.VectorType(self.raw.type, 1))
        return vector.shuffle(vector, [0] * lanes)

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        """Choose by this mask. Two Python numbers are int64."""
        values = [operand for operand in (if_true, if_false) if isinstance(operand, Value)]
        coerce = (values[0] if values else self.function.make_constant(0)).coerce
        return Value(self.function, self.function.builder.select(self.raw, coerce(if_true).raw, coerce(if_false).raw))

    def minimum(self, other: Operand) -> Value:
        """Return the minimum. A NaN in `self` propagates."""
        return (self > other).select(other, self)

    def maximum(self, other: Operand) -> Value:
        """Return the maximum. A NaN in `self` propagates."""
        return (self < other).select(other, self)

    def call_intrinsic(self, name: str, *others: Operand) -> Value:
        """Call `llvm.<name>`, whose operands and result are fp32 vectors of this type."""
        operands = [self, *map(self.coerce, others)]
        return self.function.call(f"llvm.{name}.v{self.lanes}f32", self.raw.type, *operands)

    def __neg__(self) -> Value:
        return Value(self.function, self.function.builder.fneg(self.raw))

    __add__ = __radd__ = _define_arithmetic("add", "fadd")
    __mul__ = __rmul__ = _define_arithmetic("mul", "fmul")
    __sub__, __rsub__ = _define_arithmetic("sub", "fsub"), _define_arithmetic("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _define_arithmetic("", "fdiv"), _define_arithmetic("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _define_arithmetic("udiv"), _define_arithmetic("urem")
    __lshift__, __rshift__ = _define_arithmetic("shl"), _define_arithmetic("lshr")
    __and__, __or__, __xor__ = _define_arithmetic("and_"), _define_arithmetic("or_"), _define_arithmetic("xor")
    __lt__, __le__ = _define_comparison("<"), _define_comparison("<=")
    __gt__, __ge__ = _define_comparison(">"), _define_comparison(">=")
    equals, differs_from = _define_comparison("=="), _define_comparison("!=")


class Variable:
    """A mutable value, which LLVM promotes to a register."""

    def __init__(self, initial: Value) -> None:
        self._function = initial.function
        self._slot = self._function.allocations.alloca(initial.raw.type)
        self.set(initial)

    def get(self) -> Value:
        return Value(self._function, self._function.builder.load(self._slot))

    def set(self, value: Value) -> None:
        self._function.builder.store(value.raw, self._slot)


class IRFunction:
    """The body of a function that is being generated. No memory access assumes any alignment."""

    def __init__(self, raw: ir.Function) -> None:
        self.allocations = ir.IRBuilder(raw.append_basic_block("entry"))
        self.builder = ir.IRBuilder(raw.append_basic_block("body"))

    def make_constant(self, scalar: float, value_type: ir.Type = INT64) -> Value:
        if not isinstance(value_type, ir.VectorType):
            return Value(self, ir.Constant(value_type, float(scalar) if value_type == FLOAT else scalar))
        element = self.make_constant(scalar, value_type.element).raw
        return Value(self, ir.Constant(value_type, [element] * value_type.count))

    def call(self, name: str, result_type: ir.Type, *operands: Value) -> Value:
        module, raw_operands = self.builder.module, [operand.raw for operand in operands]
        signature = ir.FunctionType(result_type, [operand.type for operand in raw_operands])
        callee = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self, self.builder.call(callee, raw_operands))

    def _make_pointer(self, address: Value, offset: Operand) -> Any:
        base = self.builder.inttoptr(address.raw, POINTER)
        return self.builder.gep(base, [address.coerce(offset).raw], source_etype=INT8)

    def load(self, value_type: ir.Type, address: Value, offset: Operand = 0) -> Value:
        return Value(self, self.builder.load(self._make_pointer(address, offset), typ=value_type, align=1))

    def store(self, value: Value, address: Value, offset: Operand = 0) -> None:
        self.builder.store(value.raw, self._make_pointer(address, offset), align=1)

    def prefetch(self, address: Value, offset: Operand = 0, locality: int = INTO_L2) -> None:
        """Emit a prefetch. It never faults, so `address` may be invalid."""
        flags = (self.make_constant(flag, INT32) for flag in (0, locality, 1))  # a read, of data
        self.call("llvm.prefetch.p0", ir.VoidType(), Value(self, self._make_pointer(address, offset)), *flags)

    @contextlib.contextmanager
    def loop(self, start: Operand, stop: Value, step: int = 1) -> Iterator[Value]:
        """Emit `for index in range(start, stop, step)`, with a positive step."""
        counter = Variable(stop.coerce(start))
        header, body, end = (self.builder.append_basic_block(name) for name in ("header", "loop", "end"))
        self.builder.branch(header)
        self.builder.position_at_end(header)
        index = counter.get()
        self.builder.cbranch((index < stop).raw, body, end)
        self.builder.position_at_end(body)
        yield index
        counter.set(index + step)
        self.builder.branch(header)
        self.builder.position_at_end(end)

    def branch_if(self, condition: Value, likely: bool | None = None) -> contextlib.AbstractContextManager[Any]:
        return self.builder.if_then(condition.raw, likely)


def define_function(module: ir.Module, emit_body: Callable[..., None]) -> None:
    """Add a C function without a result, named after `emit_body` less its prefix "emit_".

    `emit_body` takes the IRFunction, then the arguments. An argument named `scale` is fp32, and the others are int64.
    """
    names = list(inspect.signature(emit_body).parameters)[1:]
    signature = ir.FunctionType(ir.VoidType(), [FLOAT if name == "scale" else INT64 for name in names])
    raw = ir.Function(module, signature, emit_body.__name__.removeprefix("emit_"))
    raw.attributes.add("nounwind")
    function = IRFunction(raw)
    emit_body(function, *(Value(function, argument) for argument in raw.args))
    function.builder.ret_void()
    function.allocations.branch(raw.blocks[1])
