"""Trains a router's loss under reentrant activation checkpointing, whose first pass builds no autograd graph.

The first pass returns a proxy for the loss. In the backward, the proxy runs before the checkpoint, since it was
created later, and stores its gradient. The checkpoint's recomputation passes that gradient to the recomputed loss.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from moe_compile import torch_compat
from moe_compile.errors import MoECompileError

_QUEUES_ATTRIBUTE = "moe_compile_deferred_losses"  # an attribute of the checkpoint's `ctx`


class DeferredLoss:
    """The loss of one call of a layer, from its first pass to its recomputation."""

    def __init__(self) -> None:
        self.grad: Tensor | None = None

    def create_proxy(self, loss: Tensor) -> Tensor:
        leaf = loss.detach().requires_grad_()
        leaf.register_hook(self._store_gradient)
        with torch.enable_grad():
            return leaf.clone()

    def attach_gradient(self, y: Tensor, loss: Tensor) -> Tensor:
        """Return y, with a backward that also gives the stored gradient to the recomputed `loss`."""
        if self.grad is None or not loss.requires_grad:
            self.grad = None
            return y
        return y + _InjectGradient.apply(loss, self)

    def _store_gradient(self, grad: Tensor) -> None:
        self.grad = grad if self.grad is None else self.grad + grad
        torch_compat.call_after_backward(self._check_consumed)

    def _check_consumed(self) -> None:
        grad, self.grad = self.grad, None
        if grad is not None:
            raise MoECompileError(
                "the gradient of aux_loss did not reach the router, since a reentrant checkpoint ran the layer without "
                "gradients: pass use_reentrant=False, or return aux_loss from the checkpointed function"
            )


class _InjectGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, deferred: DeferredLoss) -> Tensor:
        ctx.deferred = deferred
        return torch.zeros_like(loss)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None]:
        grad, ctx.deferred.grad = ctx.deferred.grad, None
        return grad, None


def find_recomputed_loss(layer: nn.Module) -> DeferredLoss | None:
    """Return the DeferredLoss of the call that the running backward repeats, if it is a reentrant checkpoint's."""
    queue = getattr(torch_compat.get_running_node(), _QUEUES_ATTRIBUTE, {}).get(layer)
    if not queue:
        return None
    queue.rotate(-1)  # a retained graph repeats the calls in every backward
    return queue[-1]


def defer_loss(layer: nn.Module, deferred: DeferredLoss) -> bool:
    """Register a call with the checkpoint that is running its first pass. Return whether a gradient is expected."""
    context = torch_compat.find_function_context()
    if context is None:
        return True
    vars(context).setdefault(_QUEUES_ATTRIBUTE, {}).setdefault(layer, deque()).append(deferred)
    return any(context.needs_input_grad) or any(param.requires_grad for param in layer.router.parameters())  # type: ignore[union-attr]
