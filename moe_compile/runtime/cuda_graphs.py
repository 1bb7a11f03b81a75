"""Decides whether a graph can be recorded as a CUDA graph, and prepares its inputs for that."""

from __future__ import annotations

import logging

import torch
from torch.fx import GraphModule

from moe_compile import torch_compat

log = logging.getLogger(__name__)


def prepare_recording(module: GraphModule, has_host_sync: bool) -> bool:
    """Return whether Inductor may record `module`. `has_host_sync` is True if a layer reads its loads on the host."""
    if has_host_sync:
        log.info("no CUDA graph: a layer's kernels read the expert loads on the host")
        return False
    # A prompt allocates the key-value cache, which must outlive the step. In a CUDA graph's memory pool it would not.
    # Under autograd a step lasts until its backward, so the tensors that it stores stay valid.
    if not torch.is_grad_enabled() and torch_compat.stores_tensor_on_argument():
        log.info("no CUDA graph: the call stores a new tensor on an argument, and the next replay would overwrite it")
        return False
    # Inductor records no graph that mutates an input, unless its address is static. A cache that was allocated inside
    # a compiled call is not marked static, since `mark_static_address` cannot be traced.
    for node in filter(torch_compat.is_mutated_attribute, module.graph.find_nodes(op="placeholder")):
        torch_compat.mark_static_input(node)
    return True
