"""Benchmarks of layers and models against baseline implementations: `moe-compile bench`."""
