"""Translates PyTorch code to ONNX nodes with PyTorch's exporter."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common
from torch import Tensor, nn
from torch.export import ExportedProgram

OPSET = 18
DTYPES = {
    torch.float16: ir.DataType.FLOAT16,
    torch.float32: ir.DataType.FLOAT,
    torch.float64: ir.DataType.DOUBLE,
}


def translate_program(program: ExportedProgram) -> ir.Model:
    """Translate `program` to ONNX. The initializers share the program's tensors without copying them."""
    with _suppress_exporter_warnings():
        exported = torch.onnx.export(program, opset_version=OPSET, optimize=False, verbose=False)
        assert exported is not None
        _simplify_model(exported.model)
    return exported.model


def trace_subgraph(function: Callable[..., Any], inputs: Sequence[Tensor]) -> ir.Graph:
    """Trace `function` on `inputs`, and return a graph for `GraphBuilder.inline_graph`."""

    class FunctionModule(nn.Module):
        def forward(self, *tensors: Tensor) -> Any:
            return function(*tensors)

    return translate_program(torch.export.export(FunctionModule(), tuple(inputs), strict=False)).graph


def _simplify_model(model: ir.Model) -> None:
    """Run the exporter's optimizer without its pattern rewrites, whose time is quadratic in the graph size."""
    common.InlinePass()(model)
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_should_fold)
    ir.passes.Sequential(
        common.RemoveUnusedNodesPass(),
        common.RemoveUnusedOpsetsPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
        common.ClearMetadataAndDocStringPass(),  # stack traces, with the paths of this installation
    )(model)


def _should_fold(node: ir.Node) -> bool | None:
    """Return False if `node` reads a weight matrix: folding its transpose would store a tied weight twice."""
    tensors = [getattr(value.const_value, "raw", None) for value in node.inputs if value is not None]
    is_matrix = any(isinstance(tensor, nn.Parameter) and tensor.dim() > 1 for tensor in tensors)
    return False if is_matrix else None


@contextlib.contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Suppress the exporter's internal warnings, such as those about skipped torchvision operators."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        logger.setLevel(level)
