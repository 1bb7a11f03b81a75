"""Checks a compiled model against eager, for users' own test suites."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import GraphModule, map_arg

from moe_compile import backend, torch_compat
from moe_compile.description import cast_parameters
from moe_compile.errors import MoECompileError
from moe_compile.inspection import reference
from moe_compile.kernels.registry import FALLBACK
from moe_compile.nn.experts import RoutedExperts
from moe_compile.ops import fused_experts
from moe_compile.ops.layer_call import MoECall
from moe_compile.ops.linear import linears
from moe_compile.options import parse_options
from moe_compile.passes.fx_utils import get_fake_value
from moe_compile.runtime.dry_run import dry_run
from moe_compile.runtime.interpreter import IsolatedModel, intercept_layers
from moe_compile.utils.model_copy import copy_inputs, create_replica, gather_fsdp_parameters
from moe_compile.utils.modules import check_and_unwrap_module, is_sharded
from moe_compile.utils.numerics import TOLERANCES, compute_relative_error, compute_row_errors, to_finite_float64

# For one token's or expert's gradient. Rounding can cross a discontinuity in the activation's derivative.
_GRADIENT_ROW_TOLERANCE = 0.5


def assert_matches_eager(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Compile `model`, and compare its outputs and gradients with eager's, or under a capacity with `reference`'s.

    Each fused layer is also compared with standard PyTorch operators on identical routing, token by token. No expected
    value comes from this package's kernels. Raise an AssertionError if they differ, or if no layer was fused. The model
    and the inputs are not modified. If FSDP2 has sharded the model, all ranks must call this, and each gathers all
    parameters.
    """
    args, kwargs = copy_inputs(args, kwargs)
    # The number of runs depends on each rank's results, so they must not contain FSDP2's collectives.
    model = gather_fsdp_parameters(check_and_unwrap_module(model))
    options = {"fallback_random": True, **(options or {})}
    actual, expected = _run_models(model, args, kwargs, options)
    _compare_layers(model, args, kwargs, options)
    try:
        _compare_results(actual, expected, _get_model_tolerance(model, expected))
    except _DifferenceError as difference:
        # The layers match, so rounding may have flipped a near-tie in a router. Retry in higher precision.
        try:
            _compare_upcast(model, args, kwargs, options)
        except _DifferenceError:
            raise AssertionError(str(difference)) from None
        except RuntimeError:  # the model does not run in the upcast dtype
            if not isinstance(difference, _RowDifferenceError):
                raise AssertionError(str(difference)) from None


class _DifferenceError(AssertionError):
    pass


class _RowDifferenceError(_DifferenceError):
    """Every tensor's overall error is within the tolerance, but the error of one row is not."""


@dataclasses.dataclass
class _RunResults:
    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor] = dataclasses.field(default_factory=dict)


def _get_device_type(model: nn.Module) -> str:
    return next(model.parameters()).device.type


def _compare_upcast(model: nn.Module, args: Any, kwargs: Any, options: Mapping[str, Any]) -> None:
    is_low_precision = any(parameter.dtype.itemsize < 4 for parameter in model.parameters())
    dtype = torch.float32 if is_low_precision or torch.is_autocast_enabled(_get_device_type(model)) else torch.float64

    def upcast_leaf(leaf: Any) -> Any:
        return leaf.to(dtype) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf

    with torch.autocast(_get_device_type(model), enabled=False):
        model = copy.deepcopy(create_replica(model)).to(dtype)
        for unit in torch_compat.get_fsdp_unit_replicas(model):
            unit.disable_casts()
        args, kwargs = torch_compat.tree_map(upcast_leaf, (args, kwargs))
        actual, expected = _run_models(model, args, kwargs, {**options, "kernels": FALLBACK})
        _compare_results(actual, expected, _get_model_tolerance(model, expected))


def _run_models(
    model: nn.Module, args: Any, kwargs: Any, options: Mapping[str, Any]
) -> tuple[_RunResults, _RunResults]:
    """Return the compiled model's results and the expected results."""
    settings = parse_options(options)
    declined: list[object] = []
    linear_calls: list[Any] = []

    def compile_graph(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        compiled = backend.moe(module, inputs, options=options)
        tensors = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False))
        for node in module.graph.find_nodes(op="call_function", target=linears):
            row_count = torch_compat.get_hint(get_fake_value(node.all_input_nodes[0]).shape[0])
            linear_calls.append((row_count, *map_arg(node.args[1:], tensors.__getitem__)))  # type: ignore[misc]
        return compiled

    on_decline = None if settings.requires_fusion else declined.append
    with dry_run(model, args, kwargs) as copies, IsolatedModel(copies[0], settings, compile_graph, on_decline) as run:
        try:
            actual = _run_model(run, *copies)
        except MoECompileError as error:
            raise AssertionError(str(error)) from error
        if not run.wrapper.has_fused_layer:
            raise AssertionError("; ".join(["no MoE layer was fused", *map(str, declined)]))
    for linear_call in linear_calls:
        _compare_linears(*linear_call)

    with dry_run(model, args, kwargs) as (model, args, kwargs):
        if settings.has_capacity or is_sharded(model):
            return actual, _run_model(reference(model, options), model, args, kwargs)
        for module in model.modules():
            if isinstance(module, RoutedExperts):  # its default forward runs the kernels under test
                module.forward = functools.partial(_run_routed_experts, module)  # type: ignore[method-assign]
        return actual, _run_model(model, model, args, kwargs)


def _run_routed_experts(
    module: RoutedExperts, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, max_expert_load: int | None
) -> Tensor:
    dtype = fused_experts.get_compute_dtype(x, [module.up])
    params = cast_parameters((module.up, module.down), dtype)
    return fused_experts.run_plain_operators(x.to(dtype), topk_ids, topk_weights, params, module.description)


@torch.no_grad()
def _compare_linears(row_count: int, weights: list[Tensor], biases: list[Tensor | None]) -> None:
    """Compare the CPU kernel for dense layers with `F.linear`."""
    x = torch.randn(row_count, weights[0].shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
    x = x.to(weights[0].dtype)
    with torch.autocast("cpu", enabled=False):
        for y, weight, bias in zip(linears(x, weights, biases), weights, biases, strict=True):
            name = f"the output of the dense layer with a weight of shape {tuple(weight.shape)}"
            _compare_output(name, y, F.linear(x, weight, bias), _get_tolerance([x.dtype]))


def _compare_layers(model: nn.Module, args: Any, kwargs: Any, options: Mapping[str, Any]) -> None:
    def compare_layer(layer_name: str, layer: MoECall) -> Tensor:
        names = ["x", "the routing weights", *(f"parameter {index}" for index in range(len(layer.params)))]
        leaves = {
            f"{name} of layer {layer_name!r}": tensor.detach().requires_grad_(tensor.requires_grad)
            for name, tensor in zip(names, (layer.x, layer.topk_weights, *layer.params), strict=True)
        }
        x, weights, *params = leaves.values()
        detached = dataclasses.replace(layer, x=x, topk_weights=weights, params=params)
        output_name, tolerance = f"the output of layer {layer_name!r}", _get_tolerance([layer.dtype])
        actual = _run_backward({output_name: detached.run_fused()}, leaves)
        expected = _run_backward({output_name: detached.run_reference()}, leaves)
        _compare_results(actual, expected, tolerance)
        min_rms = _get_min_gradient_rms(expected)
        for name, leaf in leaves.items():
            key = f"the gradient of {name}"
            if key in expected.gradients and (leaf is x or leaf is weights or leaf.dim() > 2):  # by token or by expert
                actual_rows, expected_rows = actual.gradients[key].flatten(1), expected.gradients[key].flatten(1)
                _compare_rows(key, actual_rows, expected_rows, _GRADIENT_ROW_TOLERANCE, min_rms)
        if expected.gradients:  # inference uses separate kernels
            with torch.no_grad():
                _compare_output(output_name, detached.run_fused(), expected.outputs[output_name], tolerance)
        return layer.run_reference()

    with (
        dry_run(model, args, kwargs) as (model, args, kwargs),
        intercept_layers(model, parse_options(options), compare_layer, lambda _: None) as run,
    ):
        run(*args, **kwargs)


def _run_model(run: Callable[..., Any], model: nn.Module, args: Any, kwargs: Any) -> _RunResults:
    inputs = {f"input {index}": leaf for index, leaf in enumerate(_get_tensors((args, kwargs)))}
    outputs = {f"output {index}": leaf for index, leaf in enumerate(_get_tensors(run(*args, **kwargs)))}
    return _run_backward(outputs, inputs | dict(model.named_parameters()))


def _get_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in torch_compat.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _run_backward(outputs: dict[str, Tensor], inputs: Mapping[str, Tensor]) -> _RunResults:
    roots = [output for output in outputs.values() if output.requires_grad]
    leaves = {f"the gradient of {name}": leaf for name, leaf in inputs.items() if leaf.requires_grad}
    if not (roots and leaves):
        return _RunResults(outputs)
    generator = torch.Generator().manual_seed(0)
    grad_outputs = [torch.randn(root.shape, generator=generator, device="cpu").to(root) for root in roots]
    grads = torch.autograd.grad(roots, list(leaves.values()), grad_outputs, materialize_grads=True)
    return _RunResults(outputs, dict(zip(leaves, grads, strict=True)))


def _get_model_tolerance(model: nn.Module, expected: _RunResults) -> float:
    tensors = (*expected.outputs.values(), *expected.gradients.values(), *model.parameters())
    dtypes = [tensor.dtype for tensor in tensors]
    if torch.is_autocast_enabled(_get_device_type(model)):
        dtypes.append(torch.get_autocast_dtype(_get_device_type(model)))
    return _get_tolerance(dtypes)


def _get_tolerance(dtypes: Sequence[torch.dtype]) -> float:
    if torch.get_float32_matmul_precision() != "highest" and torch.float32 in dtypes:
        dtypes = [*dtypes, torch.bfloat16]
    return max(TOLERANCES.get(dtype, 0) for dtype in dtypes)


def _get_min_gradient_rms(expected: _RunResults) -> float:
    """Return the minimum RMS for relative errors: a gradient that cancels to 0, as a key bias's does, is only noise."""
    scales = [to_finite_float64(tensor).square().mean().sqrt() for tensor in expected.gradients.values()]
    return 0.01 * max((float(scale.nan_to_num()) for scale in scales), default=0)


def _compare_results(actual: _RunResults, expected: _RunResults, tolerance: float) -> None:
    actual_tensors, expected_tensors = (results.outputs | results.gradients for results in (actual, expected))
    if missing := sorted(actual_tensors.keys() ^ expected_tensors.keys()):
        raise AssertionError(f"only one of the two runs has {missing}")
    min_rms = _get_min_gradient_rms(expected)
    for name, tensor in expected_tensors.items():
        _compare_tensors(name, actual_tensors[name], tensor, tolerance, min_rms if name in expected.gradients else 0)
    for name, tensor in expected.outputs.items():  # one token may have twice the tolerance
        if tensor.dim() > 1 and tensor.is_floating_point():
            _compare_rows(name, actual.outputs[name].flatten(0, -2), tensor.flatten(0, -2), 2 * tolerance)


def _compare_output(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    _compare_results(_RunResults({name: actual}), _RunResults({name: expected}), tolerance)


def _compare_tensors(name: str, actual: Tensor, expected: Tensor, tolerance: float, min_rms: float) -> None:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise AssertionError(
            f"{name} is {actual.dtype} {tuple(actual.shape)}, not {expected.dtype} {tuple(expected.shape)}"
        )
    if (actual.isfinite() != expected.isfinite()).any():
        raise _DifferenceError(f"{name} differs from eager's in which elements are finite")
    error = compute_relative_error(actual, expected, min_rms=min_rms, equal_nonfinite=True)
    if error > tolerance * expected.is_floating_point():
        raise _DifferenceError(
            f"{name} differs from eager's by {error:.2g} of its norm; the tolerance is {tolerance:g}"
        )


def _compare_rows(name: str, actual: Tensor, expected: Tensor, tolerance: float, min_rms: float = 0) -> None:
    errors = compute_row_errors(actual, expected, min_rms)
    if (errors > tolerance).any():
        raise _RowDifferenceError(
            f"row {int(errors.argmax())} of {name} differs from eager's by {float(errors.max()):.2g} of its norm; "
            f"the tolerance is {tolerance:g}"
        )
