"""Checks a GPU's answers against the CPU backend's."""
