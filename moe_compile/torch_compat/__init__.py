"""Private and version-dependent torch calls, under one namespace."""

# ruff: noqa: F401, F403
from torch._dynamo import OptimizedModule
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as with_side_effects
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_map

from moe_compile.torch_compat.checkpoints import *
from moe_compile.torch_compat.data_parallel import *
from moe_compile.torch_compat.derivatives import *
from moe_compile.torch_compat.dynamo import *
from moe_compile.torch_compat.frames import *
from moe_compile.torch_compat.fsdp_replica import *
from moe_compile.torch_compat.fx_nodes import *
from moe_compile.torch_compat.inductor_backend import *
from moe_compile.torch_compat.nn_modules import *
from moe_compile.torch_compat.operators import *
from moe_compile.torch_compat.symbolic_shapes import *
from moe_compile.torch_compat.tracing import *
