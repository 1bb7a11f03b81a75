"""The operator `moe_compile::linears`: dense layers that share an input, on the CPU kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from moe_compile import torch_compat
from moe_compile.kernels.registry import LINEAR_TARGET, TARGETS

_library = torch.library.Library("moe_compile", "FRAGMENT")
_library.define(
    "linears(Tensor x, Tensor[] weights, Tensor?[] biases) -> Tensor[]", tags=(torch.Tag.needs_exact_strides,)
)

linears = torch.ops.moe_compile.linears.default


def _apply_linears(x: Tensor, weights: list[Tensor], biases: list[Tensor | None]) -> list[Tensor]:
    """Apply each contiguous weight and its bias to x [rows, in_features]. The operator has no derivative."""
    return TARGETS[LINEAR_TARGET].module.apply_linears(x.contiguous(), weights, biases)  # type: ignore[attr-defined]


_library.impl("linears", _apply_linears, "CPU")
torch_compat.bypass_dispatcher(linears, _apply_linears)


@torch.library.register_fake("moe_compile::linears", lib=_library)
def _(x: Tensor, weights: list[Tensor], biases: list[Tensor | None]) -> list[Tensor]:
    return [x.new_empty(x.shape[0], weight.shape[0]) for weight in weights]


@register_flop_formula(torch.ops.moe_compile.linears)
def _(x: torch.Size, weights: list[torch.Size], biases: Any, **_: Any) -> int:
    return 2 * x[0] * sum(out_features * in_features for out_features, in_features in weights)
