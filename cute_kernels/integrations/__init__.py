"""Other frameworks, switched to our kernels. Each module needs its framework installed."""
