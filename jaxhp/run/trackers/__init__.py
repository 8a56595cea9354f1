"""Copies of a run's settings and metrics in TensorBoard, W&B, Trackio and MLflow.

Each client runs in a process of its own, which follows `metrics.jsonl`. So it cannot hold up or end the trainer, and
never sees the command line, which some would upload with any secret in it.
"""
