"""The CUDA backend: graph passes, launch plans, kernels and their runtime.

A graph is fused (passes/), each fused node gets candidate launches (kernels/), a cost model or timings choose among
them (planning/, tuning/), the result is captured as a CUDA graph (workspace.py), and its output is compared with the
CPU's (checking/). Start reading at backend.py.

Spec         what to plan for: a GPU, a batch size, and photos or tensors as the input
Span         one to three consecutive nodes of the fused graph
Launch       one way to compute a span: a kernel, its grid and its parameters, without addresses
Problem      a span in a spec, with its candidate launches
Plan         the chosen launch for each part of the graph, and the offsets of their activations
BoundLaunch  a launch on a real device, with its addresses filled in

arena        the one allocation that holds all activations
bucket       a batch size that has a plan. A batch runs in the smallest bucket that fits it
lane         a CUDA stream with its staging buffers (inside a kernel, a warp's lane as usual)
move         an op that only rearranges data: reshape, transpose, slice, concat, pad, nearest resize
view         a value that is a range of another value's channels, and so needs no launch
unit         a convolution fused with its bias, residual and activation
rounding     a `Quantize`: quantisation to eight bits, followed by dequantisation

kernels/__init__.py defines the terms for memory layouts and tiles.
"""
