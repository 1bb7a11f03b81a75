"""Published architectures with random weights, for machines without a network."""

from __future__ import annotations

import torch

from moe_compile.errors import import_optional


def granite() -> torch.nn.Module:
    """Return the architecture of ibm-granite/granite-3.1-1b-a400m-instruct, in bfloat16."""
    transformers = import_optional("transformers", "transformers")
    config = transformers.GraniteMoeConfig(
        vocab_size=49155,
        hidden_size=1024,
        intermediate_size=512,
        num_hidden_layers=24,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_local_experts=32,
        num_experts_per_tok=8,
        max_position_embeddings=131072,
        rope_theta=1.5e6,
        attention_multiplier=0.015625,
        embedding_multiplier=12.0,
        residual_multiplier=0.22,
        logits_scaling=6.0,
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=0,
        pad_token_id=0,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
