"""Queues, batches and deadlines. Nothing here knows a protocol."""
