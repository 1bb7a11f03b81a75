"""User classes referenced by the pickles in tests/data. Their module and class names must not change."""

import torch
from torch import nn


class LoopLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(4, 3)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 4)) for _ in range(3))

    def forward(self, x):
        topk_weights, topk_ids = self.router(x).softmax(-1).topk(2)
        y = torch.zeros_like(x)
        for expert_index, expert in enumerate(self.experts):
            token, choice = torch.where(topk_ids == expert_index)
            y[token] += topk_weights[token, choice, None] * expert(x[token])
        return y
