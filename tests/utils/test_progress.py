import io
import sys
import threading

import pytest

from moe_compile.utils import progress


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal, self.has_stage = is_terminal, threading.Event()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        if "moe-compile: fusing [bold]" in text:
            self.has_stage.set()
        return super().write(text)


def test_terminal_shows_innermost_stage(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := Stream(is_terminal=True))
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    with progress.show_progress("tracing"), progress.show_progress("fusing [bold]"):
        assert stream.has_stage.wait(timeout=60)


@pytest.mark.parametrize(("is_terminal", "delay"), [(False, 0), (True, 3600)])
def test_pipe_and_short_compile_show_nothing(is_terminal, delay, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := Stream(is_terminal))
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    with progress.show_progress("tracing"):
        pass
    assert stream.getvalue() == ""
