"""Trains a small character-level language model with several routers, and plots loss, imbalance and drop rate.

    python examples/train_routers.py [--steps 600] [--plot routers.png]

The text is the documentation that ships with Python, so nothing is downloaded.
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from rich.progress import track
from torch import nn

from moe_compile.nn import MoE

HIDDEN_SIZE, NUM_EXPERTS, SEQUENCE_LENGTH, BATCH_SIZE = 48, 8, 32, 16
DEEPSEEK = {"router": "deepseek_v3", "top_k": 2, "groups": 4, "top_groups": 2}
# Each run's router settings, color and line style. A dashed run is that of the same color without load balancing.
RUNS = {
    "Switch": ({"router": "switch", "top_k": 1}, "#0072b2", "-"),
    "Switch, no balance loss": ({"router": "switch", "top_k": 1, "balance_loss": 0}, "#0072b2", "--"),
    "ST-MoE": ({"router": "st_moe", "top_k": 2}, "#009e73", "-"),
    "DeepSeek-V3": ({**DEEPSEEK, "bias_rate": 0.005}, "#d55e00", "-"),  # above 0.001, since the run is short
    "DeepSeek-V3, no bias": ({**DEEPSEEK, "bias_rate": 0}, "#d55e00", "--"),
}
METRICS = ("loss", "imbalance", "drop rate")


class LanguageModel(nn.Module):
    """One block: a causal convolution mixes the tokens, and the MoE layer follows."""

    def __init__(self, **router_settings):
        super().__init__()
        self.embed = nn.Embedding(128, HIDDEN_SIZE)
        self.mix = nn.Conv1d(HIDDEN_SIZE, HIDDEN_SIZE, 4)
        self.norm = nn.LayerNorm(HIDDEN_SIZE)
        self.moe = MoE(HIDDEN_SIZE, HIDDEN_SIZE, NUM_EXPERTS, **router_settings)
        self.head = nn.Linear(HIDDEN_SIZE, 128)

    def forward(self, characters):
        x = self.embed(characters)
        x = x + F.gelu(self.mix(F.pad(x.mT, (3, 0)))).mT
        return self.head(x + self.moe(self.norm(x)))


def train_model(text, router_settings, steps):
    """Return [steps, 3]: the `METRICS` of each step."""
    torch.manual_seed(0)
    model = LanguageModel(**router_settings)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    history = []
    for starts in torch.randint(len(text) - SEQUENCE_LENGTH, (steps, BATCH_SIZE, 1)):
        batch = text[starts + torch.arange(SEQUENCE_LENGTH + 1)]
        loss = F.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
        (loss + model.moe.aux_loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        model.moe.update_bias()
        history.append(torch.stack([loss.detach(), model.moe.stats.imbalance, model.moe.stats.drop_rate]))
    return torch.stack(history)


def plot_histories(histories, path):
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for column, (panel, title) in enumerate(zip(figure.subplots(1, 3), METRICS, strict=True)):
        for name, history in histories.items():
            window = max(len(history) // 30, 1)
            moving_average = history[:, column].unfold(0, window, 1).mean(1)
            _, color, line_style = RUNS[name]
            steps = range(window, len(history) + 1)
            panel.plot(steps, moving_average, line_style, color=color, label=None if column else name)
        panel.set(title=title, xlabel="step")
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(histories), frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600, help="training steps per run (default: %(default)s)")
    parser.add_argument("--plot", default="routers.png", help="the output image (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")

    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))
    histories = {
        name: train_model(text, RUNS[name][0], arguments.steps) for name in track(RUNS, "Training", transient=True)
    }
    plot_histories(histories, arguments.plot)
    print(f"{'mean of the last tenth':26}" + "".join(f"{title:>11}" for title in METRICS))
    for name, history in histories.items():
        print(f"{name:26}" + "".join(f"{value:11.3f}" for value in history[-max(len(history) // 10, 1) :].mean(0)))


if __name__ == "__main__":
    main()
