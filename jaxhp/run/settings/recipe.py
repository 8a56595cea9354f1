"""From settings with blanks to a recipe without: defaults that depend on others, and checks across settings."""

from collections.abc import Collection
from dataclasses import dataclass

from jaxhp.base.config.effect import idle, replaced_by
from jaxhp.base.config.flat import BINDINGS, FIELDS, RULES, Flat, build, given, values
from jaxhp.base.config.layout import Layout, MeshShape, resolve_layout
from jaxhp.base.config.rules import Binding
from jaxhp.base.config.settings import Config, OptimizerSettings, ScaleMode
from jaxhp.base.errors import InputError
from jaxhp.base.terminal import warn
from jaxhp.models.architecture import Architecture, resolve_architecture
from jaxhp.run.settings.exact import require_few_terms, with_microbatch


@dataclass(frozen=True)
class Schedule:
    kind: str
    peak: float
    floor: float
    warmup: int
    decay: int
    decay_fraction: float = 0.2  # of `wsd`


@dataclass(frozen=True)
class Recipe:
    config: Config
    gpt: Architecture | None  # None for a user's own model
    layout: Layout
    schedule: Schedule
    compute: str
    scale_mode: ScaleMode
    platform: str
    own: frozenset[str] = frozenset()  # the parts that the user gave in code, such as "model", "data" or "optimizer"

    @property
    def architecture(self) -> Architecture:
        """For code that runs only with the built-in GPT."""
        assert self.gpt, "a user's own model has no Architecture"
        return self.gpt

    @property
    def token_flops(self) -> int:
        return self.architecture.token_flops(frozen=bool(self.config.lora.rank))

    def in_force(self) -> Flat:
        """The settings to store: complete, and valid as the settings file of another run."""
        layout, schedule = self.layout, self.schedule
        flat = values(self.config)
        if self.gpt:
            # Any other that is unset stays so. Attention's dropout, for one, then follows a fork's `model.dropout`.
            sizes = ("kv_heads", "mlp_width", "max_context", "vocab")
            flat |= {f"model.{key}": getattr(self.gpt, key) for key in sizes}
        flat |= {
            "mesh": str(layout.mesh),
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
        left_out = {key for key, binding in BINDINGS.items() if binding is Binding.NOT_STORED}
        left_out.update(_idle(self.config, layout.mesh, self.compute, self.scale_mode), replaced_by(self.own))
        return {key: value for key, value in flat.items() if value is not None and key not in left_out}


def resolve(
    config: Config,
    mesh: MeshShape,
    platform: str,
    tokenizer_vocab: int | None,
    inherited: Collection[str] = (),
    own: frozenset[str] = frozenset(),
) -> Recipe:
    """Fills the blanks. A setting that can have no effect is an error, unless it is only `inherited` from a run."""
    compute = config.precision.compute or ("bfloat16" if platform == "tpu" else "float16")
    mode = config.precision.loss_scale.mode or ("dynamic" if compute == "float16" else "off")
    flat = given(config)
    without_effect = _idle(config, mesh, compute, mode) | replaced_by(own - {"optimizer"})
    for key, reason in without_effect.items():
        if key not in flat:
            continue
        value = flat.pop(key)
        switched_off = RULES[key].get("off_by_default") and value == FIELDS[key].default
        if key not in inherited and not switched_off:
            raise InputError(f"{key} is {value!r}, but can have no effect: {reason}. Leave it out.")
    # Every recipe file has a rate, and trying another optimizer with one should need no edit.
    ignored = [key for key in replaced_by(own & {"optimizer"}) if key in flat]
    if named := [key for key in ignored if key not in inherited]:
        warn(f"your optimizer has its own rate and decay, so these are ignored: {', '.join(named)}.")
    config = build({key: value for key, value in flat.items() if key not in ignored})
    scale = config.precision.loss_scale
    if mode == "dynamic" and not scale.minimum <= scale.initial <= scale.maximum:
        raise InputError(
            f"precision.loss_scale.initial is {scale.initial:g}, but must lie between its minimum "
            f"({scale.minimum:g}) and maximum ({scale.maximum:g}). Move one of the three."
        )
    if config.optimizer.kind == "muon" and "model" in own:
        raise InputError(
            "optimizer.kind is muon, which knows the matrices of the built-in GPT alone. For your own model, pass "
            "optimizer=optax.contrib.muon(...)."
        )
    separate = bool(config.data.separate_documents)
    gpt = None if "model" in own else resolve_architecture(config.model, tokenizer_vocab, separate)
    batch = with_microbatch(config.batch, mesh, gpt.context if gpt else 1) if config.exact else config.batch
    layout = resolve_layout(mesh, batch, config.parallel, gpt, platform, config.exact)
    if config.exact:
        require_few_terms(layout)
    return Recipe(config, gpt, layout, _schedule(config.optimizer, config.steps), compute, mode, platform, own)


def _idle(config: Config, mesh: MeshShape, compute: str, mode: ScaleMode) -> dict[str, str]:
    return idle(values(config) | {"mesh": str(mesh), "precision.compute": compute, "precision.loss_scale.mode": mode})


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
    return Schedule(optimizer.schedule, optimizer.lr, floor, warmup, decay, optimizer.decay_fraction)
