"""Resizes photos exactly as the library that a model was trained with does, for every backend."""
