"""Runs the checks of worker.py, in one set of processes per world size, and reads every rank's outcomes."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")

WORKER = Path(__file__).with_name("worker.py")
CHECKS = {
    2: ["check_static_sizes", "check_errors", "check_weight_layouts", "check_transformers_model",
        "check_training_features", "check_ddp_and_save", "check_compiled_model", "check_capacity_under_fsdp",
        "check_collective_schedule", "check_local_experts_do_not_wait", "check_gradient_modes",
        "check_compiled_checkpointing", "check_scripts", "check_unused_experts_data_parallel",
        "check_unused_sharded_experts", "check_unused_experts_ddp_accumulation", "check_bias_data_parallel",
        "check_changing_dtype_and_capacity"],
    4: ["check_load_under_fsdp", "check_2d_mesh", "check_changing_sizes", "check_unsorted_ranks"],
}  # fmt: skip
if importlib.util.find_spec("triton") is not None:
    CHECKS[2].append("check_triton_kernels")


def test_checks_pass_on_two_and_four_ranks(tmp_path):
    """Run both world sizes in one test, since world size 4 loads the checkpoint that world size 2 saves."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    env |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    command = [sys.executable, WORKER, tmp_path, json.dumps(CHECKS)]
    stderr = subprocess.run(command, env=env, capture_output=True, text=True).stderr
    for world_size, checks in CHECKS.items():
        ranks = [json.loads(file.read_text()) for file in sorted(tmp_path.glob(f"{world_size}-*.json"))]
        failures = [f"{name}:\n{text}" for outcomes in ranks for name, text in outcomes.items() if text != "passed"]
        assert not failures, "\n".join(failures)
        assert [list(outcomes) for outcomes in ranks] == [checks] * world_size, stderr[-4000:]
