"""The operators in plain PyTorch: the CPU path and the tests' oracle. Private."""
