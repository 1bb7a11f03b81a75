"""Runs the host code on meta tensors, and compiles each launch for a GPU that need not be present.

Usage: `python compile_launches.py ARCH:CASE...`

Prints one line of JSON for each launch. It is a separate program because a process either interprets or compiles.
"""

import dataclasses
import functools
import gc
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

sys.path.append(str(Path(__file__).parents[2] / "utils"))
from factories import CLAMPED, GELU, SWIGLU, make_experts

from moe_compile.kernels.interface import Gradients, KernelArgs
from moe_compile.kernels.triton import target
from moe_compile.kernels.triton.heuristics import DEFAULT_TABLES, DeviceProperties, LayerTiles

# (compiler target, key of DEFAULT_TABLES, num_sms, max_shared_memory)
DEVICES = {
    "sm80": (GPUTarget("cuda", 80, 32), "sm80", 108, 163 * 1024),
    "sm86": (GPUTarget("cuda", 86, 32), "sm80", 82, 99 * 1024),
    "sm90": (GPUTarget("cuda", 90, 32), "sm90", 132, 227 * 1024),
    "sm100": (GPUTarget("cuda", 100, 32), "sm100", 148, 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), "gfx942", 304, 64 * 1024),
}
# (E, H, I, k, keyword arguments of `make_experts`)
LAYERS = {
    "granite": (32, 1024, 512, 8, {}),
    "qwen3": (128, 2048, 768, 8, {}),
    "qwen3-next": (512, 2048, 512, 10, {}),
    "mixtral": (8, 4096, 14336, 2, {}),
    "deepseek": (256, 7168, 2048, 8, {"per_expert": True, "packing": "separate"}),
    "gpt-oss": (32, 2880, 2880, 4, {"activation": CLAMPED, "packing": "interleaved", "transposed": True, "bias": True}),
    "llama4": (16, 5120, 8192, 1, {"transposed": True, "score_first": True}),
    "switch": (8, 768, 3072, 1, {"activation": GELU, "per_expert": True, "bias": True}),
    "odd": (1000, 100, 52, 6, {"activation": SWIGLU, "bias": True}),
}


def run_case(gpu, case):
    """Run `case`, which has the format LAYER,TOKENS[,train][,float16|float32|tf32][,padded][,persistent]."""
    name, token_count, *flags = case.split(",")
    E, H, I, k, options = LAYERS[name]
    T = int(token_count)
    if "persistent" in flags:
        tiles = DEFAULT_TABLES["sm90"]["large"]
        gpu = dataclasses.replace(gpu, table={"large": LayerTiles(*(tile._replace(persistent=True) for tile in tiles))})
    dtype = (
        torch.float32 if {"float32", "tf32"} & set(flags) else torch.float16 if "float16" in flags else torch.bfloat16
    )
    torch.set_float32_matmul_precision("high" if "tf32" in flags else "highest")
    with torch.device("meta"):
        experts, params = make_experts(E, H, I, dtype=dtype, device="meta", **options)
        x, topk_weights = torch.empty(T, H, dtype=dtype), torch.empty(T, k)
        capacity = T * k // E if "padded" in flags else None
        args = KernelArgs(x, torch.empty(T, k, dtype=torch.int64), topk_weights, params, experts, capacity)
        saved = (
            x.new_empty(T * k if capacity is None else E * capacity, len(experts.ups) * I) if "train" in flags else None
        )
        y = target.forward(args, saved, gpu)
        if saved is not None:
            views = {view: view.stack(params, E) for view in experts.get_weights()}
            target.backward(args, saved, y, Gradients(x, topk_weights, views), gpu)


def inspect_kernel(kernel):
    """Return the resources and instructions that the compiled `kernel` uses."""
    properties = {"kernel": kernel.name, "hash": kernel.hash, "shared": kernel.metadata.shared}
    if "amdgcn" in kernel.asm:
        code = kernel.asm["amdgcn"]
        spills, registers = (int(re.search(rf"\.{key}_count:\s+(\d+)", code)[1]) for key in ("vgpr_spill", "vgpr"))
        return {**properties, "registers": registers, "spills": spills, "mma": "mfma" if "v_mfma" in code else None}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    code = kernel.asm["ptx"]
    return {
        **properties,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spills": int(re.search(r"STACK:(\d+)", usage)[1]),
        "mma": next((name for name in ("tcgen05.mma", "wgmma", "mma.sync") if name in code), None),
        "tma": "cp.async.bulk.tensor" in code,
        "copy_bytes": sorted({int(n, 0) for n in re.findall(r"cp\.async\.c[ag]\.[^,]*,[^,]*, (\w+)", code)}),
        "scalar_accesses": len(re.findall(r"(?:ld|st)\.global[.\w:]*(?<!v\d)\.b16", code)),
        "vector_loads": len(re.findall(r"ld\.global[.\w:]*\.v4\.b32", code)),
        "buffers": [int(n) for n in re.findall(r"local_alloc.*memdesc<(\d+)(?:x\d+){2,}xb?f", kernel.asm["ttgir"])],
    }


def compile_launches(arch, case):
    """Compile each launch of `case` instead of running it, and print the kernel's properties."""
    compiler_target, table_name, num_sms, max_shared_memory = DEVICES[arch]
    gpu = DeviceProperties(table_name, num_sms, max_shared_memory, DEFAULT_TABLES[table_name])
    driver = SimpleNamespace(
        get_current_device=lambda: arch, get_current_stream=lambda _: 0, get_current_target=lambda: compiler_target
    )
    triton.runtime.driver.set_active(driver)

    def compile_launch(function, grid, *args, **kwargs):
        kernel = function.run(*args, grid=grid, warmup=True, **kwargs)
        print(json.dumps({"arch": arch, "case": case, "max_shared": max_shared_memory, **inspect_kernel(kernel)}))

    triton.JITFunction.__getitem__ = lambda function, grid: functools.partial(compile_launch, function, grid)
    run_case(gpu, case)


if __name__ == "__main__":
    gc.disable()
    for argument in sys.argv[1:]:
        compile_launches(*argument.split(":"))
