"""The CUDA backend: graph passes, launch plans, kernels and their runtime."""
