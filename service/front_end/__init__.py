"""The processes that speak HTTP and gRPC. `prediction.py` has the whole life of a request."""
