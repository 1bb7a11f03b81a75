"""`explain` and `reference`, which run a model without Inductor and call a Python function for each MoE layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from moe_compile.kernels.registry import choose_target
from moe_compile.ops.layer_call import MoECall
from moe_compile.options import parse_options
from moe_compile.report import Declined, Fused, Report
from moe_compile.runtime.dry_run import dry_run
from moe_compile.runtime.interpreter import intercept_layers


def explain(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Report:
    """Report which layers `torch.compile(model, backend="moe")` fuses and why it declines others, from a dry run."""
    settings = parse_options(options)
    fused: dict[tuple[str, int], Fused] = {}
    declined: dict[tuple[str, str], Declined] = {}

    def record_layer(name: str, layer: MoECall) -> Tensor:
        experts, (token_count, top_k) = layer.experts, layer.topk_ids.shape
        kernel = choose_target(layer.kernels, layer.x.device, layer.dtype, experts)
        layer_key = name, id(layer.params[0]) * (not name)
        fused.setdefault(layer_key, Fused(name, experts.num_experts, top_k, layer.compute_capacity(), kernel))
        if layer.x.is_meta:
            return layer.x.new_empty(token_count, experts.out_features, dtype=layer.dtype)
        return layer.run_reference()

    def on_decline(layer: Declined) -> None:
        declined.setdefault((layer.name, layer.source), layer)

    with (
        dry_run(model, args, kwargs) as (replica, args, kwargs),
        intercept_layers(replica, settings, record_layer, on_decline) as run,
    ):
        run(*args, **kwargs)
    return Report(list(fused.values()), list(declined.values()))


def reference(model: nn.Module, options: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    """Return a callable that runs `model` eagerly, with the PyTorch reference of each layer under `options`."""
    return intercept_layers(model, parse_options(options), lambda _, layer: layer.run_reference())
