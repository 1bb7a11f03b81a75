"""Private APIs for the kernels of custom operators: allocation and dispatcher state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _LazyGraphModule


def bypass_dispatcher(operator: Any, kernel: Callable[..., Any]) -> None:
    """Make Inductor's generated Python call `kernel` instead of `operator`, under the same profiler event.

    The dispatcher converts each argument to C++ and back, which is most of a decoding call's host time. Below
    autograd and without tensor subclasses, as in a compiled graph, it would choose no other kernel.
    """
    from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen

    event_name, record_event = operator.name(), torch._C._profiler._RecordFunctionFast

    def call_kernel(*args: Any) -> Any:
        with record_event(event_name):
            return kernel(*args)

    def generate_call(node: Any, write_line: Callable[[Any], None]) -> None:
        from torch._inductor.codegen.wrapper import ExternKernelAllocLine
        from torch._inductor.virtualized import V

        node.python_kernel_name += ".call_kernel"
        write_line(ExternKernelAllocLine(V.graph.wrapper_code, node))

    operator.call_kernel = call_kernel
    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{operator}"] = CustomCodegen(python=generate_call)


def allocate_matrix(like: Tensor, row_count: int, column_count: int, dtype: torch.dtype) -> Tensor:
    """Return an uninitialized matrix on the device of `like`, which must be current, bypassing the dispatcher."""
    allocators: Any = torch._C._dynamo.guards
    if like.is_cpu:
        return allocators._empty_strided_cpu((row_count, column_count), (column_count, 1), dtype)
    if like.is_cuda:
        return allocators._empty_strided_cuda((row_count, column_count), (column_count, 1), dtype)
    return like.new_empty((row_count, column_count), dtype=dtype)


def get_cuda_device_index() -> int:
    """Return `torch.cuda.current_device()`. The caller must have a CUDA tensor, so that CUDA is initialized."""
    return torch._C._cuda_getDevice()


def disable_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast()  # type: ignore[return-value]


@contextlib.contextmanager
def enable_autograd_in_op() -> Iterator[None]:
    """Enable autograd inside an operator's kernel, where the dispatcher has excluded it."""
    include, exclude = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    for key in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"):
        exclude = exclude.remove(getattr(torch._C.DispatchKey, key))
    with torch._C._ForceDispatchKeyGuard(include, exclude), torch.inference_mode(False), torch.enable_grad():
        yield


def compile_to_aten(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Trace a Dynamo graph and its backward to ATen's operators, and generate no code for them."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch._aot_autograd.utils import make_boxed_func

    def bind_operators(traced: GraphModule, _: Any) -> Callable[..., Any]:
        for node in traced.graph.nodes:
            if isinstance(node.target, torch._ops.OpOverload):
                node.target = getattr(node.target, "call_kernel", node.target)
        traced.recompile()
        _LazyGraphModule.force_recompile(traced)  # a lazy `forward` would go through `Module.__call__`
        return make_boxed_func(traced.forward)

    return aot_autograd(fw_compiler=bind_operators, keep_inference_input_mutations=True)(module, inputs)
