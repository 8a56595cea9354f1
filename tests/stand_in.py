"""Real runs, with real checkpoints, around a step that costs nothing to compile."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from jaxhp.cli import main
from jaxhp.core.metrics import Mean
from jaxhp.engine.pipeline.stages import Statistics
from jaxhp.engine.step.step import Measured, Report
from jaxhp.run.load import language_model
from jaxhp.run.loop import loop, saver
from jaxhp.run.setup import program
from jaxhp.run.setup.own import BUILT_IN
from jaxhp.run.setup.program import Program
from jaxhp.run.store import checkpoints
from tests import runs

SETTINGS = "--model.layers 1 --precision.compute float32 --eval.every 0"
TALLY = "tokens.embedding"

assert loop and saver  # imported before `install` replaces the classes that they name


def step(state, batch):
    """Keeps a hash of every batch so far in one weight, and reports it as the loss."""
    before, ids = state.params[TALLY][0, 0].astype(jnp.int32), batch.ids
    tally = ((31 * before + (ids * jnp.arange(ids.size).reshape(ids.shape)).sum()) % 9973).astype(jnp.float32)
    params = state.params | {TALLY: state.params[TALLY].at[0, 0].set(tally)}
    one = jnp.float32(1)
    report = Report(Measured(tally, {}, Statistics({}, {})), one, one, one, jnp.bool_(False), jnp.zeros(0, bool))
    return state._replace(params=params, step=state.step + 1), report._replace(checksum=tally.astype(jnp.uint32))


def evaluate(params, frozen, second, batch, first, step):
    """The mean token id."""
    total = (batch.ids[:, 1:].astype(jnp.float32) * batch.loss_weights).sum()
    return {"loss": Mean(total, batch.loss_weights.sum())}


_programs = {}
_checkpointer = cache(checkpoints.Checkpointer)


def _program(recipe, mesh, own=BUILT_IN):
    assert own.names <= {"data"}, "it stands in for the built-in GPT and optimizer only"
    key = recipe.model.arch, recipe.layout, recipe.compute
    if key not in _programs:
        made = _programs[key] = Program(recipe, mesh)
        state, batch = made.state_shardings, made.shardings(made.partition.batch_spec)
        made.step = jax.jit(step, in_shardings=(state, batch), out_shardings=(state, None))
        made.evaluate = jax.jit(evaluate, in_shardings=(state.params, state.frozen, {}, batch, None, None))
    _programs[key].recipe = recipe
    return _programs[key]


def install(monkeypatch):
    monkeypatch.setattr(program, "Program", _program)
    monkeypatch.setattr(language_model, "Program", _program)
    monkeypatch.setattr(checkpoints, "Checkpointer", _checkpointer)


def arguments(out, text, more=""):
    return runs.arguments(out, text, f"{SETTINGS} {more}")


def train(out, text, more=""):
    return runs.train(out, text, f"{SETTINGS} {more}")


def resume(out, more=""):
    return main(["train", "--out", str(out), *more.split()])


def tally(model):
    """Of a `jaxhp.load`ed model."""
    return float(np.asarray(model.module.tokens.embedding[...])[0, 0])


def after_step(monkeypatch, number, action):
    """Calls `action` once, when that step is reported and before its line is written."""
    line, actions = loop.metrics_line, [action]

    def line_and_act(report, parameters, step, *rest):
        if step == number and actions:
            actions.pop()()
        return line(report, parameters, step, *rest)

    monkeypatch.setattr(loop, "metrics_line", line_and_act)
