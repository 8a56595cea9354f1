"""A model's tokenizer files, read as transformers' `AutoTokenizer` reads them.

That is not `tokenizer.json` as it is written: a family's own class builds its own steps, and the config adds tokens.
Transformers itself is not called, since it needs a version of tokenizers that is many times slower.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxhp.base.errors import InputError
from jaxhp.base.files.hub import find_file, read_optional
from jaxhp.data.tokenizers.spec import END_OF_TEXT, FLAGS, Spec, vocabulary

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TEMPLATES = "additional_chat_templates"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_FROM_PIECES = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]


def _byte_level(config: Spec, use_regex: bool) -> Spec:
    prefix = bool(config.get("add_prefix_space"))
    return {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True, "use_regex": use_regex}


def _gpt2_steps(config: Spec) -> Spec:
    return {
        "normalizer": None,
        "pre_tokenizer": _byte_level(config, True),
        "decoder": _byte_level({}, True),
        "model": {},
    }


def _qwen_steps(config: Spec) -> Spec:
    words = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated", "invert": False}
    steps = {"type": "Sequence", "pretokenizers": [words, _byte_level(config, False)]}
    return _gpt2_steps(config) | {"normalizer": {"type": "NFC"}, "pre_tokenizer": steps}


def _llama_steps(config: Spec) -> Spec:
    has_prefix = config.get("add_prefix_space") is not False
    scheme = "never" if not has_prefix else "always" if config.get("legacy") else "first"
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if has_prefix else []
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False},
        "decoder": {"type": "Sequence", "decoders": _FROM_PIECES + strip},
        "model": {"fuse_unk": True, "byte_fallback": True},
    }


def _gemma_steps(config: Spec) -> Spec:
    return {
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"String": " "},
            "behavior": "MergedWithPrevious",
            "invert": False,
        },
        "decoder": {"type": "Sequence", "decoders": _FROM_PIECES},
        "model": {"fuse_unk": True, "byte_fallback": True, "unk_token": content(config["unk_token"])},
    }


class _Class(NamedTuple):
    """One of transformers' tokenizer classes."""

    steps: Callable[[Spec], Spec]
    defaults: Spec  # of tokenizer_config.json


_LLAMA_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_GEMMA_TOKENS = {f"{role}_token": f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")}
_CLASSES = {
    "GPT2Tokenizer": _Class(_gpt2_steps, dict.fromkeys(("unk_token", "bos_token", "eos_token"), END_OF_TEXT)),
    "Qwen2Tokenizer": _Class(_qwen_steps, dict.fromkeys(("unk_token", "eos_token", "pad_token"), END_OF_TEXT)),
    "LlamaTokenizer": _Class(_llama_steps, _LLAMA_TOKENS | {"padding_side": "left"}),
    "GemmaTokenizer": _Class(_gemma_steps, _GEMMA_TOKENS | {"padding_side": "left"}),
}
_BY_MODEL_TYPE = {
    "gpt2": "GPT2Tokenizer",
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma3", "gemma3_text"), "GemmaTokenizer"),
}


def has_tokenizer(source: str) -> bool:
    return bool(find_file(source, "tokenizer.json") or find_file(source, "merges.txt"))


def read_config(source: str) -> Spec:
    """tokenizer_config.json, with what the files beside it override."""
    config = read_optional(source, "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= read_optional(source, "special_tokens_map.json")
    if config.get("fast_tokenizer_files"):
        raise InputError(f"{source} has fast_tokenizer_files, which jaxhp lacks. Save its tokenizer with transformers.")
    templates = {name: _text(path) for name, path in _template_files(source).items()}
    if templates.keys() == {"default"}:
        config["chat_template"] = templates["default"]
    elif templates:
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    elif config.get("processor_class") and not config.get("chat_template"):  # as processors used to save theirs
        config |= read_optional(source, "chat_template.json")
    return config


def _template_files(source: str) -> dict[str, Path]:
    """By name. Of a Hugging Face name's others, only the one that transformers chooses by itself is fetched."""
    names = [path.stem for path in sorted(Path(source, _TEMPLATES).expanduser().glob("*.jinja"))] or ["tool_use"]
    filenames = {"default": "chat_template.jinja"} | {name: f"{_TEMPLATES}/{name}.jinja" for name in names}
    return {name: path for name, filename in filenames.items() if (path := find_file(source, filename))}


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8. Save it as that.") from None


def as_transformers_reads(source: str, written: Spec | None, config: Spec) -> tuple[Spec, Spec]:
    """The spec that is in effect, and the whole config. `written` is tokenizer.json, if there is one."""
    spec = written or _from_vocab_and_merges(source)
    added = {token["id"]: token for token in spec.get("added_tokens") or []}
    if kind := _class_of(read_optional(source, "config.json"), config, written):
        config = kind.defaults | config
        steps = kind.steps(config)
        model = {"type": "BPE", "vocab": spec["model"]["vocab"], "merges": spec["model"]["merges"]} | steps["model"]
        spec = spec | steps | {"model": model, "added_tokens": []}
    if "added_tokens_decoder" in config:
        added = {int(number): token for number, token in config["added_tokens_decoder"].items()}
    else:
        special = {content(token) for token in _special_tokens(config)}
        for text, number in read_optional(source, "added_tokens.json").items():
            added.setdefault(number, {"content": text, "special": text in special, "normalized": text not in special})
    spec = _with_added(spec, [added[number] for number in sorted(added)], list(_special_tokens(config)))
    if not written and config.get("add_bos_token"):
        spec["post_processor"] = _starting_with(content(config["bos_token"]), spec)
    return spec, config


def content(token: object) -> str | None:
    """Returns a special token's text. Older files give the token as an object."""
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def _class_of(model_config: Spec, config: Spec, written: Spec | None) -> _Class | None:
    """None for the generic class, which takes the steps as they are written."""
    model_type = model_config.get("model_type", "")
    name = (config.get("tokenizer_class") or model_config.get("tokenizer_class") or "").removesuffix("Fast")
    if model_type in ("mistral", "mixtral") or (written and "merges" not in written["model"]):
        return None
    if model_type == "qwen2" or not name:  # transformers overrules the class that Qwen2's files name
        name = _BY_MODEL_TYPE.get(model_type, "" if written else "GPT2Tokenizer")
    if name == "LlamaTokenizer" and written and "ByteLevel" in str([written["pre_tokenizer"], written.get("decoder")]):
        return None
    return _CLASSES.get(name)


def _from_vocab_and_merges(source: str) -> Spec:
    vocab, merges = read_optional(source, "vocab.json"), find_file(source, "merges.txt")
    if not vocab or not merges:
        raise InputError(
            f"{source} has no tokenizer.json, nor vocab.json and merges.txt. Save its tokenizer with transformers, "
            "which writes one."
        )
    lines = merges.read_text("utf-8-sig").split("\n")
    pairs = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    return {"version": "1.0", "post_processor": None, "model": {"type": "BPE", "vocab": vocab, "merges": pairs}}


def _special_tokens(config: Spec) -> Iterator[Any]:
    """In the order in which those that the vocabulary lacks get their ids."""
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    named = [
        config[key] for key in config if key.endswith("_token") and key not in ROLES and isinstance(config[key], str)
    ]
    tokens = [*map(config.get, ROLES), *named, *(extra.values() if isinstance(extra, dict) else extra)]
    return filter(content, tokens)


def _with_added(spec: Spec, added: list[Spec], special: list[Any]) -> Spec:
    """`added` replace any of the same text, and `special` join only if they are missing. A new one gets the next id."""
    tokens = {token["content"]: token for token in spec.get("added_tokens") or []}
    known = vocabulary({"model": spec["model"]})
    next_id = max([len(known), *(token["id"] + 1 for token in tokens.values())])

    def add(token: Spec) -> None:
        nonlocal next_id
        text = token["content"]
        number = tokens[text]["id"] if text in tokens else known.get(text, next_id)
        next_id = max(next_id, number + 1)
        tokens[text] = {"id": number, "content": text} | {flag: bool(token.get(flag)) for flag in (*FLAGS, "special")}

    for token in added:
        add({"normalized": not token.get("special")} | token)
    for token in special:
        if content(token) not in tokens:
            add((token if isinstance(token, dict) else {"content": token}) | {"special": True})
    return spec | {"added_tokens": sorted(tokens.values(), key=lambda token: token["id"])}


def _starting_with(token: str | None, spec: Spec) -> Spec:
    number = next(added["id"] for added in spec["added_tokens"] if added["content"] == token)
    start, first, second = (
        {"SpecialToken": {"id": token, "type_id": 0}},
        *({"Sequence": {"id": n, "type_id": 0}} for n in "AB"),
    )
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {token: {"id": token, "ids": [number], "tokens": [token]}},
    }
