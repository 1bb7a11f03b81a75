"""Patches that remove repeated or purely diagnostic work from torch and Triton. None of them changes a result."""

import functools
import importlib.util
import logging
import os
import traceback
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode


def disable_compile_diagnostics():
    """Skip the diagnostics that Dynamo computes in every compile and that no test reads."""
    # pytest adds its handlers to each non-propagating logger. A handler on this one enables TORCH_TRACE's payloads.
    trace_logger = logging.getLogger("torch.__trace")
    trace_logger.addHandler = lambda handler: (
        None if type(handler).__module__ == "_pytest.logging" else logging.Logger.addHandler(trace_logger, handler)
    )
    # The guard latency metric flushes the CPU caches.
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
    # Each FX node has a formatted stack trace, whose carets take two `ast.parse` calls per frame.
    traceback._extract_caret_anchors_from_line_segment = lambda _: None
    traceback.StackSummary._should_show_carets = lambda *_: False


def cache_export_tables():
    """Build the operator tables once per process instead of in every `torch.export` and `torch.onnx.export` call."""
    from torch._export import utils

    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
    if importlib.util.find_spec("onnxscript") is not None:
        from torch.onnx._internal.exporter._registration import ONNXRegistry

        ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))


def cache_interpreter_builtins():
    """Make Triton's interpreter patch `triton.language` once per launch and module, not in every device call."""
    if os.getenv("TRITON_INTERPRET") != "1" or importlib.util.find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    run, patched_modules = interpreter.InterpretedFunction.run, set()

    def launch_kernel(function, *args, **kwargs):
        patched_modules.clear()  # the previous launch restored the builtins
        return run(function, *args, **kwargs)

    def call_device_function(function, *args, **kwargs):
        if function.fn.__module__ not in patched_modules:
            patched_modules.add(function.fn.__module__)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*args, **kwargs)

    interpreter.InterpretedFunction.run = launch_kernel
    interpreter.InterpretedFunction.__call__ = call_device_function


def reset_compiler():
    """Call `torch.compiler.reset`, but keep the fake tensor cache, which has only the metadata of ATen's results."""
    with mock.patch.object(FakeTensorMode, "cache_clear"):
        torch.compiler.reset()
