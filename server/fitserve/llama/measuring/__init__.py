"""Times kernels and models on this machine."""
