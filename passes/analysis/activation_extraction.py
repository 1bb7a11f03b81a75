"""Extracts an expert's activation function and the locations of its weights, by tracing single elements backward."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from moe_compile.description import Activation, Ref, Step
from moe_compile.passes.analysis.expert_matmuls import ExpertMatmuls, NodeRoles, WeightMatmul
from moe_compile.passes.analysis.op_table import get_data_descendants, get_data_inputs
from moe_compile.passes.analysis.reduced_interpreter import ReducedInterpreter, create_feature_error
from moe_compile.passes.errors import DeclineError
from moe_compile.passes.fx_utils import find_ancestors, get_op_name, get_shape, is_float


@dataclass(frozen=True)
class WeightLocation:
    """The location of one expert's matrix or bias. `indices` has its shape, and indexes the flat, reduced `source`."""

    operand: Node
    source: Node
    indices: Tensor
    feature_sizes: tuple[int, ...]


class ElementTracer:
    """Traces elements backward through data-movement ops, by running each op on the flat indices of its inputs."""

    def __init__(self, interpreter: ReducedInterpreter, env: Mapping[Node, Any], roles: NodeRoles) -> None:
        self.interpreter, self.env, self.roles = interpreter, env, roles
        self._labels: dict[Node, Tensor] = {}

    def create_indices(self, node: Node) -> Tensor:
        return torch.arange(self.env[node].numel()).view(self.env[node].shape)

    def trace_to_input(self, node: Node, indices: Tensor) -> tuple[Node, Tensor]:
        """Return the input of `node` that supplies the elements at `indices`, and their indices in that input."""
        data_inputs = list(dict.fromkeys(get_data_inputs(node) or ()))
        if node not in self._labels:
            # The fractional part distinguishes a label from a constant that the op fills in.
            labels = {
                operand: self.create_indices(operand).double() * len(data_inputs) + index + 0.375
                for index, operand in enumerate(data_inputs)
            }
            values = {source: self.env[source] for source in node.all_input_nodes}
            self._labels[node] = self.interpreter.run_node(node, values | labels)
        selected = self._labels[node].reshape(-1)[indices]
        input_index = selected.long() % len(data_inputs)
        if (selected % 1 != 0.375).any() or input_index.min() != input_index.max():
            raise create_feature_error(node)
        return data_inputs[int(input_index.max())], selected.long() // len(data_inputs)

    def locate_weights(self, operand: Node, indices: Tensor, feature_sizes: tuple[int, ...]) -> WeightLocation:
        node = operand
        while get_data_inputs(node) is not None:
            node, indices = self.trace_to_input(node, indices)
        if node not in self.roles.weight_derived:
            raise DeclineError("part of an expert's weights is a constant", operand)
        return WeightLocation(operand, node, indices, feature_sizes)

    def get_feature_indices(self, node: Node, dim: int) -> Tensor:
        """Return the flat indices of the first feature vector along `dim` of `node`."""
        feature_size = self.interpreter.feature_sizes[node, dim]
        return self.create_indices(node).movedim(dim, -1).reshape(-1)[: self.interpreter.reduced_sizes[feature_size]]

    def locate_matrix(self, matmul: WeightMatmul, output_indices: Tensor) -> WeightLocation:
        """Locate the weights [out, in] that produce the elements `output_indices` of the result of `matmul`."""
        *batch, row, column = torch.unravel_index(output_indices, self.env[matmul.node].shape)
        weight = self.create_indices(matmul.weight)
        weight = weight.mT if matmul.weight_on_right else weight
        weight = weight[int(batch[0][0]) if batch else 0] if weight.dim() == 3 else weight
        out_size, in_size = (self.interpreter.feature_sizes[matmul.weight, d] for d in (matmul.out_dim, matmul.in_dim))
        rows = weight[column if matmul.weight_on_right else row, : self.interpreter.reduced_sizes[in_size]]
        return self.locate_weights(matmul.weight, rows, (out_size, in_size))


@dataclass(frozen=True)
class _ActivationInput:
    """An input of the activation: elements of an up projection's result, and the bias that is added to them."""

    matmul: WeightMatmul
    indices: tuple[int, ...]
    bias: tuple[Node, tuple[int, ...]] | None = None


class ExpertTrace:
    """One expert's activation, and the locations of the weight and bias of each up projection and then of `down`."""

    def __init__(self, mlp: ExpertMatmuls, tracer: ElementTracer) -> None:
        self.mlp, self.tracer = mlp, tracer
        self._ups = {up.node: up for up in mlp.ups}
        self._expressions: dict[Any, Any] = {}
        down = mlp.down
        self.intermediate_size = tracer.interpreter.feature_sizes[down.weight, down.in_dim]
        self.inputs: list[_ActivationInput] = []
        self.has_score_factor = False  # whether the routing weight scales the down projection's input
        expression = self._get_expression(down.data, tracer.get_feature_indices(down.data, down.out_dim), True)
        self.activation = self._linearize(expression)
        if len(self.inputs) > 2:
            raise DeclineError("the expert has more than two up projections", down.node)

        self.locations: list[WeightLocation | None] = []
        for up_input in self.inputs:
            source, I = up_input.bias, self.intermediate_size
            bias = source and tracer.locate_weights(source[0], torch.tensor(source[1]), (I,))
            self.locations += [tracer.locate_matrix(up_input.matmul, torch.tensor(up_input.indices)), bias]
        self.down = tracer.locate_matrix(down, tracer.get_feature_indices(down.node, down.out_dim))
        self.locations += [self.down, self._locate_down_bias()]

    def _locate_down_bias(self) -> WeightLocation | None:
        tracer, interpreter = self.tracer, self.tracer.interpreter
        results = get_data_descendants(self.mlp.down.node)
        sums = (node for node in interpreter.nodes if get_op_name(node) == "add" and results & {*node.all_input_nodes})
        for node in sums:
            for bias in filter(tracer.roles.is_weight, node.all_input_nodes):
                for (owner, dim), feature_size in interpreter.feature_sizes.items():
                    if owner is bias:
                        return tracer.locate_weights(bias, tracer.get_feature_indices(bias, dim), (feature_size,))
        return None

    def _get_expression(self, node: Node, indices: Tensor, outermost: bool) -> Any:
        """Return the expression of the elements at `indices` of `node`: an input, or an op on other expressions.

        The `outermost` product omits a factor that comes from the router, which is the routing weight or a mask.
        """
        key = (node, tuple(indices.tolist()), outermost)
        if key not in self._expressions:
            self._expressions[key] = self._build_expression(node, indices, outermost)
        return self._expressions[key]

    def _build_expression(self, node: Node, indices: Tensor, outermost: bool) -> Any:
        tracer, activation_nodes = self.tracer, self.mlp.activation_nodes
        if node in self._ups:
            return _ActivationInput(self._ups[node], tuple(indices.tolist()))
        if node not in activation_nodes:
            return self._build_constant(node)
        data_inputs = get_data_inputs(node)
        if data_inputs is not None and not activation_nodes.intersection(node.all_input_nodes) - set(data_inputs):
            along_features = get_op_name(node) in ("cat", "slice_scatter") and any(
                tracer.interpreter.feature_sizes.get((node, dim))
                and get_shape(data_inputs[-1])[dim] != get_shape(node)[dim]
                for dim in range(-len(get_shape(node)), 0)
            )
            is_uniform = along_features or _overwrites_all(node) or all(map(self._is_projection, data_inputs))
            if len(activation_nodes.intersection(data_inputs)) > 1 and not is_uniform:
                raise DeclineError("the activation differs between tokens or experts", node)
            return self._get_expression(*tracer.trace_to_input(node, indices), outermost)

        def get_indices(source: Node) -> Tensor:
            return tracer.create_indices(source).expand(tracer.env[node].shape).reshape(-1)[indices]

        inside = [source for source in node.all_input_nodes if source in activation_nodes]
        outside = [source for source in node.all_input_nodes if source not in activation_nodes]
        if get_op_name(node) == "add" and outside and not node.kwargs and tracer.roles.is_weight(outside[0]):
            expression = self._get_expression(inside[0], get_indices(inside[0]), False)
            if isinstance(expression, _ActivationInput) and expression.bias is None:
                return dataclasses.replace(expression, bias=(outside[0], tuple(get_indices(outside[0]).tolist())))
        outermost = outermost and get_op_name(node) == "mul"
        if outermost and outside and tracer.roles.is_data(outside[0]):
            factor = tracer.env[outside[0]]
            self.has_score_factor |= bool(((factor != 0) & (factor != 1)).any())
            return self._get_expression(inside[0], get_indices(inside[0]), True)

        def convert_argument(arg: Any) -> Any:
            return self._get_expression(arg, get_indices(arg), outermost) if isinstance(arg, Node) else arg

        if get_op_name(node) == "_to_copy":
            if not is_float(node):
                raise DeclineError("the activation casts to an integer type", node)
            return Step("mul.Tensor", (convert_argument(node.args[0]), Step("new_full.default", (Ref(0), (), 1.0))))
        step = Step(node.target.__name__, node.args, tuple(node.kwargs.items()))  # type: ignore[union-attr]
        return step.map_arguments(convert_argument)

    def _is_projection(self, node: Node) -> bool:
        """Return True if `node` contains results of up projections, before any op of the activation."""
        nodes = (find_ancestors([node], self._ups) & self.mlp.activation_nodes) - self._ups.keys()
        return all(self.tracer.roles.adds_bias(source) or get_data_inputs(source) is not None for source in nodes)

    def _build_constant(self, node: Node) -> Step:
        if node in self.tracer.roles.weight_derived:
            raise DeclineError("the activation has parameters", node)
        values = self.tracer.env[node].unique()
        if any(get_op_name(source) == "opaque" for source in find_ancestors([node])) or len(values) != 1:
            raise DeclineError("the activation reads more than the up projections' results", node)
        return Step("new_full.default", (Ref(0), (), float(values)))

    def _linearize(self, root: Any) -> Activation:
        """Convert the expression `root` to a topologically sorted list of ops that refer to each other by index."""
        ops: dict[Step, None] = {}

        def collect_ops(expression: Any) -> None:
            if isinstance(expression, _ActivationInput) and expression not in self.inputs:
                self.inputs.append(expression)
            elif isinstance(expression, Step) and expression not in ops:
                for arg in (*expression.args, *dict(expression.kwargs).values()):
                    collect_ops(arg)
                ops[expression] = None

        collect_ops(root)
        indices = {expression: index for index, expression in enumerate([*self.inputs, *ops])}

        def convert_argument(arg: Any) -> Any:
            return Ref(indices[arg]) if isinstance(arg, _ActivationInput | Step) else arg

        return Activation(len(self.inputs), tuple(op.map_arguments(convert_argument) for op in ops))


def _overwrites_all(node: Node) -> bool:
    return get_op_name(node) == "slice_scatter" and get_shape(node.args[1]) == get_shape(node)  # type: ignore[arg-type]
