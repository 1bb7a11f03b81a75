"""Common implementations of one layer: a softmax top-k router over SwiGLU experts.

Each takes x [1, T, H], and shares the tensors of the `LayerWeights` that it is built from.
"""

from __future__ import annotations

import functools
import importlib.util
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_compile.bench.inputs import LayerWeights
from moe_compile.nn import MoE

ONE_HOT_CAPACITY_FACTOR = 1.25


def _apply_swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


class _RoutedLayer(nn.Module):
    def __init__(self, weights: LayerWeights) -> None:
        super().__init__()
        self.num_experts, self.top_k = weights.shape.E, weights.shape.k
        self.router = nn.Parameter(weights.router)

    def route_tokens(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        topk_weights, topk_ids = F.linear(tokens, self.router).softmax(-1, dtype=torch.float32).topk(self.top_k)
        return topk_ids, (topk_weights / topk_weights.sum(-1, keepdim=True)).to(tokens.dtype)


class _StackedLayer(_RoutedLayer):
    def __init__(self, weights: LayerWeights) -> None:
        super().__init__(weights)
        self.gate_up, self.down = nn.Parameter(weights.gate_up), nn.Parameter(weights.down)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        return self.run_experts(tokens, *self.route_tokens(tokens)).view_as(x)

    def run_experts(self, tokens: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        raise NotImplementedError


class ExpertLoopLayer(_StackedLayer):
    """Loops over the experts that have tokens. It is the reference for the other implementations."""

    def run_experts(self, tokens: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        y, gate_up, down = torch.zeros_like(tokens), self.gate_up.unbind(), self.down.unbind()
        for expert in topk_ids.unique().tolist():
            token_indices, topk_indices = torch.where(topk_ids == expert)
            out = F.linear(_apply_swiglu(F.linear(tokens[token_indices], gate_up[expert])), down[expert])
            y.index_add_(0, token_indices, out * topk_weights[token_indices, topk_indices, None])
        return y


class GroupedMatmulLayer(_StackedLayer):
    def run_experts(self, tokens: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        sorted_ids, order = topk_ids.flatten().sort()
        expert_ids = torch.arange(self.num_experts, device=topk_ids.device)
        offsets = torch.searchsorted(sorted_ids, expert_ids, right=True).int()
        hidden = _apply_swiglu(F.grouped_mm(tokens[order // self.top_k], self.gate_up.mT, offs=offsets))
        out = F.grouped_mm(hidden, self.down.mT, offs=offsets)[order.argsort()]
        return (out.view(*topk_ids.shape, -1) * topk_weights[..., None]).sum(1)


class WeightGatherLayer(_StackedLayer):
    def run_experts(self, tokens: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        hidden = _apply_swiglu(torch.einsum("th,tkih->tki", tokens, self.gate_up[topk_ids]))
        return (torch.einsum("tki,tkhi->tkh", hidden, self.down[topk_ids]) * topk_weights[..., None]).sum(1)


class AllExpertsLayer(_StackedLayer):
    """Runs every expert on every token."""

    def run_experts(self, tokens: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        dense_weights = topk_weights.new_zeros(tokens.shape[0], self.num_experts).scatter(1, topk_ids, topk_weights)
        return (_apply_swiglu(tokens @ self.gate_up.mT) @ self.down.mT * dense_weights.T[..., None]).sum(0)


class OneHotDispatchLayer(_StackedLayer):
    """GShard's dispatch and combine, with priority by position and capacity factor `ONE_HOT_CAPACITY_FACTOR`."""

    def run_experts(self, tokens: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        capacity = max(int(ONE_HOT_CAPACITY_FACTOR * topk_ids.numel() / self.num_experts), 1)
        one_hot = F.one_hot(topk_ids, self.num_experts)  # [T, k, E]
        mask = one_hot.sum(1)
        slot_indices = mask.cumsum(0) * mask - 1  # [T, E]
        slots = torch.arange(capacity, device=topk_ids.device)
        dispatch = (slot_indices[..., None] == slots).to(tokens.dtype)  # [T, E, C]
        combine = dispatch * (one_hot * topk_weights[..., None]).sum(1)[..., None]
        hidden = _apply_swiglu(torch.einsum("tec,th->ech", dispatch, tokens) @ self.gate_up.mT)
        return torch.einsum("tec,ech->th", combine, hidden @ self.down.mT)


@functools.cache
def _prune_liger_configs() -> None:
    """Restrict autotuning to each kernel's largest tiles: compiling all 240 configs takes minutes for one layer."""
    from liger_kernel.ops import fused_moe_kernels
    from triton.runtime import Autotuner

    def get_tile_size(config: Any) -> int:  # in the combine, BLOCK_K counts a token's experts
        return config.kwargs.get("BLOCK_H") or math.prod(config.kwargs.values())

    for kernel in vars(fused_moe_kernels).values():
        if isinstance(kernel, Autotuner):
            max_tile_size = max(map(get_tile_size, kernel.configs))
            configs = [config for config in kernel.configs if get_tile_size(config) == max_tile_size]
            kernel.configs = [config for config in configs if config.num_stages in (3, 4)] or configs


class LigerLayer(_StackedLayer):
    def __init__(self, weights: LayerWeights) -> None:
        super().__init__(weights)
        _prune_liger_configs()

    def run_experts(self, tokens: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

        return LigerFusedMoEFunction.apply(tokens, self.gate_up, self.down, topk_ids.int(), topk_weights)


class _SwiGLUExpert(nn.Module):
    def __init__(self, *matrices: Tensor) -> None:
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(m.shape[1], len(m), False, "meta") for m in matrices)
        self.gate.weight, self.up.weight, self.down.weight = map(nn.Parameter, matrices)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(tokens)) * self.up(tokens))


class ModuleListLayer(_RoutedLayer):
    """Loops over one module per expert, and skips empty experts. It copies the expert weights."""

    def __init__(self, weights: LayerWeights) -> None:
        super().__init__(weights)
        matrices = zip(*weights.gate_up.chunk(2, 1), weights.down, strict=True)
        self.experts = nn.ModuleList(_SwiGLUExpert(*map(torch.clone, expert_matrices)) for expert_matrices in matrices)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        topk_ids, topk_weights = self.route_tokens(tokens)
        loads = torch.bincount(topk_ids.flatten(), minlength=self.num_experts).tolist()
        y = torch.zeros_like(tokens)
        for expert_index, expert in enumerate(self.experts):
            if loads[expert_index] == 0:
                continue
            token_indices, topk_indices = torch.where(topk_ids == expert_index)
            y[token_indices] += expert(tokens[token_indices]) * topk_weights[token_indices, topk_indices, None]
        return y.view_as(x)


def create_builtin_layer(weights: LayerWeights, **settings: Any) -> nn.Module:
    """Return the built-in layer, `moe_compile.nn.MoE`, with `weights`."""
    shape = weights.shape
    layer = MoE(shape.H, shape.I, shape.E, shape.k, device="meta", **{"balance_loss": 0.0, **settings})
    state = {"router.weight": weights.router, "experts.up": weights.gate_up, "experts.down": weights.down}
    layer.load_state_dict(state, assign=True)
    return layer


def create_stock_layer(weights: LayerWeights, implementation: str) -> nn.Module:
    """Return transformers' layer with "eager", "grouped_mm" or "batched_mm" experts.

    Without transformers, return the equivalent layer of this module.
    """
    if not has_transformers():
        layer_classes = {"eager": ExpertLoopLayer, "grouped_mm": GroupedMatmulLayer, "batched_mm": WeightGatherLayer}
        return layer_classes[implementation](weights)
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeSparseMoeBlock

    shape = weights.shape
    config: dict[str, Any] = {"hidden_size": shape.H, "moe_intermediate_size": shape.I, "num_experts": shape.E}
    config |= {"num_experts_per_tok": shape.k, "norm_topk_prob": True, "experts_implementation": implementation}
    with torch.device("meta"):
        layer = Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(**config))
    state = {"gate.weight": weights.router, "experts.gate_up_proj": weights.gate_up, "experts.down_proj": weights.down}
    layer.load_state_dict(state, assign=True)
    return layer


def has_transformers() -> bool:
    return importlib.util.find_spec("transformers") is not None
