"""Decorators and intrinsics for Numba code that works on raw addresses and needs nothing of Numba at run time.

Importing a module that uses `compile_function` compiles it, so such modules are imported only on a cache miss.
"""

from __future__ import annotations

import ctypes
import inspect
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from moe_compile.kernels.cpu import structs

_OPTIONS = {"error_model": "numpy", "boundscheck": False, "_nrt": False}
_INT64 = ir.IntType(64)


def _get_numba_type(annotation: Any) -> Any:
    if isinstance(annotation, type) and issubclass(annotation, ctypes.Structure):
        return numba.from_dtype(np.dtype(annotation))
    return {int: types.int64, float: types.float32, bool: types.boolean, None: types.void}[annotation]


def compile_function[F: Callable[..., Any]](function: F) -> F:
    """Compile for the annotated types alone: int is int64, float is fp32, and a structure is passed by reference."""
    annotations = inspect.get_annotations(function, eval_str=True)
    result_type = _get_numba_type(annotations.pop("return"))
    signature = result_type(*map(_get_numba_type, annotations.values()))
    options: Any = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **_OPTIONS}
    return numba.njit(signature, **options)(function)


def export_function(function: Callable[..., int]) -> str:
    """Return LLVM IR that defines a function of int64 values under its own name, with the C calling convention.

    Numba's own C wrapper links to its runtime in order to report exceptions. These functions raise none.
    """
    compiled: Any = compile_function(function)
    ((signature, overload),) = compiled.overloads.items()
    parameters = ", ".join(f"i64 %argument{index}" for index in range(len(signature)))
    return f"""{compiled.inspect_llvm(signature)}
define i64 @{function.__name__}({parameters}) {{
  %result = alloca i64
  %exception = alloca ptr
  %status = call i32 @"{overload.fndesc.llvm_func_name}"(ptr %result, ptr %exception, {parameters})
  %value = load i64, ptr %result
  ret i64 %value
}}
"""


def _define_cast(result_type: Any) -> Any:
    def cast(typing_context: Any, address: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(result_type))

        return result_type(types.int64), emit

    return intrinsic(cast)


# Each views the memory at an address as an array or a structure.
as_int32s, as_int64s, as_floats = (
    _define_cast(types.CPointer(element)) for element in (types.int32, types.int64, types.float32)
)
as_call, as_worker, as_matrix, as_block, as_linear = (
    _define_cast(_get_numba_type(struct))
    for struct in (structs.KernelCall, structs.Worker, structs.Matrix, structs.SlotBlock, structs.LinearArgs)
)


def _type_get_address(typing_context: Any, struct: Any) -> Any:
    return types.int64(struct), lambda context, builder, signature, args: builder.ptrtoint(args[0], _INT64)


def _type_invoke(typing_context: Any, address: Any, arguments: Any) -> Any:
    """invoke(address, arguments): call a C function. Floats are passed as fp32, and all else as int64."""
    parameter_types = [types.float32 if isinstance(arg_type, types.Float) else types.int64 for arg_type in arguments]

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        values = [
            context.cast(builder, builder.extract_value(args[1], index), source, destination)
            for index, (source, destination) in enumerate(zip(arguments, parameter_types, strict=True))
        ]
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], function_type.as_pointer()), values)
        return context.get_dummy_value()

    return types.void(types.int64, arguments), emit


def _type_fetch_and_increment(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], _INT64.as_pointer()), _INT64(1), "monotonic")

    return types.int64(types.int64), emit


def _type_fill_zeros(typing_context: Any, address: Any, size: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], ir.IntType(8).as_pointer())
        memset = builder.module.declare_intrinsic("llvm.memset", [pointer.type, _INT64])
        builder.call(memset, [pointer, ir.IntType(8)(0), args[1], ir.IntType(1)(0)])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), emit


def _type_divide_up(typing_context: Any, dividend: Any, divisor: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        return builder.udiv(builder.add(args[0], builder.sub(args[1], _INT64(1))), args[1])

    return types.int64(types.int64, types.int64), emit


get_address: Any = intrinsic(_type_get_address)
invoke: Any = intrinsic(_type_invoke)
fetch_and_increment: Any = intrinsic(_type_fetch_and_increment)
fill_zeros: Any = intrinsic(_type_fill_zeros)
divide_up: Any = intrinsic(_type_divide_up)
