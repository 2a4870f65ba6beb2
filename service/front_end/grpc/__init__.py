"""The Open Inference Protocol over gRPC, with the standard health service and reflection."""
