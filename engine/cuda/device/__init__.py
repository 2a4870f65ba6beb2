"""The GPU itself: its compiler, memory and streams."""
