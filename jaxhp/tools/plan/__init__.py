"""Knowing a layout before renting it: memory, traffic and time."""
