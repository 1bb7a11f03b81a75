"""Private state of autograd and of `torch.func`."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._functorch import predispatch
from torch._functorch.pyfunctorch import retrieve_all_functorch_interpreters
from torch.autograd import forward_ad

from moe_compile.torch_compat.dynamo import _get_output_graph, guard_on_state
from moe_compile.torch_compat.tracing import is_new_in_trace

is_transform_active = torch._C._are_functorch_transforms_active


def is_forward_mode_active() -> bool:
    return forward_ad._current_level >= 0


def is_tracing_forward_mode() -> bool:
    """Return whether the graph being compiled enters forward mode itself, which may not update `_current_level`."""
    output = _get_output_graph()
    targets = torch._C._enter_dual_level, getattr(predispatch, "_enter_dual_level", None)
    return bool(output) and any(
        output.root_tracer.graph.find_nodes(op="call_function", target=target) for target in filter(None, targets)
    )


_has_traced_dual_level = False


def is_forward_mode_or_transformed(x: Tensor) -> bool:
    """Return whether an operator on `x` may see tangents or a `torch.func` transform. Runs in every layer call."""
    global _has_traced_dual_level
    if type(x) is not Tensor and is_tracing_forward_mode():
        _has_traced_dual_level = True
        return True
    if forward_ad._current_level >= 0 or is_transform_active():
        return True
    return _has_traced_dual_level and not is_traced(x) and _has_open_dual_level(x)


def _has_open_dual_level(x: Tensor) -> bool:
    """Detect a dual level entered only in C++, as by a graph under the "eager" backend. Takes microseconds."""
    try:
        return torch._unpack_dual(torch._make_dual(x.new_empty(0), x.new_empty(0), 0), 0).tangent is not None
    except RuntimeError:
        return False


def is_vmap_active() -> bool:
    return any(interpreter.key() == TransformType.Vmap for interpreter in retrieve_all_functorch_interpreters())


def guard_on_forward_mode() -> None:
    """Guard the graph being compiled on the current forward-mode level. Call this from a backend."""
    if torch._guards.TracingContext.try_get() is not None:
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))


def is_inside_function_forward() -> bool:
    """Return whether an `autograd.Function.forward` has disabled gradients. It disables forward mode too."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_grad_enabled() or torch.is_inference_mode_enabled())


@torch.compiler.assume_constant_result
def is_traced_inside_function_forward() -> bool:
    """Return `is_inside_function_forward()` in code that Dynamo traces. All layers of a graph share one guard."""
    if is_new_in_trace(is_inside_function_forward):
        guard_on_state(is_inside_function_forward, "whether an autograd.Function has disabled gradients")
    return is_inside_function_forward()


def find_function_context(outermost_code: types.CodeType | None = None) -> Any:
    """Return the `ctx` of the outermost running `Function.forward`, or None.

    The search ends at the running backward, and at a frame of `outermost_code`.
    """
    context, node = None, get_running_node()
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and (code := frame.f_code) is not outermost_code:
        if code.co_name in ("forward", "backward") and code.co_argcount:
            first_argument = frame.f_locals.get(code.co_varnames[0])
            if node is not None and first_argument is node:
                break
            if isinstance(first_argument, torch.autograd.function.FunctionCtx):
                context = first_argument
        frame = frame.f_back
    return context


def get_running_node() -> Any:
    """Return the node whose backward is running, or None. For an `autograd.Function` it is the `ctx`."""
    return torch._C._current_autograd_node()


def get_gradient_predicate(ctx: Any) -> Callable[[int], bool]:
    """Return a function that tells whether the running backward may use the gradient of a tensor input of `ctx`.

    Its argument is an index among the tensor inputs. `ctx.needs_input_grad` ignores the `inputs` of `autograd.grad`.
    """
    # `_is_checkpoint_valid` is True if the backward has no `inputs`.
    if torch.compiler.is_dynamo_compiling() or torch.autograd._is_checkpoint_valid() or get_running_node() is not ctx:
        return lambda _: True
    edges = ctx.next_functions

    def is_requested(index: int) -> bool:
        try:
            return torch._C._will_engine_execute_node(edges[index][0])
        except RuntimeError:  # for a leaf among the `inputs` of `autograd.grad`. It takes tens of microseconds
            return True

    return is_requested


def call_after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` once all nodes of the running backward have run."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def skip_hooks_without_gradient(tensor: Tensor) -> None:
    """Stop autograd from passing None to the hooks of `tensor`, as it does when a backward returns None for it."""
    hooks = tensor._backward_hooks or {}
    for key, hook in hooks.items():
        if getattr(hook, "func", None) is not _call_hook_on_gradient:
            hooks[key] = functools.partial(_call_hook_on_gradient, hook)


def _call_hook_on_gradient(hook: Callable[[Tensor], Any], grad: Tensor | None) -> Any:
    return None if grad is None else hook(grad)


def compute_l1_norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors, 1))


def is_traced(tensor: Tensor) -> bool:
    """Return whether `tensor` is a meta or fake tensor, so that no shape may depend on its values."""
    return tensor.is_meta or torch._subclasses.fake_tensor.is_fake(tensor)
