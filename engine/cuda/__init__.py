"""The CUDA backend: graph passes, launch plans, kernels and their runtime.

Spec     what to plan for: a GPU, a batch size, and photos or tensors as the input
Span     one to three consecutive nodes of the fused graph
Launch   one way to compute a span: a kernel, its grid and its parameters, without addresses
Problem  a span in a spec, with its candidate launches
Plan     the chosen launch for each part of the graph, and the offsets of their activations
Call     a launch on a real device, with its addresses filled in
"""
