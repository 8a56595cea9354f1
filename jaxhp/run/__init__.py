"""A run, from its settings to its last save, and the model that it leaves."""
