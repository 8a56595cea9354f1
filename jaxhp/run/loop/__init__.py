"""The training loop, and what it records, watches and saves."""
