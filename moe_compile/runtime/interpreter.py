"""Runs a model through Dynamo under a private backend, such as one that calls a Python function for each layer."""

from __future__ import annotations

import functools
import itertools
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from moe_compile import torch_compat
from moe_compile.ops import unused_experts
from moe_compile.ops.layer_call import MoECall
from moe_compile.options import Options
from moe_compile.report import Declined
from moe_compile.runtime.call_context import Compiled, active
from moe_compile.runtime.dry_run import unshare_written_parameters
from moe_compile.runtime.layer_entry import create_layer_compiler
from moe_compile.runtime.rewritten_graph import RewrittenGraph
from moe_compile.runtime.uncompiled import UncompiledModel
from moe_compile.runtime.wrapper import CompiledModelWrapper
from moe_compile.utils.modules import check_and_unwrap_module

Backend = Callable[[GraphModule, Sequence[Any]], Compiled]

_instance_counter = itertools.count()


def intercept_layers(
    model: nn.Module,
    options: Options,
    run: Callable[[str, MoECall], Tensor],
    on_decline: Callable[[Declined], None] | None = None,
) -> IsolatedModel:
    """Return a callable that runs `model` eagerly, and calls `run(name, layer)` for the result of each layer.

    With `on_decline`, a declined layer is passed to it and neither warns nor raises, and every layer gets its padding.
    """

    def compile_graph(module: GraphModule, inputs: Sequence[Any]) -> Compiled:
        names: list[str] = []

        def run_layer(site_index: int, *fields: Any) -> Tensor:
            return run(names[site_index], MoECall(*fields, model_capacity=graph.model_capacities[site_index]))  # type: ignore[misc]

        def interpret_graph(*inputs: Any) -> Any:
            assert active.call is not None
            graph.report_declines(inputs, active.call)
            names[:] = graph.find_layer_paths(inputs, active.call)
            return run_graph(*inputs)

        assert active.call is not None
        graph = RewrittenGraph(module, inputs, active.call, run_layer, is_inspected=True)
        run_graph = unused_experts.wrap_graph(module, module)
        return graph.wrap_compiled(interpret_graph)

    return IsolatedModel(model, options, compile_graph, on_decline)


def _call_model(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return model(*args, **kwargs)


class IsolatedModel(AbstractContextManager["IsolatedModel"]):
    """A model compiled with `backend`. Its Dynamo cache entries do not count against the user's recompile limit."""

    def __init__(
        self, model: nn.Module, options: Options, backend: Backend, on_decline: Callable[[Declined], None] | None = None
    ) -> None:
        codes: set[types.CodeType] = set()

        def compile_graph(module: GraphModule, inputs: Sequence[Any]) -> Compiled:
            codes.add(torch_compat.get_compiling_code())
            return backend(module, inputs)

        # Dynamo keys its caches, and its record of dynamic sizes, by the code and its source location.
        suffix = f"_{next(_instance_counter)}"
        entry = types.FunctionType(_call_model.__code__.replace(co_name=f"enter{suffix}"), globals())
        compile_function: Any = functools.partial(torch.compile, backend=compile_graph)
        self._model, self._compiled = check_and_unwrap_module(model), compile_function(entry)
        self._uncompiled = UncompiledModel(self._model)
        self._settings = options, create_layer_compiler(compile_function, suffix), on_decline
        self.wrapper = CompiledModelWrapper(self._model, *self._settings)
        self._lock = threading.RLock()
        self._finalizer = weakref.finalize(self, torch_compat.pending_code_resets.append, codes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            unshare_written_parameters(self._model, args, kwargs)
            config_patch = torch_compat.patch_dynamo_config(disable_recompile_limit=True)
            with self._uncompiled.synchronize() as model, config_patch:
                if self.wrapper.model is not model:
                    self.wrapper = CompiledModelWrapper(model, *self._settings)
                return self.wrapper.run(lambda *_, **__: self._compiled(model, args, kwargs), model, (args, kwargs))

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._finalizer()
        torch_compat.reset_pending_codes()
