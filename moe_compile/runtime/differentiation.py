"""Autograd support for compiled graphs with MoE layers: each derivative matches eager mode or raises."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from moe_compile import torch_compat
from moe_compile.errors import MoECompileError
from moe_compile.ops import unused_experts
from moe_compile.passes.fx_utils import get_fake_value, get_op_name


def compile_graph(module: GraphModule, run_compiler: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """Return the compiled `module`. If it needs no gradients, that is the result of `run_compiler()`, unwrapped."""
    torch_compat.guard_on_forward_mode()
    if torch_compat.is_forward_mode_active():  # Inductor's kernels drop the tangents of dual tensors
        return unused_experts.wrap_graph(module, module.forward)
    compiled = run_compiler()
    if not _may_need_gradients(module):
        unused_experts.record_active_ddp()  # the first pass of a reentrant checkpoint is inside DDP's forward
        return compiled
    filtered = unused_experts.wrap_graph(module, compiled)

    def run_graph(*inputs: Any) -> Any:
        outputs = filtered(*inputs)
        for node in {output.grad_fn for output in torch_compat.tree_leaves(outputs) if isinstance(output, Tensor)}:
            if node is not None:
                node.register_prehook(_check_first_order)
        return outputs

    run_graph.serialize = getattr(compiled, "serialize", None)  # type: ignore[attr-defined]  # for `aot_compile`
    return run_graph


def _may_need_gradients(module: GraphModule) -> bool:
    nodes = module.graph.nodes
    has_trainable_tensor = any(isinstance(fake, Tensor) and fake.requires_grad for fake in map(get_fake_value, nodes))
    enables_grad = any(get_op_name(node) == "_set_grad_enabled" and node.args[0] for node in nodes)
    return has_trainable_tensor and (torch.is_grad_enabled() or enables_grad)


def _check_first_order(_: Any) -> None:
    """Reject double backward: a compiled backward is detached from the graph's inputs, so terms would be missing."""
    if torch.is_grad_enabled():
        raise MoECompileError(
            "a compiled MoE layer has no second-order derivative: pass create_graph=False, or call the model uncompiled"
        )
