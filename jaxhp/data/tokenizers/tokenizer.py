"""Tokenizers: bytes, or any of Hugging Face's."""

import array
import copy
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jaxhp.base.errors import InputError, first_line
from jaxhp.base.files.hub import find_file, pinned, read_json
from jaxhp.data.tokenizers.files import ROLES, as_transformers_reads, content, read_config
from jaxhp.data.tokenizers.spec import END_OF_TEXT, Spec, byte_spec, identity, vocabulary

PIECES = "tokenizer.model"
_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
# Of tokenizer_config.json: what the saved tokenizer.json already says, and what belonged to the old files.
_NOT_SAVED = re.compile(r"added_tokens_decoder|auto_map|name_or_path|.*_file")


class Tokenizer(ABC):
    name: str  # what `load_tokenizer` was given
    identity: str  # equal for tokenizers that give the same ids
    vocab: int  # the largest id, plus one
    eot: int | None
    start: tuple[int, ...] = ()  # what transformers would put before a text, such as Llama's start token
    _spec: Spec  # tokenizer.json, as it is in effect
    _written: Spec | None = None  # and as it was written, if that differs
    _config: Spec  # tokenizer_config.json
    _pieces: bytes | None = None  # tokenizer.model, which is only carried along, for llama.cpp

    def matches(self, other_identity: str) -> bool:
        """Whether data or a run with that identity was made with these files, as transformers reads them or as is."""
        return other_identity == self.identity or bool(self._written and other_identity == identity(self._written))

    def extends(self, other: "Tokenizer") -> bool:
        """Whether this is `other` with more added tokens."""
        ours, theirs = (identity(one._spec | {"added_tokens": []}) for one in (self, other))
        return ours == theirs and vocabulary(other._spec).items() <= vocabulary(self._spec).items()

    def shares_vocabulary(self, other: "Tokenizer") -> bool:
        """Whether each id stands for the same token in both, but for added ones, which tuned models often rename."""
        added = self.added.keys() | other.added.keys()
        ours, theirs = (
            {id: text for text, id in vocabulary(one._spec).items() if id not in added} for one in (self, other)
        )
        return ours == theirs

    @cached_property
    def added(self) -> dict[int, bool]:
        """Whether each added token is special, by its id."""
        return {token["id"]: bool(token.get("special")) for token in self._spec.get("added_tokens") or []}

    @property
    def special_tokens(self) -> dict[str, str]:
        """By their role, such as `bos_token`."""
        return {key: text for key in self._config if key.endswith("_token") and (text := content(self._config[key]))}

    @property
    def chat_templates(self) -> dict[str, str]:
        """By name. Most have only `default`."""
        found = self._config.get("chat_template") or {}
        if isinstance(found, list):
            return {entry["name"]: entry["template"] for entry in found}
        return {"default": found} if isinstance(found, str) else found

    @property
    def reads_date(self) -> bool:
        """Whether its chat template asks what day it is."""
        return any("strftime_now" in text for text in self.chat_templates.values())

    def completed_by(self, other: "Tokenizer") -> "Tokenizer":
        """With the chat template and the SentencePiece model of `other`, where it has none of its own."""
        changed = copy.copy(self)
        changed._pieces = self._pieces or other._pieces
        if other.chat_templates and not self.chat_templates:
            changed._config = self._config | {"chat_template": other._config["chat_template"]}
        return changed

    def named(self, name: str) -> "Tokenizer":
        changed = copy.copy(self)
        changed.name = name
        return changed

    def encode(self, text: str) -> np.ndarray:
        """Returns the ids of `text`, with no special tokens added."""
        return self.encode_batch([text])[0]

    @abstractmethod
    def encode_batch(self, texts: list[str]) -> list[np.ndarray]: ...

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of `ids`. Part of a character becomes U+FFFD, and an id with no token is left out."""

    def save(self, folder: str | os.PathLike[str], adds_start: bool = True) -> None:
        # A model's own class, such as GPT2Tokenizer, would rebuild the steps in place of reading them.
        config = {"clean_up_tokenization_spaces": False} | self._config | {"tokenizer_class": "PreTrainedTokenizerFast"}
        config["model_input_names"] = ["input_ids", "attention_mask"]
        Path(folder).mkdir(parents=True, exist_ok=True)
        spec = self._spec
        if self.start and not adds_start:
            spec, config = spec | {"post_processor": None}, config | {"add_bos_token": False}
        if self._pieces:  # which lacks the added tokens
            Path(folder, PIECES).write_bytes(self._pieces)
            added = {token["id"]: {key: token[key] for key in token if key != "id"} for token in spec["added_tokens"]}
            config["added_tokens_decoder"] = added
        Path(folder, "tokenizer.json").write_text(json.dumps(spec, ensure_ascii=False), "utf-8")
        Path(folder, "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes, and one more token for the end of a text."""

    def __init__(self, name: str = "bytes", chat_template: object = None) -> None:
        self.name, self.identity, self.vocab, self.eot = name, "bytes", 257, 256
        self._spec = byte_spec()
        self._config = {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT, "split_special_tokens": True}
        if chat_template:
            self._config["chat_template"] = chat_template

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        spelled = (END_OF_TEXT.encode() if n == self.eot else bytes([n]) for n in map(int, ids) if 0 <= n < self.vocab)
        return b"".join(spelled).decode(errors="replace")


class HuggingFaceTokenizer(Tokenizer):
    def __init__(
        self, name: str, spec: Spec, config: Spec, written: Spec | None = None, pieces: bytes | None = None
    ) -> None:
        import tokenizers

        if config.get("split_special_tokens"):
            raise InputError(f"{name} sets split_special_tokens, which jaxhp does not implement. Remove that key.")
        spec = _without_leftovers(spec)
        self.name, self.identity, self._spec = name, identity(spec), spec
        self._written = written and _without_leftovers(written)
        self._ids, self._pieces = vocabulary(spec), pieces
        self.vocab = max(self._ids.values()) + 1

        roles = {role: content(config.get(role)) for role in ROLES}
        end = next((token for token in (roles["eos_token"], *_USUAL_ENDS) if token in self._ids), None)
        self.eot = self._ids[end] if end else None
        if self.eot in self.added:  # to name any other in a saved config would make it one, and change the ids
            roles["eos_token"] = end
        self._config = {
            key: value for key, value in config.items() if key not in ROLES and not _NOT_SAVED.fullmatch(key)
        }
        self._config |= {role: token for role, token in roles.items() if token in self._ids}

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


def _without_leftovers(spec: Spec) -> Spec:
    """Settings left over from training a model would cut, pad or randomize the text."""
    model = spec["model"] | {"dropout": None} if spec["model"].get("dropout") else spec["model"]
    return spec | {"truncation": None, "padding": None, "model": model}


def load_tokenizer(name: str) -> Tokenizer | None:
    """Loads the tokenizer that `name` stands for: `bytes`, `none`, a Hugging Face name, a folder or a file."""
    if name in ("bytes", "none"):
        return ByteTokenizer() if name == "bytes" else None
    path = Path(os.path.expanduser(name))
    if path.is_file():
        # The files beside one of another name need not be about it.
        return _load(name, path, str(path.absolute().parent) if path.name.lower() == "tokenizer.json" else None)
    if path.suffix.lower() == ".json" and not path.is_dir():
        raise InputError(f"the tokenizer {name} does not exist. Check the path.")
    source = pinned(name, "tokenizer.json", "merges.txt")
    return _load(name, find_file(source, "tokenizer.json"), source)


def load_saved(folder: Path) -> Tokenizer:
    """Loads the one that `save` wrote for a run or for prepared data, exactly as it was then."""
    return _load(str(folder), folder / "tokenizer.json", str(folder), as_written=True)


def _load(name: str, path: Path | None, source: str | None, as_written: bool = False) -> Tokenizer:
    """`path` is its tokenizer.json, and `source` the folder or model that has its other files."""
    written, config = read_json(path) if path else None, read_config(source) if source else {}
    pieces = found.read_bytes() if source and (found := find_file(source, PIECES)) else None
    try:
        if written and len(written["model"]["vocab"]) == 256 and identity(written) == identity(byte_spec()):
            return ByteTokenizer(name, config.get("chat_template"))
        if written is not None and (as_written or not source):
            return HuggingFaceTokenizer(name, written, config, pieces=pieces)
        assert source
        return HuggingFaceTokenizer(name, *as_transformers_reads(source, written, config), written, pieces)
    except InputError:
        raise
    except Exception as error:  # the library raises no narrower kind
        cause = f"{type(error).__name__}: {first_line(error, 160)}"
        raise InputError(f"{path or name} is not a tokenizer ({cause}). Give a Hugging Face tokenizer.json.") from None
