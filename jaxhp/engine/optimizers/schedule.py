"""The built-in optimizers' learning rate."""

import jax.numpy as jnp
from jax import Array

from jaxhp.base.config.schedule import Schedule


def learning_rate(schedule: Schedule, updates: Array) -> Array:
    """The rate for the update that follows `updates` applied ones."""
    done = updates.astype(jnp.float32)
    progress = jnp.clip((done - schedule.warmup) / max(schedule.decay - schedule.warmup, 1), 0, 1)
    height = {
        "cosine": 0.5 + 0.5 * jnp.cos(jnp.pi * progress),
        "linear": 1 - progress,
        "wsd": jnp.minimum((1 - progress) / schedule.decay_fraction, 1),
        "constant": jnp.ones_like(progress),
    }[schedule.kind]
    rising = schedule.peak * (done + 1) / max(schedule.warmup, 1)
    return jnp.where(done < schedule.warmup, rising, schedule.floor + (schedule.peak - schedule.floor) * height)
