"""The status of each layer in a call, and the warnings or errors that follow."""

import weakref

import pytest
import torch
from torch import nn

from moe_compile import MoECompileError
from moe_compile.report import Declined
from moe_compile.runtime.layer_status import (
    NOT_IN_ONE_GRAPH,
    DiscoveryResult,
    KnownLayer,
    LayerStatus,
    compute_statuses,
    create_diagnostics,
)

FUSED, DECLINED, SKIPPED = LayerStatus


@pytest.mark.parametrize(
    ("has_gathered_op", "has_same_inputs", "expected"),
    [
        (False, True, [FUSED, DECLINED, SKIPPED]),
        (False, False, [FUSED, SKIPPED, SKIPPED]),
        (True, True, [FUSED, SKIPPED, SKIPPED]),
    ],
)
def test_layer_is_declined_only_if_it_certainly_ran_unfused(has_gathered_op, has_same_inputs, expected):
    modules = [nn.Linear(1, 1) for _ in range(3)]
    report = Declined("", NOT_IN_ONE_GRAPH, "")
    layers = [KnownLayer(weakref.ref(module), report, None, module is not modules[2], False) for module in modules]
    weights = [modules[0].weight, *(torch.ones(1) for _ in range(2 * has_gathered_op))]
    fused = [[weakref.ref(weight)] for weight in weights]
    assert [status for _, status in compute_statuses(DiscoveryResult(True, layers), fused, has_same_inputs)] == expected


def test_diagnostics_warn_once_for_each_class_or_raise():
    first, second = (Declined(name, "`clamp`", "model.py:1", "Block") for name in ("0", "1"))
    fragment, skipped = (Declined(name, NOT_IN_ONE_GRAPH, "model.py:2", "Experts") for name in ("0.experts", "2"))
    statuses = [(first, DECLINED), (second, DECLINED), (fragment, DECLINED), (skipped, SKIPPED)]
    diagnostics = create_diagnostics(statuses, None, ())
    assert list(diagnostics) == [first, second]
    assert isinstance(diagnostics[first], UserWarning) and diagnostics[second] is None
    assert create_diagnostics(statuses, None, diagnostics) == {}
    errors = create_diagnostics(statuses, "strict=True", diagnostics)
    assert [type(error) for error in errors.values()] == [MoECompileError] * 3
