"""Tokenizing once: prepared folders and the cache."""
