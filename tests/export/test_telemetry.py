"""onnxruntime starts with telemetry off. The tests use a stub, so the real package never runs with telemetry on."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("onnxscript")

STUB_SOURCE = """
import os
print("imported with", os.environ.get("ORT_DISABLE_TELEMETRY"))
def disable_telemetry_events():
    print("events disabled")
"""


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (
            "import moe_compile.bench.onnx_benchmark; from moe_compile.export import api; api.require_onnx()",
            ["imported with 1"],
        ),
        ("import onnxruntime, moe_compile.export", ["imported with None", "events disabled"]),
    ],
)
def test_telemetry_is_disabled(program, expected, tmp_path):
    (tmp_path / "onnxruntime.py").write_text(STUB_SOURCE)
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tmp_path), env.get("PYTHONPATH")]))
    result = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == expected
