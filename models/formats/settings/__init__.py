"""What an exported graph does not say of itself: its preprocessing, task, sizes and labels."""
