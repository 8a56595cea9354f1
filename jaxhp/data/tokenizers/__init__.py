"""Tokenizers, and their files."""
