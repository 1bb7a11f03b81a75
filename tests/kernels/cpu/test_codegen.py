"""Generated activations against eager, the choice of an instruction set, and code for other processors."""

import ctypes
import math

import pytest
import torch
from activations import FUNCTIONS, assert_matches_autograd, describe_activation, make_inputs

from moe_compile.kernels import activation_trace
from moe_compile.kernels.cpu import activation_codegen, instruction_set, jit, library
from moe_compile.kernels.cpu.element_format import ElementFormat
from moe_compile.kernels.cpu.instruction_set import Processor

X86, AVX2_FEATURES = "x86_64-unknown-linux-gnu", "+avx2,+fma,+f16c"
AVX512_FEATURES = f"{AVX2_FEATURES},+avx512f,+avx512bw,+avx512vl"


def evaluate_activation(function, inputs, lanes=8):
    addresses = library.load_activation(describe_activation(function), lanes)
    activate = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(addresses["activate"])
    differentiate = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5, ctypes.c_float)(addresses["differentiate"])
    outputs = torch.cat([inputs[:2], inputs[:2]])
    value, hidden, a, b = map(torch.Tensor.data_ptr, outputs)
    activate(inputs.shape[1], a, b, value)
    differentiate(inputs.shape[1], a, b, hidden, inputs[2].data_ptr(), 1.0)
    return outputs


@pytest.mark.parametrize(("index", "name"), [*enumerate(FUNCTIONS)])
def test_value_and_derivative(index, name):
    inputs = make_inputs()
    assert_matches_autograd(name, inputs, evaluate_activation(FUNCTIONS[name], inputs, [4, 8, 16][index % 3]))


@pytest.mark.parametrize("name", sorted(activation_trace.UNARY_PRIMITIVES))
def test_unary_primitive_over_whole_range(name):
    magnitudes = torch.cat([torch.logspace(-44, 38, 2045), torch.linspace(0, 90, 2048), torch.tensor([0.5, math.inf])])
    x = torch.cat([magnitudes, -magnitudes, torch.full((2,), math.nan)])
    actual = evaluate_activation(lambda a, b: getattr(torch, name)(a), x.repeat(3, 1))[0]
    expected = getattr(torch, name)(x.double()).float()
    torch.testing.assert_close(actual, expected, rtol=2e-6, atol=2e-38, equal_nan=True)


def test_every_primitive_has_generator():
    named = activation_trace.UNARY_PRIMITIVES | activation_trace.BINARY_PRIMITIVES | activation_trace.LOGICAL_PRIMITIVES
    assert set(activation_codegen.PRIMITIVES) == named | {"where", "to_float", "to_mask"}


@pytest.mark.parametrize(
    ("triple", "features", "expected"),
    [
        (X86, "+avx,-avx2,-fma", None),
        (X86, f"{AVX2_FEATURES},-avx512f", instruction_set.AVX2),
        (X86, AVX512_FEATURES, instruction_set.AVX512),
        (X86, f"{AVX512_FEATURES},+avx512bf16", instruction_set.AVX512_BF16),
        (
            X86,
            f"{AVX512_FEATURES},+avx512bf16,+amx-bf16",
            instruction_set.AVX512_BF16._replace(matrix_unit_dtypes=("bfloat16",)),
        ),
        ("arm64-apple-darwin24", "", instruction_set.NEON),
        ("riscv64-unknown-linux-gnu", "+v", None),
    ],
)
def test_instruction_set_follows_features(triple, features, expected):
    assert instruction_set.select_instruction_set(Processor(triple, "generic", features)) == expected


@pytest.mark.parametrize(
    ("name", "tile_set", "element_format", "instruction"),
    [
        ("haswell", instruction_set.AVX2, ElementFormat("float32"), "vfmadd231ps\t%ymm"),
        ("skylake-avx512", instruction_set.AVX512, ElementFormat("float16"), "vfmadd231ps\t%zmm"),
        ("znver4", instruction_set.AVX512_BF16, ElementFormat("bfloat16", is_paired=True), "vdpbf16ps\t%zmm"),
    ],
)
def test_tiles_compile_for_other_processors(name, tile_set, element_format, instruction):
    if not instruction_set.get_host_processor().triple.startswith("x86_64"):
        pytest.skip("llvmlite generates code for the host's architecture alone")
    machine = jit.create_target_machine(Processor(X86, name, ""))
    source = str(library.build_kernel_module(tile_set, element_format))
    assert instruction in machine.emit_assembly(jit.optimize_module(source, library.KERNEL_FUNCTIONS, machine))
