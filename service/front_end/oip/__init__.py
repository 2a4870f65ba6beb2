"""The Open Inference Protocol, version 2, as far as it is the same over HTTP and gRPC."""

VERSION = "1"
"""Every model's only version: a name has one model at a time, and a reload replaces it."""
