"""Calls a model without changing its parameters, buffers and attributes, its inputs, or the RNG states.

A replica shares the storage of the model's parameters. Before its first call it copies those that the call writes to,
as `nn.Embedding(max_norm=...)` does. Module-level globals stay shared, since Dynamo traces and guards the real ones.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from moe_compile import torch_compat
from moe_compile.passes.loops.fake_module import FakeModule
from moe_compile.passes.loops.sandbox import Sandbox, SandboxObserver
from moe_compile.runtime.enforcement import suspend_checks
from moe_compile.utils.model_copy import copy_inputs, create_replica, preserve_rng_state
from moe_compile.utils.modules import check_and_unwrap_module, is_sharded

log = logging.getLogger(__name__)

_MAX_COPIED_BYTES = 64 << 20  # up to this total, copying all parameters is cheaper than searching for writes


@contextlib.contextmanager
def dry_run(
    model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None
) -> Iterator[tuple[nn.Module, tuple[Any, ...], dict[str, Any]]]:
    """Yield copies of `model`, `args` and `kwargs` for one call, and restore the RNG states on exit."""
    args, kwargs = copy_inputs(args, kwargs)
    with preserve_rng_state():
        unshare_written_parameters(model := create_protected_replica(model), args, kwargs)
        yield model, args, kwargs


def create_protected_replica(model: nn.Module) -> nn.Module:
    """Return the copy that `dry_run` makes, for several calls whose inputs are not known yet."""
    duplicate = create_replica(check_and_unwrap_module(model))
    vars(duplicate)[torch_compat.COMPILED_CALL] = functools.partial(_run_first_call, duplicate)
    return duplicate


def _run_first_call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    unshare_written_parameters(model, args, kwargs)
    return model(*args, **kwargs)


def unshare_written_parameters(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Copy the parameters that this call writes to. No-op unless `model` is an uncalled protected replica."""
    if getattr(vars(model).get(torch_compat.COMPILED_CALL), "func", None) is not _run_first_call:
        return
    del vars(model)[torch_compat.COMPILED_CALL]
    shared = [item for item in model.parameters() if type(item) is nn.Parameter and not item.is_meta]
    # The search would run a sharded model's collectives, where one rank's failure hangs the others.
    if sum(parameter.nbytes for parameter in shared) > _MAX_COPIED_BYTES and not is_sharded(model):
        written = _WriteFinder(model).find_written_parameters(args, kwargs)
        hooked = (module for module in model.modules() if any(vars(module)[name] for name in torch_compat.CALL_HOOKS))
        written.update(parameter for module in hooked for parameter in module.parameters(recurse=False))
        shared = [parameter for parameter in shared if parameter in written or parameter.dim() < 2]
    for parameter in shared:
        with torch.inference_mode(parameter.is_inference()):
            data = parameter.data.clone()  # `clone` may change the strides, which a layer's description records
            parameter.data = data if data.stride() == parameter.stride() else copy.deepcopy(parameter.data)


class _WriteFinder(SandboxObserver):
    """Records in-place writes to parameters. A fake module runs no hooks, so their writes are not detected."""

    def __init__(self, model: nn.Module) -> None:
        self._fake_module = FakeModule(model)
        self._parameters = {
            torch_compat.get_storage_key(tensor): self._fake_module.originals[path]
            for path, tensor in self._fake_module.tensors.items()
        }
        self._written: set[torch.Tensor] = set()

    def find_written_parameters(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> set[torch.Tensor]:
        try:
            args, kwargs = self._fake_module.copy((args, kwargs))
            with suspend_checks(), Sandbox(self).activate(grad=torch.is_grad_enabled()):
                self._fake_module.module(*args, **kwargs)
        except Exception:
            log.debug("the dry run that searches for parameter writes failed", exc_info=True)
        return self._written

    def run_operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        keys = map(torch_compat.get_storage_key, torch_compat.get_written_arguments(op, args, kwargs))
        self._written.update(self._parameters[key] for key in keys if key in self._parameters)
        return self._fake_module.run_operator(op, args, kwargs)
