"""The kernels on plain PyTorch operators, for any device and dtype."""
