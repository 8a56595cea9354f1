"""Microbatches through the stages."""
