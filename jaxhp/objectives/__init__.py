"""What is minimized: from a model's output and a batch to sums and counts."""
