"""Reports the frames of user code that one thread enters.

`sys.settrace` would double the time of a trace, since it instruments every line of every library.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator

from moe_compile.passes.loops.isolation import is_user_namespace
from moe_compile.torch_compat.module_calls import acquire_tool_id

_EVENTS = sys.monitoring.events.PY_START, sys.monitoring.events.PY_RESUME


class _Subscriber(threading.local):
    on_call: Callable[[types.FrameType], None] | None = None


_subscriber = _Subscriber()


def _report_frame(code: types.CodeType, offset: int) -> object:
    frame = sys._getframe(1)
    if code.co_name != "apply" and not is_user_namespace(frame.f_globals):
        return sys.monitoring.DISABLE
    if _subscriber.on_call is not None:
        _subscriber.on_call(frame)
    return None


@contextlib.contextmanager
def _subscribe() -> Iterator[None]:
    tool_id = acquire_tool_id(dict.fromkeys(_EVENTS, _report_frame))
    try:
        sys.monitoring.set_events(tool_id, sum(_EVENTS))
        yield
    finally:
        sys.monitoring.set_events(tool_id, sys.monitoring.events.NO_EVENTS)
        sys.monitoring.restart_events()  # or the next owner of `tool_id` would miss the disabled events
        sys.monitoring.free_tool_id(tool_id)


@contextlib.contextmanager
def monitor_calls(on_call: Callable[[types.FrameType], None] = lambda frame: None) -> Iterator[None]:
    """Pass `on_call` each frame of user code or of `Function.apply`. Nested contexts share one subscription."""
    previous = _subscriber.on_call
    with _subscribe() if previous is None else contextlib.nullcontext():
        _subscriber.on_call = on_call
        try:
            yield
        finally:
            _subscriber.on_call = previous
