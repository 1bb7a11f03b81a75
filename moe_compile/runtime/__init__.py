"""The per-call runtime of a compiled model: loop lifting, padding inputs, and checks that layers were fused."""
