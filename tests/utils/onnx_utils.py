"""Inspects and runs exported ONNX files, independently of the export's verification."""

import sys

import onnx
import onnxruntime
import pytest
import torch

from moe_compile import options
from moe_compile.runtime.interpreter import intercept_layers


def load_onnx(path):
    """Return a function that runs the file on positional tensors and returns a list of tensors."""
    session = onnxruntime.InferenceSession(path)
    names = [info.name for info in session.get_inputs()]

    def run_session(*inputs):
        feed = {name: tensor.contiguous().numpy() for name, tensor in zip(names, inputs, strict=True)}
        return list(map(torch.tensor, session.run(None, feed)))

    return run_session


def run_openvino(path, *inputs):
    """Return the file's outputs in OpenVINO. Skip the rest of the test if OpenVINO is not installed."""
    sys.modules.setdefault("openvino_telemetry", None)  # openvino then uses a stub that sends nothing
    model = pytest.importorskip("openvino").Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return list(map(torch.tensor, model([tensor.numpy() for tensor in inputs]).values()))


def create_counting_reference(model, settings):
    """Return a function that runs the reference, and returns its output and each layer's drop count."""
    drop_counts = []

    def run_layer(name, layer):
        drop_counts.append(int(layer.assign_slots(layer.capacity).dropped_count))
        return layer.run_reference()

    reference = intercept_layers(model, options.parse_options(settings), run_layer)

    def call_model(*args, **kwargs):
        drop_counts.clear()
        with torch.no_grad():
            return reference(*args, **kwargs), list(drop_counts)

    return call_model


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def get_op_types(path):
    return {node.op_type for node in onnx.load(path, load_external_data=False).graph.node}


def assert_static(path):
    """Assert that the file has only standard operators, and that shape inference determines every dimension."""
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    assert {opset.domain for opset in model.opset_import} == {node.domain for node in model.graph.node} == {""}
    assert not get_op_types(path) & {"NonZero", "Loop", "If"}
    del model.graph.value_info[:]
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    types = {info.name: info.type.tensor_type for info in (*graph.value_info, *graph.output)}
    for name in (name for node in graph.node for name in node.output):
        assert types[name].HasField("shape") and all(dim.HasField("dim_value") for dim in types[name].shape.dim), name
