"""What models, layers and the engine agree on, and the tools that they share."""
