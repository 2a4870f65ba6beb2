"""Where a checkpoint's files lie, in a folder or on the hub, and typed access to them."""
