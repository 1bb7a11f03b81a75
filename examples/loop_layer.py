"""A hand-written MoE layer before and after `backend="moe"`: its graph breaks, `explain`, and the timing."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import moe_compile


class ExpertMLP(nn.Module):
    def __init__(self, hidden: int, intermediate: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(hidden, intermediate, bias=False) for _ in range(2))
        self.down = nn.Linear(intermediate, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class LoopMoE(nn.Module):
    def __init__(self, hidden: int, intermediate: int, num_experts: int, top_k: int) -> None:
        super().__init__()
        self.router, self.top_k = nn.Linear(hidden, num_experts, bias=False), top_k
        self.experts = nn.ModuleList(ExpertMLP(hidden, intermediate) for _ in range(num_experts))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        topk_logits, topk_ids = self.router(tokens).topk(self.top_k)
        topk_weights = topk_logits.softmax(-1)
        y = torch.zeros_like(tokens)
        for expert_index, expert in enumerate(self.experts):
            token_indices, topk_indices = torch.where(topk_ids == expert_index)
            if len(token_indices) > 0:
                y.index_add_(
                    0, token_indices, expert(tokens[token_indices]) * topk_weights[token_indices, topk_indices, None]
                )
        return y.view_as(x)


def describe_capture(model: nn.Module, x: Tensor) -> str:
    """Return how many graphs Dynamo captures from `model`, and whether they include the expert loop."""
    graphs: list[torch.fx.GraphModule] = []
    torch.compiler.reset()
    torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    torch.compiler.reset()
    is_loop_captured = any("moe_compile.layer" in graph.code for graph in graphs)
    loop_status = "is one op" if is_loop_captured else "breaks the graph and stays in Python"
    return f"{len(graphs)} graph(s), and the loop {loop_status}"


def measure_milliseconds(functions: dict[str, Callable[[Tensor], Tensor]], inputs: list[Tensor]) -> dict[str, float]:
    """Return each function's median time in ms, timed round-robin over `inputs` so that the routing varies."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for x in inputs * 2:  # the first round warms up
        for name, function in functions.items():
            start = time.perf_counter()
            function(x).sum().item()
            times[name].append((time.perf_counter() - start) * 1e3)
    return {name: statistics.median(samples[len(inputs) :]) for name, samples in times.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs=4, default=[1024, 512, 32, 8], metavar=("H", "I", "E", "k"))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    torch.set_default_device(arguments.device)
    hidden_size = arguments.sizes[0]
    model, x = LoopMoE(*arguments.sizes).eval(), torch.randn(1, 16, hidden_size)

    print(moe_compile.explain(model, (x,)), end="\n\n")
    print("original:", describe_capture(model, x))
    functions = {"eager": model, "inductor": torch.compile(model), "moe": torch.compile(model, backend="moe")}
    rows = []
    for token_count in arguments.tokens:
        inputs = [torch.randn(1, token_count, hidden_size) for _ in range(20)]
        torch.testing.assert_close(functions["moe"](inputs[0]), model(inputs[0]), rtol=1e-3, atol=1e-4)
        times = measure_milliseconds(functions, inputs)
        speedup = min(times["eager"], times["inductor"]) / times["moe"]
        rows.append(f"| {token_count} | {' | '.join(f'{ms:.2f}' for ms in times.values())} | {speedup:.1f}× |")
    print("lifted:", describe_capture(moe_compile.prepare(model, (x,)), x), end="\n\n")
    print("| T | eager, ms | Inductor, ms | moe, ms | speedup |", "|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
