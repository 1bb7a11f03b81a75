"""Measures the time and the peak memory of lifting a model of 24 loop layers with 64 experts each.

The weights are allocated but never initialized, so the peak shows whether lifting reads or copies them.
"""

import argparse
import resource
import time

import torch
from loop_layer import LoopMoE
from torch import nn

import moe_compile


def get_peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux reports kB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--experts", type=int, default=64)
    arguments = parser.parse_args()
    with torch.device("meta"):
        model = nn.Sequential(*(LoopMoE(1024, 512, arguments.experts, 8) for _ in range(arguments.layers)))
    model.to_empty(device="cpu").eval()
    prepare, x = moe_compile.prepare, torch.randn(1, 16, 1024)

    initial_peak, start, cpu_start = get_peak_megabytes(), time.perf_counter(), time.process_time()
    prepare(model, (x,))
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    weight_megabytes = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
    print(f"{arguments.layers} layers of {arguments.experts} experts, {weight_megabytes:,.0f} MB of weights")
    print(f"prepare took {seconds:.1f} s ({cpu_seconds:.1f} s of CPU time)")
    print(f"it raised the peak memory by {get_peak_megabytes() - initial_peak:.0f} MB")


if __name__ == "__main__":
    main()
