"""Where each parameter lives."""
