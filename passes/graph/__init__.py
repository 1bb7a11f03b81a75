"""The graph front end: finds MoE layers in an FX graph, and replaces each with the fused operator."""
