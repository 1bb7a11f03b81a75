"""The built-in MoE layer, with presets for the published routers."""

from moe_compile.nn.moe import MoE

__all__ = ["MoE"]
