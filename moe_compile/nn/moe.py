"""The built-in MoE layer."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_compile import torch_compat
from moe_compile.nn import recipes
from moe_compile.nn.deferred_loss import DeferredLoss, defer_loss, find_recomputed_loss
from moe_compile.nn.experts import ACTIVATIONS, RoutedExperts, SharedExperts
from moe_compile.nn.router import ExpertChoice, RouterStats, TokenChoice
from moe_compile.options import check_choice, check_count


class MoE(nn.Module):
    """A Mixture-of-Experts layer on the fused operator. By default softmax top-k, dropless.

    `router` names a preset: "topk", "switch", "gshard", "st_moe", "vmoe", "expert_choice" (not causal) or
    "deepseek_v3". `settings` override its values, and may include the backend's capacity options and `kernels`.

    After a call, `aux_loss` is the weighted sum of the router's losses, to add to the training loss, and `stats` has
    the load and the drop rate.
    """

    _loss: Tensor | None = None
    _loss_lacks_graph = False  # the last call was compiled, in the first pass of a reentrant checkpoint

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        num_experts: int,
        top_k: int,
        *,
        router: str = "topk",
        activation: str = "swiglu",
        shared_experts: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        sizes = {"hidden": hidden, "intermediate": intermediate, "num_experts": num_experts, "top_k": top_k}
        for name, size in sizes.items():
            check_count(name, size)
        check_count("shared_experts", shared_experts, minimum=0)
        check_choice("activation", activation, ACTIVATIONS)
        recipe, options = recipes.resolve_recipe(router, num_experts, top_k, settings)

        self.hidden, self.intermediate, self.num_experts, self.top_k = hidden, intermediate, num_experts, top_k
        self.train_capacity, self.eval_capacity = options.train_capacity, options.eval_capacity
        act_fn, factory_kwargs = ACTIVATIONS[activation], {"device": device, "dtype": dtype}
        router_class = ExpertChoice if router == recipes.EXPERT_CHOICE else TokenChoice
        self.router = router_class(hidden, num_experts, top_k, recipe, device, dtype)
        self.experts = RoutedExperts(num_experts, hidden, intermediate, act_fn, options.kernels, **factory_kwargs)
        shared_size = shared_experts * intermediate
        self.shared = SharedExperts(hidden, shared_size, act_fn, **factory_kwargs) if shared_experts else None
        self.stats: RouterStats | None = None

    @property
    def aux_loss(self) -> Tensor | None:
        loss = self._loss
        if torch.compiler.is_compiling() or loss is None or loss.requires_grad or not self._loss_lacks_graph:
            return loss
        return DeferredLoss().create_proxy(loss)  # no recomputation consumes its gradient, so its backward raises

    @aux_loss.setter
    def aux_loss(self, loss: Tensor | None) -> None:
        self._loss, self._loss_lacks_graph = loss, False

    def forward(self, x: Tensor, padding: Tensor | None = None) -> Tensor:
        """Return y for x [sequences, ..., H], or [T, H] for one sequence. y is zero where `padding` is True."""
        if x.dim() == 0 or x.shape[-1] != self.hidden or not x.is_floating_point():
            raise ValueError(f"x must be floats of shape [..., {self.hidden}], not {x.dtype} of shape {list(x.shape)}")
        rows = x.reshape(-1, self.hidden)
        if padding is not None:
            if padding.dtype != torch.bool or padding.shape != x.shape[:-1]:
                raise ValueError(
                    f"padding must be a bool tensor of shape {list(x.shape[:-1])} that is True at pad tokens, such as "
                    f"`attention_mask == 0`, not {padding.dtype} of shape {list(padding.shape)}"
                )
            padding = padding.reshape(-1)
            rows = rows.masked_fill(padding[:, None], 0)
        capacity = self.train_capacity if self.training else self.eval_capacity
        sequence_length = math.prod(x.shape[1:-1]) if x.dim() > 2 else rows.shape[0]
        selection, loss, stats = self.router(rows, capacity, sequence_length, padding)
        y = self.experts(rows, selection.topk_ids, selection.topk_weights, selection.max_expert_load)
        if self.shared is not None:
            y = y + self.shared(rows)
        if torch.compiler.is_compiling():
            # Without the wrapper, Dynamo would not trace a checkpoint around the layer.
            torch_compat.with_side_effects(self._record_call, loss, stats)
        else:
            y = self._record_uncompiled(y, loss, stats)
        return y.view(x.shape)

    def _record_call(self, loss: Tensor, stats: RouterStats) -> None:
        recipe = self.router.recipe
        self._loss, self.stats = loss, stats
        self._loss_lacks_graph = (
            torch.compiler.is_dynamo_compiling()
            and not torch.is_grad_enabled()
            and bool(recipe.balance_loss or recipe.z_loss)
            and torch_compat.is_traced_inside_function_forward()
        )
        if self.training and self.router.bias is not None:
            add_load = _AddLoad.apply if torch_compat.is_transform_active() else Tensor.add_
            add_load(self.router.pending_load, stats.load)

    def _record_uncompiled(self, y: Tensor, loss: Tensor, stats: RouterStats) -> Tensor:
        """Record the call, unless it is a checkpoint's recomputation in the backward. Return y."""
        is_recomputed = torch_compat.get_running_node() is not None
        deferred = find_recomputed_loss(self) if is_recomputed else None
        if not is_recomputed:
            self._record_call(loss, stats)
        if torch_compat.is_inside_function_forward():
            deferred = deferred or DeferredLoss()
            if defer_loss(self, deferred):
                self._loss = deferred.create_proxy(loss)
        elif deferred is not None:
            self._loss = loss  # the checkpointed function may return it
            return deferred.attach_gradient(y, loss)
        return y

    def update_bias(self, group: dist.ProcessGroup | None = None) -> None:
        """Lower the bias of experts above the mean load, and raise it below. Call it after each optimizer step.

        Loads count since the last update, summed over the ranks of `group`, if any. Without a bias this is a no-op.
        """
        router = self.router
        if router.bias is None:
            return
        router.restore_bias()
        load = router.pending_load
        if group is not None:
            dist.all_reduce(load, group=group)
        router.bias.add_((load.sum() - load * self.num_experts).sign(), alpha=router.recipe.bias_rate)
        load.zero_()

    def __getstate__(self) -> dict[str, Any]:
        """Omit the last call's results: a loss that is part of a graph cannot be copied."""
        return {**super().__getstate__(), "_loss": None, "stats": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Accept pickles of version 0.3, in which `aux_loss` is an instance attribute."""
        removed_names = ("aux_loss", "_loss_has_graph")
        super().__setstate__({name: value for name, value in state.items() if name not in removed_names})


class _AddLoad(torch.autograd.Function):
    """`total += load` under `torch.func`, which forbids writes to tensors from outside the transformed function."""

    @staticmethod
    def forward(total_load: Tensor, load: Tensor) -> Tensor:
        total_load.add_(load)
        return total_load.new_zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(_: Any, in_dims: tuple[int | None, int | None], total_load: Tensor, load: Tensor) -> tuple[Tensor, None]:
        total_dim, load_dim = in_dims
        if total_dim is not None:  # each sample has its own buffer, as in an ensemble
            total_load = total_load.movedim(total_dim, 0)
            load = load.expand_as(total_load) if load_dim is None else load.movedim(load_dim, 0)
        elif load_dim is not None:
            load = load.sum(load_dim)
        return _AddLoad.apply(total_load, load), None
