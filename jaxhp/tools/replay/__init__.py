"""Whether a run's steps come out again as it recorded them."""
