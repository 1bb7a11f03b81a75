"""Creates the copy of a model that is exported: uncompiled, on the CPU, and in dtypes that onnxruntime supports."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from moe_compile import torch_compat
from moe_compile.errors import MoECompileError
from moe_compile.runtime.dry_run import create_protected_replica
from moe_compile.utils.model_copy import preserve_rng_state
from moe_compile.utils.modules import is_sharded


@contextlib.contextmanager
def isolate_torch_state() -> Iterator[None]:
    """Disable autocast and gradients, and restore the caller's RNG state on exit."""
    with preserve_rng_state(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


def to_exportable_tensor(tensor: Tensor) -> Tensor:
    """Move `tensor` to the CPU, and upcast bfloat16 to float32: onnxruntime has no bfloat16 matmul on a CPU."""
    if tensor.is_meta:
        raise MoECompileError("a tensor on the meta device has no values to export")
    return tensor.detach().to("cpu", torch.float32 if tensor.dtype == torch.bfloat16 else None)


def create_exportable_model(model: nn.Module) -> nn.Module:
    """Return a replica in eval mode with `to_exportable_tensor` applied. Unconverted tensors share their memory."""
    if is_sharded(model):
        raise MoECompileError("the model's experts are sharded across ranks: export it before `parallelize`")
    model = create_protected_replica(model).eval()
    # Unwrap children first: unwrapping a parent changes their paths.
    for path, module in reversed(list(model.named_modules(remove_duplicate=False))):
        if (original := torch_compat.unwrap_module(module)) is not module:
            model.set_submodule(path, original)
    converted: dict[Tensor, Tensor] = {}
    for module in model.modules():
        named_tensors = [*module.named_parameters("", False, False), *module.named_buffers("", False, False)]
        for name, tensor in (*named_tensors, *vars(module).items()):
            if not isinstance(tensor, Tensor):
                continue
            if not tensor.is_cpu or tensor.dtype == torch.bfloat16:
                if tensor not in converted:
                    data = to_exportable_tensor(tensor)
                    converted[tensor] = nn.Parameter(data, False) if isinstance(tensor, nn.Parameter) else data
                    vars(converted[tensor]).update(vars(tensor))
                setattr(module, name, converted[tensor])
    return model


def describe_conversion(model: nn.Module) -> str | None:
    """Describe the tensors that `create_exportable_model` upcasts, or return None if there are none."""
    tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.dtype == torch.bfloat16]
    if not tensors:
        return None
    return (
        f"{len(tensors)} bfloat16 tensors ({sum(map(Tensor.numel, tensors)):,} values) were converted to float32, as "
        "were the inputs and outputs: onnxruntime has no bfloat16 matmul on a CPU. Export model.half() for float16"
    )
