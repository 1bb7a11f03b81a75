"""Private APIs of Dynamo: patches of its entry points, guards, config and caches."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import traceback
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo import OptimizedModule, symbolic_convert, variables
from torch._dynamo.comptime import comptime
from torch._dynamo.convert_frame import input_codes
from torch._dynamo.eval_frame import OptimizeContext, innermost_backend, innermost_fn, skip_code
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.pgo import reset_code_state
from torch._dynamo.source import GlobalStateSource, is_from_local_source
from torch._dynamo.variables.base import AttributeMutationNew
from torch.fx import GraphModule

from moe_compile.torch_compat.data_parallel import get_active_ddp
from moe_compile.torch_compat.fx_nodes import get_storage_key
from moe_compile.torch_compat.nn_modules import COMPILED_CALL


def wrap_compiled_calls(
    backend: object, wrap: Callable[..., Any], on_module: Callable[..., None], keeps_backend: Callable[[Any], bool]
) -> None:
    """Make `torch.compile(function, backend=backend)` return `wrap(function, settings, compile, fullgraph)`.

    `compile(function)` compiles a function as the user asked, and `settings` has the options and the mode. `on_module`
    gets the result of `torch.compile(module)` and `settings`. The patch is needed because Dynamo notifies a backend
    neither before it traces nor when it skips a frame. Other backends are unaffected, except that they return
    `function` unchanged if `keeps_backend(function)` is True, since Dynamo would unwrap it and so discard its options.
    """
    original: Any = OptimizeContext.__call__

    @functools.wraps(original)
    def patched_call(context: Any, function: Any) -> Any:
        inner = innermost_backend(context.callback)
        if getattr(inner, "compiler_fn", inner) is not backend:
            return function if not context.export and keeps_backend(function) else original(context, function)
        settings = getattr(inner, "kwargs", {})
        if not isinstance(innermost_fn(function), torch.nn.Module | type | staticmethod):
            return wrap(function, settings, functools.partial(original, context), context.fullgraph)
        compiled = original(context, function)  # reenters this patch with the inner function
        if isinstance(compiled, torch.nn.Module):
            on_module(compiled, settings)
        return compiled

    OptimizeContext.__call__ = patched_call  # type: ignore[method-assign, assignment]


def compile_unwrapped(function: Any, **arguments: Any) -> Any:
    """Return `torch.compile(function, **arguments)` without the wrapper of `wrap_compiled_calls`."""
    compiled = torch.compile(function, **arguments)
    return compiled.__wrapped__ if hasattr(compiled, "get_moe_wrapper") else compiled  # type: ignore[attr-defined]


def make_untraced_wrapper(compiled: Any, run: Callable[..., Any]) -> Any:
    """Return a function with the attributes of `compiled` that calls `run(enclosing_options, args, kwargs)` untraced.

    `enclosing_options` are the Inductor options of the `torch.compile` region that makes the call. It is None
    outside any region, and empty in a region of another backend.
    """

    @torch.compiler.disable
    def run_untraced(callback: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not callback:
            return run(None, args, kwargs)
        backend = innermost_backend(callback)
        return run(backend.config if isinstance(backend, torch._TorchCompileInductorWrapper) else {}, args, kwargs)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return run_untraced(get_eval_frame_callback(), args, kwargs)

    skip_code(wrapper.__code__)
    functools.update_wrapper(wrapper, compiled)
    attributes = vars(wrapper)
    del attributes["_torchdynamo_inline"]  # an enclosing region would trace that function and bypass `run`
    attributes.update(vars(run_untraced) | attributes, _torchdynamo_wrapper_id=id(wrapper))
    return wrapper


_unguarded_codes: list[weakref.ref[types.CodeType]] = []  # what Dynamo had compiled before `prevent_inlining`


def prevent_inlining(needs_own_region: Callable[[Any], bool]) -> None:
    """Break the graph at a call of a module for which `needs_own_region(its compiled call)` is True.

    Dynamo otherwise inlines `forward`, and so ignores the backend and options of the module's own `Module.compile`.
    A graph that inlines a module is guarded, so that it is not reused for one that needs its own region.
    """
    original = variables.UnspecializedNNModuleVariable.call_function
    _unguarded_codes.extend(input_codes.seen)

    def is_separate(module: torch.nn.Module) -> bool:
        compiled = vars(module).get(COMPILED_CALL)
        return compiled is not None and needs_own_region(compiled)

    @functools.wraps(original)
    def call_function(variable: Any, translator: Any, args: Any, kwargs: Any) -> Any:
        module = variable.value
        if translator.output.export or (type(module).__module__.startswith("torch.nn.") and not module._modules):
            return original(variable, translator, args, kwargs)
        if is_separate(module):
            return variables.SkipFunctionVariable(module._compiled_call_impl).call_function(translator, args, kwargs)
        if variable.source and COMPILED_CALL in vars(module):
            _guard_on_source(variable.source, is_separate, False, "the module does not need a region of its own")
        elif variable.source:
            is_absent = functools.partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=COMPILED_CALL)
            install_guard(variable.source.make_guard(is_absent))
        return original(variable, translator, args, kwargs)

    variables.UnspecializedNNModuleVariable.call_function = call_function  # type: ignore[method-assign, assignment]


def discard_unguarded_graphs() -> None:
    """Clear the Dynamo cache entries that were compiled before `prevent_inlining`."""
    while _unguarded_codes:
        if (code := _unguarded_codes.pop()()) is not None:
            torch._dynamo.reset_code(code)


def get_module_compiled_in_place(function: Any) -> torch.nn.Module | None:
    """Return the module whose `Module.compile` passes `function` to `torch.compile`, or None."""
    return getattr(function, "__self__", None) if getattr(function, "__name__", "") == "_call_impl" else None


def add_entry_point(
    submodule: torch.nn.Module, model: torch.nn.Module, call: Any, compiler: Callable[[Any], Any]
) -> None:
    """Compile `submodule` in place, unless it is compiled already, for as long as `model`'s compiled call is `call`."""
    if submodule._compiled_call_impl is not None:
        return
    compiled = compiler(submodule._call_impl)

    def run_submodule(*args: Any, **kwargs: Any) -> Any:
        return (compiled if model._compiled_call_impl is call else submodule._call_impl)(*args, **kwargs)

    skip_code(run_submodule.__code__)
    vars(run_submodule).update(is_entry_point=True, get_moe_wrapper=compiled.get_moe_wrapper)
    submodule._compiled_call_impl = run_submodule


def remove_entry_points(model: torch.nn.Module) -> None:
    for module in model.modules():
        if hasattr(module._compiled_call_impl, "is_entry_point"):
            del vars(module)[COMPILED_CALL]


def unwrap_module(model: Any) -> Any:
    """Return the module inside a result of `torch.compile(module)`, and any other value unchanged."""
    while isinstance(model, OptimizedModule):
        model = model._orig_mod
    return model


def guard_on_state(get_state: Callable[[], Hashable], description: str) -> None:
    """Guard the graph being compiled on the current value of `get_state()`. Call this from a backend."""
    expected = get_state()

    def add_guard(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: get_state() == expected, [description], guard.user_stack)

    install_guard(GlobalStateSource().make_guard(add_guard))


def _get_output_graph() -> Any:
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    return translator and translator.output


_traced = threading.local()  # what a `comptime` callback passes to the next function that Dynamo evaluates


def _record_module(context: Any) -> None:
    _traced.module = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().realize().value


def evaluate_at_trace_time(function: Callable[..., bool]) -> Callable[..., bool]:
    """Make Dynamo evaluate `function(module, *constants)` while tracing, without a guard on the module's identity."""
    evaluate_constant = torch.compiler.assume_constant_result(
        lambda *constants: function(vars(_traced).pop("module"), *constants)
    )

    def call(module: torch.nn.Module, *constants: Any) -> bool:
        if not torch.compiler.is_dynamo_compiling():
            return function(module, *constants)
        comptime(_record_module)
        return evaluate_constant(*constants)

    return call


def guard_on_module(module: torch.nn.Module, check: Callable[[Any], bool], description: str) -> bool:
    """Return `check(module)` while Dynamo traces, and guard on that result for any module with the same source."""
    expected, output = check(module), _get_output_graph()
    if output and module in output.side_effects and output.side_effects[module].source:
        _guard_on_source(output.side_effects[module].source, check, expected, description)
    elif output:
        guard_on_state(lambda: check(module), description)
    return expected


def _guard_on_source(source: Any, check: Callable[[Any], bool], expected: bool, description: str) -> None:
    def add_guard(builder: Any, guard: Any) -> None:
        expression = f"check({builder.arg_ref(guard)}) == {expected}"
        closure = {**_get_closure_vars(), "check": check}
        builder.add_python_lambda_leaf_guard_to_root([expression], [description], closure)

    install_guard(source.make_guard(add_guard))


def stores_tensor_on_argument() -> bool:
    """Return whether the traced frame assigns a newly allocated tensor to an attribute of an argument.

    Objects reachable from an argument count too, except modules. Call this from a backend.
    """
    if not (output := _get_output_graph()):
        return False
    fake_inputs = [node.meta.get("example_value") for node in output.graph.find_nodes(op="placeholder")]
    input_storages = {get_storage_key(fake) for fake in fake_inputs if isinstance(fake, Tensor)}
    stored = [
        variable.unwrap()
        for owner, attributes in output.side_effects.store_attr_mutations.items()
        if isinstance(owner, variables.UserDefinedObjectVariable) and not isinstance(owner.value, torch.nn.Module)
        if not isinstance(owner.mutation_type, AttributeMutationNew) and is_from_local_source(owner.source)
        for variable in attributes.values()
    ]
    return any(
        get_storage_key(variable.as_proxy().node.meta["example_value"]) not in input_storages
        for variable in stored
        if issubclass(type(variable), variables.TensorVariable)  # `isinstance` would realize a lazy variable
    )


def is_tracing_first_frame(caller: types.CodeType) -> bool:
    """Return whether Dynamo is tracing the first frame of the compiled call that `caller` made."""
    stack = [frame.f_code for frame, _ in traceback.walk_stack(None)]
    callees = stack[: stack.index(caller)][::-1] if caller in stack else []
    names = [code.co_name for code in callees]
    if "compile_wrapper" not in names:
        return False
    entered = callees[names.index("compile_wrapper") + 1 :]
    executed = itertools.takewhile(lambda code: not code.co_filename.endswith("convert_frame.py"), entered)
    return all(code.co_name in ("_wrapped_call_impl", "_call_impl") for code in executed)


def get_compiling_code() -> types.CodeType:
    """Return the code object of the frame being compiled. Call this from a backend."""
    return symbolic_convert.InstructionTranslator.current_tx().f_code


# Finalizers only append here: if one reset a cache during a compile, the compile would read freed cache entries.
pending_code_resets: list[set[types.CodeType]] = []


def reset_pending_codes() -> None:
    while pending_code_resets:
        for code in pending_code_resets.pop():
            torch._dynamo.reset_code(code)


_CONFIG_IS_PER_THREAD = hasattr(torch.utils._config_module, "ContextVar")


class _ConfigPatch:
    """A reentrant patch of Dynamo's config. If threads share the config, the last one to exit reverts it."""

    def __init__(self, settings: dict[str, Any]) -> None:
        # Unlike `config.patch`, this leaves no context variable behind on every call.
        self._apply = torch._dynamo.config._make_closure_patcher(**settings)
        self._lock = threading.Lock()
        self._entries: dict[int, tuple[int, Callable[[], None]]] = {}  # thread id -> (depth, revert)

    def __enter__(self) -> None:
        key = threading.get_ident() if _CONFIG_IS_PER_THREAD else 0
        with self._lock:
            depth, revert = self._entries.get(key) or (0, self._apply())
            self._entries[key] = depth + 1, revert

    def __exit__(self, *_: object) -> None:
        key = threading.get_ident() if _CONFIG_IS_PER_THREAD else 0
        with self._lock:
            depth, revert = self._entries.pop(key)
            if depth > 1:
                self._entries[key] = depth - 1, revert
            else:
                revert()


_config_patches: dict[Hashable, _ConfigPatch] = {}


def _get_config_patch(**settings: Any) -> _ConfigPatch:
    key = tuple(settings.items())
    return _config_patches.get(key) or _config_patches.setdefault(key, _ConfigPatch(settings))


def patch_dynamo_config(raise_errors: bool = False, disable_recompile_limit: bool = False) -> _ConfigPatch:
    """`raise_errors` overrides `suppress_errors`. `disable_recompile_limit` allows unlimited recompiles."""
    settings: dict[str, Any] = {"suppress_errors": False} if raise_errors else {}
    if disable_recompile_limit:
        settings |= {"recompile_limit": 1 << 20, "accumulated_recompile_limit": 1 << 20}
    return _get_config_patch(**settings)


def allow_checkpoint_side_effects() -> contextlib.AbstractContextManager[Any]:
    """Make Dynamo trace checkpointed blocks with Python side effects, as in transformers, and apply the effects once.

    Otherwise the entire block runs uncompiled.
    """
    return _get_config_patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)


def get_backend_error(error: BaseException) -> BaseException | None:
    """Return the backend's exception if Dynamo wrapped one in `error`."""
    return getattr(error, "inner_exception", None)


_ddp_state = threading.local()


@contextlib.contextmanager
def defer_ddp_splits() -> Iterator[None]:
    """Defer DDP's graph splitting to `split_for_ddp`.

    Dynamo otherwise splits a graph at the gradient buckets before a backend sees it, which can split an MoE layer.
    """
    outer = getattr(_ddp_state, "splits", False)
    _ddp_state.splits = outer or torch._dynamo.utils.get_optimize_ddp_mode() == "ddp_optimizer"
    try:
        with _get_config_patch(optimize_ddp=False) if _ddp_state.splits else contextlib.nullcontext():
            yield
    finally:
        _ddp_state.splits = outer


def split_for_ddp(compiler: Callable[..., Any], module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Compile `module`. Under DDP, split it at the gradient buckets so that all-reduce overlaps with the backward."""
    ddp = get_active_ddp()
    if ddp is None or not getattr(_ddp_state, "splits", False):
        return compiler(module, inputs)
    from torch._dynamo.backends.distributed import DDPOptimizer

    class ListAwareDDPOptimizer(DDPOptimizer):
        def add_param_args(self, bucket: Any, node: Any) -> None:  # the base class ignores list arguments
            super().add_param_args(bucket, types.SimpleNamespace(args=node.all_input_nodes))  # type: ignore[arg-type]

    with torch._dynamo.config.patch(optimize_ddp="ddp_optimizer"):
        return ListAwareDDPOptimizer(ddp.bucket_bytes_cap, compiler).compile_fn(module, list(inputs))


@contextlib.contextmanager
def reset_compile_state(cache_directory: str | None) -> Iterator[None]:
    """Reset Dynamo's record of dynamic sizes, but not its graphs. With `cache_directory`, use empty Inductor caches."""
    from torch._inductor.utils import fresh_cache

    reset_code_state()
    with fresh_cache(dir=cache_directory, delete=False) if cache_directory else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def call_around_compiles(on_start: Callable[..., None], on_end: Callable[..., None]) -> Iterator[None]:
    """Run the callbacks around each Dynamo compile, until a `reset`. A backward compiles with its forward."""
    handler = torch._dynamo.callback_handler
    handler.register_start_callback(on_start)
    handler.register_end_callback(on_end)
    try:
        with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):  # type: ignore[attr-defined]
            yield
    finally:
        handler.remove_start_callback(on_start)
        handler.remove_end_callback(on_end)


def count_compiled_graphs() -> int:
    """Return the number of graphs that Dynamo has compiled."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
