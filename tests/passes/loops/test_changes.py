"""A lifted layer matches eager after any change to the code or settings that its loop reads."""

import builtins
import collections
import copy
import types

import graph_models
import loop_models
import numpy
import pytest
import torch
import torch.nn.functional as F
from assertions import fuse_without_inductor
from graph_models import E, H, I
from torch import nn

from moe_compile.passes.loops import method_patching


@pytest.fixture
def x():
    return torch.randn(2, 7, H)


def assert_tracks_update(model, update, x):
    compiled, fused, _ = fuse_without_inductor(model)
    initial_output = compiled(x)
    assert fused
    update()
    assert not torch.allclose(model(x), initial_output, atol=1e-4)
    torch.testing.assert_close(compiled(x), model(x))


class LoopWithHelper(graph_models.PerExpert):
    def run_expert(self, index, rows):
        return self.experts[index](rows)

    def forward(self, x):
        topk_ids, topk_weights = self.route(x)
        y = torch.zeros_like(x)
        for index in range(E):
            mask = topk_ids == index
            y[mask.any(-1)] += self.run_expert(index, x[mask.any(-1)]) * topk_weights[mask][:, None]
        return y


def run_doubled_expert(self, index, rows):
    return 2 * self.experts[index](rows)


PATCHES = {
    "forward": lambda model, patch: patch(LoopWithHelper, "forward", lambda self, x: x),
    "helper": lambda model, patch: patch(LoopWithHelper, "run_expert", run_doubled_expert),
    "helper's code": lambda model, patch: patch(LoopWithHelper.run_expert, "__code__", run_doubled_expert.__code__),
    "helper on the instance": lambda model, patch: patch(
        model, "run_expert", types.MethodType(run_doubled_expert, model)
    ),
    "class": lambda model, patch: patch(
        model, "__class__", type("Other", (LoopWithHelper,), {"run_expert": run_doubled_expert})
    ),
    "expert": lambda model, patch: patch(graph_models.MLP, "forward", lambda self, x: self.down(F.relu(self.up(x)))),
}


@pytest.mark.parametrize("patch", PATCHES)
def test_patched_code_is_guarded(patch, x, monkeypatch):
    model = LoopWithHelper()
    assert_tracks_update(model, lambda: PATCHES[patch](model, monkeypatch.setattr), x)


def test_shared_activation_module_is_guarded(x):
    model, activation = LoopWithHelper(), nn.ReLU()
    model.experts = nn.ModuleList(nn.Sequential(nn.Linear(H, I), activation, nn.Linear(I, H)) for _ in range(E))
    assert_tracks_update(model, lambda: [expert.__setitem__(1, nn.Tanh()) for expert in model.experts[1:]], x)


def test_layers_with_different_weight_tying_match_eager(x):
    model = nn.Sequential(loop_models.WhereLoop(), loop_models.WhereLoop())
    for expert in model[0].experts:
        expert.up.weight = model[0].experts[0].up.weight
    torch.testing.assert_close(fuse_without_inductor(model)[0](x), model(x))


class ConfiguredLoop(LoopWithHelper):
    def run_expert(self, index, rows):
        return self.experts[index](rows) * float(self.config["a"]["b"]["c"]["scale"][0])


@pytest.mark.parametrize(
    "create_sequence",
    [list, collections.deque, collections.UserList, numpy.array, lambda scales: list(map(numpy.float32, scales))],
)
def test_setting_in_nested_container_is_guarded(create_sequence, x):
    model = ConfiguredLoop()
    model.config = {"a": {"b": {"c": {"scale": (scale := create_sequence([2.0]))}}}}
    assert_tracks_update(model, lambda: scale.__setitem__(0, type(scale[0])(3)), x)


@pytest.mark.parametrize(
    "mapping_type",
    [
        types.MappingProxyType,
        collections.UserDict,
        collections.ChainMap,
        pytest.param(
            getattr(builtins, "frozendict", None),
            marks=pytest.mark.skipif(not hasattr(builtins, "frozendict"), reason="requires Python 3.15"),
        ),
    ],
)
def test_setting_in_non_dict_mapping_is_guarded(mapping_type, x):
    def set_scale(scale):
        model.config = mapping_type({"a": {"b": mapping_type({"c": {"scale": [scale]}})}})

    model = ConfiguredLoop()
    set_scale(2.0)
    assert_tracks_update(model, lambda: set_scale(3.0), x)


class SelectsScale(LoopWithHelper):
    def run_expert(self, index, rows):
        return self.experts[index](rows) * (2.0 if self.mode == self.default_mode else 3.0)


@pytest.mark.parametrize(
    "create_marker", [lambda index: object(), slice, lambda index: getattr(builtins, "sentinel", str)(f"MODE_{index}")]
)
def test_setting_without_attributes_is_guarded(create_marker, x):
    model = SelectsScale()
    model.mode = model.default_mode = create_marker(0)
    assert_tracks_update(model, lambda: setattr(model, "mode", create_marker(1)), x)


def test_global_forward_hook_is_guarded(x, request):
    def register_hook():
        hook = nn.modules.module.register_module_forward_hook(
            lambda m, _, y: 2 * y if type(m) is graph_models.MLP else y
        )
        request.addfinalizer(hook.remove)

    assert_tracks_update(loop_models.WhereLoop(), register_hook, x)


@pytest.mark.parametrize("copy_model", [copy.copy, lambda model: model._replicate_for_data_parallel()])
def test_shallow_copy_uses_its_own_attributes(copy_model, x):
    model = loop_models.RepeatScaled()
    fuse_without_inductor(model)[0](x)
    model_copy = copy_model(model)
    model_copy.scale = 2 * model.scale
    torch.testing.assert_close(model_copy(x), 2 * model(x))
    assert method_patching.get_lifted_methods(copy.deepcopy(model), "forward")
