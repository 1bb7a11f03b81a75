"""Names the layers of a compiled model by their module paths."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

from torch import nn

from moe_compile.passes.loops.layer_discovery import get_ancestor_paths
from moe_compile.utils.modules import find_common_module_path, get_module_paths


class PathIndex:
    """Valid until a submodule of the model changes. A compiled function has no model, and so no paths."""

    def __init__(self, model: nn.Module | None, lifted_paths: Collection[str]) -> None:
        self._model, self._lifted_paths = model, lifted_paths
        self._layer_paths: dict[tuple[int, ...], str] = {}  # by the ids of a layer's parameters

    @functools.cached_property
    def module_paths(self) -> dict[Any, str]:
        return {} if self._model is None else get_module_paths(self._model)

    def find_layer_path(self, tensors: Sequence[Any]) -> str:
        """Return the path of the lifted layer that owns `tensors`, or else of their lowest common ancestor."""
        key = tuple(map(id, tensors))
        if self._model is None or key in self._layer_paths:
            return self._layer_paths.get(key, "")
        named_tensors = [*self._model.named_parameters(), *self._model.named_buffers()]
        tensor_paths = {id(tensor): path.replace("_orig_mod.", "") for path, tensor in named_tensors}
        paths = [tensor_paths[tensor_id] for tensor_id in key if tensor_id in tensor_paths]
        ancestors = get_ancestor_paths(paths[0]) if paths else ()  # a graph may not contain a lifted layer's router
        layer_path = next((path for path in ancestors if path in self._lifted_paths), find_common_module_path(paths))
        if len(paths) == len(key):  # a temporary tensor's id may be reused
            self._layer_paths[key] = layer_path
        return layer_path
