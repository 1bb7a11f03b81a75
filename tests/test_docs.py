"""Runs the docs' Python blocks and the examples not tested elsewhere, and validates the docs' commands and links."""

import importlib
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers
from hf_models import create_tiny_model

from moe_compile import options
from moe_compile.cli.main import main, parse_arguments

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if extract_code_blocks(page)], ids=lambda page: page.name)
def test_python_blocks_run(page, aot_only, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"  # a file, since loops are lifted from their source
    script.write_text("\n".join(extract_code_blocks(page)), "utf-8")
    assert "torch" in runpy.run_path(str(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_shell_commands_parse(page):
    """The commands need a download or take minutes, so they are only parsed."""
    lines = "".join(extract_code_blocks(page, "sh")).replace("\\\n", " ").splitlines()
    lines += re.findall(r"`(moe-compile \w+ [^`]* --[^`]+)`", page.read_text("utf-8"))
    for words in (shlex.split(line, comments=True) for line in lines):
        if words[:1] == ["moe-compile"] and "--help" not in words:
            options.parse_options(parse_arguments(words[1:]).options)
        assert all((ROOT / word).exists() for word in words if word.startswith(("examples/", "scripts/", "tests/")))


def test_documented_factory_is_fused(tmp_path, monkeypatch):
    (tmp_path / "documented.py").write_text(extract_code_blocks(ROOT / "docs" / "cli.md")[0], "utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["explain", "documented:create_model", "-o", "strict=true"]) == 0


def test_every_example_has_a_test():
    tests = "".join(file.read_text("utf-8") for file in (ROOT / "tests").rglob("*.py"))
    assert [example.name for example in (ROOT / "examples").glob("*.py") if example.name not in tests] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:)([\w./-]+)[)#]", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run_main(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        assert not importlib.import_module(Path(name).stem).main()
        return capsys.readouterr().out

    return run_main


def test_quickstart_example_fuses_layer(run_example):
    assert "1 of 1 MoE layers fused" in run_example("quickstart.py")


def test_train_example_matches_eager_and_plots(run_example, aot_only, tmp_path):
    assert "The maximum difference" in run_example("train.py", "--steps", 10)
    assert (tmp_path / "training.png").exists()


def test_granite_example_generates_eager_text(run_example, no_inductor, tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(index): index for index in range(96)}, "5"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_input_names=names).save_pretrained(tmp_path)
    create_tiny_model("granitemoe").save_pretrained(tmp_path)
    stdout = run_example("granite.py", "--model", tmp_path, "--tokens", 4)
    assert "2 of 2 MoE layers fused" in stdout and "The texts are equal" in stdout


def test_loop_layer_example_fuses_layer(run_example, no_inductor):
    assert "1 of 1 MoE layers fused" in run_example("loop_layer.py", "--sizes", 16, 8, 4, 2, "--tokens", 3)


def test_lifting_cost_example_runs(run_example):
    assert "2 layers" in run_example("lifting_cost.py", "--layers", 2, "--experts", 10)


def test_first_call_example_runs(run_example, no_inductor, tmp_path):
    create_tiny_model("granitemoe", num_hidden_layers=1).save_pretrained(tmp_path)
    assert "the second call took" in run_example("first_call.py", "--model", tmp_path, "--scope", "moe_layers")
    assert len(no_inductor) == 1
