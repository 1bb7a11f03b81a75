"""Pointwise functions that generated activations are tested on, and the comparison with eager."""

import torch
import torch.nn.functional as F
from factories import CLAMPED, SWIGLU
from torch.fx.experimental.proxy_tensor import make_fx

from moe_compile.description import Activation, Ref, Step

UNARY = [
    F.silu, F.relu, F.gelu, F.elu, F.selu, F.celu, F.mish, F.softplus, F.leaky_relu, F.hardswish, F.hardsigmoid,
    F.hardtanh, F.relu6, F.softsign, F.tanhshrink, torch.tanh, torch.sigmoid, torch.erf,
    torch.erfc, torch.expm1, torch.log1p, torch.log, torch.sqrt, torch.rsqrt, torch.reciprocal, torch.abs, torch.sign,
    torch.round, torch.trunc, torch.cos, torch.sinh, torch.exp2, torch.nan_to_num,
]  # fmt: skip
FUNCTIONS = {
    **{function.__name__: lambda a, b, function=function: function(a) for function in UNARY},
    "swiglu": SWIGLU,
    "clamped": CLAMPED,
    "geglu": lambda a, b: F.gelu(a, approximate="tanh") * b,
    "squared relu": lambda a, b: F.relu(a).square(),
    "powers": lambda a, b: a**1.5 + 2**b,
    "negative power": lambda a, b: a**-3,
    "maximum": torch.maximum,
    "one-sided clamps": lambda a, b: a.clamp_min(-1) * b.clamp_max(0.5),
    "clamp by a tensor": lambda a, b: a.clamp(max=b),
    "masks": lambda a, b: (a * ((a > 0) & ~(b > 1))).masked_fill(b < -2, 0.25),
    "where": lambda a, b: torch.where(a > b, a, 0.1 * b),
    "alpha": lambda a, b: torch.sub(1 - a, b, alpha=3) / 2,
    "lerp": lambda a, b: torch.lerp(a, b, 0.3),
}


def describe_activation(function):
    refs, steps = {}, []
    for node in make_fx(lambda a, b: function(a, b))(torch.ones(2), torch.ones(2)).graph.nodes:
        if node.op == "call_function":
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), refs.get)
            steps.append(Step(str(node.target).removeprefix("aten."), tuple(args), tuple(kwargs.items())))
        refs[node] = Ref(len(refs))
    return Activation(2, tuple(steps))


def make_inputs():
    """Return the rows a, b and the gradient of the result."""
    inputs = 3 * torch.randn(3, 128)
    inputs[0, :10] = torch.tensor([torch.nan, 1e-6, -1e-6, 0.2, -0.26, 30, -30, 1.5, 2.5, 0])
    inputs[1, 10] = torch.nan
    return inputs


def assert_matches_autograd(name, inputs, outputs):
    """The rows of `outputs` are the value, the value that the derivative computes, and the gradients of a and b."""
    a, b = (row.double().requires_grad_() for row in inputs[:2])
    value = FUNCTIONS[name](a, b)
    grads = torch.autograd.grad(value, (a, b), inputs[2].double(), materialize_grads=True)
    expected, actual = torch.stack([value, value, *grads]).detach(), outputs.cpu().double()
    # At a NaN, eager's own derivatives differ between devices, and between scalar and vector code.
    nan_mask = inputs[:2].isnan().any(0)
    expected[2:, nan_mask] = actual[2:, nan_mask]
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5, equal_nan=True)
    if name in ("tanh", "expm1", "log1p"):
        torch.testing.assert_close(actual[0, 1:5], expected[0, 1:5], rtol=1e-5, atol=0)
