"""A regression that compiles in a moment, with corrupt batches planted in its data."""

import numpy as np
import optax
from flax import nnx

import jaxhp
from jaxhp.base.config.flat import build
from jaxhp.data.sampling.corpus import Corpus
from jaxhp.data.sampling.examples import Examples
from tests import runs, tiny

BATCH, STEPS = 12, 100
SETTINGS = {"mesh": "1x1x1", "steps": STEPS, "batch.size": BATCH, "precision.compute": "float32"}
SETTINGS |= {"optimizer.lr": 0.1, "optimizer.warmup_steps": 0, "optimizer.weight_decay": 0, "optimizer.clip_norm": 0}


def model(rngs):
    return nnx.Linear(4, 16, rngs=rngs)


def loss(model, example):
    return optax.l2_loss(model(example["x"]), example["y"]).mean()


def examples(corrupt=()):
    """One epoch is longer than any run here. The batches of the `corrupt` steps have labels that are far off."""
    rng, count = np.random.default_rng(0), 4 * STEPS * BATCH
    x = rng.standard_normal((count, 4), np.float32)
    y = x @ rng.standard_normal((4, 16), np.float32) + rng.standard_normal((count, 16), np.float32)
    order = Corpus.of(Examples(np.arange(count, dtype=np.int32), "data"), None)
    for step in corrupt:
        numbers, _ = order.batch(0, np.arange((step - 1) * BATCH, step * BATCH))
        y[numbers] += 100
    return [{"x": inputs, "y": labels} for inputs, labels in zip(x, y, strict=True)]


def parts(corrupt=()):
    return {"model": model, "loss": loss, "data": examples(corrupt)}


def train(out, corrupt=(), **settings):
    """Returns the metrics, without their timings."""
    jaxhp.train(build(SETTINGS | tiny.dotted(settings) | {"out": out}), **parts(corrupt))
    return runs.timeless(runs.metrics(out))


def checkpoints(out):
    return {path.name for path in (out / "checkpoints").iterdir()}
