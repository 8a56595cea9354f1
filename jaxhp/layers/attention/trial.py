"""Tries cuDNN's attention before a run relies on it. Support depends on the GPU, the shape, the mask and the versions.

As a program, it prints the verdict on the `Trial` that its argument gives as JSON.
"""

import json
import os
import subprocess
import sys
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh

from jaxhp.base.errors import first_line
from jaxhp.base.runtime.flags import compiler_options, user_text
from jaxhp.layers.attention.attend import attend
from jaxhp.layers.attention.mask import Mask

REPEATS = 8  # of a deterministic kernel, whose bits must be the same each time
SECONDS = 300  # for a trial in a process of its own
_VERDICT = "verdict: "


class Trial(NamedTuple):
    compute: str
    length: int
    group: int  # query heads for each key head
    channels: int
    windows: tuple[int, ...]  # 0 is none
    separate_documents: bool
    deterministic: bool


@cache
def problem_with(trial: Trial, device: jax.Device) -> str | None:
    """None if the kernel passes. The deterministic one has crashed a process, so it is tried in another."""
    return _in_new_process(trial, device) if trial.deterministic else _problem(trial, device)


def _in_new_process(trial: Trial, device: jax.Device) -> str | None:
    environment = os.environ | {
        "JAX_PLATFORMS": "cuda" if device.platform == "gpu" else device.platform,
        "JAX_CUDA_VISIBLE_DEVICES": str(device.local_hardware_id),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "XLA_FLAGS": user_text().strip(),  # a blank would end the process
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    try:
        done = subprocess.run(_command(trial), env=environment, capture_output=True, text=True, timeout=SECONDS)
    except subprocess.TimeoutExpired:
        return f"its trial did not end within {SECONDS} s"
    for line in done.stdout.splitlines():
        if line.startswith(_VERDICT) and not done.returncode:
            return json.loads(line.removeprefix(_VERDICT))
    last_words = done.stderr.strip().rpartition("\n")[2]
    return f"its trial crashed with status {done.returncode}" + (f" ({last_words:.120})" if last_words else "")


def _command(trial: Trial) -> list[str]:
    return [sys.executable, "-m", __spec__.name, json.dumps(trial)]


def _problem(trial: Trial, device: jax.Device) -> str | None:
    mesh, spec = Mesh(np.array([device]), ("batch",), (AxisType.Auto,)), jax.P(None, "batch")
    rng, length, dtype = np.random.default_rng(0), trial.length, jnp.dtype(trial.compute)
    # Two layers, as XLA has failed on the second of two equal calls. Each has two sequences.
    heads = (2 * trial.group, 2, 2, 2 * trial.group)  # of q, k, v and dy
    inputs = [rng.standard_normal((2, 2, length, count, trial.channels), np.float32).astype(dtype) for count in heads]
    positions = np.array([[np.arange(length) % (length // parts + 1) for parts in (2, 5)]] * 2, np.int32)

    def results(kernel: str, window: int, repeats: int) -> list[np.ndarray]:
        def layer(positions: Array, q: Array, k: Array, v: Array, dy: Array) -> Array:
            mask = Mask(positions if trial.separate_documents else None, window)
            call = partial(attend, kernel, mask=mask, seeds=None, rate=0, deterministic=trial.deterministic)
            y, pullback = jax.vjp(call, q, k, v)
            return jnp.concatenate([y, *pullback(dy)], 2)

        layers = jax.shard_map(
            lambda *stacks: jnp.stack(list(map(layer, *stacks))), mesh=mesh, in_specs=spec, out_specs=spec
        )
        compiled = jax.jit(layers, compiler_options=compiler_options(device.platform, trial.deterministic))
        return [np.asarray(compiled(positions, *inputs)) for _ in range(repeats)]

    for window in trial.windows:
        try:
            first, *again = results("cudnn", window, REPEATS if trial.deterministic else 1)
        except Exception as error:  # whatever the cause, the blockwise form serves
            return first_line(error, 120)
        expected = results("blockwise", window, 1)[0].astype(np.float32)
        if not np.linalg.norm(first.astype(np.float32) - expected) < 0.02 * np.linalg.norm(expected):
            return "its results are wrong"
        if any(found.tobytes() != first.tobytes() for found in again):
            return "its bits differ from one call to the next"
    return None


if __name__ == "__main__":
    print(_VERDICT + json.dumps(_problem(Trial(*json.loads(sys.argv[1])), jax.devices()[0])))
