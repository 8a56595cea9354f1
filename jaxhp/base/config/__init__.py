"""Typed settings and their checks. Nothing here imports JAX."""
