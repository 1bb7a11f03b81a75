"""Finds the modules that may be MoE layers, from a model's structure and code. Nothing is run."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from moe_compile.nn import MoE
from moe_compile.passes.loops.layer_discovery import (
    CONTAINERS,
    MAX_ROUTER_DISTANCE,
    LayerFinder,
    get_ancestor_paths,
    get_referenced_names,
)
from moe_compile.python_compat import get_signature
from moe_compile.runtime.layer_detection import find_wide_experts, may_be_layer
from moe_compile.utils import offloading
from moe_compile.utils.modules import contains_path, get_rank, has_path_overlap, is_sharded

_SELECTION_NAMES = frozenset({"topk", "argmax"})  # `max` and `sort` have too many other uses
_MIN_LAYER_PARAMETERS = 3  # the router, and an up and a down projection

_get_names: Any = functools.lru_cache(maxsize=256)(lambda module_class: get_referenced_names(module_class)[0])


def find_candidate_layers(model: nn.Module) -> list[nn.Module]:
    """Return the smallest modules that contain both experts and their router. None contains another."""
    modules = dict(model.named_modules())
    if is_sharded(model):
        return [module for module in modules.values() if "_expert_layers" in vars(module)]

    @functools.cache
    def has_selection(module: nn.Module, depth: int = MAX_ROUTER_DISTANCE) -> bool:
        if may_be_layer(module) and not _SELECTION_NAMES.isdisjoint(_get_names(type(module))):
            return True
        return depth > 0 and any(has_selection(child, depth - 1) for child in module.children())

    def find_layer_path(owner: str, num_experts: int, weights: tuple[str, ...]) -> str | None:
        paths = [path for path in get_ancestor_paths(owner)[: MAX_ROUTER_DISTANCE + 1] if may_be_layer(modules[path])]
        weight_paths = set(weights)

        def has_router(path: str) -> bool:
            parameters = (item for name, item in modules[path].named_parameters(path) if name not in weight_paths)
            return any(get_rank(item) == 2 and num_experts in item.shape for item in parameters)

        with_selection = (path for path in paths if has_selection(modules[path]))
        return next(with_selection, next(filter(has_router, paths), next(iter(paths), None)))

    built_in_paths = {path for path, module in modules.items() if isinstance(module, MoE)}
    groups = LayerFinder(model, only_loops=False).expert_groups
    groups = [group for group in groups if not any(contains_path(path, group.owner) for path in built_in_paths)]
    group_paths = [find_layer_path(group.owner, group.num_experts, group.weights) for group in groups]
    paths = built_in_paths | {path for path in group_paths if path is not None}
    paths = _remove_ancestors(paths)
    # These experts have no shape that shows their number.
    other_paths = {
        path
        for path, module in modules.items()
        if may_be_layer(module) and has_selection(module, 1)
        if not any(has_path_overlap(path, other) for other in paths)
        if any(find_wide_experts(module))
        or sum(map(offloading.is_released, module.parameters())) >= _MIN_LAYER_PARAMETERS
    }
    paths |= _remove_ancestors(other_paths)
    return [module for path, module in modules.items() if path in paths]


def _remove_ancestors(paths: set[str]) -> set[str]:
    return paths.difference(ancestor for path in paths for ancestor in get_ancestor_paths(path)[1:])


def is_traceable(layer: nn.Module) -> bool:
    """Return False if a submodule's call loads or replaces weights, which Dynamo would trace again at every step."""
    submodules = list(layer.modules())[1:]
    has_wrapper = any(offloading.has_device_hook(item) or _parametrizes_in_forward(item) for item in submodules)
    return not (has_wrapper or offloading.has_offloaded_weights(layer))


def _parametrizes_in_forward(module: nn.Module) -> bool:
    """Return whether each call creates a new class for a submodule, as PEFT's wrapper of a parameter does."""
    return may_be_layer(module) and "register_parametrization" in _get_names(type(module))


def find_expert_modules(layer: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost descendants of `layer` that may run all of its experts, given their ids."""
    for child in layer.children():
        stack_count = sum(
            get_rank(item) == 3 or offloading.is_released(item) for item in child.parameters(recurse=False)
        )
        has_container = any(isinstance(item, CONTAINERS) and len(item) > 1 for item in child.children())
        if may_be_layer(child) and not _parametrizes_in_forward(child) and (stack_count > 1 or has_container):
            if len(get_signature(type(child).forward).parameters) > 2:  # `self`, the tokens and the routing
                yield child
        elif not isinstance(child, CONTAINERS):
            yield from find_expert_modules(child)
