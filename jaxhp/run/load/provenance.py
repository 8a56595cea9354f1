"""Where a model came from: what an export gives back of a Hugging Face model, and a fork's parent."""

from typing import NotRequired, TypedDict

from jaxhp.base.files.hub import JsonObject
from jaxhp.run.store.parent import Parent


class Origin(TypedDict):
    """A model whose files may hold more than the language model."""

    files: str  # its folder, or its name at one commit
    config: JsonObject  # its whole config.json
    fingerprint: NotRequired[int]  # of a folder's weights


class Provenance(TypedDict, total=False):
    """A checkpoint's manifest holds it."""

    name: str  # of that model, while the weights that do not train are still its own
    revision: str  # the commit that a Hugging Face name stood for
    fingerprint: int  # of a folder's weights
    config: JsonObject  # its config.json, or the language model's part of that
    origin: Origin
    generation: JsonObject  # its generation_config.json
    context: int  # that the run would have had, where it chose a shorter one for its conversations
    parent: Parent


def stop_tokens(provenance: Provenance) -> list[int]:
    """Those at which transformers' `generate` stops."""
    ids = provenance.get("generation", provenance.get("config", {})).get("eos_token_id")
    return [token for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int)]


def stopping_at(provenance: Provenance, token: int | None) -> Provenance:
    """With one more stop token, unless it is one already."""
    if token is None or token in stop_tokens(provenance):
        return provenance
    config = provenance.get("config", {})
    generation = provenance.get("generation", {key: config[key] for key in config if key.endswith("_token_id")})
    return provenance | {"generation": generation | {"eos_token_id": [*stop_tokens(provenance), token]}}
