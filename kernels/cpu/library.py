"""The compiled units, each built once for a machine. Shapes and strides are run-time values of all of them.

| unit                 | depends on                      |
| the Numba loops      | nothing                         |
| tiles and row copies | the instruction set, the format |
| an activation        | the vector width, its trace     |
"""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from moe_compile.description import Activation
from moe_compile.kernels.activation_trace import trace_activation
from moe_compile.kernels.cpu import jit
from moe_compile.kernels.cpu.activation_codegen import build_activation_module
from moe_compile.kernels.cpu.element_format import ElementFormat
from moe_compile.kernels.cpu.instruction_set import InstructionSet
from moe_compile.kernels.cpu.ir_builder import define_function
from moe_compile.kernels.cpu.microkernels import Microkernels
from moe_compile.kernels.cpu.row_kernels import RowKernels
from moe_compile.kernels.cpu.structs import Kernels

_TILE_FUNCTIONS = ("dot_tile", "streaming_tile", "direct_tile", "direct_streaming_tile", "packed_tile", "pack")
_ROW_FUNCTIONS = ("load_row", "add_row", "store_row", "dot_row")
KERNEL_FUNCTIONS = _TILE_FUNCTIONS + _ROW_FUNCTIONS


class Loops(NamedTuple):
    run_call: Callable[[int], int]  # releases the GIL
    run_tasks: int


def build_kernel_module(instruction_set: InstructionSet, element_format: ElementFormat) -> ir.Module:
    module = ir.Module()
    tiles, rows = Microkernels(instruction_set, element_format), RowKernels(instruction_set.lanes, element_format)
    for name in KERNEL_FUNCTIONS:
        define_function(module, getattr(tiles if name in _TILE_FUNCTIONS else rows, f"emit_{name}"))
    return module


@functools.cache
def load_kernels(instruction_set: InstructionSet, element_format: ElementFormat) -> Kernels:
    variant = instruction_set, element_format
    addresses = jit.load_functions(variant, KERNEL_FUNCTIONS, lambda: str(build_kernel_module(*variant)))
    return Kernels(itemsize=element_format.itemsize, elements_per_word=element_format.elements_per_word, **addresses)


@functools.cache
def load_activation(activation: Activation, lanes: int) -> dict[str, int]:
    variant = trace_activation(activation), lanes
    return jit.load_functions(variant, ("activate", "differentiate"), lambda: str(build_activation_module(*variant)))


def generate_loop_source(module_name: str, name: str) -> str:
    """Return the LLVM IR of a function of the module "forward", "backward" or "linear". This imports Numba."""
    from moe_compile.kernels.cpu.numba_support import export_function

    return export_function(getattr(importlib.import_module(f"{__package__}.{module_name}"), name))


@functools.cache
def load_loops(module_name: str) -> Loops:
    run_call, run_tasks = (
        jit.load_functions(module_name, (name,), functools.partial(generate_loop_source, module_name, name))[name]
        for name in Loops._fields
    )
    return Loops(ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(run_call), run_tasks)
