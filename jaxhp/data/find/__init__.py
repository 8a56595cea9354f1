"""From the names that a user gives to the inputs and sources of a run."""
