"""Traces a model with torch.export, with one placeholder node for each MoE layer.

Operators outside the layers that PyTorch's exporter translates incorrectly, or not at all, are patched.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, GraphModule, Node, map_arg

from moe_compile import torch_compat
from moe_compile.errors import MoECompileError
from moe_compile.export.dynamic_shapes import to_dim_hint
from moe_compile.export.signature import ExportSignature
from moe_compile.export.symbolic_len import patch_len
from moe_compile.kernels.registry import FALLBACK
from moe_compile.ops.layer_call import MoECall
from moe_compile.options import Options
from moe_compile.passes.fx_utils import (
    emit_call,
    find_users_where,
    get_argument,
    get_fake_value,
    get_graph_modules,
    get_source_location,
)
from moe_compile.passes.graph.fusion import FusedCallSite, fuse_layers
from moe_compile.passes.graph.lowering import lower_call_site, recompile_graphs
from moe_compile.report import Declined
from moe_compile.utils.modules import find_common_module_path

PLACEHOLDER_DOMAIN = "moe_compile"  # the ONNX domain of the layers' placeholder nodes
_MAX_LITERAL_NUMEL = 1024
_MODEL_PREFIX = "model."  # of parameter paths in `_FlatModel`

aten = torch.ops.aten
_VIEW_OPS = (aten.transpose.int, aten.permute.default, aten.view.default)


@dataclass(frozen=True)
class CapturedModel:
    program: ExportedProgram
    output_names: list[str]
    layers: list[tuple[str, MoECall]]  # (name, layer) by layer index. All tensors but the parameters are fake


def _emit_placeholder(layer_index: int, *fields: Any) -> Tensor:
    """Emit a placeholder node whose inputs are x and the layer's routing. The ONNX translation preserves it."""
    layer = MoECall(*fields)
    acc_dtype = torch.promote_types(layer.dtype, torch.float32)
    router_scores = None if (scores := layer.get_score_matrix()) is None else scores.to(acc_dtype)
    routing = layer.topk_ids.long(), layer.topk_weights.to(acc_dtype), router_scores, layer.padding
    inputs = layer.x.to(layer.dtype), *routing
    shape = (layer.x.shape[0], layer.experts.out_features)
    return torch.onnx.ops.symbolic(
        f"{PLACEHOLDER_DOMAIN}::Layer", inputs, {"layer_index": layer_index}, dtype=layer.dtype, shape=shape
    )


class _FlatModel(nn.Module):
    """Adapts `model` to a list of input tensors and a tuple of outputs, and records the output names."""

    def __init__(self, model: nn.Module, signature: ExportSignature, output_names: list[str]) -> None:
        super().__init__()
        self.model, self.signature, self.record_output_names = model, signature, output_names.extend

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        with patch_len():
            outputs = self.signature.call_model(self.model, dict(zip(self.signature.example, inputs, strict=True)))
        self.record_output_names(outputs)
        return tuple(outputs.values())


def capture_model(
    model: nn.Module, signature: ExportSignature, options: Options, on_decline: Callable[[Declined], None]
) -> CapturedModel:
    """Trace `model` and replace its MoE layers by placeholder nodes. `on_decline` receives each declined layer."""
    output_names: list[str] = []
    dynamic_shapes = [
        {dim: to_dim_hint(size) for dim, size in signature.dynamic_sizes.get(name, {}).items()}
        for name in signature.example
    ]
    # A tensor that is passed twice would be traced as one input.
    example = [tensor.clone(memory_format=torch.contiguous_format) for tensor in signature.example.values()]
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The tensor attribute")  # assigned to by the replica's forward
        with _skip_noop_casts(model):
            flat_model = _FlatModel(model, signature, output_names)
            program = torch_compat.export_program(flat_model, (example,), (dynamic_shapes,))
        if not output_names:
            raise MoECompileError(f"{type(model).__name__} returns no tensor, so there is nothing to export")
        layers = _replace_layers(program, signature, options, on_decline)
    if (option := options.fusion_requirement) and not layers:
        raise MoECompileError(f"no MoE layer of {type(model).__name__} was fused, so {option} would have no effect")
    _patch_operators(program.graph_module)
    recompile_graphs(program.graph_module)
    return CapturedModel(program, output_names, layers)


def _replace_layers(
    program: ExportedProgram, signature: ExportSignature, options: Options, on_decline: Callable[[Declined], None]
) -> list[tuple[str, MoECall]]:
    graph = program.graph_module.graph
    specs = dict(zip(graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))
    paths = {node: str(spec.target) for node, spec in specs.items() if spec.kind != InputKind.USER_INPUT}
    inputs = dict(zip(signature.example, (node for node in specs if node not in paths), strict=True))
    state = {**program.state_dict, **program.constants}
    real_tensors = {node: state[path] for node, path in paths.items()}

    def get_layer_name(name_params: list[Node]) -> str:
        return find_common_module_path(paths[node].removeprefix(_MODEL_PREFIX) for node in name_params if node in paths)

    def emit_padding(mask_name: str, batch: Node) -> Node:
        mask = inputs[mask_name]
        with graph.inserting_before(max(batch, *specs).next):
            return emit_call(graph, signature.compute_padding_mask, mask, batch, mask_name, options.batch_first)

    with _inline_literals(graph, real_tensors):
        recognized = fuse_layers(program.graph_module, paths)
    for declined in recognized.declined:
        name = get_layer_name(declined.identifying_params)
        on_decline(Declined(name, declined.reason, declined.source, declined.layer_class))

    layers = []
    for layer_index, site in enumerate(recognized.sites):
        name, params = get_layer_name(site.identifying_params), _evaluate_expert_params(site, real_tensors)
        mask_name = signature.get_mask_name(name) if options.eval_capacity and options.attention_mask_argument else None
        emit_mask = functools.partial(emit_padding, mask_name) if mask_name else None
        node = lower_call_site(site, _emit_placeholder, options.eval_capacity, FALLBACK, emit_mask, (layer_index,))
        node.update_arg(4, [])
        fields: Any = map_arg(node.args[1:], get_fake_value)
        layers.append((name, replace(MoECall(*fields), params=params)))
    return layers


@contextlib.contextmanager
def _inline_literals(graph: Graph, real_tensors: Mapping[Node, Any]) -> Iterator[None]:
    """Temporarily inline literals, as in `ids[:, [0]]`: torch.export lifts them to inputs, which hides their values.

    The original inputs are restored afterwards, since torch 2.11 would give a new input a name that is already in use.
    """
    lift_op, original_args = torch.ops.aten.lift_fresh_copy.default, {}
    for node in graph.find_nodes(op="call_function", target=lift_op):
        literal = real_tensors.get(node.all_input_nodes[0])
        if literal is not None and 0 < literal.numel() <= _MAX_LITERAL_NUMEL:
            original_args[node] = node.args
            node.target, node.args, node.kwargs = torch.tensor, (literal.tolist(),), {"dtype": literal.dtype}
    yield
    for node in graph.nodes:
        if node in original_args:
            node.target, node.args, node.kwargs = lift_op, original_args[node], {}


def _evaluate_expert_params(site: FusedCallSite, real_tensors: Mapping[Node, Any]) -> list[Tensor]:
    """Return the experts' real tensors: parameters of the model, or values that the graph computes from them."""
    outer_nodes: dict[Node, Any] = {}
    for caller in site.callers:
        outer_nodes |= torch_compat.get_body(caller)[1]  # type: ignore[index]

    @functools.cache
    def evaluate_node(node: Node) -> Any:
        if node in outer_nodes:
            return evaluate_node(outer_nodes[node])
        if node in real_tensors:
            return real_tensors[node]
        if node.op != "call_function":
            raise MoECompileError(
                f"the experts' weights at {get_source_location(site.node)} depend on the model's inputs: "
                "to be exported they must be parameters or buffers"
            )
        return node.target(*map_arg(node.args, evaluate_node), **map_arg(node.kwargs, evaluate_node))  # type: ignore[operator]

    params: Any = map_arg(site.node.args[3], evaluate_node)
    return [param.detach().to(get_fake_value(site.node).dtype).contiguous() for param in params]


@contextlib.contextmanager
def _skip_noop_casts(model: nn.Module) -> Iterator[None]:
    """Skip calls such as `self.router.to(dtype)`, which cannot be traced but are no-ops after one eager forward."""

    def cast_module(module: nn.Module, name: str, *args: Any, **kwargs: Any) -> Any:
        tensors = [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]
        is_noop = all(getattr(tensor, name)(*args, **kwargs).dtype == tensor.dtype for tensor in tensors)
        return module if is_noop else getattr(nn.Module, name)(module, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for module, name in itertools.product(model.modules(), ("to", "float", "half", "type")):
            if getattr(getattr(module, name), "__func__", None) is getattr(nn.Module, name):
                setattr(module, name, functools.partial(cast_module, module, name))
                stack.callback(delattr, module, name)
        yield


def _patch_operators(module: GraphModule) -> None:
    """Patch masked attention and complex `unsqueeze` in `module` and in its subgraphs, such as autocast regions."""
    for node in (node for child in get_graph_modules(module) for node in child.graph.nodes):
        if node.target is aten.scaled_dot_product_attention.default and get_argument(node, 3, "attn_mask") is not None:
            node.target = _compute_masked_attention
            # The replacement's output has different strides, for which the traced views may be invalid.
            for view in find_users_where([node], lambda user: user.target in _VIEW_OPS):
                view.target = aten.reshape.default if view.target is aten.view.default else view.target
        elif node.target is aten.unsqueeze.default and get_fake_value(node).is_complex():
            node.target = _unsqueeze_complex


def _compute_masked_attention(
    query: Tensor, key: Tensor, values: Tensor, attn_mask: Tensor, *args: object, **kwargs: object
) -> Tensor:
    """Compute attention, with zeros for queries whose keys are all masked, as with left padding."""
    output = aten.scaled_dot_product_attention.default(query, key, values, attn_mask, *args, **kwargs)
    valid_mask = attn_mask if attn_mask.dtype == torch.bool else attn_mask != -torch.inf
    return output.masked_fill(~valid_mask.any(-1, keepdim=True), 0)


def _unsqueeze_complex(tensor: Tensor, dim: int) -> Tensor:
    return torch.view_as_complex(torch.view_as_real(tensor).unsqueeze(dim % (tensor.dim() + 1)))
