"""The process that owns one device: it loads the models there, and batches the work of all front ends."""
