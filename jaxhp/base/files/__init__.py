"""Paths, locks, caches, Hugging Face's files, and writing a file or a folder wholly or not at all."""
