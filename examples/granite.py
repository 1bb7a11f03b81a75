"""Generates with a real MoE model, eagerly and compiled, and compares the text and the speed.

    python examples/granite.py [--model ID] [--dtype float32] [--tokens 48] [--inductor]

It downloads 2.7 GB the first time. In float32 the texts must be equal; in 16 bits rounding may change a word.
"""

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moe_compile

PROMPT = "A Mixture-of-Experts layer saves work because"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--inductor", action="store_true", help="also time torch's default backend")
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype).to(device)
    inputs = dict(tokenizer(PROMPT, return_tensors="pt").to(device))
    with torch.no_grad():
        print(str(moe_compile.explain(model, (), inputs)).splitlines()[0])

    def generate_text(name: str) -> str:
        settings = {"max_new_tokens": arguments.tokens, "min_new_tokens": arguments.tokens, "do_sample": False}
        model.generate(**inputs, **settings)  # warmup, which compiles
        start = time.perf_counter()
        text = tokenizer.decode(model.generate(**inputs, **settings)[0])
        print(f"{name}: {arguments.tokens / (time.perf_counter() - start):.1f} tokens/s\n{text}\n")
        return text

    expected = generate_text("eager")
    if arguments.inductor:
        model.compile()
        generate_text("inductor")
    model.compile(backend="moe")  # in place, since torch.compile(model).generate runs the uncompiled model
    is_equal = generate_text("moe") == expected
    print("The texts are equal." if is_equal else "The texts differ.")
    return int(arguments.dtype == "float32" and not is_equal)


if __name__ == "__main__":
    sys.exit(main())
