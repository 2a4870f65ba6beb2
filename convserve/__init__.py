"""Serve a convolutional network from fused CUDA kernels."""
