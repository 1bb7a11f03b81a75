"""Models that use recent language features: deferred annotations, type parameters, frozendict and lazy imports."""

import builtins
import importlib
import sys
import textwrap
import types

import pytest
import torch
from assertions import assert_same_as_eager, fuse_without_inductor
from graph_models import H

import moe_compile
from moe_compile.python_compat import get_signature
from moe_compile.runtime.model_discovery import find_reachable_models

requires_python_314 = pytest.mark.skipif(sys.version_info < (3, 14), reason="requires Python 3.14")
requires_python_315 = pytest.mark.skipif(sys.version_info < (3, 15), reason="requires Python 3.15")

HELPER_SOURCE = """
import torch

def run_experts(layer{annotation}, x, ids, weights){returns}:
    y = torch.zeros_like(x)
    for index, expert in enumerate(layer.experts):
        token, choice = torch.where(ids == index)
        y[token] += expert(x[token]) * weights[token, choice, None] * {scale}
    return y
"""
MODEL_SOURCE = """
import graph_models

class Model(graph_models.PerExpert):
    def forward{type_parameters}(self, x{annotation}){returns}:
        {statement}
        flat = x.flatten(0, 1)
        ids, weights = self.route(flat)
        return run_experts(self, flat, ids, weights).view_as(x)
"""
DEFAULT_FIELDS = {"annotation": "", "returns": "", "scale": "1", "type_parameters": "", "statement": "pass"}


@pytest.fixture
def import_model(tmp_path, monkeypatch):
    """Return a function that writes `user_model`, `user_helper` and `user_settings`, and imports `user_model`."""

    def write_and_import(model_header="from user_helper import run_experts", helper_header="", **fields):
        fields = DEFAULT_FIELDS | fields
        (tmp_path / "user_model.py").write_text(textwrap.dedent(model_header) + MODEL_SOURCE.format(**fields))
        (tmp_path / "user_helper.py").write_text(helper_header + HELPER_SOURCE.format(**fields))
        (tmp_path / "user_settings.py").write_text("SCALE = 2.0\nCALLS = []\n")
        importlib.invalidate_caches()
        return importlib.import_module("user_model")

    monkeypatch.syspath_prepend(tmp_path)
    yield write_and_import
    for name in ("user_model", "user_helper", "user_settings"):
        sys.modules.pop(name, None)


@pytest.fixture
def x():
    return torch.randn(2, 7, H)


def assert_fused_and_equal(model, x):
    compiled, fused, declined = fuse_without_inductor(model)
    assert_same_as_eager(compiled, model, x)
    assert (fused, declined) == ([""], [])


@requires_python_314
def test_undefined_annotations_compile(import_model, x, no_inductor):
    model = import_model(annotation=": Undefined", returns=" -> Undefined").Model()
    assert_same_as_eager(torch.compile(model, backend="moe", options={"strict": True}), model, x)
    assert list(get_signature(model.forward).parameters) == ["x"]


@requires_python_314
def test_undefined_annotations_export_to_onnx(import_model, x, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = import_model(annotation=": Undefined", returns=" -> Undefined").Model().eval()
    moe_compile.export_onnx(model, (x,), tmp_path / "model.onnx")
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), model(x))


def test_generic_method_is_lifted(import_model, x):
    module = import_model(helper_header="T = object", type_parameters="[T]", annotation=": T", returns=" -> T")
    assert_fused_and_equal(module.Model(), x)


def test_nested_function_with_postponed_annotations_is_lifted(import_model, x):
    header = "from __future__ import annotations\nfrom user_helper import run_experts"
    statement = "def double(value: Undefined) -> Undefined: return 2 * value\n        x = double(x)"
    assert_fused_and_equal(import_model(header, statement=statement).Model(), x)


@pytest.mark.parametrize("type_name", ["MappingProxyType", pytest.param("frozendict", marks=requires_python_315)])
def test_dry_run_does_not_mutate_items_of_read_only_mapping(type_name, import_model, x):
    mapping_type = getattr(types, type_name, None) or getattr(builtins, type_name)
    module = import_model(statement="self.state['calls'].append(1), STATE['calls'].append(1)")
    model = module.Model()
    model.state, module.STATE = mapping_type({"calls": []}), mapping_type({"calls": []})
    moe_compile.prepare(model, (x,))
    assert model.state["calls"] == module.STATE["calls"] == []


@requires_python_315
def test_setting_in_lazily_imported_module_is_guarded(import_model, x):
    model = import_model(helper_header="lazy import user_settings", scale="user_settings.SCALE").Model()
    compiled, fused, declined = fuse_without_inductor(model)
    initial_output = compiled(x)
    importlib.import_module("user_settings").SCALE = 6.0
    torch.testing.assert_close(compiled(x), 3 * initial_output)
    assert (fused, declined) == (["", ""], [])


@requires_python_315
def test_loop_in_lazily_imported_function_is_lifted(import_model, x):
    assert_fused_and_equal(import_model("lazy from user_helper import run_experts").Model(), x)


@requires_python_315
def test_unused_lazy_import_of_missing_module_is_ignored(import_model, x):
    header = "lazy import missing_module\nfrom user_helper import run_experts"
    assert_fused_and_equal(import_model(header, statement="if x.is_cuda: missing_module.check(x)").Model(), x)


@requires_python_315
def test_dry_run_does_not_mutate_lazily_imported_list(import_model, x):
    header = "lazy from user_settings import CALLS\nfrom user_helper import run_experts"
    moe_compile.prepare(import_model(header, statement="CALLS.append(1)").Model(), (x,))
    assert importlib.import_module("user_settings").CALLS == []


@requires_python_315
def test_lazily_imported_model_is_reachable(import_model):
    module = import_model("lazy from user_settings import MODEL\ndef predict(x): return MODEL(x)")
    model = importlib.import_module("user_settings").MODEL = module.Model()
    assert find_reachable_models(module.predict) == [model]
