"""Excludes from DDP the parameters and buffers that differ between ranks by design.

DDP ignores tensors by their qualified names in the module passed to it, which may be any wrapper of the model. So
the names are computed when DDP registers that module, from each submodule's `get_rank_local_names()`.
"""

from __future__ import annotations

import functools

from torch import nn
from torch.nn.parallel import DistributedDataParallel


@functools.cache
def install_ddp_hook() -> None:
    nn.modules.module.register_module_module_registration_hook(_ignore_rank_local_state)


def _ignore_rank_local_state(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and child is not None:
        for path, module in child.named_modules(remove_duplicate=False):
            get_names = getattr(type(module), "get_rank_local_names", None)
            for name in get_names(module) if get_names else ():
                full_name = f"{path}.{name}"
                parent.parameters_to_ignore |= {full_name, full_name.removeprefix(".")}  # DDP uses both at the root
