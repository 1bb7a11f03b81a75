"""Forward mode, second derivatives and `torch.func`: each equals the reference's result, or raises."""

import copy
import importlib.util

import graph_models
import loop_models
import pytest
import torch
from factories import CLAMPED, make_experts
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

import moe_compile
from moe_compile import MoECompileError
from moe_compile.kernels import reference
from moe_compile.nn import MoE
from moe_compile.ops import fused_experts

H = graph_models.H
DEVICES = {"torch": "cpu", "cpu": "cpu"}
if importlib.util.find_spec("triton") is not None:
    DEVICES["triton"] = "cuda" if torch.cuda.is_available() else "cpu"
every_target = pytest.mark.parametrize("kernels", DEVICES)
TOLERANCES = {"atol": 2e-4, "rtol": 2e-4}


def create_functions(kernels, **layout):
    """Return the operator and the reference as functions of (x, *params), and their inputs. One expert is unused."""
    device = DEVICES[kernels]
    experts, params = make_experts(4, 6, 5, CLAMPED, bias=True, device=device, **layout)
    topk_ids = torch.tensor([[0, 1], [2, 2], [1, 4], [-1, 0], [2, 0]], device=device)

    def run_operator(x, *params):
        return fused_experts.layer(x, topk_ids, x[:, :2].sigmoid(), list(params), experts.encode(), None, kernels)

    def run_reference(x, *params):
        return reference.compute_layer(x, topk_ids, x[:, :2].sigmoid(), params, experts)

    return run_operator, run_reference, (torch.randn(5, 6, device=device), *params)


def compute_tangent(function, inputs, directions):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(*map(forward_ad.make_dual, inputs, directions))).tangent


def compute_second_derivative(function, inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    grads = torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True, materialize_grads=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs, materialize_grads=True)


@every_target
@pytest.mark.parametrize("grad_enabled", [True, False])
def test_forward_mode_matches_reference(kernels, grad_enabled):
    run_operator, run_reference, inputs = create_functions(kernels)
    directions = tuple(map(torch.randn_like, inputs))
    expected = torch.autograd.functional.jvp(run_reference, inputs, directions)[1]
    with torch.set_grad_enabled(grad_enabled):
        assert_close(func.jvp(run_operator, inputs, directions)[1], expected, **TOLERANCES)
        assert_close(compute_tangent(run_operator, inputs, directions), expected, **TOLERANCES)


@every_target
@pytest.mark.parametrize("layout", [{}, {"per_expert": True, "score_first": True}])
def test_second_derivative_matches_reference(kernels, layout):
    run_operator, run_reference, inputs = create_functions(kernels, **layout)
    assert_close(*(compute_second_derivative(run, inputs) for run in (run_operator, run_reference)), **TOLERANCES)


def test_second_derivative_counts_tied_parameter_once():
    *functions, (x, *params) = create_functions("cpu", per_expert=True)
    tied = [lambda x, first, *rest, run=run: run(x, first, first, *rest) for run in functions]
    assert_close(*(compute_second_derivative(run, (x, *params[1:])) for run in tied), **TOLERANCES)


@pytest.mark.parametrize("layout", [{}, {"per_expert": True, "score_first": True}, {"transposed": True}])
def test_nested_transforms_match_reference(layout):
    run_operator, run_reference, (x, *params) = create_functions("cpu", **layout)
    expected = torch.autograd.functional.hessian(lambda x: run_reference(x, *params).sin().sum(), x)
    assert_close(func.hessian(lambda x: run_operator(x, *params).sin().sum())(x), expected, **TOLERANCES)


def compute_loss(layer, params, x):
    return func.functional_call(layer, params, (x,)).sin().sum() + layer.aux_loss


def compute_gradients(layer, x):
    params = dict(layer.named_parameters())
    return dict(zip(params, torch.autograd.grad(compute_loss(layer, params, x), list(params.values())), strict=True))


@pytest.mark.parametrize("router", ["topk", "gshard", "vmoe", "expert_choice", "deepseek_v3"])
def test_func_grad_and_vmap_match_loop_over_samples(router):
    layer = MoE(H, 8, 16, 2, router=router, shared_experts=1, threshold=0, noise=0)
    original, samples = copy.deepcopy(layer), torch.randn(3, 12, H)
    params = {name: param.detach() for name, param in layer.named_parameters()}
    expected = [compute_gradients(original, x) for x in samples]
    compute_grad = func.grad(compute_loss, argnums=1)
    assert_close([compute_grad(layer, params, x) for x in samples], expected, **TOLERANCES)
    assert_close(dict(layer.named_buffers()), dict(original.named_buffers()))

    per_sample = func.vmap(compute_grad, (None, None, 0))(layer, params, samples)
    assert_close(per_sample, {name: torch.stack([grads[name] for grads in expected]) for name in params}, **TOLERANCES)
    outputs = torch.stack([original(x) for x in samples])
    assert_close(dict(layer.named_buffers()), dict(original.named_buffers()))

    actual = func.vmap(layer, 1)(samples.transpose(0, 1))
    assert_close(actual, outputs, **TOLERANCES)
    assert_close(
        *(torch.autograd.grad(y.sin().sum(), module.experts.up) for y, module in [(actual, layer), (outputs, original)])
    )


def test_vmap_over_ensemble():
    members, x = [MoE(H, 8, 8, 2, router="deepseek_v3", groups=1) for _ in range(3)], torch.randn(12, H)
    params, buffers = func.stack_module_state(members)
    actual = func.vmap(lambda *state: func.functional_call(members[0], state, (x,)))(params, buffers)
    assert_close(actual, torch.stack([member(x) for member in members]))
    assert_close(buffers["router.pending_load"], torch.stack([member.router.pending_load for member in members]))


MODELS = [lambda: MoE(H, 8, 4, 2), graph_models.Gather, loop_models.SkipByCounts]


@pytest.mark.parametrize("create_model", MODELS)
def test_forward_mode_through_compiled_model(create_model, aot_only):
    model, (x, direction) = create_model(), torch.randn(2, 1, 9, H)
    compiled, expected = torch.compile(model, backend="moe"), torch.autograd.functional.jvp(model, x, direction)[1]
    with torch.no_grad():
        compiled(x)  # this graph must not be reused for dual tensors
        assert_close(compute_tangent(compiled, [x], [direction]), expected, **TOLERANCES)
        assert_close(func.jvp(compiled, (x,), (direction,))[1], expected, **TOLERANCES)


def test_forward_mode_bypasses_compiler_and_dense_kernel(monkeypatch):
    def compile_graph(module, *_):  # like Inductor's, its result drops tangents
        return lambda *inputs: module.forward(*(tensor.detach() for tensor in inputs))

    monkeypatch.setattr("moe_compile.torch_compat.compile_with_inductor", compile_graph)
    model = torch.nn.Sequential(torch.nn.Linear(1 << 15, H), MoE(H, 8, 4, 2)).requires_grad_(False)
    x, direction = torch.randn(2, 4, 1 << 15)
    compiled, expected = torch.compile(model, backend="moe"), torch.autograd.functional.jvp(model, x, direction)[1]
    compiled(x)
    assert_close(compute_tangent(compiled, [x], [direction]), expected, **TOLERANCES)


@pytest.mark.parametrize("backend", ["moe", "aot_eager"])
@pytest.mark.parametrize("transform", ["jvp", "dual_level", "grad"])
def test_transform_inside_compiled_function(transform, backend, aot_only):
    layer, x, direction = MoE(H, 8, 4, 2).requires_grad_(False), torch.randn(9, H), torch.randn(9, H)

    def run_layer(x):
        topk_weights, topk_ids = x[:, :4].softmax(1).topk(2)
        return layer.experts(x, topk_ids, topk_weights, None)

    def run(x, direction):
        if transform == "dual_level":
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(run_layer(forward_ad.make_dual(x, direction))).tangent
        if transform == "jvp":
            return func.jvp(run_layer, (x,), (direction,))[1]
        return func.grad(lambda x: run_layer(x).sin().sum())(x)

    assert_close(torch.compile(run, backend=backend, fullgraph=True)(x, direction), run(x, direction), **TOLERANCES)


@pytest.mark.parametrize("create_model", MODELS[:2])
def test_transforms_around_compiled_model(create_model, aot_only):
    model, samples = create_model(), torch.randn(2, 1, 9, H)
    compiled = torch.compile(model, backend="moe")
    compiled(samples[0])
    assert_close(
        *(func.grad(lambda x, run=run: run(x).sin().sum())(samples[0]) for run in (compiled, model)), **TOLERANCES
    )
    assert_close(func.vmap(compiled)(samples), torch.stack([model(x) for x in samples]), **TOLERANCES)


@pytest.mark.parametrize("create_model", MODELS)
def test_second_derivative_through_compiled_model_raises(create_model, aot_only):
    model, x = create_model(), torch.randn(1, 3, H)
    compiled = torch.compile(model, backend="moe")
    with pytest.raises(MoECompileError, match="second-order"):
        compute_second_derivative(lambda x: x * x + compiled(x), [x])
    expected = compute_second_derivative(model, [x])
    assert_close(compute_second_derivative(moe_compile.reference(model), [x]), expected, **TOLERANCES)
