"""Loops that pass settings to library code, and user code that interrupts a trace."""

import argparse
import dataclasses
import logging
import signal
import types
import weakref

import numpy
import pytest
import torch
from loop_comparison import BaseLoop, E, H, assert_declined, compare_calls, create_tokens
from torch import nn

from moe_compile.passes.loops.api import lift_layers
from moe_compile.passes.loops.layer_discovery import LayerFinder
from moe_compile.passes.loops.monitor import Monitor

logger = logging.getLogger(__name__)


def lift_guards(model):
    (result,) = lift_layers(LayerFinder(model, only_loops=True).discover_layers(((create_tokens(9),), {})), grad=True)
    assert result.lifted_method is not None, result.error.reason
    return result.lifted_method.guards


@dataclasses.dataclass(frozen=True)
class Scaling:
    factor: float = 1.0


NO_SCALING, NO_OPTIONS = Scaling(), types.SimpleNamespace(scale=1)


class ConfiguredLoop(BaseLoop):
    def run_expert(self, index, rows, topk_weights):
        up, _, down = self.experts[index]
        with self.precision, torch.autocast("cpu", enabled=False):
            outputs = down(self.activation(up(rows))) * topk_weights[:, None]
        if logger.isEnabledFor(logging.DEBUG):
            outputs = outputs * 2
        logger.debug("expert %d has the arguments %s", index, self.args)
        if "scale" in self.args or self.scaling != NO_SCALING or self.options != NO_OPTIONS or "a" in self.offsets:
            outputs = outputs * 2
        return outputs


def test_guards_cover_objects_that_library_code_reads(caplog):
    model = ConfiguredLoop(
        activation=torch.ops.aten.relu,
        args=argparse.Namespace(step=0),
        offsets=nn.ParameterDict({"b": torch.ones(H)}),
        options=types.SimpleNamespace(scale=1),
        precision=torch.autocast("cpu", enabled=False),
        scaling=Scaling(),
    )
    guards = lift_guards(model)
    for name, value, expected in [
        ("activation", torch.ops.aten.silu, False),
        ("args", argparse.Namespace(step=0, scale=2.0), False),
        ("args", argparse.Namespace(step=1), True),
        ("offsets", nn.ParameterDict({"a": torch.ones(H)}), False),
        ("options", types.SimpleNamespace(scale=2), False),
        ("options", types.SimpleNamespace(scale=1), True),
        ("precision", torch.autocast("cpu", torch.bfloat16), False),
        ("scaling", Scaling(2.0), False),
        ("scaling", Scaling(), True),
    ]:
        original = getattr(model, name)
        setattr(model, name, value)
        assert guards.check(model) == expected, (name, value)
        setattr(model, name, original)
    assert guards.check(model)
    with caplog.at_level(logging.DEBUG, logger.name):
        assert not guards.check(model)


class DebugStatistics(BaseLoop):
    def run_expert(self, index, rows, topk_weights):
        if logger.isEnabledFor(logging.DEBUG):
            self.last_index = index
        return super().run_expert(index, rows, topk_weights)


def test_write_under_enabled_log_level_is_declined(caplog):
    with caplog.at_level(logging.DEBUG, logger.name):
        assert_declined(DebugStatistics(), "`last_index`")


class ArrayScales(BaseLoop):
    def run_expert(self, index, rows, topk_weights):
        return super().run_expert(index, rows, topk_weights) * float(self.scales[index])


class ArrayAblation(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = ArrayScales(scales=numpy.ones(E))

    def forward(self, x, ablated_index=None):
        if ablated_index is not None:
            self.layer.scales[ablated_index] = 0.0
        return self.layer(x)


def test_array_mutated_by_traced_caller_matches_eager():
    compare_calls(ArrayAblation(), create_tokens(9), (create_tokens(9), 1))


class ScalarBuffers(BaseLoop):
    def select_tokens(self, topk_ids, index):
        is_enabled = torch.tensor([expert.is_enabled for expert in self.experts])
        return torch.where((topk_ids == index) & is_enabled[index])


def test_buffers_read_by_tensor_constructor_are_declined():
    model = ScalarBuffers()
    for index in range(E):
        model.experts[index].register_buffer("is_enabled", torch.tensor(True))
    assert_declined(model, "other tensors")


class InterruptedLoop(BaseLoop):
    """No other test has lifted this class, so no cached method is reused."""


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="requires SIGUSR1")
def test_signal_handler_and_finalizers_do_not_decline_layer(monkeypatch, request):
    events = []

    def record_event(name):
        events.append(name)

    def handle_collection(reference):
        record_event("weakref")

    class Resource:
        def __del__(self):
            record_event("__del__")

    previous_handler = signal.signal(signal.SIGUSR1, lambda *_: record_event("signal"))
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, previous_handler))
    start_step = Monitor.start_step

    def start_and_interrupt_step(*args):
        start_step(*args)
        resource = Resource()
        reference = weakref.ref(resource, handle_collection)
        del resource, reference
        signal.raise_signal(signal.SIGUSR1)

    # The patch must count as library code, or its own frame would decline the layer.
    patched_method = types.FunctionType(
        start_and_interrupt_step.__code__,
        globals() | {"__name__": "signal"},
        closure=start_and_interrupt_step.__closure__,
    )
    monkeypatch.setattr(Monitor, "start_step", patched_method)
    lift_guards(InterruptedLoop())
    assert set(events) == {"__del__", "signal", "weakref"}
