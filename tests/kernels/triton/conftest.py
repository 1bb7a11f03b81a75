import pytest
import torch
from factories import assert_matches_reference, make_experts, make_routing

from moe_compile import torch_compat

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def triton_requirement():
    pytest.importorskip("triton.language")
    from moe_compile.kernels.triton import target

    target._plan_launches.cache_clear()  # tests patch settings that are not in the cache key


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture
def make_call():
    """A factory for the arguments (x, topk_ids, topk_weights, params, experts) of a random layer."""

    def make_arguments(T, E=3, k=2, H=24, I=40, **options):
        experts, params = make_experts(E, H, I, device=DEVICE, **options)
        return (torch.randn(T, H).to(params[0]), *make_routing(T, E, k, DEVICE), params, experts)

    return make_arguments


@pytest.fixture
def planned_kernels(monkeypatch):
    """The names of the kernels in the launch plans that the test builds."""
    from moe_compile.kernels.triton.launch import LaunchPlan

    names, add = set(), LaunchPlan.add

    def record_launch(launch_plan, kernel, *args, **kwargs):
        names.add(kernel.__name__)
        add(launch_plan, kernel, *args, **kwargs)

    monkeypatch.setattr(LaunchPlan, "add", record_launch)
    return names


@pytest.fixture
def poisoned_buffers(monkeypatch):
    """Fills every new buffer with NaN, or with an index far out of range."""

    def wrap_allocator(allocate):
        def allocate_poisoned(*args, **kwargs):
            buffer = allocate(*args, **kwargs)
            if buffer.dtype == torch.uint8:  # a workspace: a NaN in each float dtype, and 2³¹ - 2²⁴ or more as an index
                buffer.view(torch.int16).fill_(0x7FFF)
            if buffer.dim() == 0 or buffer.dtype not in (torch.int32, torch.int64):
                return buffer.fill_(torch.nan) if buffer.is_floating_point() else buffer
            return buffer.fill_(2**30)

        return allocate_poisoned

    monkeypatch.setattr(torch_compat, "allocate_matrix", wrap_allocator(torch_compat.allocate_matrix))
    monkeypatch.setattr(torch, "empty", wrap_allocator(torch.empty))
    monkeypatch.setattr(torch.Tensor, "new_empty", wrap_allocator(torch.Tensor.new_empty))


@pytest.fixture
def assert_correct(poisoned_buffers):
    """A function that compares the kernels with the reference, including gradients unless `backward=False`."""

    def assert_matches(*call, **options):
        for _ in range(1 + (DEVICE == "cuda")):  # a plan's second run bypasses Triton's JIT
            assert_matches_reference(*call, kernels="triton", **options)

    return assert_matches
