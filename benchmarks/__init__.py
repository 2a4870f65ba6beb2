"""Benchmarks, run from a checkout. As a regular package, it is not shadowed by an installed one of this name."""
