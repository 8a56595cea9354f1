"""`loss(model, example)` as a batched model and its objective."""
