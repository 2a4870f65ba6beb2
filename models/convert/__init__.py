"""Converts a PyTorch model to a folder of ONNX and settings. This is the only package that imports torch.

`sources` finds out which library a model is from. That library's `from_*` module builds an `original.Original`, with
weights that `training` has found and `fitting` has matched to the network. `export` writes the folder, and keeps it
only if `comparison` finds that it answers as the original does.
"""
