"""A saved model on a mesh, to use and not to train."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxhp.base.config.chips import find_chip
from jaxhp.base.config.flat import Flat, build
from jaxhp.base.config.layout import MeshShape, parse_mesh
from jaxhp.base.runtime.devices import device_memory, find_devices, make_mesh
from jaxhp.core.weights import Arrays
from jaxhp.engine.generate.generator import Generator, capacity_for, rows_that_fit
from jaxhp.engine.generate.queue import Queue
from jaxhp.engine.generate.sampling import Rules
from jaxhp.engine.layout.reshard import Read, read_stored
from jaxhp.layers.attention.kernels import Kernel
from jaxhp.models.hf.config import half_dtype
from jaxhp.run.load.model_source import ModelSource
from jaxhp.run.settings.recipe import Recipe, resolve
from jaxhp.run.setup.model import BuiltModel
from jaxhp.run.setup.own import BUILT_IN, OwnParts

EVALUATION_TOKENS = 1024  # in a microbatch
WEIGHTS_SHARE = 0.8  # of a device's memory, the most that generation fills with weights
ROW_STEP = 8  # more rows than this are a multiple of it, so that a new number of prompts seldom compiles
_UNROLL = 4096  # with one layer in each stored array, none is copied out of a stack


def recipe_to_use(source: ModelSource, platform: str, given: Flat, own: OwnParts = BUILT_IN) -> tuple[Recipe, Mesh]:
    """The model's own settings, under the `given` ones. Its adapters are merged, unless it keeps them."""
    carried = ["model.", "precision.keep_fp32", "precision.allow_half"]
    saved, has_adapters = {}, bool(source.settings.get("lora.rank"))
    if source.keeps_adapters and source.manifest:  # see `ModelSource.as_trained`
        carried += ["precision.frozen", *(["lora.rank", "lora.alpha"] if has_adapters else ["freeze"])]
        saved = source.manifest.names
    elif own.model is not None and not has_adapters:
        carried.append("freeze")  # a user's model may have parameters that nothing reads, if they are frozen
    inherited = {key: value for key, value in source.settings.items() if key.startswith(tuple(carried))}
    config = build(inherited | given | {"platform": platform})
    shape = parse_mesh(config.mesh)
    devices = find_devices(config.platform, shape)
    shape = shape.filled(len(devices))
    config.batch.micro = max(EVALUATION_TOKENS // config.model.context, 1)
    config.batch.accumulation = 2 * shape.pipe - 1
    recipe = resolve(config, shape, devices[0].platform, None, inherited, own.names)
    return replace(recipe, saved=saved), make_mesh(shape, devices)


def held_in(weights: Arrays) -> Read:
    """Reads a module's parameters."""
    return lambda like: {name: jax.device_put(np.asarray(weights[name]), one.sharding) for name, one in like.items()}


class Placed:
    """The weights in the dtypes that they compute in, and the loop that generates with them.

    Args:
      mesh: by default one device, or all if the model is too large for one.
      compute: by default float32 on CPU, and elsewhere the dtype that the model was trained or saved in.
    """

    def __init__(
        self, source: ModelSource, own: OwnParts, platform: str, mesh: str | None, compute: str | None
    ) -> None:
        self._source, self._own, self._platform = source, own, platform
        device = find_devices(platform, parse_mesh(mesh) if mesh else MeshShape())[0]
        self._memory, self._compute = device_memory(device), compute or _usual_dtype(source, device)
        self._arrange(mesh or str(MeshShape()))
        if not mesh and self._memory and self._generator.weight_bytes > WEIGHTS_SHARE * self._memory:
            self._arrange("fsdp=-1")
        self._params: Arrays = {}

    def fill(self, reading: AbstractContextManager[Read]) -> None:
        self._params = {}  # the old weights need not fit beside the new
        with reading as read:
            self._params = read_stored(read, self._generator.held, self._mesh, self._source.rounds_at_random)

    def queue(
        self, prompts: Sequence[Sequence[int]], count: int, rules: Rules, positions: int, batch: int | None, step: int
    ) -> Queue:
        """`positions` is the model's limit, `batch` the most prompts at a time, and `step` is for `Call.step`."""
        generator = self._generator
        capacity = capacity_for(max(map(len, prompts)) + count, positions)
        if self._own.model is not None:  # a user's layer may work only at the length that it was trained on
            capacity = max(capacity, self._source.settings["model.context"])
        needed = math.ceil(len(prompts) / generator.replicas)
        needed = ROW_STEP * math.ceil(needed / ROW_STEP) if needed > ROW_STEP else 1 << (needed - 1).bit_length()
        free = self._memory and self._memory - generator.weight_bytes
        most = math.ceil(batch / generator.replicas) if batch else rows_that_fit(generator, capacity, free)
        rows = max(min(needed, most), 1)
        advance: Any = partial(generator.advance, {}, self._params, np.int32(step))
        return Queue(generator, advance, rows, capacity, prompts, count, rules)

    def _arrange(self, mesh: str) -> None:
        given = {"mesh": mesh, "precision.compute": self._compute, "parallel.unroll": _UNROLL}
        recipe, self._mesh = recipe_to_use(self._source, self._platform, given, self._own)
        model = BuiltModel(recipe, self._own)
        task = model.task(model.kernels(lambda _: Kernel("blockwise")))  # no kernel is used, so none is tried
        self._generator = Generator(task, self._mesh, recipe.platform)


def _usual_dtype(source: ModelSource, device: jax.Device) -> str:
    """Most processors take longer over half precision. A model that expects bfloat16 may overflow float16."""
    own = source.settings.get("precision.compute") or half_dtype(source.provenance.get("config", {})) or "float32"
    chip = find_chip(device.device_kind)
    return own if device.platform != "cpu" and (chip is None or chip.runs(own)) else "float32"
