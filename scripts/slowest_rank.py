"""Measures the effect of a capacity on the slowest rank of an expert-parallel layer under skewed routing.

torchrun --nproc-per-node 4 scripts/slowest_rank.py

The slowest rank's time is the CPU time of its thread, which is valid even with fewer cores than ranks. The time of a
call is wall time, and shows the speedup only if each rank has a core.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import moe_compile
from moe_compile.bench import hardware, layers, shapes
from moe_compile.bench.inputs import LayerWeights
from moe_compile.bench.reporting import format_metric
from moe_compile.options import parse_options
from moe_compile.report import format_table
from moe_compile.runtime.interpreter import intercept_layers

FACTORS = (None, 2.0, 1.5, 1.25, 1.0)


class CapacityTrial:
    """The layer with one capacity factor, and its measurements on this rank."""

    def __init__(self, model, factor):
        self.call = intercept_layers(model, parse_options({"capacity_factor": factor}), self._run_layer)
        self.topk_ids, self.cpu_times, self.wall_times = None, [], []

    def _run_layer(self, name, layer):
        if self.topk_ids is None:
            self.topk_ids = layer.apply_capacity()[0]
        return layer.run_fused()

    def time_call(self, x):
        dist.barrier()
        cpu_start, wall_start = time.thread_time(), time.perf_counter()
        self.call(x)
        self.cpu_times.append(time.thread_time() - cpu_start)
        dist.barrier()
        self.wall_times.append(time.perf_counter() - wall_start)

    def reduce_metrics(self, num_experts):
        """Return the maximum rows per rank, the drop rate, the slowest rank's CPU time, and a call's wall time."""
        loads = self.topk_ids.flatten().bincount(minlength=num_experts + 1)  # the last bin counts dropped assignments
        cpu_seconds = torch.tensor(statistics.median(self.cpu_times))
        dist.all_reduce(loads)
        dist.all_reduce(cpu_seconds, dist.ReduceOp.MAX)
        max_rows = loads[:-1].view(dist.get_world_size(), -1).sum(1).max()
        return int(max_rows), float(loads[-1] / loads.sum()), float(cpu_seconds), statistics.median(self.wall_times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layer", default="512,1024,8,2", help="H,I,E,k")
    parser.add_argument("--tokens", type=int, default=512, help="tokens per rank")
    parser.add_argument("--skew", type=float, default=0.7, help="expert e's mean logit is -skew · ln(e + 1)")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    (shape,) = shapes.parse_shapes(arguments.layer)

    dist.init_process_group("gloo")
    mesh, cpu = init_device_mesh("cpu", (dist.get_world_size(),)), torch.device("cpu")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    weights = LayerWeights.create_random(shape, torch.float32, cpu)
    torch.manual_seed(1 + dist.get_rank())
    x = weights.sample_input(arguments.tokens) - arguments.skew * torch.arange(1, shape.E + 1).log() @ weights.router
    model = moe_compile.parallelize(layers.create_builtin_layer(weights).eval(), mesh, (x,))

    trials = {factor: CapacityTrial(model, factor) for factor in FACTORS}
    for trial in trials.values():
        trial.call(x)
    for _ in range(arguments.rounds):
        for trial in trials.values():
            trial.time_call(x)
    metrics = {factor: trial.reduce_metrics(shape.E) for factor, trial in trials.items()}
    if dist.get_rank() == 0:
        dropless_seconds = metrics[None][2]
        table_rows = [
            {
                "capacity factor": factor or "dropless",
                "dropped": f"{drop_rate:.1%}",
                "rows on the slowest rank": max_rows,
                "its time, ms": format_metric(cpu_seconds, 1e3),
                "speed-up": f"{dropless_seconds / cpu_seconds:.2f}×",
                "a call, ms": format_metric(wall_seconds, 1e3),
            }
            for factor, (max_rows, drop_rate, cpu_seconds, wall_seconds) in metrics.items()
        ]
        print(f"H,I,E,k = {arguments.layer} in float32 on {mesh.size()} ranks with {arguments.tokens} tokens each")
        print(f"{hardware.describe_environment(cpu)}\n\n{format_table(table_rows)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
