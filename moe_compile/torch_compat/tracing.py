"""Tracing and dispatch modes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._dynamo.comptime import comptime
from torch._dynamo.variables import NewGlobalVariable
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode, dispatch_functionalize
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_dispatch_modes
from torch.utils._pytree import tree_leaves

from moe_compile.torch_compat.dynamo import _get_output_graph, _traced


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Leave Dynamo's tracing context and every active mode, so that operators compute on real tensors."""
    with (
        torch._guards.tracing(None),
        disable_dispatch_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def force_autocast(device: str, dtype: torch.dtype) -> contextlib.AbstractContextManager[Any]:
    """Like `torch.autocast`, but also for a device that this machine lacks."""
    stack = contextlib.ExitStack()
    stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
    stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
    torch.set_autocast_dtype(device, dtype)
    torch.set_autocast_enabled(device, True)
    return stack


def trace_functional(function: Callable[[], None], decompositions: Mapping[Any, Callable[..., Any]]) -> GraphModule:
    """Return the functionalized ATen graph of the operators that `function` applies to its fake tensors."""
    functional = dispatch_functionalize(function, FunctionalTensorMode())
    with FakeTensorMode(allow_non_fake_inputs=True):
        return make_fx(lambda: functional(), decompositions)()


def to_functional_tensor(tensor: Tensor) -> Tensor:
    """Inside `trace_functional`: wrap the result of an operator that had no functional tensor as an input."""
    return tensor if isinstance(tensor, FunctionalTensor) else FunctionalTensor.to_functional(tensor)


def _get_tracer() -> Any:
    return get_proxy_mode().tracer  # type: ignore[union-attr]


def get_traced_node(tensor: Any) -> Node:
    """Inside `trace_functional`: return the node of the current value of `tensor`."""
    return get_proxy_slot(tensor.from_functional(), _get_tracer()).proxy.node


def iterate_traced_nodes_reversed() -> Iterator[Node]:
    return iter(reversed(_get_tracer().graph.nodes))


def export_program(module: torch.nn.Module, args: tuple[Any, ...], dynamic_shapes: Any) -> torch.export.ExportedProgram:
    """Call `torch.export` as the ONNX exporter does, where a dynamic size may be 1. Remove the dtype assertions."""
    from torch.fx.experimental import _config

    with _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        program = torch.export.export(module, args, dynamic_shapes=dynamic_shapes, strict=False)
    assertion = torch.ops.aten._assert_tensor_metadata.default
    for submodule in program.graph_module.modules():
        if isinstance(submodule, GraphModule):
            for node in submodule.graph.find_nodes(op="call_function", target=assertion):
                submodule.graph.erase_node(node)
    return program


class _InterceptMode(TorchDispatchMode):
    """Unlike its base class, it sets none of torch's process-wide flags."""

    def __init__(self, handler: Any) -> None:
        super().__init__()
        self._handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo is off in a dry run, and disabling it again would slow down each operator

    def __enter__(self) -> _InterceptMode:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})


def intercept_aten(handler: Any) -> Any:
    """Return a re-entrant context in which `handler(op, args, kwargs)` replaces each operator, below autograd."""
    return _InterceptMode(handler)


class _ObserverMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, callback: Callable[..., None]) -> None:
        super().__init__()
        self._callback = callback

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._callback(func, args, kwargs or {}, result)
        return result


def observe_aten(callback: Callable[..., None]) -> Any:
    """Return a context that calls `callback(op, args, kwargs, result)` after each operator. Dynamo still compiles."""
    return _ObserverMode(callback)


def has_mode_that_disables_dynamo() -> bool:
    return torch.utils._python_dispatch.any_torch_dispatch_mode_on_stack()


def call_with_generator(op: Any, args: Any, kwargs: Any, get_generator: Callable[[torch.device], Any]) -> Any:
    """Call a random operator with `get_generator(device)` in place of the default generator.

    A fused dropout takes no generator, and runs with probability 0.
    """
    names = [argument.name for argument in op._schema.arguments]
    if op is torch.ops.aten.native_dropout.default:
        return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
    if "dropout_p" in names:
        index = names.index("dropout_p")
        return op(*args[:index], 0.0, *args[index + 1 :], **kwargs) if index < len(args) else op(*args, **kwargs)
    first_tensor = args[0] if args and isinstance(args[0], Tensor) else None
    device = torch.device(kwargs.get("device") or (first_tensor.device if first_tensor is not None else "cpu"))
    if "generator" in names and names.index("generator") < len(args):
        index = names.index("generator")
        return op(*args[:index], args[index] or get_generator(device), *args[index + 1 :], **kwargs)
    generator = kwargs.get("generator") or get_generator(device)
    for overload in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
        overload_names = [argument.name for argument in overload._schema.arguments]
        if set(overload_names) == {*names, "generator"} and (overload is op or "generator" not in names):
            return overload(*args, **kwargs | {"generator": generator})
    return op(*args, **kwargs)


def _store_traced_nodes(context: Any) -> None:
    proxies = context.get_local("tensors").as_proxy()
    _traced.nodes = tuple(getattr(proxy, "node", None) for proxy in proxies)


def record_traced_nodes(*tensors: Tensor | None) -> None:
    """In code that Dynamo traces: store the nodes of `tensors` for `take_traced_nodes`."""
    if torch.compiler.is_dynamo_compiling():
        comptime(_store_traced_nodes)


def take_traced_nodes() -> tuple[Node | None, ...] | None:
    """Return None unless Dynamo has just traced `record_traced_nodes`."""
    return vars(_traced).pop("nodes", None)


def is_new_in_trace(key: Hashable) -> bool:
    """Return True on the first call with `key` in the frame that Dynamo is tracing."""
    if not (output := _get_output_graph()):
        return False
    keys = vars(output).setdefault("_moe_keys", set())
    is_new = key not in keys
    keys.add(key)
    return is_new


def get_function_mode_types() -> list[type]:
    """Return the classes of the active torch function modes, including those that Dynamo's trace has entered."""
    if not (output := _get_output_graph()):
        return list(map(type, torch.overrides._get_current_function_mode_stack()))
    return [mode.python_type() for mode in output.current_tx.symbolic_torch_function_state.mode_stack]


def _get_constant(variable: Any) -> Any:
    """Return a new object if `variable` is not constant. Reading a constant makes Dynamo guard it."""
    return variable.as_python_constant() if variable.is_python_constant() else object()


def get_pending_writes() -> list[tuple[Any, str | None, Any]]:
    """Return `(target, name, get_value)` for each write to an existing object that Dynamo has traced but not applied.

    `target` is None for a global. `name` is None for a container's contents, and `target` may be a view of an array.
    """
    if not (output := _get_output_graph()):
        return []
    effects, writes = output.side_effects, list[tuple[Any, str | None, Any]]()
    for target in list(effects.keepalive):
        variable = effects.id_to_variable.get(id(target))
        if variable is None or isinstance(variable.mutation_type, AttributeMutationNew | ValueMutationNew | None):
            continue
        attributes = effects.store_attr_mutations.get(variable, {})
        owner = None if issubclass(type(variable), NewGlobalVariable) else target
        writes += [(owner, name, functools.partial(_get_constant, item)) for name, item in attributes.items()]
        if not attributes and effects.is_modified(variable):
            writes.append((target, None, None))
    # A NumPy array becomes an input of the outermost graph, which performs its writes.
    for node in output.root_tracer.graph.find_nodes(op="placeholder"):
        argument = node.meta["grapharg"]
        if argument.pass_arg_as_tensor and argument.is_tensor and has_been_written(argument.fake_tensor):
            with outside_tracing():
                writes.append((argument.example.numpy(), None, None))
    return writes


def has_been_written(fake: Tensor) -> bool:
    """Return True if an operator has written to the memory of a tensor that Dynamo's graph computes."""
    return fake.is_inference() or fake._version > 0


def get_aten_decomposition(op: Any) -> Any:
    """Return a function that computes `op` from simpler operators, or returns NotImplemented."""
    return decomposition_table.get(op, op.decompose)


def get_written_arguments(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    written = [args[index] if index < len(args) else kwargs.get(name) for index, name in _get_mutable_parameters(op)]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Tensor)] if written else []


@functools.cache
def _get_mutable_parameters(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(index, item.name) for index, item in arguments if item.alias_info and item.alias_info.is_write]


@functools.cache
def is_composite(op: Any) -> bool:
    """Return True if `op` is defined by other operators, which `op.decompose` calls."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")
