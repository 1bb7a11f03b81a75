"""Hooks `torch.compile(..., backend="moe")`, so that each call of its result goes through `CompiledModelWrapper`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch import nn

from moe_compile import torch_compat
from moe_compile.errors import MoECompileError, OptionError
from moe_compile.options import Options, parse_options
from moe_compile.runtime import call_context, enforcement
from moe_compile.runtime.call_context import Compiled
from moe_compile.runtime.layer_entry import create_layer_compiler
from moe_compile.runtime.wrapper import CompiledModelWrapper

_capped_functions: weakref.WeakSet[Compiled] = weakref.WeakSet()


def install_hooks(backend: object) -> None:
    torch_compat.wrap_compiled_calls(backend, functools.partial(_wrap_function, backend), _guard_methods, _has_capacity)
    torch_compat.prevent_inlining(_needs_own_region)


def _parse_settings(settings: dict[str, Any]) -> Options:
    return parse_options(settings.get("options"), settings.get("mode"))


def _parse_settings_or_default(settings: dict[str, Any]) -> Options:
    """Return the defaults if an option is invalid: `torch.compile` must not raise, and the first call will."""
    try:
        return _parse_settings(settings)
    except OptionError:
        return Options()


def _wrap_function(
    backend: Any, function: Any, settings: dict[str, Any], compile_function: Callable[[Any], Compiled], fullgraph: bool
) -> Compiled:
    torch_compat.reset_pending_codes()

    compile_layer = create_layer_compiler(
        functools.partial(torch_compat.compile_unwrapped, backend=backend, fullgraph=fullgraph, **settings)
    )

    def compile_and_wrap(function: Any, create: Callable[[], CompiledModelWrapper]) -> Any:
        compiled, compile_method = compile_function(function), functools.lru_cache(1)(compile_function)
        get_wrapper = functools.cache(create)
        untraced = torch_compat.make_untraced_wrapper(
            compiled, lambda *call: get_wrapper().call(compiled, compile_method, *call)
        )
        untraced.get_moe_wrapper = get_wrapper
        if hasattr(compiled, "aot_compile"):
            untraced.aot_compile = functools.partial(_compile_ahead_of_time, compiled, settings)
        return untraced

    def create_wrapper() -> CompiledModelWrapper:
        return CompiledModelWrapper(function, _parse_settings(settings), compile_layer)

    def create_submodule_wrapper(submodule: Any, options: Options) -> CompiledModelWrapper:
        return CompiledModelWrapper(submodule._call_impl, options, compile_layer, parent=compiled.get_moe_wrapper())

    compiled = compile_and_wrap(function, create_wrapper)
    options, model = _parse_settings_or_default(settings), torch_compat.get_module_compiled_in_place(function)
    if options.requires_fusion:
        enforcement.keep_monitoring(compiled)
    if options.has_capacity:
        _capped_functions.add(compiled)
        if isinstance(owner := getattr(inspect.unwrap(function), "__self__", None), nn.Module):
            enforcement.bind_capacity(owner, compiled, options)
    if model is not None:
        torch_compat.remove_entry_points(model)
        if options.requires_fusion:
            torch_compat.discard_unguarded_graphs()
        for submodule, submodule_options in _find_entry_points(model, options):
            create = functools.partial(create_submodule_wrapper, submodule, submodule_options)
            torch_compat.add_entry_point(submodule, model, compiled, functools.partial(compile_and_wrap, create=create))
    return compiled


def _find_entry_points(model: nn.Module, options: Options) -> Iterator[tuple[nn.Module, Options]]:
    """Yield the submodules that `generate` calls instead of `model`: a wrapped model, and an encoder."""
    module: Any
    for module in model.modules():
        if module is not model and hasattr(type(module), "generate"):
            yield module, options
        is_encoder_decoder = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
        if is_encoder_decoder and hasattr(type(module), "get_encoder") and module.get_encoder() is not module:
            # Every decoding step reads the encoder's output, which the next CUDA graph replay would overwrite.
            inductor_options = {**options.inductor, "triton.cudagraphs": False}
            yield module.get_encoder(), dataclasses.replace(options, inductor=inductor_options)


def _compile_ahead_of_time(compiled: Any, settings: dict[str, Any], example_inputs: Any) -> Any:
    if _parse_settings(settings).requires_fusion:
        raise MoECompileError(
            "aot_compile returns a function that runs without this backend's per-call checks and attention mask, "
            "so it supports neither a capacity nor strict=True: call the compiled function instead"
        )
    return compiled.aot_compile(example_inputs)


def _needs_own_region(compiled: Any) -> bool:
    """Return whether inlining a module into the traced region would lose the fusion or the options of `compiled`."""
    if not hasattr(compiled, "get_moe_wrapper"):
        return False
    options, call = compiled.get_moe_wrapper().options, call_context.active.call
    if call is None:
        return True
    outer = call.wrapper.options
    return options.requires_fusion and dataclasses.replace(options, inductor=outer.inductor) != outer


def _has_capacity(function: Any) -> bool:
    """Return whether `function` is a result of `torch.compile` with a capacity."""
    is_function = isinstance(function, types.FunctionType)
    return function in _capped_functions if is_function else isinstance(function, CappedModule)


def _guard_methods(wrapper: nn.Module, settings: dict[str, Any]) -> None:
    if _parse_settings_or_default(settings).has_capacity:
        wrapper.__class__ = CappedModule


class CappedModule(torch_compat.OptimizedModule):
    """The result of `torch.compile(model)` with a capacity. A forwarded method of `model` raises if it runs a layer.

    This is a subclass because a copy of an `OptimizedModule` keeps no instance attributes.
    """

    def __getattr__(self, name: str) -> Any:
        attribute = super().__getattr__(name)
        if torch.compiler.is_dynamo_compiling() or not isinstance(attribute, types.MethodType | functools.partial):
            return attribute
        make_checker = functools.partial(enforcement.UncompiledMethodChecker, torch_compat.unwrap_module(self), name)

        @functools.wraps(attribute)
        def call_method(*args: Any, **kwargs: Any) -> Any:
            with make_checker():
                result = attribute(*args, **kwargs)
            return _check_generator(result, make_checker) if inspect.isgenerator(result) else result

        return call_method


def _check_generator(
    generator: Generator[Any, Any, Any], make_checker: Callable[[], enforcement.FusionChecker]
) -> Generator[Any, Any, Any]:
    """Check each step of `generator`, but not the consumer's code between the steps."""
    sent = None
    with contextlib.closing(generator):
        while True:
            try:
                with make_checker():
                    item = generator.send(sent)
            except StopIteration as stop:
                return stop.value
            sent = yield item
