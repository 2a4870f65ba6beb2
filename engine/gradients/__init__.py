"""Builds the backward pass as an ordinary graph, which both backends run and the CUDA passes fuse."""
