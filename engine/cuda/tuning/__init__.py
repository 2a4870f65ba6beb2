"""Times and verifies candidate launches on the GPU, so that plans use the fastest."""
