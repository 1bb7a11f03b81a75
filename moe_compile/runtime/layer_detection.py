"""Decides whether a module that ran outside any graph is an MoE layer, by a dry run of that module alone."""

from __future__ import annotations

import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moe_compile.passes.loops.api import lifting_lock
from moe_compile.passes.loops.layer_discovery import CONTAINERS, DiscoveredLayer, LayerFinder
from moe_compile.utils.modules import get_rank

_MAX_MATRIX_DEPTH = 2  # of a wide expert's parameter below its layer, as in "experts.up.weight"

# Negative caches: modules without expert parameters, and configurations in which a module routes no token.
_without_experts: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_dense_configurations: weakref.WeakKeyDictionary[nn.Module, set[Hashable]] = weakref.WeakKeyDictionary()
_without_wide_experts: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def may_be_layer(module: nn.Module) -> bool:
    """Return False if `module` is known not to be an MoE layer, without running it."""
    # FSDP and parametrizations create a subclass in torch's namespace, which inherits the user's `forward`.
    package = getattr(getattr(type(module), "forward", None), "__module__", None)
    return package is not None and not package.startswith("torch.") and module not in _without_experts


def may_contain_experts(module: nn.Module) -> bool:
    """Return whether `module` or a child has stacked or wide expert matrices, or is a container of modules."""
    has_expert_storage = any(
        isinstance(owner, CONTAINERS) or any(get_rank(parameter) == 3 for parameter in owner.parameters(recurse=False))
        for owner in (module, *module.children())
    )
    return may_be_layer(module) and (has_expert_storage or any(find_wide_experts(module)))


def find_layer_source(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Return the "file:line" where this call of `module` itself routes tokens to experts, or None if it does not."""
    if any(isinstance(item, Tensor) and item.numel() == 0 for item in (*args, *kwargs.values())):
        return None
    values = (*vars(module).values(), *args, *kwargs.values())
    configuration = tuple(item for item in values if item is None or type(item) in (bool, str))
    if configuration in _dense_configurations.get(module, ()):
        return None
    source = _find_source(module, args, kwargs)
    if source is None:
        _dense_configurations.setdefault(module, set()).add(configuration)
    return source


def find_wide_layer_source(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], get_fused_ids: Callable[[], set[int]]
) -> str | None:
    """Return the "file:line" where `module`, whose call ran fused ops, also routes to unfused wide experts.

    `get_fused_ids` returns the ids of those ops' parameters. The dry run of the model finds other expert layouts.
    """
    if module in _without_wide_experts:
        return None
    fused_ids, source = get_fused_ids(), None
    parameter_ids = {path: id(parameter) for path, parameter in module.named_parameters()}
    if fused_ids and fused_ids.issubset(parameter_ids.values()):  # False if FSDP gathers them
        wide_groups = find_wide_experts(module)
        groups = [group for group in wide_groups if fused_ids.isdisjoint(map(parameter_ids.get, group[2]))]
        layer = sys.call_tracing(_find_root_layer, (module, args, kwargs, groups)) if groups else None
        if layer is not None and fused_ids.isdisjoint(map(parameter_ids.get, layer.weight_paths)):
            source = layer.source
    if source is None:
        _without_wide_experts.add(module)
    return source


def get_forward_source(module: nn.Module) -> str:
    code = inspect.unwrap(type(module).forward).__code__
    return f"{code.co_filename}:{code.co_firstlineno}"


def _find_source(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    from moe_compile.nn import MoE  # deferred, since it imports the options

    # A dry run sees neither the matmuls of the op, nor a routing that has no router.
    if isinstance(module, MoE) or _takes_expert_ids(module, (*args, *kwargs.values())):
        return get_forward_source(module)
    layer = sys.call_tracing(_find_root_layer, (module, args, kwargs, list(find_wide_experts(module))))
    return None if layer is None else layer.source


@torch.compiler.disable
def _find_root_layer(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], wide_groups: Iterable[Any]
) -> DiscoveredLayer | None:
    """Dry-run `module`. Call this through `sys.call_tracing`, since tracing is off in a monitoring callback."""
    with lifting_lock:
        finder = LayerFinder(module, False, extra_groups=wide_groups)
        if not finder.expert_groups:
            _without_experts.add(module)
            return None
        layers = finder.discover_layers((args, kwargs))
    root_layers = (layer for layer in layers if not layer.path and layer.has_router)
    return next((layer for layer in root_layers if layer.is_reached or not finder.is_certain), None)


def _takes_expert_ids(module: nn.Module, inputs: Iterable[Any]) -> bool:
    """Return whether `module` has two or more stacks of E matrices, and `inputs` has float and integer tensors."""
    stack_sizes = [len(item) for item in module.parameters(recurse=False) if item.dim() == 3 and 1 not in item.shape]
    dtypes = {item.dtype for item in inputs if isinstance(item, Tensor)}
    has_ids = not dtypes.isdisjoint((torch.int32, torch.int64))
    return len(set(stack_sizes)) < len(stack_sizes) and has_ids and any(dtype.is_floating_point for dtype in dtypes)


def find_wide_experts(module: nn.Module) -> Iterator[tuple[str, int, tuple[str, ...]]]:
    """Yield (owner path, E, parameter paths) for possible wide experts: ones concatenated in two or three matrices."""
    shapes: Mapping[str, torch.Size] = {
        path: parameter.shape
        for path, parameter in module.named_parameters()
        if get_rank(parameter) == 2 and path.count(".") <= _MAX_MATRIX_DEPTH
    }
    size_pairs = {sizes for shape in set(shapes.values()) for sizes in itertools.permutations(shape)}
    for num_experts, hidden_size in size_pairs:
        widths = {path: shape.numel() // hidden_size for path, shape in shapes.items() if hidden_size in shape}
        paths = tuple(path for path, width in widths.items() if width > num_experts > 1 and width % num_experts == 0)
        if len(paths) > 1:
            yield "", num_experts, paths
