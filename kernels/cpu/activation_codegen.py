"""Generates an activation and its derivative as loops over fp32 rows, from the primitives of its trace."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from moe_compile.kernels.activation_trace import ActivationTrace, PointwiseProgram
from moe_compile.kernels.cpu import vector_math
from moe_compile.kernels.cpu.ir_builder import FLOAT, INT32, IRFunction, Value, define_function


def _call_intrinsic(name: str, x: Value, *others: Value) -> Value:
    return x.call_intrinsic(name, *others)


def _call_libm(name: str, x: Value) -> Value:
    """Call a scalar function of the C library for each lane."""
    function, result = x.function, x.raw
    for lane in map(INT32, range(x.lanes)):
        element = Value(function, function.builder.extract_element(x.raw, lane))
        result = function.builder.insert_element(result, function.call(name, FLOAT, element).raw, lane)
    return Value(function, result)


# LLVM lowers the last three to a call of the C library for each lane.
_INTRINSICS = {"abs": "fabs", "round": "roundeven"} | {
    name: name for name in ("ceil", "floor", "trunc", "sqrt", "maximum", "minimum", "sin", "cos", "pow")
}
PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_call_intrinsic, intrinsic) for name, intrinsic in _INTRINSICS.items()},
    **{name: functools.partial(_call_libm, f"{name}f") for name in ("tan", "sinh", "cosh", "erfc", "exp2")},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge")},
    "div": operator.truediv,
    "eq": Value.equals,
    "ne": Value.differs_from,
    "exp": vector_math.compute_exp,
    "expm1": vector_math.compute_expm1,
    "sigmoid": vector_math.compute_sigmoid,
    "silu_backward": vector_math.compute_silu_gradient,
    "tanh": vector_math.compute_tanh,
    "erf": vector_math.compute_erf,
    "log": vector_math.compute_log,
    "log1p": vector_math.compute_log1p,
    "log2": lambda x: vector_math.compute_log(x) * math.log2(math.e),
    "log10": lambda x: vector_math.compute_log(x) * math.log10(math.e),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.call_intrinsic("sqrt"),
    "sign": lambda x: (x > 0).convert("uitofp", FLOAT) - (x < 0).convert("uitofp", FLOAT),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": lambda mask: mask ^ 1,
    "where": Value.select,
    "to_float": lambda mask: mask.convert("uitofp", FLOAT),
    "to_mask": lambda x: x.differs_from(0),
}


def _evaluate_program(program: PointwiseProgram, inputs: dict[str, Value]) -> list[Value]:
    return program.evaluate(inputs, PRIMITIVES | {"constant": lambda text: inputs["a"].coerce(float(text))})


def build_activation_module(trace: ActivationTrace, lanes: int) -> ir.Module:
    """Define `activate` and `differentiate`. They access whole vectors, so rows are padded to a multiple of `lanes`."""
    vector_type = ir.VectorType(FLOAT, lanes)

    def emit_activate(function: IRFunction, width: Value, a: Value, b: Value, hidden: Value) -> None:
        with function.loop(0, 4 * width, 4 * lanes) as offset:
            inputs = {name: function.load(vector_type, row, offset) for name, row in (("a", a), ("b", b))}
            function.store(_evaluate_program(trace.value, inputs)[0], hidden, offset)

    def emit_differentiate(
        function: IRFunction, width: Value, a: Value, b: Value, hidden: Value, grad: Value, scale: Value
    ) -> None:
        """Overwrite `a` and `b` with their gradients, given that the gradient of `hidden` is scale · grad."""
        with function.loop(0, 4 * width, 4 * lanes) as offset:
            inputs = {name: function.load(vector_type, row, offset) for name, row in (("a", a), ("b", b))}
            inputs["grad"] = function.load(vector_type, grad, offset) * scale.broadcast(lanes)
            for result, row in zip(_evaluate_program(trace.gradient, inputs), (hidden, a, b), strict=True):
                function.store(result, row, offset)

    module = ir.Module()
    define_function(module, emit_activate)
    define_function(module, emit_differentiate)
    return module
