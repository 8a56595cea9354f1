"""Where a step's batch comes from: `feed` reads it, and `rollouts` has the model write it, for `rewards` to judge."""
