"""From a recipe to a program and its first state."""
