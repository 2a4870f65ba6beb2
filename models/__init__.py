"""Reads model files, prepares images for them, and turns their outputs into results."""
