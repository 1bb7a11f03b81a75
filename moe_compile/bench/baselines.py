"""The implementations that each `--variant` of the layer benchmark compares."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from moe_compile import torch_compat
from moe_compile.bench import layers
from moe_compile.bench.inputs import LayerWeights
from moe_compile.bench.shapes import BenchmarkShape
from moe_compile.inspection import reference
from moe_compile.options import parse_options

LayerFactory = Callable[[LayerWeights], nn.Module]


@dataclass(frozen=True)
class Implementation:
    name: str
    create_layer: LayerFactory
    backend: Any = None  # of torch.compile
    options: Mapping[str, Any] = field(default_factory=dict)
    create_reference: LayerFactory = layers.ExpertLoopLayer
    gathers_weights: bool = False  # whether it reads an expert's weights once per assignment
    # The number of tensor elements that it allocates in addition to the usual activations.
    count_extra_elements: Callable[[BenchmarkShape, int], float] = lambda shape, token_count: 0

    def create_compiled_layer(self, weights: LayerWeights) -> Any:
        layer = self.create_layer(weights)
        if self.backend is None:
            return layer
        return torch.compile(layer, backend=self.backend, options=dict(self.options) or None)


@dataclass(frozen=True)
class BenchmarkVariant:
    title: str
    ours: Implementation
    baselines: list[Implementation]  # the speedup is relative to the fastest of these
    extra_baselines: list[Implementation] = field(default_factory=list)  # each gets a separate speedup column
    has_own_capacity: bool = False  # whether the layer's code applies a capacity

    @property
    def drops_tokens(self) -> bool:
        """If True, the roofline of a dropless layer does not apply."""
        return self.has_own_capacity or parse_options(self.ours.options).has_capacity


def _create_ours(
    factory: LayerFactory, options: Mapping[str, Any], name: str = "ours", **kwargs: Any
) -> Implementation:
    if parse_options(options).has_capacity:
        kwargs["create_reference"] = lambda weights: _CappedReference(factory(weights), options)
    return Implementation(name, factory, "moe", options, **kwargs)


class _CappedReference(nn.Module):
    def __init__(self, layer: nn.Module, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.layer, self.forward = layer, reference(layer, options)


def create_inductor_backend(options: Mapping[str, Any]) -> Callable[..., Any]:
    """Return a new backend that runs Inductor with the Inductor settings in `options`.

    Dynamo shares compiled graphs between equal backends, so each baseline needs a distinct one.
    """
    settings = parse_options(options).inductor
    return lambda module, inputs: torch_compat.compile_with_inductor(module, inputs, settings, (), "")


def _create_pair(name: str, factory: LayerFactory, options: Mapping[str, Any], **kwargs: Any) -> list[Implementation]:
    """Return the layer as two baselines: in eager mode, and compiled with Inductor."""
    compiled = Implementation(f"{name}+inductor", factory, create_inductor_backend(options), **kwargs)
    return [Implementation(name, factory, **kwargs), compiled]


def _create_stock_baselines(options: Mapping[str, Any]) -> list[Implementation]:
    def create_pair(name: str, **kwargs: Any) -> list[Implementation]:
        return _create_pair(name, functools.partial(layers.create_stock_layer, implementation=name), options, **kwargs)

    batched_pair = create_pair("batched_mm", gathers_weights=True, count_extra_elements=_count_gathered_elements)
    return [*create_pair("grouped_mm"), *create_pair("eager"), *batched_pair]


def _count_gathered_elements(shape: BenchmarkShape, token_count: int) -> int:
    return token_count * shape.k * shape.expert_size


def _describe_default_layer() -> str:
    return "transformers' layer" if layers.has_transformers() else "A plain PyTorch layer"


def _create_default_layer(weights: LayerWeights) -> nn.Module:
    # torch's grouped matmul is traceable only in bfloat16; transformers has a fallback for other dtypes.
    is_traceable = layers.has_transformers() or weights.down.dtype == torch.bfloat16
    return layers.create_stock_layer(weights, "grouped_mm" if is_traceable else "batched_mm")


def _create_liger_baselines(device: torch.device) -> list[Implementation]:
    if device.type != "cuda" or not importlib.util.find_spec("liger_kernel"):
        return []
    is_untuned = os.environ.get("LIGER_FUSED_MOE_AUTOTUNE", "1").lower() in ("0", "false", "no")
    return [Implementation("liger-untuned" if is_untuned else "liger", layers.LigerLayer)]


def _create_stacked_variant(options: Mapping[str, Any], device: torch.device) -> BenchmarkVariant:
    title, ours = _describe_default_layer(), _create_ours(_create_default_layer, options)
    return BenchmarkVariant(title, ours, _create_stock_baselines(options), _create_liger_baselines(device))


def _create_transposed_variant(options: Mapping[str, Any], device: torch.device) -> BenchmarkVariant:
    def transpose_weights(original: Implementation) -> Implementation:
        return dataclasses.replace(original, create_layer=lambda weights: original.create_layer(weights.transposed))

    stacked = _create_stacked_variant(options, device)
    ours = dataclasses.replace(transpose_weights(stacked.ours), count_extra_elements=_count_weight_elements)
    baselines = list(map(transpose_weights, stacked.baselines))
    return BenchmarkVariant(f"{stacked.title} with weights stored [in, out]", ours, baselines)


def _create_loop_variant(options: Mapping[str, Any], device: torch.device) -> BenchmarkVariant:
    baselines = _create_pair("eager", layers.ModuleListLayer, options, count_extra_elements=_count_weight_elements)
    ours = _create_ours(layers.ModuleListLayer, options, count_extra_elements=_count_weight_elements)
    return BenchmarkVariant("A Python loop over expert modules", ours, baselines)


def _count_weight_elements(shape: BenchmarkShape, token_count: int) -> int:
    return shape.E * shape.expert_size


def _create_capped_variant(options: Mapping[str, Any], device: torch.device) -> BenchmarkVariant:
    parsed = parse_options(options)
    capped_options = options if parsed.has_capacity else {**options, "capacity_factor": 1.25}
    dropless = _create_ours(_create_default_layer, {**parsed.inductor, "kernels": parsed.kernels}, "dropless")
    ours = _create_ours(_create_default_layer, capped_options, "capped")
    return BenchmarkVariant(f"{_describe_default_layer()} under a capacity", ours, [dropless])


def _create_one_hot_variant(options: Mapping[str, Any], device: torch.device) -> BenchmarkVariant:
    def count_masks(shape: BenchmarkShape, token_count: int) -> float:
        return 4 * token_count * layers.ONE_HOT_CAPACITY_FACTOR * token_count * shape.k

    title, factory = f"GShard's one-hot layer at factor {layers.ONE_HOT_CAPACITY_FACTOR}", layers.OneHotDispatchLayer
    baselines = _create_pair("eager", factory, options, create_reference=factory, count_extra_elements=count_masks)
    ours = _create_ours(factory, options, create_reference=factory, count_extra_elements=count_masks)
    return BenchmarkVariant(title, ours, baselines, has_own_capacity=True)


def _create_builtin_variant(options: Mapping[str, Any], device: torch.device) -> BenchmarkVariant:
    factory = functools.partial(layers.create_builtin_layer, **options)
    ours = dataclasses.replace(_create_ours(_create_default_layer, options), create_layer=factory, backend=None)
    baselines, liger = _create_stock_baselines({}), _create_liger_baselines(device)
    return BenchmarkVariant("nn.MoE in eager mode, against every peer", ours, baselines, liger)


def _create_uncompiled_variant(options: Mapping[str, Any], device: torch.device) -> BenchmarkVariant:
    builtin = _create_builtin_variant(options, device)
    baselines = [baseline for baseline in builtin.baselines if not baseline.backend]
    return BenchmarkVariant("nn.MoE in eager mode", builtin.ours, baselines)


VARIANTS: dict[str, Callable[[Mapping[str, Any], torch.device], BenchmarkVariant]] = {
    "stacked": _create_stacked_variant,
    "transposed": _create_transposed_variant,
    "loop": _create_loop_variant,
    "capped": _create_capped_variant,
    "one-hot": _create_one_hot_variant,
    "nn": _create_uncompiled_variant,
    "ready": _create_builtin_variant,
}
