import argparse
import json
import math
import os
import subprocess
import sys

import pytest

from moe_compile.bench import results
from moe_compile.cli import model_loading, output
from moe_compile.cli.main import main, parse_arguments
from moe_compile.errors import MoECompileError

FACTORIES = """
import torch
import graph_models

def print_and_create():
    print("building")
    return graph_models.Gather(), (torch.randn(2, 5, graph_models.H),)

def create_dense():
    return torch.nn.Linear(3, 3), (), {"input": torch.randn(3)}

def create_without_inputs():
    return graph_models.Gather()

def create_with_input_list():
    return graph_models.Gather(), [torch.randn(5, graph_models.H)]

def raise_key_error():
    raise KeyError("size")

def raise_system_exit():
    raise SystemExit(0)

def raise_interrupt():
    raise KeyboardInterrupt
"""


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    (tmp_path / "my_factories.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_help_does_not_import_torch():
    script = """if True:
        import contextlib, sys
        from moe_compile.cli.main import main
        for command in ([], ["explain"], ["bench"], ["export"], ["tune"]):
            with contextlib.suppress(SystemExit):
                main([*command, "--help"])
        sys.exit("torch" in sys.modules)
    """
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert process.stdout.count("usage: moe-compile") == 5


def test_stdout_contains_only_json(capsys):
    assert (
        main(
            ["explain", "my_factories:print_and_create", "--json", "-o", "capacity_factor=1.5", "-o", "priority=score"]
        )
        == 0
    )
    out, err = capsys.readouterr()
    (layer,) = json.loads(out)["fused"]
    assert (layer["num_experts"], layer["top_k"], layer["capacity"]) == (6, 2, 5)
    assert "building" in err


@pytest.mark.parametrize(("options", "status"), [([], 0), (["-o", "strict=True"], 1)])
def test_no_layer_fails_only_when_strict(options, status, capsys):
    assert main(["explain", "my_factories:create_dense", *options]) == status
    assert "No MoE layer" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("explain nowhere:model", "cannot import nowhere"),
        ("explain my_factories:other", "no function or class 'other'"),
        ("explain my_factories:create_without_inputs", "needs example inputs"),
        ("explain my_factories:create_with_input_list", "it returned (Gather, list)"),
        ("explain my_factories:raise_key_error", "KeyError: 'size'\nAdd --traceback"),
        ("explain my_factories:raise_system_exit", "SystemExit: 0"),
        ("explain my_factories.py:print_and_create", "package.module:print_and_create"),
        ("explain ./some/file.py:print_and_create", "package.module:print_and_create"),
        ("explain ./missing", "is not a directory"),
        ("tune ./missing --data my_factories.py", "is not a directory"),
        ("tune my_factories:print_and_create --device meta", "only `explain`"),
        ("export my_factories:print_and_create a.onnx --dynamic 3", "--dynamic 3"),
        ("bench granite --chart chart.doc", "its suffix"),
        ("bench granite --out .", "directory"),
        ("explain my_factories:print_and_create -o capacity_facter=2", "the nearest is 'capacity_factor'"),
        ("explain my_factories:print_and_create --device abacus", "--device abacus"),
        ("bench granit", "the nearest is 'granite'"),
        ("bench 64,32,8", "four sizes"),
        ("bench 64,32,2,8", "k must be less than E"),
        ("bench granite --skip grouped", "the baselines are"),
        ("bench granite -o mode=reduce-overhead", "--graph-tokens"),
        ("bench my_factories:print_and_create --backward", "are for layers"),
        ("bench missing.jsonl", "missing.jsonl"),
    ],
)
def test_user_error_prints_message_without_traceback(arguments, message, capsys):
    assert main(arguments.split()) == 1
    out, err = capsys.readouterr()
    assert message in err and not out and "Traceback" not in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench granite --tokens 0", "'0' is not a positive integer"),
        ("bench granite --budget inf", "'inf' is not a number of seconds"),
        ("tune model --max-drop-rate 100%", "'100%' is not a fraction"),
        ("tune model --factors 1,x", "'1,x' is not a list of numbers"),
        ("tune model --encoding none", "'none' is not an encoding"),
        ("explain model -o strict", "'strict' is not of the form KEY=VALUE"),
        ("explain model -o =1", "'=1' is not of the form KEY=VALUE"),
    ],
)
def test_invalid_argument_exits_with_status_2(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments(arguments.split())
    assert message in capsys.readouterr().err


def test_interrupt_exits_with_status_130(capsys):
    assert main(["explain", "my_factories:raise_interrupt"]) == 130
    assert capsys.readouterr() == ("", "moe-compile: interrupted\n")


def test_json_has_no_nan(capsys):
    output.print_result(argparse.Namespace(json=True, stdout=sys.stdout), "", {"metric": [math.nan, math.inf, 1.5]})
    assert json.loads(capsys.readouterr().out) == {"metric": [None, None, 1.5]}


def test_subprocess_handles_unusual_stdout(tmp_path):
    """Covers a library that writes to file descriptor 1, an ASCII terminal, and a closed pipe."""
    results.append_result(tmp_path / "a.jsonl", results.ModelResult("Model", "Machine", "ours", forward=1.0))
    script = """if True:
        import os, sys
        from moe_compile.bench import reporting
        from moe_compile.cli.main import main
        format_tables = reporting.format_tables
        reporting.format_tables = lambda results: os.write(1, b"noise") and format_tables(results)
        sys.exit(main(["bench", "a.jsonl", *sys.argv[1:]]))
    """

    def run_script(*flags, stdout=subprocess.PIPE):
        command, env = [sys.executable, "-c", script, *flags], {**os.environ, "PYTHONIOENCODING": "ascii"}
        return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=env)

    assert json.loads(run_script("--json").stdout)[0]["forward"] == 1
    assert "1.00?" in run_script().stdout
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed_pipe:
        process = run_script(stdout=closed_pipe)
    assert (process.returncode, process.stderr) == (141, "noise")


def test_missing_extra_error_names_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["explain", "."]) == 1
    assert 'pip install ".[transformers]"' in capsys.readouterr().err


@pytest.fixture
def model_directory(tmp_path):
    pytest.importorskip("transformers")
    import hf_models

    hf_models.create_tiny_model("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("flags", ["--dtype float16", "--random-weights", "--device meta"])
def test_explain_loads_model_directory(flags, model_directory, capsys):
    if "--dtype" not in flags:
        (model_directory / "model.safetensors").unlink()
    assert main(["explain", "model", *flags.split()]) == 0
    assert "1 of 1 MoE layers fused" in capsys.readouterr().out


def test_missing_tokenizer_or_corrupt_weights_prints_error(model_directory, capsys):
    assert main(["tune", "model", "--data", "my_factories.py"]) == 1
    assert "cannot load the tokenizer of model" in capsys.readouterr().err
    (model_directory / "model.safetensors").write_text("a pointer of Git LFS")
    assert main(["explain", "model"]) == 1
    assert "cannot load model:" in capsys.readouterr().err


def test_custom_generate_and_hub_kernels_require_trust(model_directory):
    (model_directory / "custom_generate").mkdir()
    (model_directory / "custom_generate" / "generate.py").write_text("raise SystemExit('it ran')")
    model_loading.load_pretrained("model", False, None, False)
    keys = ["attn_implementation", "_attn_implementation"]  # which key is read depends on the transformers version
    config = json.loads((model_directory / "config.json").read_text())
    (model_directory / "config.json").write_text(json.dumps(config | dict.fromkeys(keys, "owner/kernel")))
    with pytest.raises(MoECompileError, match="--trust-remote-code"):
        model_loading.load_pretrained("model", False, None, False)


def test_custom_model_code_requires_trust(tmp_path, capsys):
    pytest.importorskip("transformers")
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "homemade.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "homemade.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    assert main(["explain", "."]) == 1
    assert "--trust-remote-code" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
