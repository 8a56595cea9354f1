"""Tokenizers: bytes, or any of Hugging Face's."""

import array
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jaxhp.data.tokenizer_spec import END_OF_TEXT, Spec, byte_spec, identity, vocabulary
from jaxhp.errors import InputError, first_line
from jaxhp.hub import find_file, read_json

_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")


class Tokenizer(ABC):
    name: str  # what `load_tokenizer` was given
    identity: str  # equal for tokenizers that give the same ids
    vocab: int  # the largest id, plus one
    eot: int | None
    start: tuple[int, ...] = ()  # what transformers would put before a text, such as Llama's start token
    _spec: Spec  # tokenizer.json
    _config: Spec  # tokenizer_config.json

    def encode(self, text: str) -> np.ndarray:
        """Adds no special tokens."""
        return self.encode_batch([text])[0]

    @abstractmethod
    def encode_batch(self, texts: list[str]) -> list[np.ndarray]: ...

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Part of a character becomes U+FFFD, and an id with no token is left out."""

    def save(self, folder: str | os.PathLike[str], adds_start: bool = True) -> None:
        # A model's own class, such as GPT2Tokenizer, would rebuild the steps in place of reading them.
        config = self._config | {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
        config["model_input_names"] = ["input_ids", "attention_mask"]
        Path(folder).mkdir(parents=True, exist_ok=True)
        spec = self._spec if adds_start or not self.start else self._spec | {"post_processor": None}
        Path(folder, "tokenizer.json").write_text(json.dumps(spec, ensure_ascii=False), "utf-8")
        Path(folder, "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes, and one more token for the end of a text."""

    def __init__(self, name: str = "bytes") -> None:
        self.name, self.identity, self.vocab, self.eot = name, "bytes", 257, 256
        self._spec = byte_spec()
        self._config = {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT, "split_special_tokens": True}

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        spelled = (END_OF_TEXT.encode() if n == self.eot else bytes([n]) for n in map(int, ids) if 0 <= n < self.vocab)
        return b"".join(spelled).decode(errors="replace")


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, name: str, spec: Spec, config: Spec) -> None:
        import tokenizers

        # Settings left over from training a model would cut, pad or randomize the text.
        spec = spec | {"truncation": None, "padding": None}
        if spec["model"].get("dropout"):
            spec["model"] = spec["model"] | {"dropout": None}
        self.name, self.identity, self._spec = name, identity(spec), spec
        self._ids = vocabulary(spec)
        self.vocab = max(self._ids.values()) + 1

        roles = {role: _content(config.get(role)) for role in _ROLES}
        ends = (roles["eos_token"], *_USUAL_ENDS)
        roles["eos_token"] = next((token for token in ends if token in self._ids), None)
        self.eot = self._ids[roles["eos_token"]] if roles["eos_token"] else None
        self._config = {role: token for role, token in roles.items() if token in self._ids}
        self._config |= {key: config[key] for key in ("chat_template", "model_max_length") if config.get(key)}

        core: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self._compiled = hasattr(core, "compile")  # from tokenizers 1.0
        self._core = core.compile() if self._compiled else core
        if roles["bos_token"] in self._ids and spec.get("post_processor"):
            added = self._core.encode("", add_special_tokens=True).ids
            self.start = tuple(token for token in added[:1] if token == self._ids[roles["bos_token"]])

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        encode = self._core.encode_batch if self._compiled else self._core.encode_batch_fast
        try:
            encodings = encode(texts, add_special_tokens=False)
        except Exception as error:  # the library raises no narrower kind
            raise InputError(f"the tokenizer {self.name} cannot encode this text ({error}). Use another.") from None
        if self._compiled:
            return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        return [np.frombuffer(array.array("I", encoding.ids), np.uint32) for encoding in encodings]

    def decode(self, ids: Iterable[int]) -> str:
        return self._core.decode([n for n in map(int, ids) if n in self._known], skip_special_tokens=False)

    @cached_property
    def _known(self) -> frozenset[int]:
        return frozenset(self._ids.values())


def load_tokenizer(name: str) -> Tokenizer | None:
    """From `bytes`, `none`, a Hugging Face name, a folder or the path of a `tokenizer.json`."""
    if name in ("bytes", "none"):
        return ByteTokenizer() if name == "bytes" else None
    path = Path(os.path.expanduser(name))
    if path.is_file():
        # The files beside one of another name need not be about it.
        source = str(path.absolute().parent) if path.name.lower() == "tokenizer.json" else None
    elif path.suffix.lower() == ".json" and not path.is_dir():
        raise InputError(f"the tokenizer {name} does not exist. Check the path.")
    elif found := find_file(name, "tokenizer.json"):
        source, path = name, found
    else:
        raise InputError(f"{name} has no tokenizer.json. Save its tokenizer with transformers, which writes one.")
    spec, config = read_json(path), _read_config(source) if source else {}
    try:
        if len(spec["model"]["vocab"]) == 256 and identity(spec) == identity(byte_spec()):
            return ByteTokenizer(name)
        return HuggingFaceTokenizer(name, spec, config)
    except Exception as error:  # the library raises no narrower kind
        cause = f"{type(error).__name__}: {first_line(error, 160)}"
        raise InputError(f"{path} is not a tokenizer ({cause}). Give a Hugging Face tokenizer.json.") from None


def _read_config(source: str) -> Spec:
    config = read_json(path) if (path := find_file(source, "tokenizer_config.json")) else {}
    if not config.get("eos_token") and (path := _find_rare(source, "special_tokens_map.json")):
        config |= read_json(path)
    if not config.get("chat_template") and (path := _find_rare(source, "chat_template.jinja")):
        config["chat_template"] = path.read_text("utf-8-sig", "replace")
    return config


def _find_rare(source: str, filename: str) -> Path | None:
    """Offline or through a mirror, a file that most models lack cannot be told from one that is out of reach."""
    try:
        return find_file(source, filename)
    except InputError:
        return None


def _content(token: Any) -> str | None:
    """Older files give a special token as an object."""
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None
