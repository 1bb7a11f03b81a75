"""The CPU features that select tile shapes, as LLVM reports them."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

import llvmlite.binding as llvm


class InstructionSet(NamedTuple):
    """LLVM splits vectors that are wider than the host's, so the tiles of any instruction set run on any host."""

    lanes: int  # fp32 elements in a vector register
    register_count: int
    has_bf16_dot: bool = False  # vdpbf16ps: multiplies pairs of bf16 elements into fp32 lanes
    matrix_unit_dtypes: tuple[str, ...] = ()  # dtypes with matrix instructions, which only oneDNN uses

    @property
    def dot_tile_columns(self) -> int:
        return self.register_count // 4

    @property
    def panel_vectors(self) -> int:
        return self.register_count // 8

    @property
    def panel_width(self) -> int:
        """The columns of an outer-product tile."""
        return self.panel_vectors * self.lanes


AVX2 = InstructionSet(8, 16)
AVX512 = InstructionSet(16, 32)
AVX512_BF16 = InstructionSet(16, 32, has_bf16_dot=True)
NEON = InstructionSet(4, 32)


class Processor(NamedTuple):
    """The target of LLVM's code generation."""

    triple: str
    name: str
    features: str  # such as "+avx2,-avx512f"

    def has_feature(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


@functools.cache
def get_host_processor() -> Processor:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system, and then uses the CPU's name
        features = ""
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def select_instruction_set(processor: Processor) -> InstructionSet | None:
    """Return None for a processor without vector FMA and fp16 conversions."""
    has_feature = processor.has_feature
    if processor.triple.startswith(("aarch64", "arm64")):
        return NEON._replace(matrix_unit_dtypes=("bfloat16",) if has_feature("bf16") else ())
    if not processor.triple.startswith("x86_64") or not all(map(has_feature, ("avx2", "fma", "f16c"))):
        return None
    if not all(map(has_feature, ("avx512f", "avx512bw", "avx512vl"))):
        return AVX2
    dtypes = tuple(dtype for dtype, name in (("bfloat16", "amx-bf16"), ("float16", "amx-fp16")) if has_feature(name))
    return (AVX512_BF16 if has_feature("avx512bf16") else AVX512)._replace(matrix_unit_dtypes=dtypes)


@functools.cache
def get_host_instruction_set() -> InstructionSet | None:
    return select_instruction_set(get_host_processor()) if os.name == "posix" else None
