"""Commands that answer a question about a run, and train nothing."""
