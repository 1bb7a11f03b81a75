"""Generated activations and their derivatives against eager mode, and target selection."""

import dataclasses

import numpy
import pytest
import torch
from activations import FUNCTIONS, assert_matches_autograd, describe_activation, make_inputs
from factories import make_experts
from torch.fx.experimental.proxy_tensor import make_fx

from moe_compile.description import Activation, Ref, Step
from moe_compile.errors import MoECompileError
from moe_compile.kernels import registry
from moe_compile.kernels.activation_trace import find_untraceable_reason

tl = pytest.importorskip("triton.language")
import triton  # noqa: E402

from moe_compile.kernels.triton import device_properties  # noqa: E402
from moe_compile.kernels.triton.activation_codegen import lower_activation  # noqa: E402


@triton.jit
def evaluate_kernel(inputs, outputs, FORWARD: tl.constexpr, BACKWARD: tl.constexpr, N: tl.constexpr):
    lanes = tl.arange(0, N)
    a, b, grad = tl.load(inputs + lanes), tl.load(inputs + N + lanes), tl.load(inputs + 2 * N + lanes)
    value, grad_a, grad_b = BACKWARD(a, b, grad)
    tl.store(outputs + lanes, FORWARD(a, b))
    tl.store(outputs + N + lanes, value)
    tl.store(outputs + 2 * N + lanes, grad_a)
    tl.store(outputs + 3 * N + lanes, grad_b)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_generated_forward_and_backward_match_autograd(device, name):
    inputs = make_inputs()
    functions, outputs = lower_activation(describe_activation(FUNCTIONS[name])), torch.empty(4, 128, device=device)
    with numpy.errstate(all="ignore"):
        evaluate_kernel[(1,)](
            inputs.to(device),
            outputs,
            functions.forward,
            functions.backward,
            128,
            **device_properties.get_launch_options(),
        )
    assert_matches_autograd(name, inputs, outputs)


def test_tracing_ignores_active_dispatch_modes():
    activation = Activation(1, (Step("softplus.default", (Ref(0), 1.25)),))
    experts, reasons = make_experts(2, 4, 4, activation)[0], []

    def query_support(x):
        reasons.append(find_untraceable_reason(experts))
        return x + 1

    with torch.inference_mode(), torch.autocast("cpu"):
        graph = make_fx(query_support, tracing_mode="fake")(torch.ones(1)).graph
    assert reasons == [None]
    assert len(graph.nodes) == 3


@pytest.mark.parametrize(
    ("activation", "reason"),
    [
        (Activation(1, (Step("lgamma.default", (Ref(0),)),)), "lgamma"),
        (Activation(3, (Step("addcmul.default", (Ref(0), Ref(1), Ref(2))),)), "3 inputs"),
    ],
)
def test_unsupported_activation_falls_back_or_raises(activation, reason):
    experts, gpu = dataclasses.replace(make_experts(2, 4, 4)[0], activation=activation), torch.device("cuda")
    assert registry.choose_target("auto", gpu, torch.float32, experts) == "torch"
    with pytest.raises(MoECompileError, match=reason):
        registry.choose_target("triton", gpu, torch.float32, experts)


def test_triton_target_requires_gpu_or_interpreter(monkeypatch):
    experts = make_experts(2, 4, 4)[0]
    monkeypatch.setattr(device_properties, "INTERPRETED", False)
    assert registry.choose_target("auto", torch.device("cuda"), torch.bfloat16, experts) == "triton"
    with pytest.raises(MoECompileError, match="TRITON_INTERPRET=1"):
        registry.choose_target("triton", torch.device("cpu"), torch.float32, experts)
