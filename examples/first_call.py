"""Measures a model's first compiled call with empty caches, and its second call.

    python examples/first_call.py [--model ID] [--backend inductor] [--scope moe_layers]

It downloads 2.7 GB the first time. Run it once for each setting, since a process shares work between its compiles.
"""

import argparse
import os
import tempfile
import time
from unittest import mock

import torch
from transformers import AutoModelForCausalLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--backend", default="moe")
    parser.add_argument("--scope", choices=["model", "moe_layers"])
    parser.add_argument("--length", type=int, default=16)
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(arguments.model).to(device)
    input_ids = torch.randint(model.config.vocab_size, (1, arguments.length), device=device)
    names = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "MOE_COMPILE_CACHE_DIR"
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, dict.fromkeys(names, cache)),
        torch.no_grad(),
    ):
        model(input_ids)  # reads the weights from disk
        start = time.perf_counter()
        model.compile(backend=arguments.backend, options=arguments.scope and {"compile_scope": arguments.scope})
        for label in ("first", "second"):
            model(input_ids).logits.cpu()
            print(f"the {label} call took {time.perf_counter() - start:.2f} s")
            start = time.perf_counter()


if __name__ == "__main__":
    main()
