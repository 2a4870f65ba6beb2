"""What the server's processes have in common: sockets, shared memory, and their own starting and ending."""
