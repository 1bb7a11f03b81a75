"""Private state of the non-reentrant checkpoints that run eagerly."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from torch._C import _autograd
from torch.utils.checkpoint import _CheckpointFrame


def wrap_recomputation(frame: Any, run: Callable[..., Any], *leading_args: Any) -> None:
    """Make the checkpoint `frame` recompute by `run(*leading_args, recompute, *inputs)`, unless it does already."""
    if getattr(frame.recompute_fn, "func", None) is not run:
        frame.recompute_fn = functools.partial(run, *leading_args, frame.recompute_fn)


def find_checkpoint_frames() -> list[Any]:
    """Return the checkpoints in their first pass. The closure of each one's saved-tensor hook has its frame."""
    if not _autograd._top_saved_tensors_default_hooks(True):
        return []
    stack = []
    while hooks := _autograd._top_saved_tensors_default_hooks(True):
        stack.append(hooks)
        _autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        _autograd._push_saved_tensors_default_hooks(*hooks)
    functions = (hook for hook, _ in stack if isinstance(hook, types.FunctionType))
    closures = (hook.__closure__ or () for hook in functions if hook.__module__ == _CheckpointFrame.__module__)
    contents = (cell.cell_contents for closure in closures for cell in closure)
    return [item for item in contents if isinstance(item, _CheckpointFrame)]
