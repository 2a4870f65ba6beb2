"""Gradients as a graph like any other, which both backends run and the CUDA passes fuse."""
