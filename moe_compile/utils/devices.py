"""Host synchronization with a device."""

import time

import torch


def can_synchronize(device: torch.device) -> bool:
    """Return whether the host may read values on `device`: not on the meta device, or during a CUDA graph capture."""
    return device.type != "meta" and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def read_clock(device: torch.device) -> float:
    """Wait for the work queued on `device`, and return `time.perf_counter()`."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
