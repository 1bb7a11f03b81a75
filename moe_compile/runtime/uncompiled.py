"""An uncompiled view of a model with compiled submodules, which leaves the model compiled for other threads."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from moe_compile import torch_compat
from moe_compile.passes.loops.fake_module import is_installed
from moe_compile.utils.model_copy import rebind_state


class UncompiledModel:
    """Keeps an uncompiled shallow copy of each compiled module and of each of its ancestors."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._copies: dict[nn.Module, nn.Module] = {}  # reused, since they are cache keys of Dynamo and the lifter

    @contextlib.contextmanager
    def synchronize(self) -> Iterator[nn.Module]:
        """Yield the uncompiled model in its current state. On exit, copy assigned attributes back to the original."""
        replacements: dict[nn.Module, nn.Module] = {}
        root = self._replace_module(self._model, replacements)
        self._copies = {module: duplicate for module, duplicate in self._copies.items() if module in replacements}
        states: dict[nn.Module, dict[str, Any]] = {}
        for module, duplicate in self._copies.items():
            lifted_methods = {name: value for name, value in vars(duplicate).items() if is_installed(value)}
            states[module] = rebind_state(module, replacements) | lifted_methods
            states[module].pop(torch_compat.COMPILED_CALL, None)
            vars(duplicate).clear()
            vars(duplicate).update(states[module])
        try:
            yield root
        finally:
            for module, state in states.items():
                for name, value in vars(self._copies[module]).items():
                    if not (name in state and state[name] is value) and not is_installed(value):
                        vars(module)[name] = value

    def _replace_module(self, module: nn.Module, replacements: dict[nn.Module, nn.Module]) -> nn.Module:
        """Return the replacement of `module`. Add it and those of its descendants to `replacements`."""
        if module not in replacements:
            replacements[module] = module
            if (original := torch_compat.unwrap_module(module)) is not module:
                replacements[module] = self._replace_module(original, replacements)
            elif (
                [child for child in module.children() if self._replace_module(child, replacements) is not child]
                or vars(module).get(torch_compat.COMPILED_CALL) is not None
                or module in self._copies
            ):
                replacements[module] = self._copies.setdefault(module, object.__new__(type(module)))
        return replacements[module]
