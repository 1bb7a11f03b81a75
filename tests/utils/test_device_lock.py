"""The lock that benchmark processes share."""

import pytest
import torch
from filelock import FileLock, Timeout

from moe_compile.utils.device_lock import hold_device_lock


def is_locked(path):
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True


def test_lock_is_held_while_running_and_free_while_compiling(tmp_path):
    path, states = tmp_path / "device.lock", []

    def compile_graph(module, inputs):
        states.append(("compiling", is_locked(path)))
        return lambda *args: states.append(("running", is_locked(path))) or module(*args)

    with hold_device_lock(path):
        torch.compile(lambda x: x + 1, backend=compile_graph)(torch.ones(2))
    assert states == [("compiling", False), ("running", True)]
    assert not is_locked(path)


def test_lock_is_reacquired_after_failed_compile(tmp_path):
    path = tmp_path / "device.lock"
    with hold_device_lock(path):
        with pytest.raises(Exception, match="division by zero"):
            torch.compile(lambda x: x + 1, backend=lambda *_: 1 / 0)(torch.ones(2))
        assert is_locked(path)
    assert not is_locked(path)
