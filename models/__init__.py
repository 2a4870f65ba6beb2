"""Checkpoints in, graphs with their preprocessing and labels out."""
