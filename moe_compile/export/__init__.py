"""Export to ONNX. Importing this package turns onnxruntime's telemetry off for the process."""

import os
import sys

# onnxruntime reads the variable once, when it initializes. After that, only its API can stop further events.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if (_onnxruntime := sys.modules.get("onnxruntime")) is not None:
    _onnxruntime.disable_telemetry_events()
