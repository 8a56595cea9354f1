"""The rules that a setting carries: what a change of it means, when it is stored, and when it has no effect."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, TypedDict

Value = bool | int | float | str | list[str] | list[float] | None
# What a user can give in Python. A "model" comes with its loss and examples. A "language model" trains on tokens.
Part = Literal["model", "language model", "loss", "token loss", "data", "optimizer", "attention", "mlp", "loss_terms"]
ANY_MODEL: tuple[Part, ...] = ("model", "language model")


class Binding(Enum):
    """What it means to give a setting another value than the run had. Every setting states one."""

    NOT_STORED = auto()  # it belongs to one command, so there is nothing to differ from
    FREE = auto()  # the same run goes on
    BINDS_SCALE = auto()  # the same run goes on, and its loss scale starts again
    BINDS_DATA = auto()  # free while the tokens stay the same: the data's fingerprint is compared, not the value
    BINDS_RUN = auto()  # another run: a resume refuses it, and --fork and --init take it
    BINDS_TRAINED = auto()  # the optimizer has another state, so --fork refuses it too, and --init takes it
    BINDS_WEIGHTS = auto()  # another model: --fork and --init refuse it too


@dataclass(frozen=True)
class Condition:
    """Holds while `applies` to the value of `key`, a setting or an axis (`mesh.pipe`)."""

    key: str
    applies: Callable[[Value], bool]
    reason: str  # `{}` stands for that value
    also: tuple[str, ...] = ()  # more keys, to whose values it must apply too

    def holds(self, settings: Mapping[str, Value]) -> bool:
        return all(self.applies(settings.get(key)) for key in (self.key, *self.also))


NO_FSDP = Condition("mesh.fsdp", lambda size: size == 1, "the mesh has no fsdp axis")
NO_TENSOR = Condition("mesh.tensor", lambda size: size == 1, "the mesh has no tensor axis")
NO_PIPE = Condition("mesh.pipe", lambda size: size == 1, "the mesh has no pipe axis")
IS_GPT2 = Condition("model.family", lambda family: family == "gpt2", "model.family is gpt2")
NO_WINDOW = Condition("model.sliding_window", lambda size: size is None, "model.sliding_window is not set")
UNSCALED_ROPE = Condition("model.rope_scaling.kind", lambda kind: kind is None, "model.rope_scaling.kind is not set")
NOT_LLAMA3_ROPE = Condition("model.rope_scaling.kind", lambda kind: kind != "llama3", "the rope scaling is not llama3")
NOT_YARN = Condition("model.rope_scaling.kind", lambda kind: kind != "yarn", "the rope scaling is not yarn")
EVEN_ROPE = Condition(
    "model.rope_scaling.kind", lambda kind: kind in (None, "linear"), "the rope scaling is not llama3 or yarn"
)
NO_LORA = Condition("lora.rank", lambda rank: rank is None, "lora.rank is not set")
NOTHING_FROZEN = Condition("lora.rank", lambda value: not value, "neither lora.rank nor freeze is set", ("freeze",))
NO_EXPERTS = Condition("model.experts", lambda count: count == 0, "model.experts is 0")
VALIDATION_FILES = Condition("data.validation", bool, "data.validation is given")
CONSTANT_RATE = Condition("optimizer.schedule", lambda kind: kind == "constant", "the schedule is constant")
NOT_WSD = Condition("optimizer.schedule", lambda kind: kind != "wsd", "the schedule is {}, not wsd")
NOT_DPO = Condition("objective", lambda name: name != "dpo", "the objective is not dpo")
NOT_DISTILLING = Condition("objective", lambda name: name != "distill", "the objective is not distill")
NOT_GRPO = Condition("objective", lambda name: name != "grpo", "the objective is not grpo")
NO_SAMPLES = Condition("distill.samples", lambda on: not on, "the run does not distil on the student's samples")
NO_GENERATION = Condition(
    "objective", lambda value: value not in ("grpo", True), "the run generates nothing", ("distill.samples",)
)
NOT_NEXT_TOKEN = Condition("objective", lambda name: name not in (None, "next_token"), "the objective is {}")
NOT_MUON = Condition("optimizer.kind", lambda kind: kind != "muon", "optimizer.kind is {}")
UNWATCHED = Condition("spikes.action", lambda action: action == "off", "spikes.action is off")
NOT_SKIPPING = Condition("spikes.action", lambda action: action != "skip", "spikes.action is {}, not skip")
NO_ROLLBACK = Condition("spikes.action", lambda action: action != "rollback", "spikes.action is {}, not rollback")
FLOAT32 = Condition("precision.compute", lambda dtype: dtype == "float32", "precision.compute is float32")
SCALE_OFF = Condition("precision.loss_scale.mode", lambda mode: mode == "off", "the loss scale is off")
SCALE_FIXED = Condition("precision.loss_scale.mode", lambda mode: mode != "dynamic", "the loss scale is {}")


@dataclass(frozen=True)
class Handover:
    """A run's stored settings, as a command with settings of its own takes them over."""

    kind: Literal["resume", "fork", "init"]
    stored: Mapping[str, Value]
    given: Mapping[str, Value]
    old_mesh: Mapping[str, int]  # the size of each axis
    new_mesh: Mapping[str, int]  # -1 for an axis that takes the remaining devices

    def changes(self, key: str) -> bool:
        return key in self.given and self.given[key] != self.stored.get(key)

    @property
    def keeps_bits(self) -> bool:
        """Whether an exact run stays exact, with the batch that it had."""
        resized = self.fork_gives("batch.size", "batch.local", "batch.accumulation", "model.context")
        return bool(self.stored.get("exact")) and not self.changes("exact") and not resized

    def fork_gives(self, *keys: str) -> bool:
        """Whether this is a fork that is given any of `keys`, even with the value that it had."""
        return self.kind == "fork" and any(key in self.given for key in keys)


def on_fork(handover: Handover) -> bool:
    return handover.kind == "fork"


def on_init(handover: Handover) -> bool:
    return handover.kind == "init"


def on_new_data(handover: Handover) -> bool:
    return handover.fork_gives("data.train")


def on_new_data_or_tail(handover: Handover) -> bool:
    return handover.fork_gives("data.train", "data.validation_fraction")


def on_new_mesh(handover: Handover) -> bool:
    """An axis of -1 may well come out as it was, so it does not count."""
    return any(handover.new_mesh[axis] not in (-1, size) for axis, size in handover.old_mesh.items())


def on_new_split(handover: Handover) -> bool:
    """Whether anything is new that the split of the batch into microbatches was chosen for."""
    return (
        handover.new_mesh != handover.old_mesh
        or handover.changes("parallel.interleave")
        or any(key in handover.given for key in ("batch.local", "batch.micro", "batch.accumulation"))
        or handover.fork_gives("batch.size", "model.context")
    )


def on_implied_size(handover: Handover) -> bool:
    """Whether a fork is given enough of the split to imply the size of the batch."""
    both_factors = handover.fork_gives("batch.micro") and handover.fork_gives("batch.accumulation")
    return both_factors or handover.fork_gives("batch.local")


def on_leaving_exact(handover: Handover) -> bool:
    return bool(handover.stored.get("exact")) and not handover.keeps_bits


def on_new_dtype(handover: Handover) -> bool:
    return handover.changes("precision.compute")


def after_grpo(key: str, its_default: Value) -> Callable[[Handover], bool]:
    """A default that only suits GRPO is not handed on to a new run."""

    def applies(handover: Handover) -> bool:
        stored = handover.stored
        return handover.kind != "resume" and (stored.get("objective"), stored.get(key)) == ("grpo", its_default)

    return applies


def on_new_rate(handover: Handover) -> bool:
    """Only a final rate that was the default, a tenth of the peak, follows a new peak."""
    peak, floor = handover.stored.get("optimizer.lr"), handover.stored.get("optimizer.min_lr")
    was_default = isinstance(peak, int | float) and isinstance(floor, int | float) and math.isclose(floor, peak / 10)
    return was_default and handover.changes("optimizer.lr")


class Rules(TypedDict, total=False):
    """The rules that a setting may state after its `Binding`."""

    # What runs had before the setting existed, and so resume with. Every new setting states it. None means unset.
    older: Value
    # When a stored value is dropped, and the default chosen anew.
    anew: Callable[[Handover], bool]
    # When the other settings leave it without effect. It is then refused if given, and not stored.
    idle: Condition
    # When it is a size of some weights, and so binds them, whatever its `Binding`.
    shapes_weights: Condition
    # Its default asks for nothing, so that value is welcome even where the setting has no effect.
    off_by_default: bool
    # The user's own parts that leave it without effect, if they are not those of its section.
    replaced_by: tuple[Part, ...]
    # What it names. Each host may reach that by a path of its own, so the processes compare the content instead.
    # A path is stored absolute, as is a tokenizer that is a file.
    names: Literal["path", "tokenizer", "model"]
    # `jaxhp plan --devices` searches for its best value.
    planned: bool
    # It changes how a microbatch rounds, so an exact run keeps it.
    decides_bits: bool
    # It says where the steps are computed or where the data lies, so `jaxhp replay` takes it.
    may_differ_in_replay: bool
    # It decides which windows the validation loss is measured on.
    defines_validation: bool


@dataclass(frozen=True)
class Declaration:
    """What `setting` attaches to a field."""

    binding: Binding
    rules: Rules
