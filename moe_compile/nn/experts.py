"""The built-in layer's experts: the routed ones, stacked on dimension 0, and the shared ones."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from moe_compile.description import Activation, Ref, Step, describe_stacked_experts
from moe_compile.ops import fused_experts


def _make_ungated(op_name: str) -> Activation:
    return Activation(1, (Step(op_name, (Ref(0),)),))


def _make_gated(op_name: str) -> Activation:
    return Activation(2, (Step(op_name, (Ref(0),)), Step("mul.Tensor", (Ref(2), Ref(1)))))


# The values of `MoE(activation=...)`. A step is any pointwise ATen operator: the targets generate code from it.
ACTIVATIONS = {
    "swiglu": _make_gated("silu.default"),
    "geglu": _make_gated("gelu.default"),
    "gelu": _make_ungated("gelu.default"),
    "relu": _make_ungated("relu.default"),
    "relu2": Activation(1, (Step("relu.default", (Ref(0),)), Step("mul.Tensor", (Ref(1), Ref(1))))),
}


def initialize_weight(weight: Tensor) -> None:
    """Initialize matrices [..., out, in] as `nn.Linear` does."""
    bound = weight.shape[-1] ** -0.5
    nn.init.uniform_(weight, -bound, bound)


class RoutedExperts(nn.Module):
    """`up` is [E, I, H], or [E, 2·I, H] with the gate's rows first. `down` is [E, H, I]."""

    def __init__(self, E: int, H: int, I: int, activation: Activation, kernels: str, **factory_kwargs: Any) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.empty(E, activation.arity * I, H, **factory_kwargs))
        self.down = nn.Parameter(torch.empty(E, H, I, **factory_kwargs))
        self.description = describe_stacked_experts(E, H, I, activation).encode()
        self.kernels = kernels
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialize_weight(self.up)
        initialize_weight(self.down)

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, max_load: int | None) -> Tensor:
        params = [self.up, self.down]
        return fused_experts.layer(x, topk_ids, topk_weights, params, self.description, max_load, self.kernels)

    def extra_repr(self) -> str:
        return f"up={list(self.up.shape)}, down={list(self.down.shape)}"


class SharedExperts(nn.Module):
    """Experts that process every token, concatenated along I into one expert."""

    def __init__(self, H: int, I: int, activation: Activation, **factory_kwargs: Any) -> None:
        super().__init__()
        self.up = nn.Linear(H, activation.arity * I, bias=False, **factory_kwargs)
        self.down = nn.Linear(I, H, bias=False, **factory_kwargs)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(*self.up(x).chunk(self.activation.arity, -1)))
