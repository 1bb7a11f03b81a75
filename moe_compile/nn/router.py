"""The built-in layer's routers: they compute the assignments, the losses and the loads, without a host sync."""

from __future__ import annotations

import abc
import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_compile import torch_compat
from moe_compile.kernels.slots import Capacity, assign_slots, count_loads
from moe_compile.nn.experts import initialize_weight
from moe_compile.nn.recipes import Recipe
from moe_compile.utils.ddp import install_ddp_hook


class RouterStats(NamedTuple):
    """The metrics of one call, as detached tensors on the layer's device. All exclude padding."""

    load: Tensor  # [E], before the capacity
    kept: Tensor  # [E], after it
    drop_rate: Tensor  # of the assignments; under expert choice, the fraction of tokens that no expert selected
    balance_loss: Tensor  # without its coefficient: 1 at perfect balance
    z_loss: Tensor  # without its coefficient

    @property
    def imbalance(self) -> Tensor:
        """The largest load divided by the mean load."""
        return self.load.max() * len(self.load) / self.load.sum().clamp(min=1)


class RouterOutput(NamedTuple):
    topk_ids: Tensor  # [T, k], after the capacity
    topk_weights: Tensor  # [T, k]
    max_expert_load: int | None
    load: Tensor
    kept: Tensor
    drop_rate: Tensor
    balanced_load: Tensor  # [E]: the counts that the balance loss equalizes


class Router(nn.Module, abc.ABC):
    """Scores tokens and computes the losses. A subclass selects the assignments."""

    bias: Tensor | None
    pending_load: Tensor

    def __init__(self, hidden: int, num_experts: int, top_k: int, recipe: Recipe, device: Any, dtype: Any) -> None:
        super().__init__()
        self.num_experts, self.top_k, self.recipe = num_experts, top_k, recipe
        self.weight = nn.Parameter(torch.empty(num_experts, hidden, device=device, dtype=dtype))
        bias = torch.empty(num_experts, device=device, dtype=torch.float32) if recipe.bias_rate else None
        self.register_buffer("bias", bias)
        if bias is not None:
            self.register_buffer("pending_load", torch.zeros_like(bias, dtype=torch.int64), persistent=False)
            self._track_bias()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialize_weight(self.weight)
        if self.bias is not None:
            self.bias.zero_()
            self.pending_load.zero_()

    def forward(
        self, x: Tensor, capacity: Capacity | None, sequence_length: int, padding: Tensor | None
    ) -> tuple[RouterOutput, Tensor, RouterStats]:
        """Return the assignments of x [T, H], the weighted sum of the losses, and the metrics."""
        recipe = self.recipe
        logits = self._compute_logits(x)
        router_scores = logits.softmax(1) if recipe.score == "softmax" else logits.sigmoid()
        selection = self.select_assignments(router_scores, capacity, sequence_length, padding)
        load_fractions = selection.balanced_load.to(router_scores.dtype) / selection.balanced_load.sum().clamp(min=1)
        probabilities = router_scores if recipe.score == "softmax" else _normalize_rows(router_scores)
        balance_loss = self.num_experts * (load_fractions * _compute_token_mean(probabilities, padding)).sum()
        z_loss = _compute_token_mean(logits.logsumexp(1, keepdim=True).square(), padding).sum()
        loss = recipe.balance_loss * balance_loss
        if recipe.z_loss:
            loss = loss + recipe.z_loss * z_loss
        stats = RouterStats(selection.load, selection.kept, selection.drop_rate, balance_loss.detach(), z_loss.detach())
        return selection, loss, stats

    @abc.abstractmethod
    def select_assignments(
        self, router_scores: Tensor, capacity: Capacity | None, sequence_length: int, padding: Tensor | None
    ) -> RouterOutput:
        """Return the assignments for `router_scores` [T, E]."""

    def _compute_logits(self, x: Tensor) -> Tensor:
        """Return the logits in at least float32, for any model dtype: rounding errors here change the routing."""
        recipe, device_type = self.recipe, x.device.type
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.training and recipe.jitter:
            x = x * (1 + recipe.jitter * (2 * torch.rand_like(x) - 1))
        is_autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)
        with torch.autocast(device_type, enabled=False) if is_autocast else contextlib.nullcontext():
            logits = F.linear(x, self.weight.to(x.dtype))
        if self.training and recipe.noise:
            logits = logits + torch.randn_like(logits) * (recipe.noise / self.num_experts)
        return logits

    def get_rank_local_names(self) -> list[str]:
        return ["pending_load"]

    def get_exact_bias(self) -> Tensor:
        """Return the unrounded bias, also after a wrapper such as FSDP has cast the buffer without calling `_apply`."""
        bias = self.bias
        assert bias is not None
        if bias.dtype.itemsize >= 4:
            return bias
        if self._bias_alias.is_meta:
            return bias.float()
        exact = self._bias_alias.to(bias.device)
        return torch.where(exact.to(bias.dtype) == bias, exact, bias.float())  # they differ where the cast was written

    def restore_bias(self) -> None:
        """Undo a cast of the bias: its updates are smaller than the rounding error of half precision."""
        if self.bias is not None:
            if self.bias.dtype.itemsize < 4:
                self.bias.data = self.get_exact_bias()
            self._track_bias()

    def _track_bias(self) -> None:
        """Create an alias of the bias, which keeps the float32 storage when a cast replaces the buffer's `data`."""
        assert self.bias is not None
        self._bias_alias = self.bias.detach().float()
        install_ddp_hook()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.restore_bias()
        buffers = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, buffer in buffers.items():
            if (converted := getattr(self, name)).dtype != buffer.dtype:
                setattr(self, name, buffer.to(converted.device))
        if buffers and buffers["bias"].is_meta:
            # `to_empty` leaves uninitialized memory, which no checkpoint overwrites.
            self.pending_load.zero_()
        self.restore_bias()
        return self

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.restore_bias()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Move `pending_load`, which is not saved, to the device of the bias, which `assign=True` may change."""
        self.restore_bias()
        super()._load_from_state_dict(*args, **kwargs)
        self.restore_bias()
        if self.bias is not None and self.pending_load.device != self.bias.device:
            self.pending_load = torch.zeros_like(self.pending_load, device=self.bias.device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.bias is not None and "_bias_alias" not in state:
            self._track_bias()
        self.restore_bias()  # a copy of the alias may not share the buffer's memory

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, top_k={self.top_k}"


class TokenChoice(Router):
    """Each token selects its top-k experts."""

    def select_assignments(
        self, router_scores: Tensor, capacity: Capacity | None, sequence_length: int, padding: Tensor | None
    ) -> RouterOutput:
        recipe, num_experts = self.recipe, self.num_experts
        scores = router_scores.detach()
        selection_scores = self._mask_groups(scores if self.bias is None else scores + self.get_exact_bias())
        topk_ids = selection_scores.topk(self.top_k).indices
        topk_weights = router_scores.gather(1, topk_ids)
        if recipe.normalize and self.top_k > 1:
            topk_weights = _normalize_rows(topk_weights)
        if self.training and recipe.threshold:
            skipped_mask = torch.rand_like(topk_weights) * recipe.threshold > topk_weights
            is_later_choice = torch.arange(self.top_k, device=topk_ids.device) > 0
            topk_ids = torch.where(skipped_mask & is_later_choice, num_experts, topk_ids)
        if padding is not None:
            topk_ids = torch.where(padding[:, None], num_experts, topk_ids)
        if recipe.scale != 1:
            topk_weights = topk_weights * recipe.scale

        load = count_loads(topk_ids, num_experts)
        balanced_load = count_loads(topk_ids[:, :1], num_experts) if recipe.balance_first_choices else load
        max_load, kept, drop_rate = None, load, router_scores.new_zeros(())
        if capacity is not None:
            topk_ids, topk_weights, _, max_load, dropped_count = assign_slots(
                topk_ids, topk_weights, num_experts, capacity, sequence_length, selection_scores
            )
            kept, drop_rate = count_loads(topk_ids, num_experts), dropped_count / load.sum().clamp(min=1)
        return RouterOutput(topk_ids, topk_weights, max_load, load, kept, drop_rate, balanced_load)

    def _mask_groups(self, selection_scores: Tensor) -> Tensor:
        """Mask the experts outside each token's top groups. A group's score is the sum of its two highest scores."""
        group_count, group_size = self.recipe.groups, self.num_experts // self.recipe.groups
        if group_count <= self.recipe.top_groups:
            return selection_scores
        grouped = selection_scores.view(-1, group_count, group_size)
        top_groups = grouped.topk(min(2, group_size)).values.sum(2).topk(self.recipe.top_groups).indices
        excluded_mask = torch.ones_like(grouped[:, :, 0], dtype=torch.bool).scatter(1, top_groups, False)
        return grouped.masked_fill(excluded_mask[:, :, None], -math.inf).flatten(1)


class ExpertChoice(Router):
    """Each expert selects its top-C tokens. The operator gets k = E, with the id E for each unselected pair."""

    def select_assignments(
        self, router_scores: Tensor, capacity: Capacity | None, sequence_length: int, padding: Tensor | None
    ) -> RouterOutput:
        assert capacity is not None
        token_count, num_experts = router_scores.shape[0], self.num_experts
        length = sequence_length if capacity.scope == "sequence" and token_count != 0 else token_count
        sequence_count = token_count // length if token_count != 0 else 1
        expert_capacity = capacity.compute_capacity(length, length, self.top_k, num_experts)
        expert_capacity = torch_compat.sym_min(expert_capacity, length)
        invalid_mask = router_scores.isnan() if padding is None else router_scores.isnan() | padding[:, None]
        scores = router_scores.detach().masked_fill(invalid_mask, -math.inf).view(sequence_count, length, num_experts)
        # Ranks rather than a top-C: a tensor whose size is C would guard on it, and so on the length.
        order = scores.argsort(dim=1, descending=True, stable=True)
        in_capacity = (torch.arange(length, device=order.device) < expert_capacity)[:, None].expand_as(order)
        selected_mask = torch.zeros_like(order, dtype=torch.bool).scatter(1, order, in_capacity)
        selected_mask = selected_mask.view(token_count, num_experts) & ~invalid_mask
        topk_ids = torch.where(selected_mask, torch.arange(num_experts, device=router_scores.device), num_experts)
        load = selected_mask.sum(0)
        drop_rate = _compute_token_mean((~selected_mask.any(1, keepdim=True)).to(router_scores.dtype), padding).sum()
        topk_weights, max_load = router_scores * self.recipe.scale, sequence_count * expert_capacity
        return RouterOutput(topk_ids, topk_weights, max_load, load, kept=load, drop_rate=drop_rate, balanced_load=load)


def _normalize_rows(scores: Tensor) -> Tensor:
    return scores / (scores.sum(1, keepdim=True) + 1e-20)  # sigmoids can all underflow


def _compute_token_mean(values: Tensor, padding: Tensor | None) -> Tensor:
    """Return the mean of `values` [T, n] over the tokens that are not padding, or zero if there are none."""
    if padding is None:
        return values.sum(0) / torch_compat.sym_max(values.shape[0], 1)
    return values.masked_fill(padding[:, None], 0).sum(0) / (~padding).sum().clamp(min=1)
