"""From settings with blanks to a recipe without: defaults that depend on others, and checks across settings."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from jaxhp.base.config.effect import idle, replaced_by
from jaxhp.base.config.flat import BINDINGS, FIELDS, RULES, Flat, build, given, values
from jaxhp.base.config.layout import Layout, MeshShape, resolve_layout
from jaxhp.base.config.rules import Binding
from jaxhp.base.config.schedule import Schedule, resolve_schedule
from jaxhp.base.config.settings import Config, ScaleMode
from jaxhp.base.errors import InputError
from jaxhp.base.terminal import warn
from jaxhp.core.outline import Costs, Outline, Text, vocabulary
from jaxhp.models.outline import GPTOutline
from jaxhp.models.resolve import resolve_architecture
from jaxhp.run.settings.exact import require_few_terms, with_microbatch
from jaxhp.run.settings.objective import Draws, checked_objective, draws_of, rows_of


@dataclass(frozen=True)
class Recipe:
    config: Config
    model: Outline
    layout: Layout
    schedule: Schedule
    compute: str
    scale_mode: ScaleMode
    platform: str
    own: frozenset[str] = frozenset()  # the parts that the user gave in code: see `rules.Part`

    # The names in each tree of the checkpoint that the run goes on from, which keeps its adapters and its matrices.
    saved: Mapping[str, Collection[str]] = field(default_factory=dict, compare=False)
    teacher: tuple[Config, Outline] | None = None  # its settings and its model

    @property
    def draws(self) -> Draws | None:
        return draws_of(self.config)

    @property
    def is_plain(self) -> bool:
        """Whether a step is next-token prediction, and so does what the formulas for time and FLOPs count."""
        return self.config.objective in (None, "next_token") and "token loss" not in self.own

    @property
    def of_teacher(self) -> "Recipe | None":
        """It has this run's layout and dtype."""
        if not self.teacher:
            return None
        return replace(self, config=self.teacher[0], model=self.teacher[1], own=frozenset(), saved={}, teacher=None)

    @property
    def context(self) -> int:
        """The tokens in an example, or 1 if it is no text."""
        return self.model.text.context if self.model.text else 1

    @property
    def costs(self) -> Costs | None:
        """The model's formulas, unless code of the user's runs in its forward and backward passes."""
        return self.model.costs if self.own <= {"data", "optimizer", "token loss"} else None

    def in_force(self) -> Flat:
        """The settings to store: complete, and valid as the settings file of another run."""
        layout, schedule = self.layout, self.schedule
        flat = values(self.config) | self.model.settings()
        flat |= {
            "mesh": str(layout.mesh),
            "objective": self.config.objective or "next_token",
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
    model = outline_of(config, tokenizer_vocab, own)
    model.require_fit(mesh, config.parallel)
    rows = rows_of(config)
    tokens = rows * model.text.context if model.text else 1
    batch = with_microbatch(config.batch, mesh, tokens) if config.exact else config.batch
    layout = replace(resolve_layout(mesh, batch, config.parallel, tokens, platform, config.exact), rows=rows)
    if config.exact:
        require_few_terms(layout)
    config = checked_objective(config, layout.batch, own)
    return Recipe(config, model, layout, resolve_schedule(config.optimizer, config.steps), compute, mode, platform, own)


def outline_of(config: Config, tokenizer_vocab: int | None, own: Collection[str]) -> Outline:
    """The one place that tells a built-in model from one that is given in code."""
    settings, separate = config.model, bool(config.data.separate_documents)
    if "model" in own:
        return Outline()
    if "language model" in own:
        if "data" in own and not (settings.vocab or tokenizer_vocab):
            raise InputError(
                "model and data are given, so loss must be too: a function `loss(model, example)`. A jaxhp.Model "
                "needs none, but then model.vocab or data.tokenizer must say how many tokens there are."
            )
        return Outline(Text(settings.context, vocabulary(settings, tokenizer_vocab), separate, settings.z_loss))
    return GPTOutline.of(resolve_architecture(settings, tokenizer_vocab, separate))


def _idle(config: Config, mesh: MeshShape, compute: str, mode: ScaleMode) -> dict[str, str]:
    return idle(values(config) | {"mesh": str(mesh), "precision.compute": compute, "precision.loss_scale.mode": mode})
