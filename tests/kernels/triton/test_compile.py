"""Compiles the host code's launches for each GPU architecture, and inspects the generated code."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

ALL_TIER_CASES = ["qwen3,1", "qwen3,16", "qwen3,64", "qwen3,512", "qwen3,32768,train"]
PERSISTENT_CASES = ["qwen3,32768,train,persistent"]
CASES = {
    "sm80": ALL_TIER_CASES,
    "sm86": ["mixtral,4096,float16"],
    "sm90": [
        *ALL_TIER_CASES,
        *("qwen3,2", "qwen3,9", "qwen3,20001,train"),
        *PERSISTENT_CASES,
        *(
            "gpt-oss,1",
            "gpt-oss,3",
            "gpt-oss,8192,train",
            "switch,8192,train,padded",
            "granite,4096,float32",
            "granite,4096,tf32",
        ),
    ],
    "sm100": [*PERSISTENT_CASES, *ALL_TIER_CASES],
    "gfx942": ALL_TIER_CASES,
}
GEMM_KERNELS = ("_up_kernel", "_down_kernel", "_hidden_gradient_kernel", "_weight_gradient_kernel")


@functools.cache
def compile_cases():
    """Compile all architectures in one process, since its imports take as long as several kernels."""
    arguments = [f"{arch}:{case}" for arch, cases in CASES.items() for case in cases]
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("compile_launches.py"), *arguments],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


def select_launches(arch, case, kernel_names=None):
    matches = [launch for launch in compile_cases() if (launch["arch"], launch["case"]) == (arch, case)]
    matches = [launch for launch in matches if kernel_names is None or launch["kernel"] in kernel_names]
    assert matches
    return matches


def test_launches_fit_and_use_tensor_cores():
    """One test for all architectures, so that parallel workers do not compile the same launches."""
    for arch, cases in CASES.items():
        for launch in (launch for case in cases for launch in select_launches(arch, case)):
            assert launch["shared"] <= launch["max_shared"], launch
            assert launch["spills"] == 0, launch
    for arch, mma in {"sm80": "mma.sync", "sm86": "mma.sync", "sm100": "tcgen05.mma", "gfx942": "mfma"}.items():
        for launch in select_launches(arch, CASES[arch][-1], GEMM_KERNELS):
            assert launch["mma"] == mma, launch
            assert arch == "gfx942" or len(launch["buffers"]) >= 2, launch  # both operands are pipelined
    assert_sm90_uses_wgmma_and_tma()


def assert_sm90_uses_wgmma_and_tma():
    # Training: asynchronous MMA, fed by TMA or by 16-byte copies, with at least three buffers for both operands.
    for case in ("qwen3,32768,train", "gpt-oss,8192,train", "switch,8192,train,padded"):
        for launch in select_launches("sm90", case, GEMM_KERNELS):
            assert launch["mma"] == "wgmma", launch
            assert sum(buffer_count >= 3 for buffer_count in launch["buffers"]) >= 2, launch
            assert launch["tma"] or launch["kernel"] == "_weight_gradient_kernel" or case.startswith("switch"), launch
            index_copy_bytes = {4} if launch["kernel"] == "_weight_gradient_kernel" else set()
            assert set(launch["copy_bytes"]) - index_copy_bytes <= {16}, launch
    assert not any(launch["scalar_accesses"] for launch in select_launches("sm90", "qwen3,32768,train"))

    persistent = [
        launch for launch in select_launches("sm90", PERSISTENT_CASES[0]) if launch["kernel"].startswith("_persistent")
    ]
    assert len(persistent) == 5
    for launch in persistent:
        assert (launch["mma"], launch["tma"]) == ("wgmma", True), launch
        assert sum(buffer_count >= 3 for buffer_count in launch["buffers"]) >= 2, launch

    # Decoding: two launches, whose weights stream in 16-byte loads, interleaved or not.
    for case in ("qwen3,1", "gpt-oss,1"):
        kernel_names = [launch["kernel"] for launch in select_launches("sm90", case)]
        assert kernel_names == ["_gemv_up_kernel", "_gemv_down_kernel"]
        assert all(launch["vector_loads"] >= 4 for launch in select_launches("sm90", case))

    def get_values(case, key):
        return [launch[key] for launch in select_launches("sm90", case)]

    assert get_values("qwen3,20001,train", "hash") == get_values("qwen3,32768,train", "hash")
    assert get_values("qwen3,1", "hash") == get_values("qwen3,2", "hash")
    assert get_values("qwen3,9", "hash") == get_values("qwen3,16", "hash")
    assert not any(get_values("granite,4096,float32", "mma"))
    assert any(get_values("granite,4096,tf32", "mma"))
