"""The processes that speak HTTP and gRPC. `request.py` has the whole life of a request."""
