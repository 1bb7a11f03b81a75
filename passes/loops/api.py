"""Entry points that lift all loop layers of a model: each loop is replaced by a call of the fused operator."""

from __future__ import annotations

import collections
import dataclasses
import logging
import threading
import warnings
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moe_compile import torch_compat
from moe_compile.passes.errors import DeclineError
from moe_compile.passes.loops.fake_module import is_installed, is_replaced
from moe_compile.passes.loops.isolation import PRIMITIVE_TYPES
from moe_compile.passes.loops.layer_discovery import DiscoveredLayer, LayerFinder, join_path
from moe_compile.passes.loops.lifting import lift_layer
from moe_compile.passes.loops.method_patching import LiftedMethod, install_method, uninstall_method
from moe_compile.utils.model_copy import check_inputs, copy_module_tree

log = logging.getLogger(__name__)

# Serializes lifting, which installs lifted methods and updates `_recent_methods`.
lifting_lock = threading.RLock()

# Layers that are compiled one by one must share a lifted method too, or Dynamo would compile each again.
_recent_methods: collections.deque[LiftedMethod] = collections.deque(maxlen=32)


@dataclass(frozen=True)
class LiftResult:
    """The result of lifting one layer. With neither a lifted method nor an error, the graph passes handle it."""

    layer: DiscoveredLayer
    lifted_method: LiftedMethod | None = None
    error: DeclineError | None = None


def prepare[Model: nn.Module](model: Model, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None) -> Model:
    """Make the layers that are written as Python loops traceable by any backend and by `torch.export`.

    It covers the current mode, and both training and evaluation. Calls that are not traced run the original code.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    check_inputs(args, kwargs)
    inner_model, inputs = unwrap_model(model), (args, dict(kwargs or {}))
    finder, warned_classes = LayerFinder(inner_model, only_loops=True), set()
    if not finder.expert_groups:
        return model
    with lifting_lock:
        results = _lift_for_every_tracer(finder.discover_layers(inputs))
        other_mode_copy = copy_module_tree(inner_model)
        for module in other_mode_copy.modules():
            vars(module)["training"] = not inner_model.training
        for result in _lift_for_every_tracer(finder.discover_layers(inputs, model_copy=other_mode_copy)):
            if result.lifted_method is not None:
                install_method(
                    inner_model.get_submodule(join_path(result.layer.path, result.lifted_method.path)),
                    result.lifted_method,
                    everywhere=True,
                )
    for result in results:
        class_name = type(result.layer.module).__name__
        if result.error is not None and class_name not in warned_classes:
            warned_classes.add(class_name)
            message = f"moe-compile: {class_name} is not fused ({result.error.source}): {result.error.reason}"
            warnings.warn(message, stacklevel=2)
    return model


def _lift_for_every_tracer(layers: list[DiscoveredLayer]) -> list[LiftResult]:
    """Lift `layers`. One that is declined with gradients gets a second result, without gradients."""
    results = lift_layers(layers, torch.is_grad_enabled(), everywhere=True)
    declined = [result.layer for result in results if result.error and torch.is_grad_enabled()]
    return results + lift_layers(declined, False, everywhere=True)


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return `model` without its `torch.compile` and data-parallel wrappers."""
    while isinstance(model := torch_compat.unwrap_module(model), nn.parallel.DistributedDataParallel | nn.DataParallel):
        model = model.module
    return model


def lift_layers(
    layers: list[DiscoveredLayer], grad: bool, everywhere: bool = False, stale: Collection[nn.Module] = ()
) -> list[LiftResult]:
    """Lift each of `layers`. Identical ones share a lifted method, which may require no-grad mode unless `grad`.

    The lifted methods that are already on the `stale` modules are not used again.
    """
    errors: dict[Hashable, DeclineError] = {}
    stale_methods = {lifted.method for module in stale for lifted in _get_installed(module)}
    for lifted in [lifted for lifted in _recent_methods if lifted.method in stale_methods]:
        _recent_methods.remove(lifted)

    def lift_or_reuse(layer: DiscoveredLayer) -> LiftResult:
        key = _get_cache_key(layer)
        installed = [
            lifted for module in layer.module.modules() if module not in stale for lifted in _get_installed(module)
        ]
        candidates = [lifted for lifted in (*installed, *_recent_methods) if lifted.key == key]
        candidates.sort(key=lambda lifted: lifted.training != layer.module.get_submodule(lifted.path).training)
        lifted = next((lifted for lifted in candidates if _can_reuse(lifted, layer, grad)), None)
        if lifted is not None and lifted.training != layer.module.get_submodule(lifted.path).training:
            # This mode's dry run has the same routing operators, and the loop reads the same values in it.
            _recent_methods.appendleft(lifted := dataclasses.replace(lifted, training=not lifted.training))
        if lifted is None:
            try:
                _recent_methods.appendleft(lifted := _lift_cached(layer, key, grad, errors))
            except DeclineError as error:
                _uninstall_unverified(layer, key)
                return LiftResult(layer, None, error if layer.has_router else None)
            log.info("lifted the loop of %s at %s", type(layer.module).__name__, layer.source)
        install_method(layer.module.get_submodule(lifted.path), lifted, everywhere)
        return LiftResult(layer, lifted)

    return [lift_or_reuse(layer) if layer.has_loop else LiftResult(layer) for layer in layers]


def _lift_cached(
    layer: DiscoveredLayer, key: tuple[Any, ...], grad: bool, errors: dict[Hashable, DeclineError]
) -> LiftedMethod:
    error_key = key, _get_settings_key(layer.module)
    if error_key in errors:
        raise errors[error_key]
    for with_grad in (True,) if grad else (True, False):
        try:
            lifted = lift_layer(layer, key, with_grad)
        except DeclineError as error:
            errors[error_key] = error
            continue
        if _can_reuse(lifted, layer, grad):
            errors.pop(error_key, None)
            return lifted
        reason = "the settings that the loop reads cannot be checked"
        if is_replaced(layer.module.get_submodule(lifted.path), lifted.name, inside_hook=True):
            reason = f"its `{lifted.name}` is replaced on the instance: compile the module, not the method"
        errors[error_key] = DeclineError(reason, source=layer.source)
    raise errors[error_key]


def _uninstall_unverified(layer: DiscoveredLayer, key: tuple[Any, ...]) -> None:
    """Remove the lifted methods that this call would use, but that were verified for other routing operators."""
    for module in layer.module.modules():
        for lifted in _get_installed(module):
            if lifted.training == module.training and lifted.key != key and lifted.key[:-1] == key[:-1]:
                uninstall_method(module, lifted)


def _get_installed(module: nn.Module) -> list[LiftedMethod]:
    return [lifted for item in vars(module).values() if is_installed(item) for lifted in item.moe_lifted_methods]


def _can_reuse(lifted: LiftedMethod, layer: DiscoveredLayer, grad: bool) -> bool:
    owner = layer.module.get_submodule(lifted.path)
    with torch.inference_mode(False), torch.set_grad_enabled(grad):
        return (
            not is_replaced(owner, lifted.name, inside_hook=True)
            and lifted.guards.check(owner)
            and lifted.supports_weights(owner, sharded=True)
        )


def _get_cache_key(layer: DiscoveredLayer) -> tuple[Any, ...]:
    def describe_input(item: Any) -> Any:
        if isinstance(item, Tensor):
            return item.dtype, item.dim(), item.device
        return item if isinstance(item, PRIMITIVE_TYPES) else type(item)

    module_classes = tuple((path, type(module)) for path, module in layer.module.named_modules() if path.count(".") < 2)
    inputs = (
        tuple(map(describe_input, layer.args)),
        tuple((name, describe_input(item)) for name, item in layer.kwargs.items()),
    )
    return module_classes, layer.source, layer.autocast, inputs, layer.top_ks, layer.routing_ops


def _get_settings_key(layer: nn.Module) -> tuple[Any, ...]:
    """Return a key that is equal for layers that would be declined for the same reason."""
    return tuple(
        (type(module), *(bool(vars(module)[name]) for name in torch_compat.CALL_HOOKS), name, item)
        for module in layer.modules()
        for name, attribute in vars(module).items()
        for item in [attribute if isinstance(attribute, PRIMITIVE_TYPES) else id(attribute) * (name[0] != "_")]
    ), tuple((type(weight), weight.shape) for weight in layer.parameters())
