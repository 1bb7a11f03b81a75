"""Comparisons with eager that skip Inductor, whose compiles take seconds each."""

import torch
from factories import compute_relative_error

from moe_compile import options
from moe_compile.runtime.interpreter import intercept_layers


def fuse_without_inductor(model, settings=None, dynamic=None):
    """Return a callable that runs `model` on the fused kernels, and the lists of fused names and declines it fills."""
    fused, declined = [], []

    def run_layer(name, layer):
        fused.append(name)
        return layer.run_fused()

    isolated = intercept_layers(model, options.parse_options(settings), run_layer, declined.append)

    def run_model(*args, **kwargs):
        with torch._dynamo.config.patch(assume_static_by_default=not dynamic):
            return isolated(*args, **kwargs)

    return run_model, fused, declined


def run_forward_backward(run, model, x):
    x = x.clone().requires_grad_(x.is_floating_point())
    y = run(x)
    y = y if isinstance(y, torch.Tensor) else y[0]
    leaves = [leaf for leaf in (x, *model.parameters()) if leaf.requires_grad]
    if not y.requires_grad:
        return [y]
    grad_output = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return [y.detach(), *torch.autograd.grad(y, leaves, grad_output, materialize_grads=True)]


def assert_same_as_eager(run, model, x, tolerance=2e-5):
    """Assert that the output and all gradients of `run` match those of `model` in eager mode."""
    actual, expected = run_forward_backward(run, model, x), run_forward_backward(model, model, x)
    max_norm = max(float(tensor.float().norm()) for tensor in expected)
    for index, (result, reference) in enumerate(zip(actual, expected, strict=True)):
        assert (result.shape, result.dtype) == (reference.shape, reference.dtype)
        if index == 0 or float(reference.float().norm()) > 1e-3 * max_norm:
            assert compute_relative_error(result, reference) <= tolerance, (
                f"tensor {index} has relative error {compute_relative_error(result, reference):.2g}"
            )
        else:  # a gradient near zero is dominated by rounding error
            assert float((result - reference).float().norm()) <= tolerance * max_norm
