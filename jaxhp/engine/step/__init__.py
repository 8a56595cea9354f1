"""The compiled step, and the memory that it needs."""
