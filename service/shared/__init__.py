"""What more than one kind of process uses: the messages between them, and their shared state."""
