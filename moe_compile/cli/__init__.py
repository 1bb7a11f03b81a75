"""The `moe-compile` command."""
