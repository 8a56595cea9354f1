"""Which objective a run has, and what follows from that: the form of its data, its samples and its defaults."""

from typing import NamedTuple

from jaxhp.base.config.flat import Flat, given
from jaxhp.base.config.settings import Config
from jaxhp.base.errors import InputError
from jaxhp.data.formats.reading import Form

SLOWER = 10  # than fine-tuning: DPO and GRPO ruin a model at its rate
EXACT_ROWS = 32  # generated at a time on a replica. It may depend on neither the mesh nor the memory
# Its loss is noise about 0, and a group whose rewards agree must add nothing.
GRPO_DEFAULTS = {"spikes.action": "off", "model.balance_weight": 0.0}


class Draws(NamedTuple):
    """What a run that learns on its own samples draws for each prompt."""

    completions: int
    tokens: int
    temperature: float
    are_rewarded: bool = False


def draws_of(config: Config) -> Draws | None:
    if config.objective == "grpo":
        return Draws(config.grpo.completions, config.grpo.tokens, config.grpo.temperature, are_rewarded=True)
    if config.objective == "distill" and config.distill.samples:
        return Draws(1, config.distill.tokens, config.distill.temperature)
    return None


def form_for(config: Config) -> Form:
    return "prompts" if draws_of(config) else "pairs" if config.objective == "dpo" else "windows"


def rows_of(config: Config) -> int:
    """The sequences in an example."""
    return 2 if form_for(config) == "pairs" else 1


def named_objective(config: Config, inherited: Flat) -> str | None:
    """The one that the user has asked for, by name or by giving its settings."""
    asked = given(config).keys() - inherited.keys()
    if "objective" in asked:
        return config.objective
    named = sorted({key.partition(".")[0] for key in asked} & {"dpo", "distill", "grpo"})
    if named[1:]:
        raise InputError(f"settings of both {named[0]} and {named[1]} are given, but a run has one objective.")
    return next(iter(named), None)


def objective_defaults(config: Config, inherited: Flat, found: Form) -> Flat:
    """For a new run, whose data plainly has the form `found`. Some of them may be set already."""
    asked = given(config).keys() - inherited.keys()
    objective: str | None
    if named := named_objective(config, inherited):
        objective = named
    elif config.objective in ("distill", "grpo") or (config.objective and "data.train" not in asked):  # a fork's
        objective = config.objective
    else:
        objective = "dpo" if found == "pairs" else "next_token"

    chosen: Flat = {"objective": objective}
    if objective == "distill" and config.distill.samples is None:
        chosen["distill.samples"] = found == "prompts"
    if objective in ("dpo", "grpo") and config.init and "optimizer.lr" in inherited:
        chosen["optimizer.lr"] = max(float(f"{config.optimizer.lr / SLOWER:g}"), 10 * (config.optimizer.min_lr or 0))
    if objective == "grpo":
        its_own = inherited.keys() if inherited.get("objective") == "grpo" else set()  # a parent's choices
        chosen |= {key: value for key, value in GRPO_DEFAULTS.items() if key not in its_own}
    return {key: value for key, value in chosen.items() if key not in asked}


def checked_objective(config: Config, batch: int, own: frozenset[str]) -> Config:
    """With `batch.generate`, which an exact run keeps."""
    if config.objective == "distill" and not config.distill.teacher:
        raise InputError("the objective is distill, so the run needs a teacher: set --distill.teacher.")
    if "data" in own and (form := form_for(config)) != "windows":
        raise InputError(f"data is given, but {config.objective} reads its {form} from files. Set data.train.")
    if not (draws := draws_of(config)):
        return config
    if batch % draws.completions:
        raise InputError(
            f"batch.size is {batch}, but counts completions, and so must be a multiple of grpo.completions "
            f"({draws.completions})."
        )
    if draws.tokens > config.model.context:
        raise InputError(
            f"{config.objective}.tokens is {draws.tokens:,}, which leaves no room for a prompt in the context of "
            f"{config.model.context:,}. Lower it, or raise --model.context."
        )
    if not config.exact or config.batch.generate:
        return config
    return config.model_copy(update={"batch": config.batch.model_copy(update={"generate": min(batch, EXACT_ROWS)})})
