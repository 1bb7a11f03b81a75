"""The files, summary and errors of `export_onnx`."""

import collections
import copy
import dataclasses
import errno
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import graph_models
import onnx
import pytest
import torch
from graph_models import E, H
from onnx_utils import assert_close, create_counting_reference, get_op_types, load_onnx
from torch import nn

import moe_compile
from moe_compile import MoECompileError, export_onnx
from moe_compile.cli.main import main
from moe_compile.export import api, atomic_write, capture, serialization
from moe_compile.export.onnx import layer_lowering
from moe_compile.export.signature import create_signature

pytestmark = pytest.mark.usefixtures("cached_matches")

X = torch.linspace(-3, 3, 14 * H).sin().view(2, 7, H)


class LayerCalledTwice(nn.Module):
    """One layer that is called twice, in a module that passes structured inputs and outputs."""

    def __init__(self):
        super().__init__()
        self.layer = graph_models.Gather()

    def forward(self, batch, scale=1.0):
        return {"y": self.layer(self.layer(batch["x"]) + batch["shift"]) * scale, "loss": None}


def create_layer():
    return graph_models.Gather(), (X,)


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def test_export_upcasts_bfloat16_and_writes_external_data(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(api, "_MIN_EXTERNAL_BYTES", 0)
    model, path = LayerCalledTwice().bfloat16(), tmp_path / "new" / "model.onnx"
    example = {"x": X.bfloat16(), "shift": X.bfloat16()}
    state, rng_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    summary = export_onnx(model, (example,), path, kwargs={"scale": 2.0}, capacity_factor=1.0)

    assert [layer.name for layer in summary.layers] == ["layer", "layer"]
    assert model.training and torch.equal(rng_state, torch.get_rng_state())
    assert_close(model.state_dict(), state, 0)
    assert sorted(read_files(path.parent)) == ["model.onnx", "model.onnx.data"]
    assert summary.files[0].stat().st_size == 4 * sum(w.numel() for w in model.parameters() if w.dim() == 3)
    assert [info.name for info in onnx.load(path).graph.input] == ["batch.x", "batch.shift"]
    upcast = {name: tensor.float() for name, tensor in example.items()}
    expected, drop_counts = create_counting_reference(model.float().eval(), {"capacity_factor": 1.0})(upcast, 2.0)
    assert_close(load_onnx(path)(*upcast.values()), [expected["y"], torch.tensor(drop_counts)])
    stdout = capsys.readouterr().out
    assert "capacity 4" in stdout and f"{sum(drop_counts) / 56:.2%}" in stdout
    assert re.search("4 bfloat16 tensors .* converted to float32", stdout)


def test_signature_names_tensors_in_every_container():
    Pair = collections.namedtuple("Pair", "first second")
    Result = dataclasses.make_dataclass("Result", ["total", "pair"])

    class Model(nn.Module):
        def forward(self, batch, previous):
            assert isinstance(batch, collections.UserDict) and batch["scale"] == 2
            return Result(batch["x"] + previous.total, Pair(previous.pair.second[0], None))

    args = (collections.UserDict(x=X, scale=2), Result(X, Pair(None, [X])))
    sizes = {"batch": {"x": {-2: "length"}}, "previous": (["rows"], None)}
    signature = create_signature(Model(), args, {}, sizes, None)
    assert list(signature.example) == ["batch.x", "previous.total", "previous.pair.second.0"]
    assert signature.dynamic_sizes == {"batch.x": {1: "length"}, "previous.total": {0: "rows"}}
    outputs = signature.call_model(Model(), {"previous.pair.second.0": X * 4, "previous.total": X * 2, "batch.x": X})
    assert_close(outputs, {"total": X * 3, "pair.first": X * 4})


def test_export_handles_autocast_compiled_submodule_and_unused_layer(tmp_path):
    class Model(nn.ModuleList):
        def forward(self, x):
            self[0](x)
            with torch.autocast("cpu", enabled=False):  # all keys of the first token are masked
                x = x + nn.functional.scaled_dot_product_attention(*[x[None]] * 3, torch.ones(7, 7).tril(-1).bool())[0]
            return self[2](x + self[1](x))

    uncompiled, path = Model(graph_models.Gather() for _ in range(3)).eval(), tmp_path / "model.onnx"
    model = Model([uncompiled[0], torch.compile(uncompiled[1], backend="moe"), uncompiled[2]])
    with torch.autocast("cpu"):
        summary = export_onnx(model, (X,), path, capacity_factor=1.0)
    assert [layer.name for layer in summary.layers] == ["1", "2"] and model[1] is not uncompiled[1]
    expected, drop_counts = create_counting_reference(uncompiled, {"capacity_factor": 1.0})(X)
    assert_close(load_onnx(path)(X), [expected, torch.tensor(drop_counts[1:])])


def test_router_cast_in_forward_does_not_modify_original_model(tmp_path):
    class Casting(graph_models.Gather):
        def route(self, x):
            self.router = self.router.to(torch.float32)
            ids, weights = super().route(x.float())
            return ids, weights.half()

    model = Casting().half()
    assert export_onnx(model, (X.half(),), tmp_path / "model.onnx", capacity_factor=1.0).error < 1e-2
    assert model.router.weight.dtype == torch.float16


def test_float16_stays_float16(tmp_path):
    model, path = graph_models.Gather().half().eval(), tmp_path / "model.onnx"
    export_onnx(model, (X.half(),), path, capacity_factor=1.0)
    x = torch.randn(2, 7, H).half()
    assert_close(load_onnx(path)(x)[0], create_counting_reference(model, {"capacity_factor": 1.0})(x)[0], 1e-2)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"capacity_factor": 1.0, "options": {"capacity_factor": 2.0}}, ValueError, "conflicts"),
        ({"capacity_factor": 1.0, "options": {"expert_capacity": 2}}, ValueError, "not both"),
        ({"capacity_factor": 0}, ValueError, "above 0"),
        ({"capacity_factor": 1.0, "dynamic_shapes": ({0: "batch"},)}, ValueError, "static"),
        ({"dynamic_shapes": {"y": {0: "batch"}}}, MoECompileError, "'y'"),
        ({"dynamic_shapes": ({3: "batch"},)}, MoECompileError, "names 3"),
        ({"args": X}, TypeError, "tuple"),
        ({"args": (object(),)}, MoECompileError, "cannot take"),
        ({"model": graph_models.Gather().to("meta")}, MoECompileError, "meta"),
        ({"model": nn.Linear(H, H), "capacity_factor": 1.0}, MoECompileError, "no MoE layer"),
        ({"model": nn.Linear(H, H), "options": {"strict": True}}, MoECompileError, "no MoE layer"),
    ],
)
def test_invalid_arguments_write_nothing(keywords, error, message, tmp_path):
    with pytest.raises(error, match=message):
        export_onnx(
            **{"model": graph_models.Gather(), "args": (X,), "path": tmp_path / "new" / "model.onnx", **keywords}
        )
    assert not read_files(tmp_path)


class SoftmaxActivation(graph_models.Gather):
    def act(self, gate, up):
        return gate.softmax(-1) * up


class SoftmaxActivationLoop(SoftmaxActivation):
    def forward(self, x):
        flat = x.view(-1, H)
        ids, weights = self.route(flat)
        y = torch.zeros_like(flat)
        for expert in ids.unique().tolist():
            token, choice = torch.where(ids == expert)
            hidden = self.act(flat[token] @ self.w1[expert].T, flat[token] @ self.w3[expert].T)
            y.index_add_(0, token, hidden @ self.w2[expert].T * weights[token, choice, None])
        return y.view_as(x)


class FilteredOutput(graph_models.Gather):
    def forward(self, x):
        y = super().forward(x)
        return y[y > 0]


class FilteredInput(nn.Sequential):
    def __init__(self):
        super().__init__(graph_models.Gather())

    def forward(self, x):
        return self[0](x[x[..., 0] > 0])


@pytest.mark.parametrize(
    ("model_class", "message"),
    [
        (SoftmaxActivation, "declined"),
        (SoftmaxActivationLoop, "declined"),
        (FilteredOutput, "NonZero .* depends on the data"),
        (FilteredInput, "number of tokens"),
    ],
)
def test_export_raises_if_capacity_cannot_apply(model_class, message, tmp_path):
    with pytest.raises(MoECompileError, match=message):
        export_onnx(model_class(), (X,), tmp_path / "model.onnx", capacity_factor=1.0)


def test_declined_loop_raises_instead_of_freezing_routing(tmp_path):
    with pytest.warns(UserWarning, match="is not fused"), pytest.raises(MoECompileError, match="declined"):
        export_onnx(SoftmaxActivationLoop(), (X,), tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("sizes", "branch", "message", "valid_shape", "invalid_shape"),
    [
        ({1: "n"}, lambda b, n: b * n > 100, "n <= 50", (2, 50), (2, 51)),
        ({0: "b", 1: "n"}, lambda b, n: b * n > 100, r"(b\*n|n\*b) <= 100", (4, 25), (3, 34)),
        ({0: "b", 1: "n"}, lambda b, n: b * n > 9, r"(b\*n|n\*b) > 9", (5, 2), (3, 3)),
        ({0: "b", 1: "n"}, lambda b, n: (b * n - 9) // 4 >= 0, r".*//4.*", (3, 3), (2, 4)),
    ],
)
def test_graph_rejects_sizes_that_take_another_branch(sizes, branch, message, valid_shape, invalid_shape, tmp_path):
    class Branching(nn.Module):
        def forward(self, x):
            return x * (2 if branch(*x.shape[:2]) else 1)

    with pytest.warns(UserWarning, match=f"only for {message}$"):
        export_onnx(Branching(), (X,), tmp_path / "model.onnx", dynamic_shapes=(sizes,))
    run, x = load_onnx(tmp_path / "model.onnx"), torch.randn(*valid_shape, X.shape[2])
    assert_close(run(x)[0], Branching()(x))
    with pytest.raises(Exception, match=f"needs {message}"):
        run(torch.randn(*invalid_shape, X.shape[2]))


def make_routing_constant(monkeypatch):
    emit_placeholder = capture._emit_placeholder

    def emit_constant_routing(layer_index, x, topk_ids, *rest):
        return emit_placeholder(layer_index, x, torch.arange(topk_ids.numel()).view(topk_ids.shape) % E, *rest)

    monkeypatch.setattr(capture, "_emit_placeholder", emit_constant_routing)
    return MoECompileError, "routed differently"


def break_combine(monkeypatch):
    combine = layer_lowering._combine_outputs
    monkeypatch.setattr(
        layer_lowering, "_combine_outputs", lambda lowering, results, *rest: combine(lowering, results[::-1], *rest)
    )
    return MoECompileError, "output differs"


def simulate_full_disk(monkeypatch):
    def raise_disk_full(self, tensors):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(serialization._WeightFile, "add_tensors", raise_disk_full)
    return OSError, "No space"


@pytest.mark.parametrize("inject_fault", [make_routing_constant, break_combine, simulate_full_disk])
def test_failed_export_keeps_existing_file(inject_fault, tmp_path, monkeypatch):
    (tmp_path / "model.onnx").write_bytes(b"earlier")
    error, message = inject_fault(monkeypatch)
    with pytest.raises(error, match=message):
        export_onnx(graph_models.Gather(), (X,), tmp_path / "model.onnx", capacity_factor=1.0)
    assert read_files(tmp_path) == {"model.onnx": b"earlier"}


def test_router_tie_passes_verification(tmp_path):
    model = graph_models.Gather()
    nn.init.zeros_(model.router.weight)  # torch and ONNX break this tie differently
    assert export_onnx(model, (X,), tmp_path / "model.onnx").error < 1e-5


@pytest.mark.parametrize("move_count", range(5))
def test_interrupt_restores_every_file(move_count, tmp_path, monkeypatch):
    original_files, replace, moves = {"weights": b"1", "graph": b"2"}, os.replace, iter(range(100))
    for name, data in original_files.items():
        (tmp_path / name).write_bytes(data)

    def replace_and_interrupt(source, destination):
        replace(source, destination)
        if next(moves) == move_count:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", replace_and_interrupt)
    with pytest.raises(KeyboardInterrupt), atomic_write.create_staging_directory(tmp_path, []) as staging:
        staged = [staging / name for name in ("weights", "new graph", "graph")]
        for file in staged:
            file.write_bytes(b"new")
        atomic_write.publish_files(staged)
    assert read_files(tmp_path) == original_files


def test_backup_is_kept_if_restore_fails(tmp_path, monkeypatch):
    (tmp_path / "graph").write_bytes(b"earlier")
    replace = os.replace

    def replace_or_interrupt(source, destination):
        if destination.name == "graph":
            raise KeyboardInterrupt
        replace(source, destination)

    monkeypatch.setattr(os, "replace", replace_or_interrupt)
    with pytest.raises(KeyboardInterrupt), atomic_write.create_staging_directory(tmp_path, ["graph"]) as staging:
        (staging / "graph").write_bytes(b"new")
        atomic_write.publish_files([staging / "graph"])
    assert list(read_files(tmp_path).values()) == [b"earlier"]


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_sigterm_cleans_up_before_terminating(tmp_path):
    program = """if True:
        import pathlib, runpy, signal, sys
        with runpy.run_path(sys.argv[1])["create_staging_directory"](pathlib.Path(sys.argv[2]), []) as scratch:
            (scratch / "weights").touch()
            signal.raise_signal(signal.SIGTERM)
    """
    result = subprocess.run([sys.executable, "-c", program, atomic_write.__file__, tmp_path / "new"], check=False)
    assert result.returncode == -signal.SIGTERM and not read_files(tmp_path)


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_only_regular_files_are_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "model.onnx.data").mkdir()
    messages = {"pipe": "not a regular", "pipe/a/b.onnx": "not a directory", "model.onnx": "is a directory"}
    for name, message in messages.items():
        with pytest.raises(OSError, match=message):
            export_onnx(graph_models.Gather(), (X,), tmp_path / name)
    assert (tmp_path / "pipe").is_fifo() and len(list(tmp_path.iterdir())) == 2


def test_export_command_prints_json_and_checks_suffix(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    path = tmp_path / "model.onnx"
    assert main(["export", "test_files:create_layer", str(path), "--capacity-factor", "1.5", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["files"] == [str(path)] and result["layers"][0]["capacity"] == 7
    assert main(["export", "test_files:create_layer", str(tmp_path / "directory")]) == 1
    assert "must end in .onnx" in capsys.readouterr().err


def test_benchmark_times_every_implementation(capsys):
    assert main(["bench", "16,8,4,2", "--onnx", "--tokens", "8", "--routing", "even", "--budget", "0", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    layer_names = [list(result["seconds"]) for result in results if result["kind"] == "layer"]
    assert layer_names[0] == ["ours, capped", "every expert"] and layer_names[1][0] == "ours, dropless"
    timed = {name for result in results for name in result.get("seconds", ())}
    assert timed == {"ours, capped", "every expert", "ours, dropless", "com.microsoft.MoE"}
    assert sum(bool(result.get("export") and result.get("load")) for result in results) == 4


def test_docs_list_operators_of_capped_layer(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
    listed = set(re.findall(r"`(\w+)`", manual.partition("## Operators")[2].partition("\n## ")[0]))
    settings = {"capacity_factor": 0.9, "priority": "score", "overflow": "reroute", "renormalize": True}
    moe_compile.export_onnx(graph_models.Gather(), (X,), tmp_path / "model.onnx", options=settings)
    assert get_op_types(tmp_path / "model.onnx") - listed <= {"Softmax"}  # Softmax is in the router
