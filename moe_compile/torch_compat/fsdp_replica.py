"""Substitutes for FSDP2's private state, with which a copy of a sharded model gathers its parameters."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_compile.torch_compat.data_parallel import _get_fsdp_parameters

_FSDP_MODULE = "torch.distributed.fsdp._fully_shard"


class _ParameterReplica:
    """A replica's version of one `FSDPParam`. As in FSDP2, `gathered` is one object whose storage is resized."""

    def __init__(self, fsdp_param: Any) -> None:
        info, self._fsdp_param = fsdp_param._module_info, fsdp_param
        self.owners = [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]
        self.registered = info.module._parameters[info.param_name]
        source = self.registered if fsdp_param.sharded_state.name == "SHARDED" else fsdp_param.sharded_param
        self.sharded = nn.Parameter(source.detach(), source.requires_grad)
        self.shard_group: Any = getattr(fsdp_param.mesh_info, "shard_process_group", None)

        dtype = (source.is_floating_point() and fsdp_param.mp_policy.param_dtype) or source.dtype
        device = "meta" if source.is_meta else fsdp_param.device
        gathered = self._buffer = torch.empty(fsdp_param._orig_size, dtype=dtype, device=device)
        # A parameter that was a DTensor before `fully_shard` is one again when it is gathered.
        if spec := getattr(fsdp_param, "_unsharded_dtensor_spec", None) or getattr(fsdp_param, "_tp_spec", None):
            gathered = source.from_local(gathered, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride)
        self.gathered = nn.Parameter(gathered, source.requires_grad)
        self._buffer.untyped_storage().resize_(0)

    @torch.no_grad()
    def gather_parameter(self) -> None:
        buffer, dim = self._buffer.data, self._fsdp_param.fsdp_placement.dim  # `data` has its own version counter
        buffer.untyped_storage().resize_(buffer.nbytes)
        values = self.sharded._local_tensor.detach().to(buffer)  # type: ignore[attr-defined]
        if self.shard_group is not None and not buffer.is_meta:
            shard = buffer.new_zeros(self._fsdp_param.padded_sharded_param_size)
            if values.numel():
                shard.narrow(dim, 0, values.shape[dim]).copy_(values)
            shards = shard.new_empty(self.shard_group.size(), *shard.shape)
            dist.all_gather(list(shards), shard, self.shard_group)
            values = shards.movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, buffer.shape[dim])
        if not buffer.is_meta:
            buffer.copy_(values)
        self._register_parameter(self.gathered)

    def release_parameter(self) -> None:
        self._register_parameter(self.sharded)
        self._buffer.untyped_storage().resize_(0)

    def _register_parameter(self, parameter: nn.Parameter) -> None:
        for module, name in self.owners:
            module._parameters[name] = parameter


class FsdpUnitReplica:
    """A replica's substitute for one `FSDPState`, which cannot be copied and which a forward would modify.

    Its hooks cast inputs and outputs, break the graph and gather the original's shards wherever FSDP2's hooks do.
    """

    def __init__(self, state: Any, fsdp_params: list[Any], model: nn.Module) -> None:
        self.policy, self.parameters = state._mp_policy, list(map(_ParameterReplica, fsdp_params))
        self._state_id, submodules = id(state), set(model.modules())
        self._modules = [module for module in state._modules if module in submodules]
        self._is_gathered, self._pending_count = False, 0
        # FSDP2 keeps the root's parameters gathered, and those with `reshard_after_forward=False`.
        self._keeps_parameters = model in self._modules or not self._modules
        self._keeps_parameters |= any(fsdp_param.post_forward_mesh_info is None for fsdp_param in fsdp_params)

    def add_substitutes(self, memo: dict[int, Any]) -> None:
        """Make `copy.deepcopy(model, memo)` replace FSDP2's state and parameters, and not copy its hooks."""
        memo[self._state_id] = None
        memo.update((id(parameter.registered), parameter.sharded) for parameter in self.parameters)
        memo.update((id(table[key]), table[key]) for _, table, key in self._find_hooks())

    def _find_hooks(self) -> Iterator[tuple[str, dict[int, Any], int]]:
        """Yield the table's name, the table and the key of each hook that FSDP2 has registered for this unit."""
        owners = (module for parameter in self.parameters for module, _ in parameter.owners)
        for module in {*self._modules, *owners}:
            for name, table in vars(module).items():
                is_relevant = "state_dict" in name or ("_forward" in name and module in self._modules)
                for key, hook in list(table.items()) if is_relevant and isinstance(table, dict) else ():
                    if (getattr(hook, "__module__", None) or "").startswith(_FSDP_MODULE):
                        yield name, table, key

    def attach_to_replica(self, replica: nn.Module, memo: Mapping[int, Any]) -> None:
        """Refer to the modules of `replica`, the result of the `deepcopy` with `memo`, and replace their hooks."""
        for parameter in self.parameters:
            parameter.owners = [(memo[id(module)], name) for module, name in parameter.owners if id(module) in memo]
        self._modules = [memo[id(module)] for module in self._modules]
        for name, table, key in self._find_hooks():
            if "state_dict" in name:  # it would reshard the original
                del table[key]
            else:
                table[key] = self._run_pre_hook if name == "_forward_pre_hooks" else self._run_post_hook
        if not self._modules:  # the parameters belong to the unit of a module that contains `replica`
            self._modules = [replica]
            replica.register_forward_pre_hook(self._run_pre_hook, prepend=True, with_kwargs=True)
        for module in self._modules:
            # For `get_fsdp_param_dtype`.
            vars(module)["_get_fsdp_state"] = functools.partial(types.SimpleNamespace, _mp_policy=self.policy)
            for name, method in vars(module).items():
                function = getattr(method, "__func__", None)
                if getattr(function, "__globals__", {}).get("__name__", "").startswith(_FSDP_MODULE):
                    original = types.MethodType(function.__wrapped__.__func__, module)  # type: ignore[union-attr]
                    vars(module)[name] = functools.partial(self._run_method, original)

    def _run_method(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method that was passed to `register_fsdp_forward_method`."""
        args, kwargs = self._run_pre_hook(method.__self__, args, kwargs)
        return self._run_post_hook(method.__self__, args, method(*args, **kwargs))

    @torch.compiler.disable
    def _run_pre_hook(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if not self._is_gathered:
            self._pending_count = len(self._modules)
            self._gather_parameters()
        return _cast_floats((args, kwargs), self.policy.param_dtype if self.policy.cast_forward_inputs else None)

    @torch.compiler.disable
    def _run_post_hook(self, module: nn.Module, args: Any, output: Any) -> Any:
        self._pending_count -= 1
        if self._pending_count == 0 and not self._keeps_parameters:
            self._is_gathered = False
            for parameter in self.parameters:
                parameter.release_parameter()
            for leaf in torch.utils._pytree.tree_leaves(output):
                if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                    leaf.register_hook(self._run_backward_hook)
        return _cast_floats(output, self.policy.output_dtype)

    def _run_backward_hook(self, _: Tensor) -> None:
        """Restore the storage that autograd has saved, if the model's forward differentiates a submodule's output."""
        if not self._is_gathered:
            self._gather_parameters()

    @torch.inference_mode(False)
    def _gather_parameters(self) -> None:
        for parameter in self.parameters:
            parameter.gather_parameter()
        self._is_gathered = True

    def get_shard_groups(self) -> dict[Any, torch.device]:
        """Map each process group in which a forward communicates to the device of its tensors."""
        parameters = (parameter for parameter in self.parameters if parameter.shard_group is not None)
        return {parameter.shard_group: parameter.gathered.device for parameter in parameters}

    def gather_permanently(self) -> None:
        """Gather the parameters now. The hooks then only cast, and the replica can be copied like any model."""
        self._gather_parameters()
        self.parameters, self._keeps_parameters = [], True

    def disable_casts(self) -> None:
        self.policy = dataclasses.replace(self.policy, param_dtype=None, output_dtype=None)
        for module in self._modules:
            vars(module).pop("_get_fsdp_state", None)


@torch.inference_mode(False)
def create_fsdp_unit_replicas(model: nn.Module) -> list[FsdpUnitReplica]:
    """Return one replica for each `fully_shard` call that manages a module or a parameter of `model`."""
    submodules, units = set(model.modules()), []
    for state, fsdp_params in _get_fsdp_parameters().items():
        fsdp_params = [
            parameter
            for parameter in fsdp_params
            if not submodules.isdisjoint([parameter._module_info.module, *parameter._module_info.shared_modules])
        ]
        if fsdp_params or not submodules.isdisjoint(state._modules):
            units.append(FsdpUnitReplica(state, fsdp_params, model))
    return units


def get_fsdp_unit_replicas(replica: nn.Module) -> list[FsdpUnitReplica]:
    """Return the units whose hooks are in `replica`, in the same order on all ranks."""
    hooks = (hook for module in replica.modules() for hook in module._forward_pre_hooks.values())
    owners = (getattr(hook, "__self__", None) for hook in hooks)
    return list(dict.fromkeys(owner for owner in owners if isinstance(owner, FsdpUnitReplica)))


def _cast_floats(tree: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return tree
    from torch.distributed.utils import _apply_to_tensors

    return _apply_to_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, tree)
