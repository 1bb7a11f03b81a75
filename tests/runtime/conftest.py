import collections

import pytest

from moe_compile.kernels.cpu import target


@pytest.fixture
def kernel_calls(monkeypatch):
    """Count the calls of the CPU kernels' "forward" and "backward"."""
    counts = collections.Counter()
    for name in ("forward", "backward"):
        function = getattr(target, name)
        monkeypatch.setattr(target, name, lambda *args, n=name, f=function: counts.update([n]) or f(*args))
    return counts
