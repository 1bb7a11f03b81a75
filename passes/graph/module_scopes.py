"""Splits a graph into scopes: the nodes of each module call, with their weights and their grad and autocast modes."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from moe_compile import torch_compat
from moe_compile.passes.analysis.op_table import get_selection_scores
from moe_compile.passes.fx_utils import find_ancestors, get_fake_value, get_op_name, is_float, is_index
from moe_compile.passes.graph.shard_placeholders import create_shard_placeholder


@dataclass(frozen=True)
class ExecutionMode:
    """The grad and autocast state in which a node runs."""

    grad: bool
    autocast: tuple[tuple[str, torch.dtype], ...]  # by device type, where it is enabled

    @classmethod
    def get_current(cls) -> ExecutionMode:
        devices = [device for device in ("cpu", "cuda", "xpu", "mps") if torch.is_autocast_enabled(device)]
        return cls(torch.is_grad_enabled(), tuple((device, torch.get_autocast_dtype(device)) for device in devices))

    def with_autocast(
        self, device: str, dtype: torch.dtype | None = None, enabled: bool = True, *_: object
    ) -> ExecutionMode:
        state = dict(self.autocast)
        dtype = dtype or state.get(device) or torch.get_autocast_dtype(device)
        state.pop(device, None)
        return dataclasses.replace(self, autocast=tuple({**state, **({device: dtype} if enabled else {})}.items()))


def infer_modes(graph: Graph, mode: ExecutionMode) -> dict[Node, ExecutionMode]:
    """Return the mode of each node of `graph`, which starts in `mode`."""
    node_modes: dict[Node, ExecutionMode] = {}
    for node in graph.nodes:
        node_modes[node] = mode
        if get_op_name(node) == "_set_grad_enabled":
            mode = dataclasses.replace(mode, grad=bool(node.args[0]))
        elif get_op_name(node) == "_enter_inference_mode" and node.args[0]:
            mode = dataclasses.replace(mode, grad=False)
        elif get_op_name(node) == "_enter_autocast":
            mode = mode.with_autocast(*node.args)
        elif get_op_name(node) == "_exit_inference_mode" and node.args[0] in node_modes:
            mode = dataclasses.replace(mode, grad=node_modes[node.args[0]].grad)
        elif get_op_name(node) == "_exit_autocast" and node.args[0] in node_modes:
            mode = dataclasses.replace(mode, autocast=node_modes[node.args[0]].autocast)
    return node_modes


def find_static_nodes(nodes: Iterable[Node], parameters: Collection[Node], inputs: Collection[Node] = ()) -> set[Node]:
    """Return `parameters` and the `nodes` that depend on them, but on no other placeholders or `inputs`."""
    static, input_derived = set(parameters), set(inputs) - set(parameters)
    for node in nodes:
        if node in static or node in input_derived:
            continue
        tensors = [source for source in node.all_input_nodes if not torch_compat.is_symbolic(get_fake_value(source))]
        if node.op == "placeholder" or any(source in input_derived for source in tensors):
            input_derived.add(node)
        elif any(source in static for source in tensors):
            static.add(node)
    return static


@dataclass
class ModuleScope:
    """Consecutive nodes that form one module call, or a whole graph."""

    nodes: list[Node]
    inputs: list[Node]
    weights: set[Node]  # the inputs that may be expert weights
    quantized: set[Node]  # those that may be expert weights stored as integers
    modes: dict[Node, ExecutionMode]
    module_class: str = ""

    @classmethod
    def from_nodes(
        cls, nodes: list[Node], static: Collection[Node], modes: dict[Node, ExecutionMode], module_class: str = ""
    ) -> ModuleScope:
        nodes = [node for node in nodes if node.op.startswith("call_") and node.target is not create_shard_placeholder]
        node_set = set(nodes)
        sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
        inputs = [source for source in sources if source not in node_set]
        weights = {node for node in inputs if node in static and is_float(node)}
        if not any(get_fake_value(node).dim() > 1 for node in weights):  # a function whose weights are arguments
            routed = find_ancestors(node for node in nodes if get_selection_scores(node))
            weights |= {node for node in inputs if is_float(node) and get_fake_value(node).dim() > 2} - routed
        integers = (node for node in inputs if node in static and is_index(node))
        quantized = {node for node in integers if get_fake_value(node).dtype != torch.int64}
        return cls(nodes, inputs, weights, quantized, modes, module_class)

    @property
    def members(self) -> list[Node]:
        return [*self.inputs, *self.nodes]

    def get_signature(self) -> Hashable:
        """Return a key that is equal for scopes of one graph that compute the same function of their inputs."""
        labels = {node: f"%{index}" for index, node in enumerate(self.members)}

        def describe_value(node: Node) -> Hashable:
            fake = get_fake_value(node)
            if isinstance(fake, Tensor):
                return str((fake.shape, fake.stride(), fake.dtype, fake.device, node in self.weights))
            return repr(torch_compat.get_hint(fake)) if isinstance(fake, torch.SymFloat) else str(fake)

        calls = [
            (node.target, repr(map_arg((node.args, node.kwargs), labels.__getitem__)), self.modes[node])
            for node in self.nodes
        ]
        return tuple(map(describe_value, self.members)), tuple(calls)


def iter_module_calls(graph: Graph) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield each module call's key in `get_call_spans` and its class name: innermost first, the whole graph last."""
    ends, classes = {}, {}
    for index, node in enumerate(graph.nodes):
        for depth, (_, module_class) in enumerate(_get_module_stack(node).values()):
            key = tuple(_get_module_stack(node))[: depth + 1]
            ends[key] = index
            classes[key] = getattr(module_class, "__name__", str(module_class).rpartition(".")[2])
    for key in sorted(ends, key=lambda key: (ends[key], -len(key))):
        yield key, classes[key]
    yield (), ""


def get_call_spans(graph: Graph) -> dict[tuple[str, ...], list[Node]]:
    """Return, for each module call, the nodes from its first to its last."""
    nodes = list(graph.nodes)
    indices: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for index, node in enumerate(nodes):
        for depth in range(len(_get_module_stack(node)) + 1):
            indices[tuple(_get_module_stack(node))[:depth]].append(index)
    return {key: nodes[span[0] : span[-1] + 1] for key, span in indices.items()}


def _get_module_stack(node: Node) -> dict[str, tuple[str, object]]:
    return (node.meta.get("nn_module_stack") or {}) if node.op.startswith("call_") else {}
