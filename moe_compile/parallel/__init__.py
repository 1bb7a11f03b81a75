"""Expert parallelism: `moe_compile.parallelize`, optimizer parameter groups and gradient clipping."""

from moe_compile.parallel.training import clip_grad_norm_, parameter_groups

__all__ = ["clip_grad_norm_", "parameter_groups"]
