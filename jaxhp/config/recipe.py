"""From settings with blanks to a recipe without: defaults that depend on others, and checks across settings."""

from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass

from jaxhp.config.architecture import Architecture, resolve_architecture
from jaxhp.config.flat import FIELDS, Flat, build, given, values
from jaxhp.config.layout import Layout, MeshShape, resolve_layout
from jaxhp.config.settings import Config, OptimizerSettings, ScaleMode
from jaxhp.errors import InputError

NOT_STORED = ("out", "stop_after", "profile", *(key for key in FIELDS if key.startswith("distributed.")))
# Switched off, these ask for nothing, so they are welcome even where they could have no effect.
_HARMLESS_WHEN_OFF = ("parallel.sequence", "parallel.interleave", "precision.keep_fp32", "precision.allow_half")


@dataclass(frozen=True)
class Schedule:
    kind: str
    peak: float
    floor: float
    warmup: int
    decay: int


@dataclass(frozen=True)
class Recipe:
    config: Config
    architecture: Architecture
    layout: Layout
    schedule: Schedule
    compute: str
    scale_mode: ScaleMode
    platform: str

    def in_force(self) -> Flat:
        """The settings to store: complete, and valid as the settings file of another run."""
        layout, schedule = self.layout, self.schedule
        flat = values(self.config) | {f"model.{key}": value for key, value in asdict(self.architecture).items()}
        flat |= {
            "mesh": str(layout.mesh),
            "model.attention_dropout": self.config.model.attention_dropout,  # unset, it follows a fork's dropout
            "batch.size": layout.batch,
            "batch.local": layout.local,
            "batch.micro": layout.micro,
            "batch.accumulation": layout.accumulation,
            "optimizer.min_lr": schedule.floor,
            "optimizer.warmup_steps": schedule.warmup,
            "optimizer.decay_steps": schedule.decay,
            "precision.compute": self.compute,
            "precision.loss_scale.mode": self.scale_mode,
        }
        left_out = {*NOT_STORED, *dict(_idle(self.config, layout.mesh, self.compute, self.scale_mode))}
        return {key: value for key, value in flat.items() if value is not None and key not in left_out}


def resolve(
    config: Config, mesh: MeshShape, platform: str, tokenizer_vocab: int | None, inherited: Collection[str] = ()
) -> Recipe:
    """Fills the blanks. A setting that can have no effect is an error, unless it is only `inherited` from a run."""
    compute = config.precision.compute or ("bfloat16" if platform == "tpu" else "float16")
    mode = config.precision.loss_scale.mode or ("dynamic" if compute == "float16" else "off")
    flat = given(config)
    for key, reason in _idle(config, mesh, compute, mode):
        if key not in flat:
            continue
        value = flat.pop(key)
        if key not in inherited and not (key in _HARMLESS_WHEN_OFF and value == FIELDS[key].default):
            raise InputError(f"{key} is {value!r}, but can have no effect: {reason}. Leave it out.")
    config = build(flat)
    scale = config.precision.loss_scale
    if mode == "dynamic" and not scale.minimum <= scale.initial <= scale.maximum:
        raise InputError(
            f"precision.loss_scale.initial is {scale.initial:g}, but must lie between its minimum "
            f"({scale.minimum:g}) and maximum ({scale.maximum:g}). Move one of the three."
        )
    architecture = resolve_architecture(config.model, tokenizer_vocab)
    layout = resolve_layout(mesh, config.batch, config.parallel, architecture, platform)
    return Recipe(config, architecture, layout, _schedule(config.optimizer, config.steps), compute, mode, platform)


def _schedule(optimizer: OptimizerSettings, steps: int) -> Schedule:
    floor = optimizer.lr / 10 if optimizer.min_lr is None else optimizer.min_lr
    warmup = steps // 20 if optimizer.warmup_steps is None else optimizer.warmup_steps
    decay = optimizer.decay_steps or max(steps, warmup)
    if floor > optimizer.lr:
        raise InputError(f"optimizer.min_lr is {floor:g}, above optimizer.lr ({optimizer.lr:g}). Lower it.")
    if decay < warmup:
        raise InputError(
            f"optimizer.decay_steps is {decay}, but includes the {warmup} of optimizer.warmup_steps. Raise it."
        )
    return Schedule(optimizer.schedule, optimizer.lr, floor, warmup, decay)


def _idle(config: Config, mesh: MeshShape, compute: str, mode: str) -> Iterator[tuple[str, str]]:
    """Each setting that the others leave without effect, and why."""
    scale = "precision.loss_scale."
    rules = [
        (mesh.fsdp == 1, "the mesh has no fsdp axis", "parallel.", "zero"),
        (mesh.tensor == 1, "the mesh has no tensor axis", "parallel.", "sequence"),
        (mesh.pipe == 1, "the mesh has no pipe axis", "parallel.", "interleave"),
        (config.model.family != "llama", "model.family is not llama", "model.", "kv_heads rope_theta"),
        (not config.model.experts, "model.experts is 0", "model.", "experts_per_token capacity_factor balance_weight"),
        (bool(config.data.validation), "data.validation is given", "data.", "validation_fraction"),
        (config.optimizer.schedule == "constant", "the schedule is constant", "optimizer.", "min_lr decay_steps"),
        (compute == "float32", "precision.compute is float32", "precision.", "level keep_fp32 allow_half"),
        (mode == "off", "the loss scale is off", scale, "initial"),
        (mode != "dynamic", f"the loss scale is {mode}", scale, "minimum maximum growth_interval hysteresis"),
    ]
    for applies, reason, prefix, names in rules:
        if applies:
            yield from ((prefix + name, reason) for name in names.split())
