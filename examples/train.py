"""Trains a small Mixtral twice from the same weights, eager and compiled, and plots the two loss curves.

    python examples/train.py [--steps 300] [--plot training.png]

The text is the documentation that ships with Python, so nothing is downloaded.
"""

import argparse
import copy
import sys
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from rich.progress import track
from transformers import MixtralConfig, MixtralForCausalLM

SEQUENCE_LENGTH, BATCH_SIZE = 48, 8


def train_model(model: torch.nn.Module, batches: torch.Tensor, name: str) -> torch.Tensor:
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    losses = []
    for batch in track(batches, name):
        loss = model(batch, labels=batch, output_router_logits=True).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", default="training.png")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "replace")))
    starts = torch.randint(len(text) - SEQUENCE_LENGTH, (arguments.steps, BATCH_SIZE, 1))
    batches = text[starts + torch.arange(SEQUENCE_LENGTH)]
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    config = MixtralConfig(**sizes, num_attention_heads=4, num_key_value_heads=4, use_cache=False)
    eager = MixtralForCausalLM(config).train()
    compiled = copy.deepcopy(eager)
    compiled.compile(backend="moe", options={"strict": True})
    curves = {"eager": train_model(eager, batches, "eager"), "compiled": train_model(compiled, batches, "compiled")}

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(curves["eager"], color="#bbbbbb", linewidth=3.5, label="eager")
    axes.plot(curves["compiled"], color="#0072b2", linewidth=1, label='backend="moe"')
    axes.set(xlabel="step", ylabel="loss")
    axes.legend(frameon=False)
    figure.savefig(arguments.plot, dpi=110)
    max_difference = float((curves["eager"] - curves["compiled"]).abs().max())
    print(f"The final losses are {curves['eager'][-1]:.4f} and {curves['compiled'][-1]:.4f}.")
    print(f"The maximum difference is {max_difference:.1g}.")
    return int(max_difference > 0.05)


if __name__ == "__main__":
    sys.exit(main())
