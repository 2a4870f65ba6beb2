"""Loading and swapping models, and the health of the server. Nothing here knows a protocol."""
