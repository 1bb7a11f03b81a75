"""Adds nodes and weights to an ONNX graph."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from torch import Tensor

from moe_compile.export.onnx.translation import DTYPES

# Initializers that are not serialized yet, each with the tensors whose concatenation is its data.
PendingWeights = dict[ir.Value, Sequence[Tensor]]


class GraphBuilder:
    """Inserts nodes before `insert_before`, or appends them if it is None. Node names start with `prefix`."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.insert_before: ir.Node | None = None
        self.prefix = "moe"
        self.weights: PendingWeights = {}
        self._constants: dict[Hashable, ir.Value] = {}
        self._name_counter = itertools.count()

    def __call__(self, op_type: str, *inputs: ir.Value | int | list[int] | None, **attributes: Any) -> ir.Value:
        """Add a node with one output. Integers and lists in `inputs` become int64 constants."""
        return self.add_node(op_type, 1, *inputs, **attributes)[0]

    def add_node(
        self, op_type: str, num_outputs: int, *inputs: ir.Value | int | list[int] | None, **attributes: Any
    ) -> Sequence[ir.Value]:
        values = [self.add_constant(item) if isinstance(item, int | list) else item for item in inputs]
        node = ir.node(op_type, values, attributes, num_outputs=num_outputs, name=self._create_name(op_type))
        for index, output in enumerate(node.outputs):
            output.name = f"{node.name}:{index}"
        if self.insert_before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.insert_before, node)
        return node.outputs

    def add_constant(self, data: Any, dtype: ir.DataType = ir.DataType.INT64) -> ir.Value:
        array = np.asarray(data, dtype.numpy())
        key = (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self._add_initializer("constant", dtype, array.shape, ir.tensor(array))
        return self._constants[key]

    def add_weight(self, tensors: Sequence[Tensor]) -> ir.Value:
        """Add an initializer that concatenates `tensors` along axis 0. They are read at serialization."""
        shape = (sum(map(len, tensors)), *tensors[0].shape[1:])
        value = self._add_initializer("weight", DTYPES[tensors[0].dtype], shape, None)
        self.weights[value] = tensors
        return value

    def inline_graph(self, subgraph: ir.Graph, *inputs: ir.Value) -> list[ir.Value]:
        """Copy the nodes of `subgraph`, applied to `inputs`, and return its outputs."""
        values: dict[ir.Value | None, Any] = {None: None, **dict(zip(subgraph.inputs, inputs, strict=True))}
        for value in subgraph.initializers.values():
            assert value.const_value is not None
            values[value] = self.add_constant(value.const_value.numpy(), value.const_value.dtype)
        for node in subgraph:
            operands = (values[value] for value in node.inputs)
            outputs = self.add_node(node.op_type, len(node.outputs), *operands, **node.attributes)
            values.update(zip(node.outputs, outputs, strict=True))
        return [values[value] for value in subgraph.outputs]

    def _add_initializer(self, label: str, dtype: ir.DataType, shape: Sequence[int], data: Any) -> ir.Value:
        name = self._create_name(label)
        value = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape), const_value=data)
        self.graph.initializers.add(value)
        return value

    def _create_name(self, label: str) -> str:
        return f"{self.prefix}/{label}_{next(self._name_counter)}"
