"""Lifts a compiled model's loops before Dynamo traces it: once for each mode, and again when a lift is stale."""

from __future__ import annotations

import contextlib
import inspect
import logging
import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from moe_compile import torch_compat
from moe_compile.errors import MoECompileError
from moe_compile.passes.loops import method_patching
from moe_compile.passes.loops.api import lift_layers, lifting_lock, unwrap_model
from moe_compile.passes.loops.fake_module import is_installed
from moe_compile.passes.loops.layer_discovery import LayerFinder, join_path
from moe_compile.report import Declined
from moe_compile.runtime.enforcement import CallInputs, suspend_checks
from moe_compile.runtime.layer_status import NOT_IN_ONE_GRAPH, DiscoveryResult, KnownLayer
from moe_compile.runtime.model_discovery import find_reachable_models
from moe_compile.utils.modules import get_module_paths
from moe_compile.utils.progress import show_progress

log = logging.getLogger(__name__)

_MAX_LIFTS = 16  # of one layer, unless fusion is required
_LIFT_LIMIT_REASON = "a value that its loop reads keeps changing: apply that value outside the loop"


class LoopCache:
    def __init__(
        self,
        function: Any,
        model: nn.Module | None,
        includes_graph_layers: bool,
        path: str = "",
        lifted_paths: set[str] | None = None,
    ) -> None:
        """`model` is the module that `function` calls or is a method of, if there is one.

        If it is a layer of the compiled model, it has a `path` there, and shares that model's `lifted_paths`.
        """
        self._get_model = (lambda: None) if model is None else weakref.ref(model)
        self._includes_graph_layers, self._path = includes_graph_layers, path
        name = getattr(inspect.unwrap(function), "__name__", "forward")
        self._method_name = "forward" if name.endswith("call_impl") or name == "__call__" else name
        self._is_method = is_installed(function) or (
            inspect.ismethod(function) and function.__func__ is getattr(type(model), self._method_name, None)
        )
        self._reachable_models = find_reachable_models(function) if model is None else []
        self._discoveries: dict[tuple[Any, ...], DiscoveryResult] = {}
        self._stale: set[nn.Module] = set()
        self._lift_counts: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self.dtypes: tuple[torch.dtype | None, ...] = (None, None)  # token and autocast dtypes at the last guard miss
        self.has_declined_loop = False
        self.lifted_paths = set() if lifted_paths is None else lifted_paths

    @property
    def model(self) -> nn.Module | None:
        return self._get_model()

    @property
    def models(self) -> list[nn.Module]:
        return self._reachable_models if (model := self._get_model()) is None else [model]

    def get_models(self, inputs: CallInputs) -> list[nn.Module]:
        """Return `models`, and for a function also the modules among its `inputs`."""
        if self.model is not None:
            return self.models
        return [*self.models, *(item for item in (*inputs[0], *inputs[1].values()) if isinstance(item, nn.Module))]

    def get_discovery(self, inputs: CallInputs) -> tuple[DiscoveryResult, bool]:
        """Return the result for the current mode, and whether this call of the method computed it from `inputs`."""
        models = self.get_models(inputs)
        key = torch.is_grad_enabled(), *((weakref.ref(model), model.training) for model in models)
        if (discovery := self._discoveries.get(key)) and not self._stale:  # fast path without the lock
            return discovery, False
        with lifting_lock:
            if (discovery := self._discoveries.get(key)) and not self._stale:
                return discovery, False
            stale, self._stale = self._stale, set()
            entries = () if stale else self._discoveries.items()
            valid = {mode: entry for mode, entry in entries if all(model() is not None for model, _ in mode[1:])}
            discovery = self.discover_layers(models, inputs, stale)
            self._discoveries = valid | {key: discovery}
        return discovery, True

    def discover_layers(
        self, models: Sequence[nn.Module], inputs: CallInputs, stale: set[nn.Module]
    ) -> DiscoveryResult:
        """Find the layers in a dry run, and lift their loops. The lifts of the `stale` modules are not reused."""
        discovery = DiscoveryResult(self._includes_graph_layers)
        with lifting_lock, suspend_checks(), show_progress("finding the MoE layers"):
            for model in dict.fromkeys(models):
                try:
                    self._lift_model(discovery, model, inputs if model is self.model else None, stale)
                except Exception:
                    log.warning("loop discovery failed for %s", type(model).__name__, exc_info=True)
        return discovery

    def _lift_model(
        self, discovery: DiscoveryResult, model: nn.Module, inputs: CallInputs | None, stale: set[nn.Module]
    ) -> None:
        inner = unwrap_model(model)
        dtype, autocast_dtype = self.dtypes
        finder = LayerFinder(inner, not self._includes_graph_layers, dtype)
        if not finder.expert_groups:
            return
        device = next(inner.parameters()).device.type
        with torch.autocast(device, autocast_dtype) if autocast_dtype and inputs is None else contextlib.nullcontext():
            layers = finder.discover_layers(
                inputs, self._method_name if hasattr(inner, self._method_name) else "forward"
            )
        discovery.is_certain, discovery.is_complete = finder.is_certain, finder.is_complete
        discovery.is_random = finder.is_random
        paths = {module: join_path(self._path, path) for module, path in get_module_paths(model).items()}
        for outcome in lift_layers(layers, torch.is_grad_enabled(), stale=stale):
            layer, decline, module_id = outcome.layer, outcome.error, None
            if outcome.lifted_method is not None:
                module_id = id(layer.module.get_submodule(outcome.lifted_method.path))
                self.lifted_paths.add(paths[layer.module])
                discovery.lifted_methods |= {(module_id, outcome.lifted_method.name), (module_id, None)}
            if layer.has_router:
                reason, source = (decline.reason, decline.source) if decline else (NOT_IN_ONE_GRAPH, layer.source)
                report = Declined(paths[layer.module], reason, source, type(layer.module).__name__)
                known_layer = KnownLayer(
                    weakref.ref(layer.module), report, module_id, layer.is_reached, decline is not None
                )
                discovery.layers.append(known_layer)
                self.has_declined_loop |= known_layer.is_loop_declined

    def get_installed_method(self) -> Callable[..., Any] | None:
        """Return what to call instead of a bound method that has since been lifted or given an entry, or None."""
        model = self.model if self._is_method else None
        if model is not None and method_patching.get_installed_function(model, self._method_name):
            return getattr(model, self._method_name)
        return None

    def is_at_lift_limit(self, module: nn.Module) -> bool:
        return self._lift_counts.get(module, 0) >= _MAX_LIFTS

    def mark_stale(self, module: nn.Module) -> None:
        self._lift_counts[module] = self._lift_counts.get(module, 0) + (module not in self._stale)
        self._stale = self._stale | {module}

    def clear(self) -> None:
        self._discoveries = {}


@dataclass(slots=True)
class LoopCall:
    """The `method_patching.FallbackListener` of one attempt at a call. The wrapper reads its results afterwards."""

    cache: LoopCache
    discovery: DiscoveryResult
    has_same_inputs: bool  # the dry run used this call's inputs
    requires_fusion: bool
    caller: types.CodeType | None  # of the function that calls the compiled model; None if it cannot retry
    untraced_module_ids: set[int] = field(default_factory=set)
    error_message: str | None = None  # Dynamo wraps or replaces the exception itself
    should_retry: bool = False

    def record_fallback(self, module: nn.Module, name: str | None, reason: str, *dtypes: torch.dtype | None) -> None:
        if (id(module), name) not in self.discovery.lifted_methods:
            return
        if name is None:
            self.cache.dtypes = dtypes
        is_at_limit = not self.requires_fusion and self.cache.is_at_lift_limit(module)
        for layer in (layer for layer in self.discovery.layers if layer.lifted_module_id == id(module)):
            layer.report = replace(layer.report, reason=_LIFT_LIMIT_REASON if is_at_limit else reason)
        if is_at_limit:
            self.untraced_module_ids.add(id(module))
            return
        if self.caller is not None:
            self.cache.mark_stale(module)
            self.should_retry = torch_compat.is_tracing_first_frame(self.caller)  # a retry must repeat no side effect
        if self.should_retry or self.requires_fusion:
            self.error_message = (
                f"{type(module).__name__} or its inputs have changed since its loop was lifted, and the original loop "
                f"would ignore the options: call the model again to lift the loop again ({reason})"
            )
            raise MoECompileError(self.error_message)
