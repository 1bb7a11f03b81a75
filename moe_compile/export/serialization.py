"""Serializes ONNX graphs and their deduplicated weights."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from moe_compile.errors import MoECompileError
from moe_compile.export.onnx_graph import OnnxGraph

_ALIGNMENT = 64
_DATA_DEPENDENT_OPS = ("NonZero", "Loop", "If")


def write_graphs(graphs: Mapping[Path, OnnxGraph], weights_path: Path, is_static: bool, threshold: int) -> list[Path]:
    """Write `graphs` with one shared weights file, or with embedded weights if those are under `threshold` bytes."""
    with weights_path.open("wb") as file:
        weight_file = _WeightFile(file)
        initializers = [item for graph in graphs.values() for item in graph.weights.items()]
        unique_values: dict[Hashable, ir.Value] = {}
        # Write stacked weights first, so that a graph with one initializer per expert can point into them.
        for value, tensors in sorted(initializers, key=lambda item: -len(item[1])):
            assert value.graph is not None and value.dtype is not None and value.shape is not None
            offset, length = weight_file.add_tensors(tensors)
            canonical = unique_values.setdefault((value.graph, offset, value.dtype, value.shape.numpy()), value)
            if canonical is value:
                value.const_value = ir.ExternalTensor(
                    weights_path.name, offset, length, value.dtype, shape=value.shape, name=str(value.name)
                )
            else:
                value.replace_all_uses_with(canonical)
                value.graph.initializers.pop(str(value.name))
    is_embedded = weights_path.stat().st_size < threshold
    for path, graph in graphs.items():
        proto = onnx.shape_inference.infer_shapes(ir.to_proto(graph.model), data_prop=True)
        _require_standard_ops(proto)
        if is_static:
            _require_static_shapes(proto)
        if is_embedded:
            onnx.load_external_data_for_model(proto, str(weights_path.parent))
        path.write_bytes(proto.SerializeToString())
    return [*graphs] if is_embedded else [weights_path, *graphs]


class _WeightFile:
    """An external data file that stores identical tensors once, across graphs and tied parameters."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._digests: dict[Hashable, bytes] = {}
        self._offsets: dict[tuple[bytes, ...], int] = {}

    def add_tensors(self, tensors: Sequence[Tensor]) -> tuple[int, int]:
        """Store the concatenation of `tensors`, and return its offset and length in bytes."""
        key = tuple(map(self._compute_digest, tensors))
        if key not in self._offsets:
            self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
            self._offsets[key] = self._file.tell()
            for tensor, digest in zip(tensors, key, strict=True):
                self._offsets.setdefault((digest,), self._file.tell())
                self._file.write(_get_bytes(tensor))
        return self._offsets[key], sum(tensor.nbytes for tensor in tensors)

    def _compute_digest(self, tensor: Tensor) -> bytes:
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if key not in self._digests:
            self._digests[key] = hashlib.sha256(_get_bytes(tensor)).digest()
        return self._digests[key]


def _get_bytes(tensor: Tensor) -> memoryview:
    return tensor.flatten().contiguous().view(torch.uint8).numpy().data


def _require_standard_ops(proto: onnx.ModelProto) -> None:
    for node in proto.graph.node:
        if node.domain not in ("", "ai.onnx"):
            raise MoECompileError(f"the model needs {node.domain}.{node.op_type}, which is not in standard ONNX")


def _require_static_shapes(proto: onnx.ModelProto) -> None:
    graph = proto.graph
    types = {info.name: info.type for info in (*graph.value_info, *graph.output)}

    def is_static(name: str) -> bool:
        proto_type = types.get(name, onnx.TypeProto())
        tensor = (
            proto_type.sequence_type.elem_type if proto_type.HasField("sequence_type") else proto_type
        ).tensor_type
        return tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)

    for node in graph.node:
        if node.op_type in _DATA_DEPENDENT_OPS or not all(is_static(name) for name in node.output if name):
            raise MoECompileError(
                f"with a capacity every shape must be static, but the model's {node.op_type} ({node.name}) depends on "
                "the data: export it without a capacity, or write that operation with fixed shapes"
            )
