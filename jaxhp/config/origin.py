"""The settings that a new run takes from the model that it starts from."""

from jaxhp.config import resume
from jaxhp.config.flat import Flat
from jaxhp.errors import InputError

_DROPOUTS = ("model.dropout", "model.attention_dropout")
_FREE = ("model.context", "model.capacity_factor", "model.balance_weight", *_DROPOUTS)  # they shape no weight


def from_init(model: Flat, given: Flat) -> Flat:
    """The architecture. Dropout is a choice of training, so it is not carried over."""
    _refuse_another_model(model, given)
    return {key: value for key, value in model.items() if key.startswith("model.") and key not in _DROPOUTS}


def from_fork(parent: Flat, given: Flat) -> Flat:
    """Everything, but for the length of the schedule, and what belonged to data or a batch that is replaced."""
    _refuse_another_model(parent, given)
    stale = {"init", "fork", "optimizer.warmup_steps", "optimizer.decay_steps"}
    if "data.train" in given:
        stale |= {"data.validation", "data.weights", "data.dtype", "data.field"}
    if "data.validation_fraction" in given:
        stale.add("data.validation")
    if "batch.size" in given or "model.context" in given:
        stale |= {"batch.local", "batch.micro", "batch.accumulation"}
    if "batch.local" in given or {"batch.micro", "batch.accumulation"} <= given.keys():
        stale.add("batch.size")
    return {key: value for key, value in resume.inherit(parent, given).items() if key not in stale}


def _refuse_another_model(model: Flat, given: Flat) -> None:
    for key in resume.conflicts(model, given):
        if key.startswith("model.") and key not in _FREE:
            raise InputError(f"{key} is {given[key]!r}, but the model to start from has {model[key]!r}. Leave it out.")
