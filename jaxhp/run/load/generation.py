"""What a model's generation_config.json asks of `sample`."""

from collections.abc import Mapping
from typing import Any

from jaxhp.base.errors import InputError
from jaxhp.engine.generate import Sampling
from jaxhp.run.load.provenance import Provenance

TOKENS = 100  # to generate, where nothing says how many

_DRAWING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}  # with the defaults of transformers
_ALWAYS = ("repetition_penalty", "suppress_tokens")
# Each key that would change the text and that jaxhp lacks, with the value at which it does nothing.
_LACKING = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("top_h", "penalty_alpha", "dola_layers", "exponential_decay_length_penalty", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "sequence_bias", "begin_suppress_tokens", "stop_strings"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "watermarking_config"), 0),
}


def sampling_of(provenance: Provenance, given: Mapping[str, Any], model: str) -> Sampling:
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


def tokens_of(provenance: Provenance) -> int:
    return int(_stated(provenance).get("max_new_tokens", TOKENS))


def _stated(provenance: Provenance) -> dict[str, Any]:
    """Older models have these settings in their config.json."""
    config = provenance.get("config", {})
    older = {key: config[key] for key in ("do_sample", *_DRAWING, *_ALWAYS, *_LACKING) if key in config}
    return {key: value for key, value in provenance.get("generation", older).items() if value is not None}
