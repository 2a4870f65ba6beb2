"""A model's summary, and the tables that reports print."""
