"""A prepared folder: tokens, the tokenizer that made them, and a record of both."""

import dataclasses
import hashlib
import json
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxhp.base.errors import InputError
from jaxhp.base.files.paths import reading
from jaxhp.base.files.remote import AnyPath
from jaxhp.data.chat.conversations import Index, holds_conversations
from jaxhp.data.find.kinds import RECORD, TOKENS, Input
from jaxhp.data.formats.disk import Array
from jaxhp.data.formats.fields import FOR_PROMPTS
from jaxhp.data.formats.reading import Form, Reading
from jaxhp.data.formats.token_files import on_disk
from jaxhp.data.tokenizers.tokenizer import Tokenizer

TEXT_FORMAT, CHAT_FORMAT, PAIRS_FORMAT = 1, 2, 3  # a folder has the lowest that holds its data
FORMAT = PAIRS_FORMAT  # the newest
INDEX = "conversations.npz"
FILES = (RECORD, TOKENS, INDEX, "tokenizer.json", "tokenizer_config.json", "tokenizer.model")


@dataclasses.dataclass(frozen=True)
class Record:
    format: int
    tokens: int
    documents: int
    dtype: str
    vocab: int
    eot: int | None
    tokenizer: str
    tokenizer_identity: str
    start_token: bool = False  # each document begins with it
    chat_template: str | None = None  # for conversations: a hash of the template that rendered them
    part_of: str | None = None  # under `--part`: a hash of all parts' inputs, and of how they are read

    @property
    def form(self) -> Form:
        return "pairs" if self.format == PAIRS_FORMAT else "windows"


class Prepared(NamedTuple):
    tokens: Array
    conversations: Index | None


def read_record(folder: AnyPath) -> Record:
    path = folder / RECORD
    with reading(path):
        content = path.read_bytes()
    try:
        stored = json.loads(content)
        if stored["format"] <= FORMAT:
            record = Record(
                **{field.name: stored[field.name] for field in dataclasses.fields(Record) if field.name in stored}
            )
            if record.dtype not in ("uint16", "uint32") or not isinstance(record.tokens, int):
                raise ValueError("bad dtype or tokens")
            return record
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({type(error).__name__}: {error}). Run jaxhp prepare again.") from None
    raise InputError(f"{path} has format {stored['format']}, but this jaxhp reads up to {FORMAT}. Upgrade jaxhp.")


def read_prepared(folder: Path) -> Prepared:
    record = read_record(folder)
    tokens = on_disk(folder / TOKENS, np.dtype(record.dtype).newbyteorder("<"), record.tokens)
    if not record.chat_template:
        return Prepared(tokens, None)
    try:
        with np.load(folder / INDEX) as stored:
            lengths, conversations, targets = stored["lengths"], stored["conversations"], stored["targets"]
            # Version 0.1.0 stored neither of these two. Each of its runs of targets is a turn.
            ends, left_out = stored.get("ends", targets[:, 1]), Counter(json.loads(str(stored.get("left_out", "{}"))))
            shared = stored["shared"] if record.form == "pairs" else np.zeros(0, np.int64)
            index = Index(lengths, conversations, targets, int(stored["unanswered"]), ends, left_out, shared)
        if index.lengths.sum() != record.tokens:
            raise ValueError("it belongs to other tokens")
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{folder / INDEX} is damaged or missing ({error}). Run jaxhp prepare again.") from None
    return Prepared(tokens, index)


def write_index(folder: Path, index: Index) -> None:
    arrays = index._asdict()
    arrays["left_out"] = json.dumps(index.left_out, sort_keys=True)
    np.savez(folder / INDEX, **arrays)


def are_conversations(source: Input, options: Reading) -> bool | None:
    """Whether an input of any kind holds conversations. None if it does not tell, as an empty file does not."""
    if source.kind == "prepared":
        return bool(read_record(source.path.parent).chat_template)
    return options.form != "windows" or holds_conversations(source, options)


def all_conversations(inputs: Sequence[Input], options: Reading) -> bool:
    """Whether inputs that are to be one data set are conversations. Refuses those that are so in part."""
    kinds = ((are_conversations(source, options), source.path) for source in reversed(inputs))
    first = {kind: path for kind, path in kinds if kind is not None}
    if len(first) > 1:
        raise InputError(
            f"{first[True]} holds conversations and {first[False]} does not, so they cannot be one data set. Name "
            "only the files of one kind. Or, to train on both, give each its own entry and add --data.weights."
        )
    return True in first


def no_examples(inputs: Sequence[Input], chat: bool, form: Form) -> InputError:
    lack = {"windows": "conversation with an assistant turn to train on", "pairs": "pair", "prompts": "prompt"}[form]
    hint = f" {FOR_PROMPTS}" if chat and form == "windows" else ""
    others = ", nor has any other input" if inputs[1:] else ""
    return InputError(f"{inputs[0].path} has no {lack if chat else 'text'}{others}. Check the path.{hint}")


def template_identity(tokenizer: Tokenizer) -> str:
    """Of all that a rendering depends on, but for the ids."""
    parts = tokenizer.chat_templates, {role: tokenizer.special_tokens.get(role) for role in ("bos_token", "eos_token")}
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
