"""The settings that a new run takes from the model that it starts from."""

from collections.abc import Callable

from jaxhp.base.config.flat import Flat
from jaxhp.base.errors import InputError
from jaxhp.base.terminal import warn
from jaxhp.run.settings import resume

TUNING_RATE, LORA_RATE = 2e-5, 2e-4
LONGEST_CONTEXT = 2048  # by default: today's models take up to 131,072 tokens, which few devices can train on


def from_init(model: Flat, given: Flat) -> Flat:
    """The `model.` settings, but for choices of training such as dropout; and defaults that suit fine-tuning."""
    may_grow = given.get("model.vocab", 0) > model.get("model.vocab", 0)
    checked = {key: value for key, value in given.items() if not (key == "model.vocab" and may_grow)}
    _refuse_changes(model, checked, resume.defines_model)
    if key := next((key for key in resume.conflicts(model, given) if "rope" in key), None):
        warn(f"{resume.difference(key, model, given, 'the model to start from')}, so its rotary positions change.")
    taken = {key: value for key, value in resume.inherit(model, given, "init").items() if key.startswith("model.")}
    if "model.family" not in model:  # the user's own model
        return taken
    if "mesh" not in model and "model.context" in taken:  # a Hugging Face model, and not a run that chose one
        taken["model.context"] = min(taken["model.context"], LONGEST_CONTEXT)
    asks_for_float16 = any(key.startswith("precision.loss_scale.") for key in given)
    if model.get("precision.compute") == "bfloat16" and not asks_for_float16:
        taken["precision.compute"] = "bfloat16"  # its activations may be too large for float16
    rate, floor = LORA_RATE if given.get("lora.rank") else TUNING_RATE, given.get("optimizer.min_lr", 0)
    taken["optimizer.lr"] = rate if rate >= floor else 10 * floor
    return taken


def room_for_conversations(model: Flat) -> int:
    """The context to offer them: not the short one that an earlier run chose for data of its own."""
    return max(min(model["model.max_context"], LONGEST_CONTEXT), model["model.context"] if "mesh" in model else 0)


def from_fork(parent: Flat, given: Flat) -> Flat:
    """Everything, but for the length of the schedule, and what belonged to data or a batch that is replaced.

    A model with rotary positions may be given a longer context.
    """
    _refuse_changes(parent, given, resume.defines_model)
    _refuse_changes(parent, given, resume.defines_trained, "Use --init, which starts a new optimizer")
    taken = resume.inherit(parent, given, "fork")
    if "model.max_context" in taken and not resume.defines_model("model.max_context", parent):
        taken["model.max_context"] = max(taken["model.max_context"], given.get("model.context", 0))
    return taken


def _refuse_changes(model: Flat, given: Flat, binds: Callable[[str, Flat], bool], fix: str = "Leave it out") -> None:
    if keys := [key for key in resume.conflicts(model, given) if binds(key, model)]:
        raise InputError(f"{resume.difference(keys[0], model, given, 'the model to start from')}. {fix}.")
