"""The dotted names of a model's parameters, which checkpoints and Hugging Face's files are read by."""

import re


def split_name(name: str) -> tuple[int | None, str]:
    """`blocks.3.mlp.up.kernel` is `(3, "mlp.up.kernel")`; a parameter outside the blocks has no layer."""
    match = re.fullmatch(r"blocks\.(\d+)\.(.+)", name)
    return (int(match[1]), match[2]) if match else (None, name)
