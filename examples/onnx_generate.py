"""Greedy generation in onnxruntime, from a directory that `moe-compile export` wrote, with or without a capacity.

moe-compile export ibm-granite/granite-3.1-1b-a400m-instruct granite-onnx
python examples/onnx_generate.py granite-onnx ibm-granite/granite-3.1-1b-a400m-instruct "The capital of France is"
"""

import argparse
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it once, when it initializes

import numpy as np
import onnxruntime


class OnnxGenerator:
    def __init__(self, directory: Path) -> None:
        self.prompt_session = onnxruntime.InferenceSession(directory / "decoder_model.onnx")
        self.step_session = onnxruntime.InferenceSession(directory / "decoder_with_past_model.onnx")

    def __call__(self, prompts: Sequence[Sequence[int]], new_tokens: int) -> Iterator[np.ndarray]:
        """Yield the next token of each prompt. Stop early when a fixed-length KV cache is full."""
        # These dimensions are static in a capped export, and symbolic in a dropless one.
        batch_size, length = (
            size if isinstance(size, int) else None for size in self.prompt_session.get_inputs()[0].shape
        )
        max_length = self.step_session.get_inputs()[1].shape[1] if length else None
        max_prompt_length = max(map(len, prompts))
        if length and (max_prompt_length > length or len(prompts) != batch_size):
            raise ValueError(f"this export takes {batch_size} prompts of at most {length} tokens")
        length = length or max_prompt_length

        tokens = np.array([[0] * (length - len(prompt)) + list(prompt) for prompt in prompts], np.int64)
        mask = np.array([[0] * (length - len(prompt)) + [1] * len(prompt) for prompt in prompts], np.int64)
        inputs = {"input_ids": tokens, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clip(0)}
        session = self.prompt_session
        for _ in range(min(new_tokens, max_length - length + 1) if max_length else new_tokens):
            outputs = dict(
                zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True)
            )
            tokens = outputs["logits"][:, -1:].argmax(-1)
            yield tokens[:, 0]

            mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
            padding = max(max_length - mask.shape[1], 0) if max_length else 0
            inputs = {
                "input_ids": tokens,
                "attention_mask": np.pad(mask, ((0, 0), (0, padding))),
                "position_ids": inputs["position_ids"][:, -1:] + 1,
            }
            for name, cache in outputs.items():
                if name.startswith("present."):
                    inputs[name.replace("present", "past_key_values")] = cache
            session = self.step_session


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description="Greedy generation in onnxruntime.")
    parser.add_argument("directory", type=Path)
    parser.add_argument("tokenizer", help="a Hugging Face id or a local directory")
    parser.add_argument("prompt")
    parser.add_argument("--new-tokens", type=int, default=32)
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    token_ids = []
    for (token,) in OnnxGenerator(arguments.directory)([tokenizer.encode(arguments.prompt)], arguments.new_tokens):
        if token == tokenizer.eos_token_id:
            break
        token_ids.append(int(token))
    print(arguments.prompt + tokenizer.decode(token_ids))


if __name__ == "__main__":
    main()
