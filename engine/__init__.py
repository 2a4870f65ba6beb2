"""The graph of a network, and the backends that run it."""
