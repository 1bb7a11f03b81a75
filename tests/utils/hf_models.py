"""Tiny transformers models, with weights large enough that an error in a layer changes the output."""

import torch
import transformers

SIZES = {
    "vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
TOP_2 = {"num_experts_per_tok": 2}
FAMILIES = {
    "mixtral": {"num_local_experts": 6, **TOP_2},
    "qwen2_moe": {"num_experts": 6, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, **TOP_2},
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 16, "head_dim": 16, "norm_topk_prob": True, **TOP_2},
    "deepseek_v3": {
        "n_routed_experts": 8, "n_group": 4, "topk_group": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 0,
        "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8, **TOP_2,
    },
    "gpt_oss": {"num_local_experts": 6, "head_dim": 16, "intermediate_size": 32, **TOP_2},
    "olmoe": {"num_experts": 6, **TOP_2},
    "granitemoe": {"num_local_experts": 6, "num_experts_per_tok": 3},
    "llama4_text": {"num_local_experts": 6, "intermediate_size_mlp": 48, "head_dim": 16, **TOP_2},
}  # fmt: skip


def reinitialize_parameters(model):
    """Draw matrices with a standard deviation of 1/sqrt(fan_in), and biases large enough to affect the output."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "bias" in name:
                parameter.normal_(std=0.2)
            elif parameter.dim() > 1:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
    return model


def create_tiny_model(family, experts_implementation=None, **overrides):
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **FAMILIES[family], **overrides})
    settings = {"experts_implementation": experts_implementation} if experts_implementation else {}
    return reinitialize_parameters(transformers.AutoModelForCausalLM.from_config(config, **settings)).eval()


def create_input_ids(batch=2, length=7):
    return torch.randint(3, SIZES["vocab_size"], (batch, length))
