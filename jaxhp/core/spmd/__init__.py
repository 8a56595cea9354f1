"""What code inside `shard_map` builds on: collectives, their order, opaque calls and random bits."""
