"""Runs a fake copy of one layer on a given token count and routing, and records its operators."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import types
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from moe_compile import torch_compat
from moe_compile.ops.loop_runtime import get_autocast_dtype
from moe_compile.passes.errors import DeclineError
from moe_compile.passes.loops.fake_module import FakeModule
from moe_compile.passes.loops.instrumentation import MONITOR_NAME, instrument_code
from moe_compile.passes.loops.isolation import is_user_namespace
from moe_compile.passes.loops.layer_discovery import DiscoveredLayer, get_user_location, iterate_user_frames, join_path
from moe_compile.passes.loops.monitor import Monitor, StepRecord
from moe_compile.passes.loops.op_recorder import OpRecorder
from moe_compile.passes.loops.sandbox import Sandbox, SandboxObserver
from moe_compile.passes.loops.skipped_experts import WeightDependencies

BEFORE, AFTER = -1, -2  # the steps outside the monitored method
ENTRY = 1 << 30  # the step that stands for the method's own code and for the calls that were inlined
_MIN_DROPPED_WIDTH = 256


@dataclass(frozen=True)
class Workload:
    """The input size and routing of a run: "round_robin", "random", or "imbalanced" toward the last experts."""

    batch_size: int
    length: int
    routing: str
    length_dim: int = -1  # among the leading dimensions of tokens that have more than two

    def create_scores(self, row_count: int, num_experts: int) -> Tensor:
        """Return router scores [row_count, num_experts], small enough that no sigmoid or softmax makes ties."""
        noise = torch.rand(row_count, num_experts, generator=torch.Generator().manual_seed(row_count), device="cpu")
        experts = torch.arange(num_experts, device="cpu")
        if self.routing == "round_robin":
            return torch.where(
                torch.arange(row_count, device="cpu")[:, None] % num_experts == experts, 4, noise * 3 - 4
            )
        if self.routing == "random":
            return noise * 6 - 3
        return 2 - 3 * (experts.flip(0) + noise / 4).log1p()


@dataclass(frozen=True)
class MethodRef:
    """A method of the module at `path` in the layer."""

    path: str
    name: str
    function: types.FunctionType  # beneath its decorators


@dataclass(frozen=True)
class TensorOverride:
    """Overwrites a tensor as a step begins: a variable, or one of the trace's `vectors`."""

    step: int
    name: str
    label: str  # distinguishes the functions that may overwrite one tensor
    transform: Callable[[Tensor], Tensor] = field(compare=False)


@dataclass(frozen=True)
class StepSnapshot:
    """The monitored method's variables as a step begins."""

    values: dict[str, Any]
    nodes: dict[str, Node]
    vectors: dict[str, tuple[Node, Tensor]]  # the trace's, with their values
    grad: bool
    autocast: torch.dtype | None


@dataclass(frozen=True)
class TraceFailure:
    """An exception that ended a trace."""

    error_name: str
    step: int  # the last that began
    is_explicit: bool  # a `raise` or `assert` statement of the user's code raised it


class LayerRun(SandboxObserver):
    """Calls the layer with nothing recorded."""

    on_call: Callable[[types.FrameType], None] | None = None

    def __init__(
        self,
        layer: DiscoveredLayer,
        workload: Workload | None,
        grad: bool,
        instrumented_codes: Collection[types.CodeType] = (),
    ) -> None:
        """Without a `workload`, use the example's shape and a "round_robin" routing."""

        def replace_code(code: types.CodeType) -> types.CodeType:
            with contextlib.suppress(DeclineError):  # the monitor reports it, if the loop calls that code
                if code in instrumented_codes and code.co_name != "__getattribute__":
                    return instrument_code(code)
            return code

        self.layer, self.grad, self.sandbox = layer, grad, Sandbox(self)
        self.monitor = Monitor()
        extra_builtins = {
            MONITOR_NAME: self.monitor,
            "_moe_mark": self.mark_step,
            "_moe_inlined": lambda *callees: None,
        }
        self.fake_module = FakeModule(layer.module, layer.num_experts, layer.dtype, replace_code, extra_builtins)
        self.workload = workload or Workload(0, 0, "round_robin")
        self.fake_module.override_matmul = self._override_scores
        self.on_step: Callable[[int, dict[str, Any]], None] = lambda step, values: None

    def install_method(self, method: MethodRef, function: Callable[..., Any]) -> None:
        owner = self.fake_module.module.get_submodule(method.path)
        vars(owner)[method.name] = types.MethodType(self.fake_module.copy(function), owner)

    def mark_step(self, step: int, values: dict[str, Any], free_variables: Any = None) -> None:
        """The hook that runs before each step. The closure of `free_variables` has the cells that the step reads."""
        with torch_compat.outside_tracing():
            self.on_step(step, values)

    def call_layer(self, call_count: int = 1) -> list[Any]:
        """Call the layer `call_count` times. Return the results, followed by the generator's state."""
        inputs = [self._create_inputs() for _ in range(call_count)]
        device, forward = get_tokens(self.layer).device.type, self.fake_module.module.forward
        with (
            torch.autocast(device, self.layer.autocast, self.layer.autocast is not None, cache_enabled=False),
            use_default_device(self.layer.default_device),
            self.sandbox.activate(self.grad, self.on_call),
        ):
            # A debugger's prompt runs with monitoring off.
            results = sys.call_tracing(lambda: [forward(*args, **kwargs) for args, kwargs in inputs], ())
            with torch_compat.outside_tracing():
                return [*results, self.fake_module.generator.get_state()]

    def run_operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = self.fake_module.run_operator(op, args, kwargs)
        is_random = torch.Tag.nondeterministic_seeded in op.tags and isinstance(result, Tensor)
        if is_random and self.workload.routing != "random" and result.is_floating_point() and result.numel():
            result.fill_(result.mean())  # or it would undo the routing
        return result

    def _override_scores(self, result: Tensor) -> Tensor:
        num_experts = self.layer.num_experts
        if result.dim() and result.shape[-1] == num_experts:
            return self.workload.create_scores(result.numel() // num_experts, num_experts).view(result.shape)
        if result.dim() == 2 and result.shape[0] == num_experts:
            return self.workload.create_scores(result.shape[1], num_experts).T.contiguous()
        return result

    def _create_inputs(self) -> tuple[Any, Any]:
        layer, workload, x = self.layer, self.workload, get_tokens(self.layer)
        widths = {size for path in layer.weight_paths for size in self.fake_module.tensors[path].shape}
        feature_dim = max((dim for dim in range(1, x.dim()) if x.shape[dim] in widths), default=x.dim() - 1)
        old_shape = x.movedim(feature_dim, -1).shape[:-1]
        middle = [2 if workload.routing == "random" and workload.length > 1 else 1] * (len(old_shape) - 2)
        new_shape = [workload.batch_size * workload.length]
        if len(old_shape) > 1:
            new_shape = [workload.batch_size, *middle]
            new_shape.insert(workload.length_dim % len(old_shape), workload.length)
        new_shape = new_shape if workload.length else list(old_shape)
        generator = torch.Generator().manual_seed(0)

        def resize_input(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return self.fake_module.copy(leaf)
            if leaf is x:
                rows = torch.randn(*new_shape, x.shape[feature_dim], generator=generator, device="cpu")
                return rows.movedim(-1, feature_dim).contiguous().to(x)
            for leading_shape, size in ((old_shape, new_shape), ((old_shape.numel(),), [math.prod(new_shape)])):
                if leaf.shape[: len(leading_shape)] == leading_shape and leaf.numel():
                    trailing_shape = leaf.shape[len(leading_shape) :]
                    if not layer.has_router and leaf.dtype in (torch.int32, torch.int64):
                        ranked = workload.create_scores(math.prod(new_shape), layer.num_experts).argsort(
                            descending=True
                        )
                        return ranked[:, : trailing_shape.numel()].reshape(*size, *trailing_shape).to(leaf).contiguous()
                    index = torch.arange(math.prod(new_shape), device=leaf.device) % old_shape.numel()
                    return leaf.detach().reshape(-1, *trailing_shape)[index].view(*size, *trailing_shape)
            if x.dim() > 2 and leaf.dim() and leaf.shape[0] == old_shape[0]:
                return leaf.detach()[torch.arange(new_shape[0], device=leaf.device) % old_shape[0]]
            return leaf.detach().clone()

        with torch.inference_mode(False):
            return torch_compat.tree_map(resize_input, (layer.args, layer.kwargs))


def use_default_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if device == torch.get_default_device() else device


def get_tokens(layer: DiscoveredLayer) -> Tensor:
    leaves = (*layer.args, *layer.kwargs.values())
    return next(leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.dim() > 1)


class LoopLocator(LayerRun):
    """Finds which experts run, and the methods that run them all in one call."""

    def __init__(self, layer: DiscoveredLayer, workload: Workload | None, grad: bool) -> None:
        super().__init__(layer, workload, grad)
        self._frames: list[types.FrameType] | None = None
        self.has_host_read = False
        self.codes: set[types.CodeType] = set()  # of the user's functions that ran
        self.on_call = lambda frame: self.codes.add(frame.f_code) if is_user_namespace(frame.f_globals) else None

    def record_host_read(self, tensor: Tensor) -> None:
        self.has_host_read = True

    def run_operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self.fake_module.get_weight_path(self.fake_module.get_matmul_weight(op, args)) in self.layer.weight_paths:
            stack = list(iterate_user_frames())
            self._frames = [frame for frame in stack if self._frames is None or frame in self._frames]
        return super().run_operator(op, args, kwargs)

    def get_loop_methods(self) -> list[MethodRef]:
        """Return the methods that run all experts in one call, innermost first."""
        paths = {id(module): path for path, module in self.fake_module.module.named_modules()}
        methods = []
        # Reading a caller's locals would keep them alive after the user deletes them.
        callers = set(iterate_user_frames())
        for frame in (frame for frame in self._frames or () if frame not in callers):
            code = frame.f_code
            owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            for name in ("forward", code.co_name) if id(owner) in paths and "forward" not in vars(owner) else ():
                function = getattr(type(owner), name, None)
                while hasattr(function, "__wrapped__"):
                    function = function.__wrapped__  # type: ignore[union-attr]
                if isinstance(function, types.FunctionType) and function.__code__ is code:
                    methods.append(MethodRef(paths[id(owner)], name, self.fake_module.get_original(function)))
        return list(dict.fromkeys(methods))


class LayerTrace(LayerRun):
    """Records the operators of a run, for each step of the monitored method."""

    def __init__(
        self,
        layer: DiscoveredLayer,
        workload: Workload | None,
        grad: bool,
        method: MethodRef,
        instrumented_codes: Collection[types.CodeType],
        inlined_functions: Sequence[types.FunctionType],
        overrides: Sequence[TensorOverride] = (),
    ) -> None:
        super().__init__(layer, workload, grad, instrumented_codes)
        self.overrides, example = overrides, get_tokens(layer)
        token_count = self.workload.batch_size * self.workload.length or example.numel() // example.shape[-1]
        widths = {size for path in layer.weight_paths for size in self.fake_module.tensors[path].shape[-2:]}
        widths = {width for width in widths - {token_count} if width > max(_MIN_DROPPED_WIDTH, layer.num_experts)}
        self.op_recorder = OpRecorder(
            self.fake_module,
            functools.partial(LayerRun.run_operator, self),
            32 * token_count * (layer.num_experts + 1),
            widths,
        )
        self.dependencies = WeightDependencies(self.fake_module.get_weight_path)
        self.snapshots: dict[int, StepSnapshot] = {}
        self.host_reads: list[tuple[int, Node, str]] = []  # what reached Python: the step, the tensor and the line
        self.monitor.attach_module(self.fake_module, self.fake_module.module.get_submodule(method.path))
        self.on_call = self.monitor.trace_call
        self.fake_module.builtins["_moe_inlined"] = functools.partial(
            self.monitor.record_entry, method.name, method.function, inlined_functions
        )
        self.has_repeated_step = False
        self.random_steps: set[int] = set()
        self.vectors = {  # those with one entry for each expert, which a loop may count in, by ".path"
            f".{join_path(path, name)}": item
            for path, module in self.fake_module.module.named_modules()
            for name, item in (*module.named_buffers(recurse=False), *vars(module).items())
            if isinstance(item, Tensor) and item.shape == (layer.num_experts,) and item.dtype != torch.bool
        }

    def get_records(self, steps: Iterable[int]) -> dict[int, StepRecord]:
        """Return what the monitor recorded at the method's entry, and in those of `steps` that ran."""
        return {step: self.monitor.records[step] for step in (ENTRY, *sorted(steps)) if step in self.monitor.records}

    def run_operator(self, op: Any, args: Any, kwargs: Any) -> Any:
        self.monitor.operator_count += 1
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.random_steps.add(self.op_recorder.step)
        return self.dependencies.record_call(args, self.op_recorder.record_operator(op, args, kwargs))

    def record_host_read(self, tensor: Tensor) -> None:
        self.host_reads.append((self.op_recorder.step, self.op_recorder.get_node(tensor), get_user_location()))

    def record_grad_enabled(self) -> None:
        self.monitor.record_grad_mode_read()

    def mark_step(self, step: int, values: dict[str, Any], free_variables: Any = None) -> None:
        modes = torch.is_grad_enabled(), get_autocast_dtype(get_tokens(self.layer).device.type)
        for override in (override for override in self.overrides if override.step == step):
            node = self.op_recorder.get_node(tensor := (values | self.vectors)[override.name])
            with torch_compat.outside_tracing(), torch.inference_mode(tensor.is_inference()):
                node.meta["val"] = tensor.copy_(override.transform(tensor)).clone()
        nodes = {name: self.op_recorder.get_node(item) for name, item in values.items() if isinstance(item, Tensor)}
        known = {path: self.op_recorder.get_node(vector) for path, vector in self.vectors.items()}
        with torch_compat.outside_tracing():
            vectors = {path: (known[path], vector.to("cpu", copy=True)) for path, vector in self.vectors.items()}
        self.has_repeated_step |= step in self.snapshots
        self.snapshots[step], self.op_recorder.step = StepSnapshot(dict(values), nodes, vectors, *modes), step
        self.monitor.start_step(step, free_variables)
