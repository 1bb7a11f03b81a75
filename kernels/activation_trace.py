"""Reduces an `Activation` and its derivative to primitives, from which the Triton and CPU targets generate code.

The activation and autograd's backward of it run once on tiny tensors. Each operator that they reach is a primitive,
or is decomposed by torch until it is. A value is fp32, or a mask.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_compile import torch_compat
from moe_compile.description import Activation, ExpertsSpec

# The name of a value, or (primitive, *operands). Besides the sets below, the primitives are "where", "to_float",
# "to_mask", and "constant", whose operand is the `repr` of a float.
type Expression = str | tuple[Any, ...]

# Names of ATen or prims operators. The operands of the first two sets are fp32, and those of the third are masks.
UNARY_PRIMITIVES = frozenset({
    "abs", "ceil", "cos", "cosh", "erf", "erfc", "exp", "exp2", "expm1", "floor", "log", "log10", "log1p", "log2",
    "neg", "reciprocal", "round", "rsqrt", "sigmoid", "sign", "sin", "sinh", "sqrt", "tan", "tanh", "trunc",
})  # fmt: skip
BINARY_PRIMITIVES = frozenset(
    {"add", "sub", "mul", "div", "pow", "maximum", "minimum", "silu_backward", "eq", "ne", "lt", "le", "gt", "ge"}
)
LOGICAL_PRIMITIVES = frozenset({"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"})
_COPY_OPS = {"clone", "_to_copy", "convert_element_type"}
_VIEW_OPS = {"alias", "detach", "expand", "view_of", "broadcast_in_dim", "lift_fresh"}
_FILL_OPS = {"scalar_tensor", "full", "full_like", "zeros", "zeros_like", "ones", "ones_like", "new_zeros", "new_ones"}


class PointwiseProgram(NamedTuple):
    assignments: tuple[tuple[str, Expression], ...]
    results: tuple[Expression, ...]

    def evaluate[Value](
        self,
        inputs: Mapping[str, Value],
        primitives: Mapping[str, Callable[..., Value]],
        assign: Callable[[str, Value], Value] = lambda _, value: value,
    ) -> list[Value]:
        """Return the results as a code generator's values. Later expressions read what `assign` returns for a name."""
        values = dict(inputs)

        def evaluate_expression(expression: Expression) -> Value:
            if isinstance(expression, str):
                return values[expression]
            primitive, *operands = expression
            return primitives[primitive](*(operands if primitive == "constant" else map(evaluate_expression, operands)))

        for name, expression in self.assignments:
            values[name] = assign(name, evaluate_expression(expression))
        return list(map(evaluate_expression, self.results))


class ActivationTrace(NamedTuple):
    """The programs of an activation. One with a single input ignores `b`, whose gradient is zero."""

    value: PointwiseProgram  # a, b -> hidden
    gradient: PointwiseProgram  # a, b, grad -> hidden, grad_a, grad_b


class _PrimitiveRecorder:
    """Records an assignment for each primitive. Values are keyed by storage, so views and saved tensors need none."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        self._names: dict[Expression, str] = {}  # by expression, so a derivative reuses the forward's values
        self.mode = torch_compat.intercept_aten(self._record_op)
        # The reference to each tensor prevents the reuse of its address.
        self._values = {_get_storage_key(tensor): (name, tensor) for name, tensor in inputs.items()}

    def build_program(self, *results: Any) -> PointwiseProgram:
        assignments = tuple((name, expression) for expression, name in self._names.items())
        return PointwiseProgram(assignments, tuple(map(self._read_value, results)))

    def _read_value(self, value: Any, dtype: torch.dtype = torch.float32) -> Expression:
        """Return the expression of a tensor or a scalar: a mask if `dtype` is bool, else fp32."""
        expression: Expression
        if not isinstance(value, Tensor):
            expression, is_mask = ("constant", repr(float(value))), False
        elif _get_storage_key(value) in self._values:
            expression, is_mask = self._values[_get_storage_key(value)][0], value.dtype == torch.bool
        else:
            return self._read_value(value.flatten()[0].item(), dtype)
        if is_mask == (dtype == torch.bool):
            return expression
        return "to_float" if is_mask else "to_mask", expression

    def _write_value(self, result: Tensor, expression: Expression) -> Tensor:
        name = self._names.setdefault(expression, f"v{len(self._names)}")
        self._values[_get_storage_key(result)] = (name, result)
        return result

    def _record_op(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        if name in _VIEW_OPS or name in _FILL_OPS:
            return op(*args, **kwargs)
        if name.endswith("_") and not name.endswith("__"):  # in place
            with self.mode:
                result = args[1] if name == "copy_" else getattr(torch.ops.aten, name[:-1])(*args, **kwargs)
            return self._write_value(args[0], self._read_value(result, args[0].dtype))
        if name in _COPY_OPS:
            result = op(*args, **kwargs).clone()
            source = self._read_value(args[0], result.dtype)
            is_integer = not result.is_floating_point() and result.dtype != torch.bool
            return self._write_value(result, ("trunc", source) if is_integer else source)
        if expression := self._match_primitive(name, args, kwargs):
            result = op(*args, **kwargs)
            if name in LOGICAL_PRIMITIVES and result.dtype != torch.bool:
                raise NotImplementedError(f"{op} on integers is not supported")
            return self._write_value(result, ("to_mask", expression) if result.dtype == torch.bool else expression)
        with self.mode:
            result = torch_compat.get_aten_decomposition(op)(*args, **kwargs)
        if result is NotImplemented:
            raise NotImplementedError(f"{op} does not decompose into supported operators")
        return result

    def _match_primitive(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Expression | None:
        if name == "where":
            return name, self._read_value(args[0], torch.bool), self._read_value(args[1]), self._read_value(args[2])
        if name in LOGICAL_PRIMITIVES:
            return name, *(self._read_value(arg, torch.bool) for arg in args)
        if name == "clamp":
            expression = self._read_value(args[0])
            for bound, primitive in zip(args[1:], ("maximum", "minimum"), strict=False):
                expression = expression if bound is None else (primitive, expression, self._read_value(bound))
            return None if kwargs else expression
        if name == "pow" and not isinstance(args[1], Tensor) and args[1] in range(1, 9):
            factors = [self._read_value(args[0])] * int(args[1])
            return functools.reduce(lambda left, right: ("mul", left, right), factors)
        # The decomposition handles the keywords `alpha`, `rounding_mode` and `decimals`.
        if not kwargs and name in {1: UNARY_PRIMITIVES, 2: BINARY_PRIMITIVES}.get(len(args), ()):
            return name, *map(self._read_value, args)
        return None


def _get_storage_key(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _record_activation(activation: Activation) -> ActivationTrace:
    a, b, grad = (torch.ones(2, dtype=torch.float32, device="cpu", requires_grad=True) for _ in range(3))
    recorder = _PrimitiveRecorder({"a": a, "b": b, "grad": grad})
    with recorder.mode:
        hidden = activation(*(a, b)[: activation.arity])
    value_program = recorder.build_program(hidden)
    with recorder.mode:
        grads = torch.autograd.grad(hidden, (a, b), grad, allow_unused=True) if hidden.requires_grad else (None, None)
    gradient_program = recorder.build_program(hidden, *(0 if result is None else result for result in grads))
    return ActivationTrace(value_program, gradient_program)


@functools.cache
def trace_activation(activation: Activation) -> ActivationTrace:
    """Return the trace. Raise NotImplementedError, or an error of torch, if it does not reduce to primitives."""
    if activation.arity not in (1, 2):
        raise NotImplementedError(f"it has {activation.arity} inputs, not 1 or 2")
    # The caller may be tracing, under autocast or below autograd. All that state is thread-local.
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(_record_activation, activation).result()


@functools.lru_cache(maxsize=256)
def find_untraceable_reason(experts: ExpertsSpec) -> str | None:
    """Return why `trace_activation` fails for `experts`, or None. The spec hashes faster than its activation."""
    try:
        trace_activation(experts.activation)
    except Exception as error:  # autograd and torch's decompositions raise many error types for an unsupported operator
        return f"these kernels do not support this activation: {error}"
    return None
