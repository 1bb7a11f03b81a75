"""Rewrites MoE layers that are written as Python loops, so that they trace to one call of the fused operator."""
