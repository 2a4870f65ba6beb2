"""The CPU backend, which runs a graph on onnxruntime."""
