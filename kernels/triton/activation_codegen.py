"""Generates the `@triton.jit` functions that the GEMM epilogues call for an `Activation`.

Each assignment in the activation's trace becomes one line of Triton, which computes in fp32.
"""

from __future__ import annotations

import functools
import hashlib
import linecache
import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from moe_compile.description import Activation
from moe_compile.kernels.activation_trace import PointwiseProgram, trace_activation
from moe_compile.kernels.triton import helpers

_TEMPLATES = {  # by primitive
    **{name: f"tl.{name}({{0}})" for name in ("abs", "ceil", "cos", "erf", "exp", "exp2", "floor", "log", "log2")},
    **{name: f"tl.{name}({{0}})" for name in ("rsqrt", "sin", "sqrt")},
    **{name: f"helpers.{name}({{0}})" for name in ("expm1", "log1p", "sigmoid", "tanh", "trunc")},
    **{name: f"tl.{name}({{0}}, {{1}}, propagate_nan=tl.PropagateNan.ALL)" for name in ("maximum", "minimum")},
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "reciprocal": "1.0 / {0}",
    "pow": "helpers.power({0}, {1})",
    "silu_backward": "helpers.silu_backward({0}, {1})",
    "round": "helpers.round_to_even({0})",
    "sign": "({0} > 0).to(tl.float32) - ({0} < 0).to(tl.float32)",
    "erfc": "1.0 - tl.erf({0})",
    "log10": f"tl.log({{0}}) * {1 / math.log(10)}",
    "tan": "tl.sin({0}) / tl.cos({0})",
    "sinh": "(helpers.expm1({0}) - helpers.expm1(-{0})) * 0.5",
    "cosh": "(tl.exp({0}) + tl.exp(-{0})) * 0.5",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "bitwise_not": "{0} == 0",
    "where": "tl.where({0}, {1}, {2})",
    "constant": "tl.full(a.shape, float('{0}'), tl.float32)",
    "to_float": "{0}.to(tl.float32)",
    "to_mask": "(({0}) != 0)",
}
_PRIMITIVES = {primitive: template.format for primitive, template in _TEMPLATES.items()}
_MAX_SHORT_LINES = 24


class ActivationFunctions(NamedTuple):
    """The generated functions. A unary activation ignores `b`, and returns zero as `grad_b`."""

    forward: Any  # (a, b) -> hidden
    backward: Any  # (a, b, grad_hidden) -> (hidden, grad_a, grad_b)
    is_long: bool  # the functions need more registers than those of SwiGLU or squared ReLU
    spans_threshold: Any  # (a, b) -> whether the derivative may jump in [a, b]. None if it jumps only at zero


def _write_function(name: str, parameters: tuple[str, ...], program: PointwiseProgram) -> str:
    lines = [f"@triton.jit\ndef {name}({', '.join(parameters)}):"]

    def write_assignment(variable: str, source: str) -> str:
        lines.append(f"    {variable} = {source}")
        return variable

    results = program.evaluate({parameter: parameter for parameter in parameters}, _PRIMITIVES, write_assignment)
    return "\n".join([*lines, f"    return {', '.join(results)}\n"])


def _find_thresholds(program: PointwiseProgram) -> list[float]:
    """Return the finite constants that `program` compares with, except zero: rounding never changes a sign."""
    masks = (value[1] for _, value in program.assignments if value[0] == "to_mask")
    comparisons = (mask for mask in masks if mask[0] in ("lt", "le", "gt", "ge"))
    constants = {float(operand[1]) for value in comparisons for operand in value[1:] if operand[0] == "constant"}
    return sorted(constant for constant in constants if constant and math.isfinite(constant))


@functools.cache
def lower_activation(activation: Activation) -> ActivationFunctions:
    """Generate the functions of `activation`. Raise NotImplementedError, with the reason, if it is unsupported."""
    trace = trace_activation(activation)
    source = _write_function("forward", ("a", "b"), trace.value)
    source += _write_function("backward", ("a", "b", "grad"), trace.gradient)
    is_long = source.count("\n") > _MAX_SHORT_LINES
    if thresholds := _find_thresholds(trace.gradient):
        conditions = (f"((a - {threshold}) * (b - {threshold}) <= 0)" for threshold in thresholds)
        source += f"@triton.jit\ndef spans_threshold(a, b):\n    return {' | '.join(conditions)}\n"
    module_name = f"activation_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    filename = f"<{module_name}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)  # for Triton's JIT
    namespace = {"__name__": module_name, "triton": triton, "tl": tl, "helpers": helpers}
    exec(compile(source, filename, "exec"), namespace)
    return ActivationFunctions(namespace["forward"], namespace["backward"], is_long, namespace.get("spans_threshold"))
