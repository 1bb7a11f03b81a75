"""Launch plans: a layer's launches are computed once for each shape, and a call only fills in addresses.

Host code describes memory with `BufferRef`s and adds its launches to a `LaunchPlan`. The first run of a plan goes
through Triton's JIT, which compiles the kernels. Later runs call the compiled kernels' launchers directly.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
from moe_compile import torch_compat
from moe_compile.kernels.triton.device_properties import INTERPRETED, get_launch_options
from moe_compile.kernels.triton.heuristics import DeviceProperties

_WORKSPACE_SOURCE = -1  # the workspace is appended to the tensors of the call
_WORKSPACE_ALIGNMENT = 256
_DESCRIPTOR_CACHE_SIZE = 256  # for each descriptor argument; every layer of a model has its own weights


@dataclass(frozen=True)
class BufferRef:
    """A symbolic address: `offset` bytes into the tensor at index `source` among the tensors of a call."""

    source: int
    dtype: torch.dtype
    offset: int = 0
    misalignment: int = 0  # that tensor's address modulo 16

    @property
    def is_aligned(self) -> bool:
        return (self.misalignment + self.offset) % 16 == 0

    def advance(self, element_count: int) -> BufferRef:
        return replace(self, offset=self.offset + element_count * self.dtype.itemsize)

    def resolve(self, tensors: Sequence[Any]) -> Tensor:
        """Return a tensor with this buffer's address and dtype."""
        tensor = tensors[self.source]
        if self.source == _WORKSPACE_SOURCE:
            return tensor[0, self.offset :].view(self.dtype)
        if self.offset == 0:
            return tensor
        return tensor.as_strided((1,), (1,), tensor.storage_offset() + self.offset // self.dtype.itemsize)


class TmaDescriptor(NamedTuple):
    """A TMA descriptor argument. `create` makes Triton's object from a tensor at the buffer's address."""

    buffer: BufferRef
    create: Callable[[Tensor], Any]


class _KernelLaunch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


class _CompiledLaunch(NamedTuple):
    launcher: Callable[..., None]
    arguments: list[Any]  # of the launcher, with placeholders for the stream and for what depends on an address
    pointers: list[tuple[int, int, int]]  # (index in `arguments`, source, offset)
    descriptors: list[tuple[int, int, int, Callable[[int], Any]]]  # as `pointers`, plus the address encoder


_STREAM_INDEX = 3


class LaunchPlan:
    """The launches of one forward or backward, and the layout of their intermediate results in one allocation."""

    def __init__(self, gpu: DeviceProperties) -> None:
        self.gpu = gpu
        self._launches: list[_KernelLaunch] = []
        self._compiled_launches: list[_CompiledLaunch] | None = None
        self._workspace_top = self._workspace_bytes = 0

    def allocate(self, dtype: torch.dtype, *shape: int) -> BufferRef:
        buffer = BufferRef(_WORKSPACE_SOURCE, dtype, self._workspace_top)
        byte_count = math.prod(shape) * dtype.itemsize
        self._workspace_top += byte_count + _WORKSPACE_ALIGNMENT - byte_count % _WORKSPACE_ALIGNMENT
        self._workspace_bytes = max(self._workspace_bytes, self._workspace_top)
        return buffer

    def release(self, buffer: BufferRef) -> None:
        """Let later launches reuse `buffer` and everything that was allocated after it."""
        self._workspace_top = buffer.offset

    def add(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, warps: int = 4, stages: int = 2) -> None:
        """Append a launch. It may start early, so `kernel` must call `wait_for_previous_launch` before any access."""
        pdl_options = {"launch_pdl": True} if self.gpu.has_tma and not INTERPRETED else {}
        options = get_launch_options(warps, stages) | pdl_options
        self._launches.append(_KernelLaunch(kernel, (*grid, 1, 1)[:3], arguments, options))

    def run(self, tensors: list[Any], addresses: list[int]) -> None:
        """Launch the kernels on `tensors`, which must be on the current device. May append to both lists."""
        workspace = torch_compat.allocate_matrix(tensors[0], 1, self._workspace_bytes, torch.uint8)
        if self._compiled_launches is None or _has_launch_hooks():
            tensors.append(workspace)
            self._run_through_jit(tensors)
            return
        addresses.append(workspace.data_ptr())
        stream = self._get_stream()
        for launcher, template, pointers, descriptors in self._compiled_launches:
            arguments = template.copy()
            arguments[_STREAM_INDEX] = stream
            for index, source, offset in pointers:
                arguments[index] = addresses[source] + offset
            for index, source, offset, encode_address in descriptors:
                arguments[index] = encode_address(addresses[source] + offset)
            launcher(*arguments)

    def _run_through_jit(self, tensors: list[Any]) -> None:
        def resolve_argument(argument: Any) -> Any:
            if isinstance(argument, TmaDescriptor):
                return argument.create(argument.buffer.resolve(tensors))
            return argument.resolve(tensors) if isinstance(argument, BufferRef) else argument

        results = []
        for launch in self._launches:
            values = [resolve_argument(argument) for argument in launch.arguments]
            results.append((launch, values, launch.kernel[launch.grid](*values, **launch.options)))
        if tensors[0].is_cuda and not INTERPRETED and self._compiled_launches is None:
            driver = triton.runtime.driver.active
            self._get_stream = functools.partial(driver.get_current_stream, tensors[0].device.index)
            self._compiled_launches = [_prepare_launch(*result) for result in results]


def _has_launch_hooks() -> bool:
    """Return whether a tool such as Proton has registered a launch hook, which only the JIT calls."""
    hook = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


def _prepare_launch(launch: _KernelLaunch, values: list[Any], kernel: Any) -> _CompiledLaunch:
    """Build the launcher's argument list: without constants, and with each descriptor expanded as Triton does."""
    arguments = [*launch.grid, None, kernel.function, kernel.packed_metadata, None, None, None]
    type_names: list[str] = []
    pointers, descriptors = [], []
    descriptor_metadata = iter(getattr(kernel.metadata, "tensordesc_meta", None) or ())
    for argument, value, type_name in zip(launch.arguments, values, kernel.src.signature.values(), strict=True):
        if isinstance(argument, TmaDescriptor):
            encode_address = _create_descriptor_encoder(value, next(descriptor_metadata))
            descriptors.append((len(arguments), argument.buffer.source, argument.buffer.offset, encode_address))
            arguments += [None, *value.shape, *value.strides]
            type_names += ["nvTmaDesc", *["i32"] * len(value.shape), *["i64"] * len(value.strides)]
        elif type_name != "constexpr":
            if isinstance(argument, BufferRef):
                pointers.append((len(arguments), argument.source, argument.offset))
            arguments.append(None if isinstance(argument, BufferRef) else value)
            type_names.append(type_name)
    return _CompiledLaunch(_create_launcher(kernel, tuple(type_names)), arguments, pointers, descriptors)


@functools.cache
def _create_launcher(kernel: Any, type_names: tuple[str, ...]) -> Callable[..., None]:
    metadata = SimpleNamespace(**{**kernel.metadata._asdict(), "tensordesc_meta": None})
    return triton.runtime.driver.active.launcher_cls(SimpleNamespace(signature=dict(enumerate(type_names))), metadata)


def _create_descriptor_encoder(descriptor: Any, metadata: dict[str, Any]) -> Callable[[int], Any]:
    """Return a function that maps an address to the driver's tensor map for `descriptor` at that address."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    template = copy.copy(descriptor)
    template.base = None  # a cached plan must not keep a tensor alive
    extra_args = [None] * (make_tensordesc_arg.__code__.co_argcount - 2)  # Triton 3.6 has no third parameter

    @functools.lru_cache(_DESCRIPTOR_CACHE_SIZE)
    def encode_address(address: int) -> Any:
        relocated = copy.copy(template)
        relocated.base = SimpleNamespace(data_ptr=lambda: address)
        return make_tensordesc_arg(relocated, metadata, *extra_args)[0]

    return encode_address
