"""From what the user gave, and what a run has stored, to a `Recipe`."""
