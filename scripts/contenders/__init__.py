"""The trainers that `benchmark.py` times. Each has `build(case, option)`, which returns `run(steps) -> losses`."""

import os
from dataclasses import dataclass

import numpy as np

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the contenders share a GPU

LR, BETAS, EPS, DECAY, CLIP = 1e-3, (0.9, 0.95), 1e-8, 0.1, 1.0


@dataclass(frozen=True)
class Case:
    """A GPT-2 and a batch, the same for every contender."""

    layers: int
    width: int
    heads: int
    context: int
    batch: int
    vocab: int = 257
    dtype: str = "float32"
    platform: str = "cpu"
    mesh: str = "1x1x1"
    accumulation: int = 1
    exact: bool = False  # jaxhp's alone

    def weights(self) -> dict[str, np.ndarray]:
        """By jaxhp's names, with kernels as `[in, out]`."""
        rng, width = np.random.default_rng(0), self.width
        matrices = {"tokens.embedding": (self.vocab, width), "positions.embedding": (self.context, width)}
        vectors = {"final_norm.scale": width, "final_norm.bias": width}
        dense = {f"attn.{name}": (width, width) for name in ("query", "key", "value", "out")}
        for block in (f"blocks.{n}" for n in range(self.layers)):
            vectors |= {f"{block}.{norm}_norm.{kind}": width for norm in ("attn", "mlp") for kind in ("scale", "bias")}
            for name, shape in (dense | {"mlp.up": (width, 4 * width), "mlp.down": (4 * width, width)}).items():
                matrices[f"{block}.{name}.kernel"], vectors[f"{block}.{name}.bias"] = shape, shape[1]
        drawn = {name: 0.02 * rng.standard_normal(shape, np.float32) for name, shape in matrices.items()}
        return drawn | {name: np.full(size, name.endswith("scale"), np.float32) for name, size in vectors.items()}

    def tokens(self) -> np.ndarray:
        return np.random.default_rng(1).integers(self.vocab, size=(self.batch, self.context + 1), dtype=np.int32)

    def flops(self) -> int:
        """Of a step's products, with causal attention at half its square."""
        per_token = self.layers * (12 * self.width + self.context) * self.width + self.vocab * self.width
        return 6 * per_token * self.batch * self.context


@dataclass(frozen=True)
class Tuning:
    """A Hugging Face model and a batch, the same for every contender."""

    context: int
    batch: int
    dtype: str | None = None  # by default, jaxhp's own choice
    platform: str = "cpu"
    rank: int | None = None  # of LoRA's adapters, on every dense layer of the blocks
    folder: str = ""  # where `hugging_face.write` has put the model, or its adapters
    mesh: str = "1x1x1"

    def tokens(self) -> np.ndarray:
        """They are among the first thousand, so any model of that many can take them."""
        return np.random.default_rng(1).integers(1000, size=(self.batch, self.context + 1), dtype=np.int32)
