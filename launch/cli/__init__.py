"""The `cute-kernels` command."""
