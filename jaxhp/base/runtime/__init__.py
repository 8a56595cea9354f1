"""Processes and devices: joining a cluster, choosing GPUs and making the mesh."""
