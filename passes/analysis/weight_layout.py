"""Builds the description of the experts from their matmuls, and checks that all have the same function and layout."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from moe_compile.description import ExpertsSpec, ExpertWeight, Projection
from moe_compile.passes.analysis.activation_extraction import ElementTracer, ExpertTrace, WeightLocation
from moe_compile.passes.analysis.expert_matmuls import ExpertMatmuls, NodeRoles
from moe_compile.passes.analysis.op_table import get_data_ancestors, get_data_inputs, get_data_sources
from moe_compile.passes.analysis.reduced_interpreter import Axis, ReducedInterpreter
from moe_compile.passes.errors import DeclineError
from moe_compile.passes.fx_utils import get_fake_value, get_shape


@dataclass(frozen=True)
class ExtractedExperts:
    experts: ExpertsSpec
    reduced_experts: ExpertsSpec  # the same description for the reduced weights
    sources: list[Node]  # the operator's `params`, before each is permuted to its memory order

    def arrange_params(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the `params` of `reduced_experts`, given one reduced tensor for each of `sources`."""
        orders = (get_memory_order(get_fake_value(source)) for source in self.sources)
        return [tensor.permute(order).contiguous() for tensor, order in zip(tensors, orders, strict=True)]


def get_memory_order(source: Tensor) -> list[int]:
    """Return the permutation that makes the dense tensor `source` contiguous."""
    if source.is_contiguous():
        return list(range(source.dim()))
    return sorted(range(source.dim()), key=lambda dim: -source.stride()[dim])


def list_feature_axes(mlps: Sequence[ExpertMatmuls]) -> list[list[tuple[Axis, int]]]:
    """Return the feature axes for each possible intermediate size I, since an einsum may contract over E·I."""
    down = mlps[0].down
    sizes = {size for node in get_data_ancestors([down.weight]) for size in get_shape(node)}
    if len(mlps) == 1 and not down.is_stacked:  # all experts in one matrix: only the routing factor shows I
        activation = mlps[0].activation_nodes
        sources = get_data_ancestors([*activation, *(source for node in activation for source in node.all_input_nodes)])
        sizes |= {get_shape(node)[-1] for node in sources if get_shape(node)}
    intermediate_sizes = sorted((size for size in sizes if size > 1 and down.in_features % size == 0), reverse=True)

    def list_axes(I: int) -> list[tuple[Axis, int]]:
        features = []
        for mlp in mlps:
            for up in mlp.ups:
                features += [((up.weight, up.in_dim), up.in_features), ((up.weight, up.out_dim), I)]
            weight, out_dim = mlp.down.weight, mlp.down.out_dim
            features += [((weight, mlp.down.in_dim), I), ((weight, out_dim), get_shape(weight)[out_dim])]
        return features

    return [list_axes(I) for I in intermediate_sizes]


def create_reduced_interpreter(
    nodes: Sequence[Node], leaves: Collection[Node], mlps: Sequence[ExpertMatmuls]
) -> ReducedInterpreter:
    """Return an interpreter for the first feature axes that fit `nodes`. If none fit, raise the first error."""
    errors = []
    for features in list_feature_axes(mlps):
        try:
            return ReducedInterpreter(nodes, leaves, features)
        except DeclineError as error:
            errors.append(error)
    raise errors[0] if errors else DeclineError("the experts' intermediate size is 1", mlps[0].down.node)


def extract_experts(
    mlps: Sequence[ExpertMatmuls],
    roles: NodeRoles,
    interpreter: ReducedInterpreter,
    env: Mapping[Node, Any],
    score_first: bool,
) -> ExtractedExperts:
    """Describe the experts. `env` is a run of `interpreter` in which the first token has valid expert ids."""
    tracer = ElementTracer(interpreter, env, roles)
    traces = [ExpertTrace(mlp, tracer) for mlp in mlps]
    first = traces[0]
    for trace in traces:
        if trace.activation != first.activation or list(map(bool, trace.locations)) != list(map(bool, first.locations)):
            raise DeclineError("the experts do not all compute the same function", trace.mlp.down.node)

    # A loop over a token's choices visits each expert, or the whole stack, several times.
    is_gathered = mlps[0].down.weight in roles.input_derived
    unique = {(trace.down.source, 0 if is_gathered else int(trace.down.indices[0, 0])): trace for trace in traces}
    if len(traces) % len(unique) == 0:  # otherwise some experts have tied weights
        traces = list(unique.values())
    by_param = [[trace.locations[index] for trace in traces] for index in range(len(first.locations))]
    num_experts = len(traces) if len(traces) > 1 else _count_stacked_experts(first.down, interpreter)
    sources: list[Node] = []
    allocated: dict[tuple[Node, ...], tuple[int, set[int]]] = {}
    full_views: list[ExpertWeight | None] = [None] * len(by_param)
    reduced_views = full_views.copy()
    for index, locations in enumerate(by_param):
        if locations[0] is None:
            continue
        tensors, layout = _find_shared_layout(locations, num_experts, interpreter)
        flat_indices = torch.arange(math.prod(interpreter.get_reduced_shape(tensors[0])))
        reduced_view = layout.create_view(tensors[0], interpreter, full_size=False)
        covered = set(reduced_view.select([flat_indices], 0).flatten().tolist())
        if tensors in allocated and not allocated[tensors][1] & covered and index < len(by_param) - 2:
            allocated[tensors][1].update(covered)  # gate and up share a tensor
        else:
            allocated[tensors] = (len(sources), covered)
            sources += tensors
        full_view, param_index = layout.create_view(tensors[0], interpreter, full_size=True), allocated[tensors][0]
        full_views[index] = dataclasses.replace(full_view, param_index=param_index)
        reduced_views[index] = dataclasses.replace(reduced_view, param_index=param_index)

    def create_description(view_list: list[Any]) -> ExpertsSpec:
        *ups, down = itertools.starmap(Projection, itertools.batched(view_list, 2))
        score_hidden = any(trace.has_score_factor for trace in traces) and down.bias is None and not score_first
        return ExpertsSpec(num_experts, tuple(ups), first.activation, down, score_first, score_hidden)

    return ExtractedExperts(create_description(full_views), create_description(reduced_views), sources)


@dataclass(frozen=True)
class _StridedLayout:
    """Coordinates in the source: `start`, plus `steps[dim]` per element along `dim`, plus `expert_step` per expert."""

    feature_sizes: tuple[int, ...]
    start: tuple[int, ...]
    steps: tuple[tuple[int, ...], ...]
    expert_step: tuple[int, ...] | None = None

    def create_view(self, source: Node, interpreter: ReducedInterpreter, full_size: bool) -> ExpertWeight:
        sizes = get_shape(source) if full_size else interpreter.get_reduced_shape(source)
        order = get_memory_order(get_fake_value(source))
        strides = {dim: math.prod(sizes[inner] for inner in order[rank + 1 :]) for rank, dim in enumerate(order)}

        def get_offset(coordinates: Sequence[int]) -> int:
            if full_size:
                coordinates = [interpreter.expand_index(i, (source, d - len(sizes))) for d, i in enumerate(coordinates)]
            return sum(strides[dim] * coordinate for dim, coordinate in enumerate(coordinates))

        view_shape = tuple(size if full_size else interpreter.reduced_sizes[size] for size in self.feature_sizes)
        expert_stride = None if self.expert_step is None else get_offset(self.expert_step)
        return ExpertWeight(0, view_shape, tuple(map(get_offset, self.steps)), get_offset(self.start), expert_stride)


def _fit_strides(location: WeightLocation, interpreter: ReducedInterpreter) -> _StridedLayout:
    grid = torch.stack(torch.unravel_index(location.indices, interpreter.get_reduced_shape(location.source)), -1)
    steps = []
    for dim in range(location.indices.dim()):
        differences = grid.diff(dim=dim).flatten(0, -2)
        if (differences != differences[0]).any() or differences.min() < 0 or not differences.any():
            raise DeclineError("the experts' weights are not laid out with regular strides", location.operand)
        steps.append(tuple(differences[0].tolist()))
    return _StridedLayout(location.feature_sizes, tuple(grid.flatten(0, -2)[0].tolist()), tuple(steps))


def _list_sources(operand: Node) -> list[Node]:
    data_inputs = get_data_inputs(operand)
    if data_inputs is None:
        return list(get_data_sources(operand))
    return list(dict.fromkeys(source for data_input in data_inputs for source in _list_sources(data_input)))


def _count_stacked_experts(down: WeightLocation, interpreter: ReducedInterpreter) -> int:
    if (source_count := len(_list_sources(down.operand))) > 1:
        return source_count
    return math.prod(interpreter.get_reduced_shape(down.source)) // down.indices.numel()


def _find_shared_layout(
    locations: Sequence[Any], num_experts: int, interpreter: ReducedInterpreter
) -> tuple[tuple[Node, ...], _StridedLayout]:
    """Return the tensors that store one matrix or bias of all experts, and its layout in them."""
    layouts = [_fit_strides(location, interpreter) for location in locations]
    location, layout = locations[0], layouts[0]
    tensors = tuple([entry.source for entry in locations] if len(locations) > 1 else _list_sources(location.operand))
    layout_error = DeclineError("the experts' weights do not all have the same layout", location.operand)
    if len({(get_shape(tensor), get_fake_value(tensor).stride()) for tensor in tensors}) > 1:
        raise layout_error
    if len(tensors) == num_experts > 1 and len(set(layouts)) == 1:
        return tensors, layout
    if len(set(tensors)) > 1:
        raise layout_error

    sizes = interpreter.get_reduced_shape(location.source)
    stepped_dims = {dim for step in layout.steps for dim, distance in enumerate(step) if distance}
    free_dims = [dim for dim, size in enumerate(sizes) if size == num_experts and dim not in stepped_dims]
    merged_dims = [dim for dim, size in enumerate(sizes) if size > num_experts and size % num_experts == 0]
    if not free_dims + merged_dims:
        raise layout_error
    dim = (free_dims + merged_dims)[0]
    stride = sizes[dim] // num_experts
    start = tuple(coordinate % stride if axis == dim else coordinate for axis, coordinate in enumerate(layout.start))
    expert_step = tuple(stride * (axis == dim) for axis in range(len(sizes)))
    return tensors[:1], dataclasses.replace(layout, start=start, expert_step=expert_step)
