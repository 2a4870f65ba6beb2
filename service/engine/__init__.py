"""The process that owns one device: it loads the models there, and runs the batches of every front end."""
