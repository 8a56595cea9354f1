"""The options of generation: those that are given, over those of a model's generation_config.json."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from jaxhp.base.errors import InputError
from jaxhp.engine.generate.sampling import Sampling
from jaxhp.run.load.provenance import Provenance

TOKENS = 100  # to generate, where nothing says how many
MAX_TOKENS = 2**20  # that one prompt may ask for

_DRAWING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}  # with the defaults of transformers
_ALWAYS = ("repetition_penalty", "suppress_tokens")
# Each key that would change the text and that jaxhp lacks, with the value at which it does nothing.
_LACKING = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("top_h", "penalty_alpha", "dola_layers", "exponential_decay_length_penalty", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "sequence_bias", "begin_suppress_tokens"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "watermarking_config"), 0),
}


@dataclass(frozen=True)
class Options:
    """As `LanguageModel.generate` describes them."""

    tokens: int
    sampling: Sampling
    stop: Sequence[str]
    chat: bool
    system: str | None
    batch: int | None
    mesh: str | None
    compute: str | None

    def __post_init__(self) -> None:
        if self.tokens < 0:
            raise InputError(f"tokens is {self.tokens}, but must be 0 or more.")
        if self.tokens > MAX_TOKENS:
            raise InputError(f"tokens is {self.tokens}, but must be {MAX_TOKENS} or less.")
        if self.batch is not None and self.batch < 1:
            raise InputError(f"batch is {self.batch}, but must be 1 or more.")
        if not all(isinstance(string, str) and string for string in self.stop):
            raise InputError(f"stop is {self.stop!r:.60}, but each must be a text that is not empty.")

    @classmethod
    def of(
        cls,
        provenance: Provenance,
        model: str,
        tokens: int | None,
        *,
        stop: str | Sequence[str] | None = None,
        chat: bool = False,
        system: str | None = None,
        batch: int | None = None,
        mesh: str | None = None,
        compute: str | None = None,
        **sampling: Any,
    ) -> "Options":
        if unknown := sampling.keys() - (known := [field.name for field in fields(Sampling)]):
            known = ["tokens", *known, "stop", "chat", "system", "batch", "mesh", "compute"]
            raise InputError(f"generation has no option {min(unknown)}. It has {', '.join(known)}.")
        stated = _stated(provenance)
        tokens = int(stated.get("max_new_tokens", TOKENS)) if tokens is None else tokens
        stop = stated.get("stop_strings", ()) if stop is None else stop
        strings = [stop] if isinstance(stop, str) else list(stop)
        return cls(tokens, _sampling_of(provenance, sampling, model), strings, chat, system, batch, mesh, compute)


def _sampling_of(provenance: Provenance, given: Mapping[str, Any], model: str) -> Sampling:
    """The options that are `given` and not None, over the model's own.

    As in transformers, a model with such settings is greedy unless they say `do_sample`. To give any option of the
    draw asks for one too.
    """
    given = {key: value for key, value in given.items() if value is not None}
    if not (stated := _stated(provenance)):
        return Sampling(**given)
    if lacking := [key for key, idle in _LACKING.items() if stated.get(key) and stated[key] != idle]:
        raise InputError(
            f"the generation settings of {model} have {lacking[0]}, which jaxhp lacks. Export it, and remove that "
            "key from the export's generation_config.json."
        )
    own = {key: stated[key] for key in (*_DRAWING, *_ALWAYS) if key in stated}
    if stated.get("do_sample"):
        own = _DRAWING | own
    elif not given.keys() & {*_DRAWING, "seed"}:
        own["temperature"] = 0
    try:
        Sampling(**own)
    except (InputError, TypeError) as error:
        raise InputError(f"the generation settings of {model} are wrong: {error}") from None
    return Sampling(**own | given)


def _stated(provenance: Provenance) -> dict[str, Any]:
    """Older models have these settings in their config.json."""
    config = provenance.get("config", {})
    older = {key: config[key] for key in ("do_sample", *_DRAWING, *_ALWAYS, *_LACKING) if key in config}
    return {key: value for key, value in provenance.get("generation", older).items() if value is not None}
