"""Builds every MoE family of the installed transformers at a tiny size, and writes which ones are fused.

    python scripts/families.py [--out docs/families.md] [MODEL_TYPE ...]

The exit status is 1 if any result differs from eager's.
"""

from __future__ import annotations

import argparse
import copy
import inspect
import re
import sys
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_MAPPING

from moe_compile import options
from moe_compile.ops.layer_call import MoECall
from moe_compile.python_compat import get_signature
from moe_compile.report import Declined, format_table
from moe_compile.runtime.interpreter import intercept_layers
from moe_compile.utils.numerics import compute_relative_error

# Reduced config values, by a pattern of the key. The first match applies.
_REDUCED_VALUES = {
    r"vocab_size.*|.*_vocab_size": 128,
    r"(n|num)_(shared|zero)_experts?|.*shared_experts|moe_num_shared_experts|zero_expert_num": 1,
    r".*(experts_per_tok(en)?|top_?k|selected_experts|moe_k|top_k_experts)": 2,
    r"topk_groups?|n_groups?|num_expert_groups?|mamba_n_groups": 1,
    r"(.*_)?(n|num)_(local_|routed_)?experts": 8,
    r"hidden_size|d_model|n_embd|embedding_dim|hidden_size_per_layer_input": 64,
    r".*(intermediate_size(_mlp)?|ffn_hidden_size|ffn_dim|d_ff|ffn_size)": 48,
    r".*(attention_heads|key_value_heads|kv_heads|n_heads|num_heads|key_heads|value_heads)": 4,
    r".*(lora_rank|latent_size)": 32,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index|num_kv_shared_layers": 0,
    r".*_token_(id|index)": 1,
}
_LAYER_COUNT_KEY = re.compile(r"num_hidden_layers|n_layers|num_layers|(num_)?(en|de)coder_layers")
_MOE_FLAGS = ("enable_moe_block", "is_moe", "use_moe")


class FamilyResult(NamedTuple):
    family: str
    weights: str
    result: str
    reason: str


def find_moe_families() -> list[str]:
    """Return the text model types whose config has a number of experts."""
    families = []
    for family in sorted(CONFIG_MAPPING.keys()):
        directory = Path(transformers.__file__).parent / "models" / model_type_to_module_name(family)
        if any(
            re.search(r"class \w*(Experts|Moe\w*Block|MoE)\b", f.read_text("utf-8"))
            for f in directory.glob("modeling_*.py")
        ):
            source = inspect.getsource(CONFIG_MAPPING[family])
            if re.search(r"_experts\b|ffn_config", source):
                families.append(family)
    return families


def reduce_settings(settings: dict[str, Any], layer_count: int | None, reduce_heads: bool) -> dict[str, Any]:
    """Return reduced values for a config's `settings`. With `reduce_heads`, also reduce the head dimensions.

    `layer_count=None` keeps the number of layers. Per-layer lists are truncated, or left for the config to derive.
    """
    original_layer_count = next((value for key, value in settings.items() if _LAYER_COUNT_KEY.fullmatch(key)), None)
    reduced: dict[str, Any] = {}
    for key, old in settings.items():
        new = next((value for pattern, value in _REDUCED_VALUES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(old, dict) and key.endswith("_config") and old:
            reduced[key] = {**old, **reduce_settings(old, layer_count, reduce_heads)}
        elif key == "layer_types" and old is None and reduce_heads:
            reduced[key] = ["full_attention"] * (layer_count or original_layer_count or 0)
        elif key in _MOE_FLAGS:
            reduced[key] = True
        elif _LAYER_COUNT_KEY.fullmatch(key) and layer_count:
            reduced[key] = layer_count
        elif isinstance(old, list) and len(old) == original_layer_count and layer_count:
            reduced[key] = [*old[: layer_count // 2], *old[-(layer_count - layer_count // 2) :]]
        elif new is not None and (old is not None or re.search("expert|moe", key)) and not isinstance(old, bool):
            reduced[key] = [new] * len(old) if isinstance(old, list) else new
        elif reduce_heads and re.fullmatch(r".*(head_dim|d_head|kv_channels|d_kv)", key) and (old or key == "head_dim"):
            reduced[key] = 32 if key in ("qk_head_dim", "mamba_d_head", "mamba_head_dim") else 16
    return reduced


def get_model_class(config: Any) -> Any:
    if type(config) in MODEL_MAPPING:
        return MODEL_MAPPING[type(config)]
    module = sys.modules[type(config).__module__.rpartition(".")[0]]
    classes = [getattr(module, name) for name in dir(module) if name.endswith("Model") and "PreTrained" not in name]
    return next(candidate for candidate in classes if candidate.config_class is type(config))


def build_model(family: str) -> tuple[torch.nn.Module, dict[str, Any]]:
    """Return a reduced model that runs eagerly and has experts, and its inputs. If none does, raise the last error."""
    defaults = CONFIG_MAPPING[family]().to_dict()
    init_params = get_signature(CONFIG_MAPPING[family].__init__).parameters
    last_error: Exception = RuntimeError("no MoE layer at this size")
    for layer_count, reduce_heads in ((2, False), (2, True), (4, True), (None, True)):
        try:
            settings = reduce_settings(copy.deepcopy(defaults), layer_count, reduce_heads)
            config = CONFIG_MAPPING[family](**{key: new for key, new in settings.items() if key in init_params})
            for name in config.sub_configs:  # some models read these from a sub-config that has no default for them
                vars(getattr(config, name)).update({"rope_theta": 1e4, "clip_qkv": 8.0} if "attn" in name else {})
            with torch.device("meta"):
                if sum(p.numel() for p in get_model_class(config)(config).parameters()) > 3e7:
                    raise RuntimeError("the reduced model has more than 3e7 parameters")
            model = get_model_class(config)(config).eval()
            inputs = {"input_ids": torch.randint(3, 100, (2, 7)), "use_cache": False}
            if config.is_encoder_decoder:
                inputs["decoder_input_ids"] = inputs["input_ids"]
            for name, parameter in model.named_parameters():
                if parameter.dim() > 1:
                    torch.nn.init.normal_(parameter, std=0.2 if "bias" in name else parameter.shape[-1] ** -0.5)
            if not model(**inputs)[0].isfinite().all():
                raise RuntimeError("eager's output is not finite")
            if any(re.search("Experts|Moe.*Block|MoE", type(module).__name__) for module in model.modules()):
                return model, inputs
        except Exception as error:
            last_error = error
    raise last_error


def check_family(family: str) -> FamilyResult:
    torch.manual_seed(0)
    torch.compiler.reset()
    try:
        model, inputs = build_model(family)
    except Exception as error:
        return FamilyResult(family, "", "not built", f"{type(error).__name__}: {error}".splitlines()[0][:100])
    is_stacked = any(p.dim() == 3 and p.shape[0] > 7 and "conv" not in name for name, p in model.named_parameters())
    fused: set[str] = set()
    declined: list[Declined] = []

    def run_layer(name: str, layer: MoECall) -> torch.Tensor:
        fused.add(name)
        return layer.run_fused()

    def compute_outputs_and_gradients(forward: Any) -> list[torch.Tensor]:
        y = forward(**inputs)[0]
        grad_y = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return [y, torch.cat([g.flatten() for g in torch.autograd.grad(y, trained, grad_y, materialize_grads=True)])]

    weights = "stacked" if is_stacked else "other"
    try:
        with intercept_layers(model, options.parse_options(None), run_layer, declined.append) as compiled:
            pairs = zip(compute_outputs_and_gradients(compiled), compute_outputs_and_gradients(model), strict=True)
    except Exception as error:
        return FamilyResult(family, weights, "fails", f"{type(error).__name__}: {error}".splitlines()[0][:100])
    if not all(compute_relative_error(actual, expected) <= 1e-3 for actual, expected in pairs):
        return FamilyResult(family, weights, "WRONG", "")
    result = "not found" if not (fused or declined) else "fused" if not declined else "partly" if fused else "declined"
    return FamilyResult(family, weights, result, "; ".join(sorted({layer.reason for layer in declined})))


def format_page(rows: list[FamilyResult]) -> str:
    built = [row for row in rows if row.result != "not built"]
    stacked = [row for row in built if row.weights == "stacked"]
    counts = [sum(row.result == "fused" for row in group) for group in (built, stacked)]
    return (
        "# Model families\n\n"
        f"`python scripts/families.py --out docs/families.md` wrote this page with transformers "
        f"{transformers.__version__} and torch {torch.__version__}. It builds each family at a tiny size with random "
        "weights, rewrites it, runs the CPU kernels in fp32 without Inductor, and compares the output and all "
        "gradients with eager's.\n\n"
        f"{counts[0]} of {len(built)} families are fused in every layer, among them {counts[1]} of the {len(stacked)} "
        f"with stacked weights. {sum(row.result == 'WRONG' for row in built)} give a wrong result.\n\n"
        f"{format_table([row._asdict() for row in built])}\n\n"
        "The script cannot build or run these on text at a tiny size: "
        f"{', '.join(row.family for row in rows if row not in built) or 'none'}.\n"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    rows = []
    for family in arguments.families or find_moe_families():
        rows.append(check_family(family))
        print(*rows[-1], sep=" | ", flush=True)
    if arguments.out:
        arguments.out.write_text(format_page(rows), "utf-8")
    return int(any(row.result in ("WRONG", "fails") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
