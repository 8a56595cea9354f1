"""The memory of generation: by a saved model, or between the steps of a run that learns on its own samples."""

from typing import Any

import jax
import numpy as np

from jaxhp.base.config.chips import Chip
from jaxhp.engine.generate.decoder import Rows
from jaxhp.engine.generate.generator import rows_that_fit
from jaxhp.engine.generate.sampling import Sampling
from jaxhp.engine.layout.sizes import device_sizes
from jaxhp.engine.step.memory import state_memory
from jaxhp.run.feeds.rollouts import rows_at_a_time
from jaxhp.run.setup.program import Program
from jaxhp.tools.plan.figures import Generation

LOGITS_BYTES = 8  # for each row and token, while one is drawn


def generation_figures(program: Program, chip: Chip) -> Generation | None:
    recipe, context = program.recipe, program.recipe.context
    try:
        generator = program.generator
        row_bytes = generator.row_bytes(context)
    except Exception:  # a user's model that trains, and that may never be asked to generate
        if recipe.draws:
            raise
        return None
    rows = rows_that_fit(generator, context, chip.usable_memory - generator.weight_bytes)
    found = Generation(
        weight_bytes=generator.weight_bytes, cache_bytes=row_bytes, context=context, prompts=rows * generator.replicas
    )
    if not (recipe.draws and recipe.model.text):
        return found
    rows, layout, size = rows_at_a_time(program, chip.usable_memory), program.layout, np.dtype(recipe.compute).itemsize
    held = device_sizes(program.task.partition)
    copies, _ = held.copies_and_sums(layout, size, 0)
    gathered = max(held.weight_bytes(size).layer, size * held.table) if layout.zero_stage == 3 else 0
    being_read, _ = generator.decoder.chunk_shape(rows, context)
    working = (rows + being_read) * row_bytes + rows * LOGITS_BYTES * recipe.model.text.vocab
    peak = sum(state_memory(program).values()) + copies + gathered + working
    return found | {"prompts": rows * generator.replicas, "peak_bytes": peak}


def compiled_generation_bytes(program: Program, chip: Chip) -> int:
    """The compiler's peak, and the parts of the state that wait meanwhile. 0 if the run does not generate."""
    recipe = program.recipe
    if not (recipe.draws and recipe.model.text):
        return 0
    generator, count = program.generator, rows_at_a_time(program, chip.usable_memory)
    shardings, total = program.state_shardings, count * generator.replicas
    weights = jax.tree.map(
        lambda one, sharding: one.update(sharding=sharding),
        (program.partition.shapes, program.frozen.shapes),
        (shardings.params, shardings.frozen),
    )
    rows, rules = Rows.idle(total, recipe.context), Sampling().rules(recipe.model.text.vocab)
    cache, zero = generator.cache_types(count, recipe.context), np.int32(0)
    compiled: Any = generator.advance.lower(*weights, zero, cache, rows, rules, zero).compile()
    waiting = sum(size for kind, size in state_memory(program).items() if kind not in ("masters", "frozen"))
    return compiled.memory_analysis().peak_memory_in_bytes + waiting
