"""The contents of a `tokenizer.json`, handled without the tokenizers library, whose versions write it differently."""

import hashlib
import json

from jaxhp.base.files.hub import JsonObject

Spec = JsonObject

END_OF_TEXT = "<|endoftext|>"
FLAGS = ("single_word", "lstrip", "rstrip", "normalized")  # of an added token, which may also be `special`
_TRUE_UNLESS_SAID = ("use_regex", "split")


def vocabulary(spec: Spec) -> dict[str, int]:
    tokens = spec["model"]["vocab"]
    if isinstance(tokens, list):  # Unigram: pairs of token and score
        tokens = {token: number for number, (token, _) in enumerate(tokens)}
    return tokens | {token["content"]: token["id"] for token in spec.get("added_tokens") or []}


def identity(spec: Spec) -> str:
    """A hash of the parts that turn text into ids, in one spelling."""
    model = {key: value for key, value in spec["model"].items() if key not in ("type", "vocab", "merges")}
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in spec["model"].get("merges", [])]
    idle = {"special"} if spec.get("normalizer") else {"special", "normalized"}
    added = {
        token["content"]: _without_defaults({key: token[key] for key in token.keys() - idle})
        for token in spec.get("added_tokens") or []
    }
    steps = _without_defaults([spec.get("normalizer"), spec.get("pre_tokenizer"), model])
    whole = json.dumps([steps, added, spec["model"]["vocab"], merges], sort_keys=True)
    return hashlib.sha256(whole.encode()).hexdigest()


def _without_defaults(part: object) -> object:
    """Drops the options that have their default value, which newer files spell out and older ones omit."""
    if isinstance(part, list):
        return [_without_defaults(item) for item in part]
    if not isinstance(part, dict):
        return part
    return {
        key: _without_defaults(value)
        for key, value in part.items()
        if key != "trim_offsets" and not _is_default(key, value)
    }


def _is_default(key: str, value: object) -> bool:
    return bool(value) if key in _TRUE_UNLESS_SAID else not value


def byte_spec() -> Spec:
    """The byte tokenizer as a byte-level BPE with no merges."""
    # The ByteLevel step spells a visible Latin-1 byte as itself, and the others with the letters from U+0100 on.
    hidden = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
    letters = {chr(0x100 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "version": "1.0",
        "added_tokens": [{"id": 256, "content": END_OF_TEXT, "special": True, **dict.fromkeys(FLAGS, False)}],
        **dict.fromkeys(("truncation", "padding", "normalizer", "post_processor")),
        "pre_tokenizer": step,
        "decoder": step,
        "model": {"type": "BPE", "vocab": letters, "merges": []},
    }
