"""Private APIs that control and observe which Python frames Dynamo compiles."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo import convert_frame, eval_frame
from torch._dynamo.cache_size import exceeds_recompile_limit
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves

_DISABLE_CODE = torch.compiler.disable(lambda: None).__code__
_INTERNAL_PACKAGES = ("moe_compile.", "torch.distributed.", "torch.autograd.", "torch._functorch.")


def skip_frames[Function: Callable[..., Any]](function: Function, with_callees: bool = True) -> Function:
    """Keep Dynamo from compiling the frames of `function`. Unlike `torch.compiler.disable`, it adds no overhead."""
    callee_action = FrameAction.SKIP if with_callees else FrameAction.DEFAULT
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, callee_action))
    return function


class CompiledFrame:
    """A frame that Dynamo is about to compile."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments
        self.code: types.CodeType = arguments["code"]

    def is_at_limit(self) -> bool:
        """Return whether Dynamo will stop compiling the frame, because of its recompile limit."""
        return exceeds_recompile_limit(self._arguments["cache_size"], self._arguments["compile_id"])[0]

    def can_run_eagerly(self) -> bool:
        """Return False if the user has asked Dynamo to raise at the recompile limit."""
        return not (self._arguments["one_graph"] or torch._dynamo.config.fail_on_recompile_limit_hit)

    @contextlib.contextmanager
    def mark_tokens_dynamic(self) -> Iterator[None]:
        """Make every size of the frame's tensor arguments dynamic, except the last of several.

        Unlike `dynamic=True`, this leaves the features and the modules' settings constant. No mark remains on exit.
        """
        leaves = tree_leaves(dict(self._arguments["locals"]))
        states = {id(leaf): (leaf, dict(vars(leaf))) for leaf in leaves if type(leaf) is torch.Tensor}
        try:
            for tensor, state in states.values():
                if not any(name.startswith("_dynamo") for name in state):
                    torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.dim() - (tensor.dim() > 1))))
            yield
        finally:
            for tensor, state in states.values():
                for name in [name for name in vars(tensor) if "_dynamo" in name and name not in state]:
                    delattr(tensor, name)


class IncompleteFrames:
    """The code that Dynamo has skipped or split under any backend, since its last reset. It stays so for all models."""

    def __init__(self) -> None:
        self.version = 0  # increases with each new record
        self._records: dict[int, tuple[weakref.ref[types.CodeType], bool]] = {}  # by id: and whether it is at the limit

    def __bool__(self) -> bool:
        return any(_is_current(reference()) for reference, _ in list(self._records.values()))

    def is_at_limit(self, code: types.CodeType | None) -> bool:
        reference, is_at_limit = self._records.get(id(code), (None, False))
        return is_at_limit and reference is not None and reference() is code and _is_current(code)

    def add_code(self, code: types.CodeType, is_at_limit: bool) -> None:
        self._records[id(code)] = weakref.ref(code), is_at_limit
        self.version += 1

    def discard_stale_codes(self, new_code: types.CodeType | None) -> None:
        """Drop the records from before a reset. `new_code` is being compiled for the first time since then."""
        records = list(self._records.items())
        self._records = {key: record for key, record in records if _is_current(record[0]()) and key != id(new_code)}


def _is_current(code: types.CodeType | None) -> bool:
    return code is not None and code in convert_frame.input_codes


incomplete_frames = IncompleteFrames()


def wrap_frame_compiles(get_context: Callable[[CompiledFrame], AbstractContextManager[Any]]) -> None:
    """Compile each frame in the context that `get_context` returns for it, and keep `incomplete_frames` current."""
    original = convert_frame._compile
    signature = inspect.signature(original)

    @functools.wraps(original)
    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        frame = CompiledFrame(arguments)
        incomplete_frames.discard_stale_codes(None if arguments["compile_id"].frame_compile_id else frame.code)
        with get_context(frame):
            is_at_limit, is_complete, break_count = frame.is_at_limit(), False, counters["graph_break"].total()
            try:
                result = original(*args, **kwargs)
                is_complete = result.guarded_code is not None and not has_graph_break(result.guarded_code.code)
                is_complete &= counters["graph_break"].total() == break_count  # a last call needs no resume function
                return result
            finally:
                if not is_complete:
                    incomplete_frames.add_code(frame.code, is_at_limit)

    convert_frame._compile = compile_frame


def has_graph_break(rewritten_code: types.CodeType) -> bool:
    return any(name.startswith("__resume_at") for name in rewritten_code.co_names)


def relax_forward_guards(get_check: Callable[[Any], Callable[[Any], bool] | None]) -> None:
    """Replace Dynamo's guard that a module has no `forward` attribute by `get_check(module)`, unless that is None."""
    original = GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT

    @functools.wraps(original)
    def add_guard(builder: Any, guard: Any, attr: Any = None) -> None:
        check = get_check(builder.get(guard)) if attr == "forward" else None
        if check is None:
            original(builder, guard, attr)
        else:
            description = f"{guard.name} runs its class's forward"
            builder.get_guard_manager(guard).add_lambda_guard(check, [description], guard.user_stack)

    GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT = add_guard  # type: ignore[method-assign, assignment]


def is_dynamo_suspended() -> bool:
    """Return whether a stance or a dispatch mode may keep Dynamo from compiling."""
    return eval_frame._stance.stance != "default" or torch._C._len_torch_dispatch_stack() > 0


def patch_layer_config(min_recompile_limit: int) -> AbstractContextManager[Any]:
    """Raise the recompile limit, and guard on modules' hooks, which Dynamo otherwise assumes that none will get."""
    limit = max(torch._dynamo.config.recompile_limit, min_recompile_limit)
    return torch._dynamo.config.patch(recompile_limit=limit, skip_nnmodule_hook_guards=False)


def get_stance() -> str:
    """Return the name of the last `torch.compiler.set_stance`."""
    return eval_frame._stance.stance


def is_disabled_by_user(outermost_codes: tuple[types.CodeType, ...]) -> bool:
    """Return whether `torch.compiler.disable` covers the caller, within the running call of `outermost_codes`.

    A checkpoint disables Dynamo only so that its recomputation runs the same code, and so it does not count.
    """
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and (code := frame.f_code).co_name != "backward":
        if code is _DISABLE_CODE:
            function = frame.f_locals["fn"]
            name = f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"
            is_module_method = isinstance(getattr(function, "__self__", None), torch.nn.Module)
            if is_module_method or ("checkpoint" not in name and not name.startswith(_INTERNAL_PACKAGES)):
                return True
        elif code in outermost_codes:
            break
        frame = frame.f_back
    return False
