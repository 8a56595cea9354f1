"""Uses JAX, then jaxhp on two meshes, as a notebook would. Prints the state of its process before and after."""

import ctypes
import json
import logging
import os
import resource
import signal
import sys

import jax
import jax.numpy as jnp

import jaxhp


def frees_large_blocks():
    """Whether the allocator hands a freed block of 64 MB back to the system."""

    def mapped_bytes():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[0]) * resource.getpagesize()

    libc, size = ctypes.CDLL(None), 2**26
    libc.malloc.restype = ctypes.c_void_p
    block = ctypes.c_void_p(libc.malloc(size))
    held = mapped_bytes()
    libc.free(block)
    return held - mapped_bytes() > size / 2


def snapshot():
    loggers = map(logging.getLogger, ("root", "absl", "asyncio", "jax"))
    return {
        "frees_large_blocks": frees_large_blocks(),
        "environment": dict(os.environ),
        "jax.config": {name: repr(value) for name, value in jax.config.values.items()},
        "devices": [(repr(device), id(device)) for device in jax.devices()],
        "logging": [repr((logger.level, logger.filters, logger.handlers)) for logger in loggers],
        "hooks": repr((sys.excepthook, sys.unraisablehook)),
        "signals": [repr(signal.getsignal(number)) for number in signal.valid_signals()],
        "limits": {name: resource.getrlimit(getattr(resource, name)) for name in dir(resource) if "RLIMIT_" in name},
    }


def main(text):
    shape = {"layers": 2, "width": 16, "heads": 2, "context": 16}
    settings = {"model": shape, "batch": {"size": 8}, "precision": {"compute": "float32"}, "data": {"train": text}}
    tokens = jnp.arange(4)[None]
    before = snapshot()
    for step, mesh in enumerate(["1x1x1", "2x2x2", "1x1x1"], 1):
        jaxhp.train(jaxhp.Config(out="moved", mesh=mesh, platform="cpu", steps=3, stop_after=step, **settings))
    model = jaxhp.load("moved", platform="cpu")
    evaluations = [model.evaluate(text, mesh=mesh).loss for mesh in ("2x1x2", "1x1x1")]
    logits = model.module(tokens) + jax.device_put(1.0, jax.devices("cpu")[0])
    model.sample("a", 2)
    model.export("exported")
    assert tokens.sum() == 6
    print(json.dumps({"before": before, "after": snapshot(), "evaluations": evaluations, "logits": logits.shape}))


if __name__ == "__main__":
    main(sys.argv[1])
