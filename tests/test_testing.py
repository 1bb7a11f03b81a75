"""`assert_matches_eager` passes the real kernels, and fails on deliberately broken ones."""

import math

import graph_models
import loop_models
import pytest
import torch
from graph_models import H

from moe_compile.kernels.cpu import target
from moe_compile.nn import MoE
from moe_compile.testing import assert_matches_eager
from moe_compile.utils.numerics import compute_relative_error

pytestmark = pytest.mark.usefixtures("cached_matches")

TOKEN_COUNT = 8000  # one lost token is about 1% of the output's norm, which is within bfloat16's tolerance


class Residual(torch.nn.Module):
    """The large residual masks errors of the layer in a comparison of model outputs."""

    def __init__(self):
        super().__init__()
        self.layer = MoE(H, 24, 4, 2)

    def forward(self, x):
        return 1000 * x + self.layer(x)


def zero_token(tensor):
    tensor[len(tensor) // 2] = 0


def break_forward(monkeypatch, corrupt, only_inference=False):
    run_kernel = target.forward

    def forward(kernel_args, saved):
        y = run_kernel(kernel_args, saved)
        if saved is None or not only_inference:
            corrupt(y)
        return y

    monkeypatch.setattr(target, "forward", forward)


def check_model(create_model, dtype=torch.bfloat16, options=None):
    x = torch.randn(2, TOKEN_COUNT // 2, H, dtype=dtype, requires_grad=True)
    assert_matches_eager(create_model().to(dtype), (x,), options=options)


@pytest.mark.parametrize(
    "create_model",
    [Residual, graph_models.GatherInterleaved, graph_models.ModulesAccumulated, loop_models.ActiveExpertsTop1],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_correct_kernels_pass(create_model, dtype, no_inductor):
    check_model(create_model, dtype)


@pytest.mark.parametrize("options", [None, {"capacity_factor": 4.0}])
@pytest.mark.parametrize("create_model", [lambda: MoE(H, 24, 4, 2), Residual])
def test_kernel_that_returns_zeros_fails(create_model, options, monkeypatch, no_inductor):
    break_forward(monkeypatch, torch.Tensor.zero_)
    with pytest.raises(AssertionError, match="differs from eager's by 1 of its norm"):
        check_model(create_model, torch.float32, options)


@pytest.mark.parametrize("create_model", [Residual, graph_models.Gather, loop_models.WhereLoop])
@pytest.mark.parametrize("only_inference", [False, True])
def test_kernel_that_loses_one_token_fails(create_model, only_inference, monkeypatch, no_inductor):
    break_forward(monkeypatch, zero_token, only_inference)
    with pytest.raises(AssertionError, match=f"row {TOKEN_COUNT // 2} of the output of layer"):
        check_model(create_model)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda gradients: zero_token(gradients.x), "row 4000 of the gradient of x"),
        (lambda gradients: zero_token(gradients.topk_weights), "row 4000 of the gradient of the routing weights"),
        (lambda gradients: next(iter(gradients.expert_weights.values()))[1].zero_(), "gradient of parameter 0"),
        (lambda gradients: gradients.x[3].fill_(torch.nan), "finite"),
    ],
)
def test_broken_backward_fails(corrupt, message, monkeypatch, no_inductor):
    run_kernel = target.backward
    monkeypatch.setattr(target, "backward", lambda *args: (run_kernel(*args), corrupt(args[-1])))
    with pytest.raises(AssertionError, match=message):
        check_model(Residual)


def test_broken_dense_kernel_fails(monkeypatch, no_inductor):
    model, x = torch.nn.Sequential(MoE(H, 24, 4, 2), torch.nn.Linear(H, 1 << 15)), torch.randn(4, H)
    run_kernel = target.apply_linears
    with torch.no_grad():
        assert_matches_eager(model, (x,))
        monkeypatch.setattr(target, "apply_linears", lambda *args: [y.flip(0) for y in run_kernel(*args)])
        with pytest.raises(AssertionError, match="dense layer"):
            assert_matches_eager(model, (x,))


def test_compiler_that_loses_one_token_fails(monkeypatch):
    def compile_graph(module, *_):
        return lambda *inputs: [
            y.index_fill(1, torch.tensor([5]), 0) if y.dim() == 3 else y for y in module.forward(*inputs)
        ]

    monkeypatch.setattr("moe_compile.torch_compat.compile_with_inductor", compile_graph)
    with torch.no_grad(), pytest.raises(AssertionError, match=r"row \d+ of output 0"):
        check_model(graph_models.Gather)


@pytest.mark.parametrize(
    ("actual", "expected", "keywords", "error"),
    [
        ([3.0, 5.0], [3.0, 4.0], {}, 0.2),
        ([3e37, 5e37], [3e37, 4e37], {}, 0.2),
        ([1.0], [0.0], {"min_rms": 4}, 0.25),
        ([1, 2, 3, 1001], [1, 2, 3, 1000], {}, 0.25),
        ([[1.0]], [1.0], {}, math.inf),
        ([math.nan, 5.0], [math.nan, 4.0], {}, math.inf),
        ([math.nan, 5.0], [math.nan, 4.0], {"equal_nonfinite": True}, 0.25),
        ([math.nan, 4.0], [0.0, 4.0], {"equal_nonfinite": True}, math.inf),
    ],
)
def test_relative_error_handles_edge_cases(actual, expected, keywords, error):
    assert compute_relative_error(torch.tensor(actual), torch.tensor(expected), **keywords) == pytest.approx(error)
