"""Differential fuzzer: generates a random MoE layer, or a near miss of one, from each seed.

    python tests/utils/fuzzer.py FIRST_SEED SEED_COUNT
    python tests/utils/fuzzer.py FIRST_SEED SEED_COUNT --loops

Exits with status 1 if any layer differs from eager. `--loops` uses the layers of `mutated_loops`.
"""

import argparse
import collections
import gc
import random
import sys
import warnings

import torch
import torch.nn.functional as F
from assertions import assert_same_as_eager, fuse_without_inductor
from mutated_loops import check_mutated_loop
from torch import nn

ACTIVATIONS = [
    F.silu, F.gelu, torch.tanh, F.softplus, lambda z: F.relu(z) ** 2, lambda z: z * torch.sigmoid(1.702 * z),
    lambda z: F.gelu(z, approximate="tanh"), lambda z: z.clamp(-2, 2), lambda z: F.leaky_relu(z, 0.2),
]  # fmt: skip


def route_softmax_topk(logits, k):
    return logits.softmax(-1).topk(k, -1)


def route_topk_softmax(logits, k):
    top_logits, topk_ids = logits.topk(k, -1, sorted=False)
    return top_logits.softmax(-1), topk_ids


def route_biased_sigmoid(logits, k):
    topk_ids = (logits.sigmoid() + torch.linspace(0, 0.2, logits.shape[-1])).topk(k, -1).indices
    topk_weights = logits.sigmoid().gather(-1, topk_ids)
    return 2.5 * topk_weights / topk_weights.sum(-1, keepdim=True), topk_ids


def route_raw_logits(logits, k):
    top_logits, topk_ids = logits.sort(-1, descending=True)
    return top_logits[..., :k], topk_ids[..., :k]


ROUTERS = [route_softmax_topk, route_topk_softmax, route_biased_sigmoid, route_raw_logits]
MUTATIONS = {
    "input": [lambda x: x.clamp(-20, 20), torch.Tensor.detach, lambda x: x * 1.01],
    "hidden": [torch.Tensor.detach, lambda h: h - h.mean(-1, keepdim=True), lambda h: h.clamp(max=50)],
    "output": [lambda o: o.clamp(-60, 60), torch.Tensor.detach, lambda o: o.flip(-1), lambda o: o + 0.01, torch.abs],
    "weight": [torch.Tensor.detach, lambda w: w * (w > 0.05), lambda w: w.clamp(max=0.95), torch.square],
}


class RandomLayer(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        self.E, self.H, self.I = rng.choice([2, 3, 4, 7]), rng.choice([4, 8, 9, 16]), rng.choice([4, 6, 8, 16, 21])
        self.k = rng.randint(1, min(self.E - 1, 3))
        self.idiom = rng.choice(
            ["run_gather", "run_dense", "run_dense_loop", "run_where_loop", "run_sorted_loop", "run_one_hot"]
        )
        self.routing_function, self.activation = rng.choice(ROUTERS), rng.choice(ACTIVATIONS)
        self.packing = rng.choice(["ungated", "halves", "interleaved"])
        self.is_transposed, self.has_bias, self.scales_input = (rng.random() < 0.3 for _ in range(3))
        self.scales_input &= not self.has_bias and self.idiom != "run_one_hot"
        self.scales_input &= self.activation is not F.softplus  # softplus(0) != 0, so no expert could be skipped
        self.mutation_site = rng.choice(list(MUTATIONS)) if rng.random() < 0.35 else None
        self.mutation = self.mutation_site and rng.choice(MUTATIONS[self.mutation_site])
        self.dynamic, self.batch_shape = rng.random() < 0.3, (rng.randint(1, 3), rng.choice([1, 2, self.H, self.E, 13]))
        self.dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16])

        per_expert = self.idiom not in ("run_gather", "run_dense", "run_one_hot") and rng.random() < 0.6
        up_features = self.I * (1 if self.packing == "ungated" else 2)

        def create_parameter(*shape):
            values = torch.randn(self.E, *(shape[::-1] if self.is_transposed else shape)) * shape[-1] ** -0.5
            return nn.ParameterList(value.clone() for value in values) if per_expert else nn.Parameter(values)

        self.router = nn.Linear(self.H, self.E)
        self.w_in, self.b_in = create_parameter(up_features, self.H), create_parameter(up_features)
        self.w_out, self.b_out = create_parameter(self.H, self.I), create_parameter(self.H)
        # A normalized top-1 weight is constant, so the router's gradient would be only rounding error.
        self.router.requires_grad_(self.k > 1 or self.routing_function is not route_biased_sigmoid)
        self.to(self.dtype)

    def apply_mutation(self, site, tensor):
        return self.mutation(tensor) if site == self.mutation_site else tensor

    def apply_linear(self, rows, weight, bias, index):
        rows = rows @ (weight[index] if self.is_transposed else weight[index].mT)
        return rows + bias[index].unsqueeze(-2) if self.has_bias else rows

    def run_expert(self, rows, row_weights, index):
        rows = self.apply_mutation("input", rows)
        row_weights = None if row_weights is None else self.apply_mutation("weight", row_weights)
        gate_up = self.apply_linear(rows * row_weights if self.scales_input else rows, self.w_in, self.b_in, index)
        if self.packing == "ungated":
            hidden = self.activation(gate_up)
        else:
            gate, up = gate_up.chunk(2, -1) if self.packing == "halves" else (gate_up[..., 0::2], gate_up[..., 1::2])
            hidden = self.activation(gate) * up
        hidden = self.apply_mutation("hidden", hidden)
        out = self.apply_mutation("output", self.apply_linear(hidden, self.w_out, self.b_out, index))
        return out if self.scales_input or row_weights is None else out * row_weights

    def run_gather(self, x, topk_ids, topk_weights):
        return self.run_expert(x[:, None, None], topk_weights[..., None, None], topk_ids).sum((1, 2))

    def run_dense(self, x, topk_ids, topk_weights):
        gates = (F.one_hot(topk_ids, self.E) * topk_weights[..., None]).sum(1)
        return self.run_expert(x[None], gates.T[..., None], slice(None)).sum(0)

    def run_one_hot(self, x, topk_ids, topk_weights):
        one_hot_ids = F.one_hot(topk_ids, self.E)
        slot_indices = one_hot_ids.sum(1).cumsum(0) * one_hot_ids.sum(1) - 1
        dispatch = (slot_indices[..., None] == torch.arange(len(x) * self.k // self.E + 1)).to(x.dtype)  # [T, E, C]
        combine = dispatch * self.apply_mutation("weight", one_hot_ids * topk_weights[..., None]).sum(1)[..., None]
        outputs = self.run_expert(torch.einsum("tec,th->ech", dispatch, x), None, slice(None))
        return torch.einsum("tec,ech->th", combine, outputs)

    def run_dense_loop(self, x, topk_ids, topk_weights):
        gates = x.new_zeros(len(x), self.E).scatter(1, topk_ids, topk_weights)
        return torch.stack([self.run_expert(x, gates[:, e : e + 1], e) for e in range(self.E)]).sum(0)

    def run_where_loop(self, x, topk_ids, topk_weights):
        y = torch.zeros_like(x)
        for e in range(self.E):
            token, choice = torch.where(topk_ids == e)
            if len(token):
                y[token] += self.run_expert(x[token], topk_weights[token, choice, None], e)
        return y

    def run_sorted_loop(self, x, topk_ids, topk_weights):
        order = topk_ids.flatten().argsort()
        groups = order.split(topk_ids.flatten().bincount(minlength=self.E).tolist())
        outputs = [
            self.run_expert(x[group // self.k], topk_weights.reshape(-1, 1)[group], e) for e, group in enumerate(groups)
        ]
        return torch.zeros_like(x).index_add(0, order // self.k, torch.cat(outputs))

    def forward(self, x):
        x_flat = x.reshape(-1, self.H)
        topk_weights, topk_ids = self.routing_function(self.router(x_flat), self.k)
        return getattr(self, self.idiom)(x_flat, topk_ids, topk_weights).view_as(x)


def check_random_layer(seed):
    """Assert that the layer for `seed` matches eager. Return the layer and whether it was fused."""
    torch.manual_seed(seed)
    torch.compiler.reset()
    model = RandomLayer(seed)
    compiled, fused, declined = fuse_without_inductor(model, dynamic=model.dynamic)
    batch_size, seq_len = model.batch_shape
    tolerance = {torch.float64: 1e-9, torch.float32: 2e-3, torch.bfloat16: 0.25}[model.dtype]
    for scale in (1, 30) if model.dtype != torch.bfloat16 else (1,):
        x = scale * torch.randn(batch_size, seq_len + 9 * (scale > 1 and model.dynamic), model.H)
        assert_same_as_eager(compiled, model, x.to(model.dtype), tolerance)
    assert fused or declined, "the layer was neither fused nor declined"
    return model, bool(fused)


def run_seed(seed, is_loop):
    """Check `seed`, and return its outcome and a description of its layer."""
    if is_loop:
        description, fused = check_mutated_loop(seed)
        return "loop, fused in some call" if fused else "loop, declined", description
    model, fused = check_random_layer(seed)
    return ("near miss, " if model.mutation_site else "layer, ") + ("fused" if fused else "declined"), model.idiom


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("seed_count", type=int)
    parser.add_argument("--loops", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="print every seed")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    gc.set_threshold(200_000, 50, 1000)  # as in conftest.py
    torch._dynamo.config.run_gc_after_compile = False
    outcomes = collections.Counter()
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.seed_count):
        try:
            outcome, detail = run_seed(seed, arguments.loops)
        except Exception as error:
            outcome, detail = "WRONG", f"{type(error).__name__}: {error}"[:300]
        outcomes[outcome] += 1
        if arguments.verbose or outcome in ("WRONG", "layer, declined"):
            print(seed, outcome, detail, flush=True)
    print(dict(outcomes))
    sys.exit("WRONG" in outcomes)


if __name__ == "__main__":
    main()
