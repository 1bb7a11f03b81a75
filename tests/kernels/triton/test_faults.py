"""Edge cases in which other MoE kernels have had bugs."""

import dataclasses
import mmap

import pytest
import torch
from factories import GELU, compute_relative_error
from torch.utils.checkpoint import checkpoint

from moe_compile.description import Activation, ExpertsSpec, ExpertWeight, Projection, Ref, Step
from moe_compile.errors import MoECompileError
from moe_compile.kernels import reference
from moe_compile.kernels.interface import Gradients, KernelArgs
from moe_compile.ops import fused_experts

pytest.importorskip("triton.language")
from moe_compile.kernels.triton import address_table, device_properties, target, weight_gradients

MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0)  # new in Python 3.13


def run_layer(x, topk_ids, topk_weights, params, experts, capacity=None):
    return fused_experts.layer(x, topk_ids, topk_weights, params, experts.encode(), capacity, "triton")


def run_training_step(layer, x, topk_ids, topk_weights, params, experts, grad_indices=None):
    """Return y and the gradients of the tensors at `grad_indices` in (x, topk_weights, *params), by default all."""
    leaves = [
        tensor.detach().requires_grad_(grad_indices is None or index in grad_indices)
        for index, tensor in enumerate((x, topk_weights, *params))
    ]
    y = layer(leaves[0], topk_ids, leaves[1], leaves[2:], experts)
    grad_y = torch.arange(y.numel(), device=y.device).sin().view(y.shape[::-1]).T.to(y.dtype)  # not contiguous
    return y.detach(), *torch.autograd.grad(y, [leaf for leaf in leaves if leaf.requires_grad], grad_y)


def assert_all_close(actual, expected, tolerance=2e-5):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert compute_relative_error(actual_tensor, expected_tensor) <= tolerance


def allocate_uncommitted(*shape, device):
    """Return a float16 tensor. On a CPU, only the pages that are accessed use memory."""
    if device == "cuda":
        return torch.empty(shape, dtype=torch.float16, device=device)
    pages = mmap.mmap(-1, 2 * torch.Size(shape).numel(), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=torch.float16).view(shape)


@pytest.mark.parametrize("T", [2, 20])  # by pointer, and by descriptor
def test_weight_offsets_exceed_int32(make_call, device, T):
    x, topk_ids, topk_weights, params, experts = make_call(T, H=16, I=16, activation=GELU, dtype=torch.float16)
    stride = 2**30 + 64
    strided_experts = ExpertsSpec(3, (Projection(ExpertWeight(0, (16, 16), (16, 1), 0, stride)),), GELU,
                  Projection(ExpertWeight(0, (16, 16), (16, 1), 256, stride)))  # fmt: skip
    pool, grads = (allocate_uncommitted(2 * stride + 512, device=device) for _ in range(2))
    for view, param in zip(strided_experts.get_weights(), params, strict=True):
        view.stack([pool], 3).copy_(param)
    topk_ids[0] = torch.tensor([2, 1])
    args, saved = KernelArgs(x, topk_ids, topk_weights, [pool], strided_experts, None), x.new_empty(2 * T, 16)
    views = {view: view.stack([grads], 3) for view in strided_experts.get_weights()}
    y = target.forward(args, saved)
    target.backward(args, saved, x, Gradients(None, None, views))
    fp32_params = [param.float().requires_grad_() for param in params]
    expected = reference.compute_layer(x.float(), topk_ids, topk_weights, fp32_params, experts)
    assert_all_close(
        [y, *views.values()], [expected.detach(), *torch.autograd.grad(expected, fp32_params, x.float())], 4e-3
    )


def test_slot_offsets_exceed_int32(make_call, device, monkeypatch):
    x, topk_ids, topk_weights, params, experts = make_call(
        4, E=2, H=64, I=64, activation=GELU, bias=True, dtype=torch.float16
    )
    expected = run_training_step(reference.compute_layer, x, topk_ids, topk_weights, params, experts)
    if device == "cuda" and torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of GPU memory")
    if device == "cpu":
        allocate = torch.Tensor.new_empty

        def new_empty(self, *shape, dtype=None, **kwargs):
            size, dtype = torch.Size(shape[0] if isinstance(shape[0], tuple) else shape), dtype or self.dtype
            if size.numel() < 2**30:
                return allocate(self, size, dtype=dtype, **kwargs)
            return allocate_uncommitted(size.numel() * dtype.itemsize // 2, device=device).view(dtype).view(size)

        monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    actual = run_training_step(
        lambda *call: run_layer(*call, capacity=2**25), x, topk_ids, topk_weights, params, experts
    )
    assert_all_close(actual, expected, 4e-3)


def test_slot_count_above_maximum_raises(make_call):
    call = make_call(100)
    with pytest.raises(MoECompileError, match="at most"):
        target.forward(KernelArgs(*call, max_expert_load=2**30), None)
    # The operator ignores an unreachable capacity.
    assert torch.equal(run_layer(*call, capacity=2**30), run_layer(*call))


def test_empty_experts_have_zero_gradients(make_call, poisoned_buffers):
    x, topk_ids, topk_weights, params, experts = make_call(20, bias=True)
    grads = run_training_step(run_layer, x, torch.ones_like(topk_ids), topk_weights, params, experts)[3:]
    for grad in grads:
        assert not grad[[0, 2]].any()
        assert grad[1].isfinite().all()


@pytest.mark.parametrize("backward", [False, True])
def test_out_of_range_ids_are_ignored_despite_nan_weights(assert_correct, make_call, backward):
    x, topk_ids, topk_weights, params, experts = make_call(6, bias=True)
    topk_ids[0], topk_ids[1, 0], topk_ids[2, 1], topk_ids[3, 0] = 3, -1, 2**32 + 1, -(2**32)
    topk_weights[(topk_ids < 0) | (topk_ids > 2)] = torch.nan
    x[0] = torch.nan
    assert_correct(x, topk_ids, topk_weights, params, experts, backward=backward)


def test_results_are_zero_without_valid_assignments(make_call, poisoned_buffers):
    x, topk_ids, topk_weights, params, experts = make_call(5, bias=True)
    assert not any(
        result.any()
        for result in run_training_step(run_layer, x, torch.full_like(topk_ids, 3), topk_weights, params, experts)
    )


@pytest.mark.parametrize(("T", "dtype"), [(4, torch.float32), (40, torch.float16)])
def test_nan_affects_only_its_token_and_expert(make_call, poisoned_buffers, T, dtype):
    x, topk_ids, topk_weights, params, experts = make_call(T, k=1, dtype=dtype)
    topk_ids[:, 0] = torch.arange(T) % 3
    x[1] = torch.nan
    y, grad_x, grad_topk_weights, *grads = run_training_step(run_layer, x, topk_ids, topk_weights, params, experts)
    for token_result in (run_layer(x, topk_ids, topk_weights, params, experts), y, grad_x, grad_topk_weights):
        assert token_result.isnan().any(1).tolist() == [token == 1 for token in range(T)]
    for expert_grad in grads:
        assert expert_grad.isnan().flatten(1).any(1).tolist() == [False, True, False]


def test_decoding_handles_load_above_block_m(assert_correct, make_call):
    x, topk_ids, topk_weights, params, experts = make_call(19, E=6)
    topk_ids[1:] = 4
    assert_correct(x, topk_ids, topk_weights, params, experts, backward=False)


@pytest.mark.parametrize("T", [0, 1])
def test_zero_and_one_token_match_reference(make_call, poisoned_buffers, T):
    call = make_call(T)
    assert_all_close(run_training_step(run_layer, *call), run_training_step(reference.compute_layer, *call))


def test_non_power_of_two_expert_count_and_top_k_match_reference(assert_correct, make_call):
    assert_correct(*make_call(2, E=60, k=6, H=10, I=7), backward=False)


def test_expert_choice_matches_reference(assert_correct, make_call, device):
    T, E, C = 12, 10, 3
    x, _, topk_weights, params, experts = make_call(T, E, k=E, H=8, I=8)
    selection_mask = torch.zeros(T, E, dtype=torch.bool, device=device).scatter(
        0, topk_weights.topk(C, 0).indices, True
    )
    assert_correct(
        x, torch.where(selection_mask, torch.arange(E, device=device), E), topk_weights, params, experts, capacity=C
    )


def test_capacity_above_token_count_matches_reference(assert_correct, make_call):
    assert_correct(*make_call(5), capacity=70)


def test_zero_capacity_gives_zero_results(make_call, poisoned_buffers):
    x, topk_ids, *rest = make_call(5)
    assert not any(
        result.any()
        for result in run_training_step(lambda *call: run_layer(*call, 0), x, torch.full_like(topk_ids, 3), *rest)
    )


def test_results_are_bitwise_deterministic(make_call, device):
    call = make_call(5000 if device == "cuda" else 12, k=3, dtype=torch.bfloat16)
    assert all(map(torch.equal, run_training_step(run_layer, *call), run_training_step(run_layer, *call)))


@pytest.mark.parametrize("score_first", [False, True])
def test_each_single_gradient_matches_reference(make_call, poisoned_buffers, score_first):
    call = make_call(2, E=2, k=1, H=8, I=8, bias=True, score_first=score_first)
    expected = run_training_step(reference.compute_layer, *call)[1:]
    for index in range(2 if score_first else 6):
        assert_all_close(run_training_step(run_layer, *call, grad_indices={index})[1:], [expected[index]])


def test_frozen_experts_launch_no_weight_gradient(make_call, monkeypatch):
    monkeypatch.setattr(weight_gradients, "_weight_gradient_kernel", None)
    call = make_call(3)
    assert_all_close(
        run_training_step(run_layer, *call, grad_indices={0}),
        run_training_step(reference.compute_layer, *call, grad_indices={0}),
    )


def test_split_k_weight_gradient_matches_reference(assert_correct, make_call, device, monkeypatch):
    gpu = dataclasses.replace(
        device_properties.get_device_properties(torch.empty(0, device=device).device), num_sms=132
    )
    monkeypatch.setattr(device_properties, "get_device_properties", lambda _: gpu)
    split_counts, choose_splits = [], weight_gradients.choose_splits
    monkeypatch.setattr(
        weight_gradients, "choose_splits", lambda *args: split_counts.append(choose_splits(*args)) or split_counts[-1]
    )
    x, topk_ids, topk_weights, params, experts = make_call(18, E=2, H=16, I=16, packing="interleaved", transposed=True)
    topk_ids, topk_weights = topk_ids.repeat(1, 15), topk_weights.repeat(1, 15)
    topk_ids[1:] = 0  # expert 1 leaves a split empty
    assert_correct(x, topk_ids, topk_weights, params, experts)
    assert min(split_counts) > 1


def test_checkpointed_tied_experts_match_reference(make_call):
    def wrap_tied_checkpoint(layer):
        def run_checkpointed(x, topk_ids, topk_weights, params, experts):
            return checkpoint(
                layer, x, topk_ids, topk_weights, [params[0]] * 3 + params[1:], experts, use_reentrant=False
            )

        return run_checkpointed

    x, topk_ids, topk_weights, params, experts = make_call(4, per_expert=True)
    call = (x.T.contiguous().T, topk_ids, topk_weights, params[2:], experts)
    assert_all_close(
        run_training_step(wrap_tied_checkpoint(run_layer), *call),
        run_training_step(wrap_tied_checkpoint(reference.compute_layer), *call),
    )


def test_autocast_keeps_fp32_gradients_for_per_expert_weights(make_call, device):
    call = make_call(4, per_expert=True)
    with torch.autocast(device, torch.bfloat16):
        y, *grads = run_training_step(run_layer, *call)
    assert (y.dtype, {grad.dtype for grad in grads}) == (torch.bfloat16, {torch.float32})
    assert_all_close([y, *grads], run_training_step(reference.compute_layer, *call), 3e-2)


def test_reallocated_misaligned_parameters_match_reference(assert_correct, make_call, monkeypatch):
    monkeypatch.setattr(address_table, "_ADDRESSES_PER_LAUNCH", 4)
    x, topk_ids, topk_weights, params, experts = make_call(3, per_expert=True)
    assert_correct(x, topk_ids, topk_weights, params, experts, backward=False)
    misaligned_params = [torch.cat([param.new_zeros(1), -param.flatten()])[1:].view(param.shape) for param in params]
    assert_correct(x, topk_ids, topk_weights, misaligned_params, experts, backward=False)


def test_dot_precision_follows_torch_setting():
    try:
        torch.set_float32_matmul_precision("high")
        assert device_properties.get_dot_precision(torch.float32) == ("ieee" if torch.version.hip else "tf32")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert device_properties.get_dot_precision(torch.float32) == "ieee"


def test_saved_preactivations_do_not_cross_clamp_limits(make_call):
    """In bfloat16, 7.01 rounds onto the upper limit, and -0.7002 to the inside of the lower one."""
    clamp = Activation(1, (Step("clamp.default", (Ref(0), -0.7, 7.0)),))
    x, topk_ids, topk_weights, params, experts = make_call(4, k=1, H=16, I=16, activation=clamp, dtype=torch.bfloat16)
    params[0].zero_()[..., :2] = 1
    x[:, :2] = torch.tensor([[7, 0.01], [7, -0.01], [-0.69921875, -0.001], [-0.69921875, 0.001]])
    (grad_x,) = run_training_step(run_layer, x, topk_ids, topk_weights, params, experts, [0])[1:]
    assert (grad_x.float().norm(dim=1) > 1e-6).tolist() == [False, True, False, True]
