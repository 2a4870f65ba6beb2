"""The code that touches a real GPU: the compiler, memory, streams and photo uploads."""
