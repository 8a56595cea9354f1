"""A model to start from, evaluate, sample from or export."""
