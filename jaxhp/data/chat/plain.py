"""Records with targets that need no template: a prompt and a completion that are joined as they are, and token ids."""

import itertools

import numpy as np

from jaxhp.data.chat.targets import Rendering, common_ids
from jaxhp.data.chat.template import ChatTemplate
from jaxhp.data.formats.fields import MEDIA, TOKEN_MASKS, has_messages, messages_field, shown
from jaxhp.data.prepare.encoding import ends_with
from jaxhp.data.tokenizers.pieces import encode_all
from jaxhp.data.tokenizers.tokenizer import Tokenizer

_IGNORED = -100  # as a label


def plain_renderings(record: dict, field: str, template: ChatTemplate) -> list[Rendering] | None:
    """None if the record is for the template. Raises ValueError, whose text continues a sentence that names a line."""
    if record.get("input_ids") is not None and not has_messages(record, field):
        return _from_ids(record, template.tokenizer)
    completion = record.get("completion")
    if messages_field(record, field) or not (isinstance(completion, str) and is_plain(record, template)):
        return None
    return joined(record["prompt"], completion, template)


def is_plain(record: dict, template: ChatTemplate) -> bool:
    """Whether its `prompt` is a text that is continued as it is, and not a user's turn."""
    if not isinstance(prompt := record.get("prompt"), str) or has_messages(record, "prompt"):
        return False
    if any(map(record.get, ("system", "tools", "functions", *MEDIA))):
        return False
    return not template.tokenizer.chat_templates or template.has_rendered(prompt)


def missing_start(ids: np.ndarray, tokenizer: Tokenizer) -> tuple[int, ...]:
    """The start token, unless they begin with it."""
    return () if tuple(ids[: len(tokenizer.start)]) == tokenizer.start else tokenizer.start


def joined(prompt: str, completion: str, template: ChatTemplate) -> list[Rendering]:
    """One sequence, or none if it would have no target."""
    tokenizer = template.tokenizer
    asked, ids = encode_all([prompt, prompt + completion], tokenizer)
    start = missing_start(ids, tokenizer)
    end = template.end_of_turn() if tokenizer.chat_templates else None
    ends = [token for token in (end, tokenizer.eot) if token is not None]
    first = common_ids(asked, ids)
    is_ended = any(ends_with(ids[first:], token, tokenizer) for token in ends)
    ids = np.concatenate([start, ids, [] if is_ended else ends[:1]]).astype(np.int64)
    first = max(len(start) + first, 1)
    return [Rendering(ids, [(first, len(ids))], [len(ids)])] if first < len(ids) else []


def _from_ids(record: dict, tokenizer: Tokenizer) -> list[Rendering]:
    ids = _integers(record, "input_ids")
    if len(ids) and not 0 <= ids.min() <= ids.max() < tokenizer.vocab:
        raise ValueError(
            f"input_ids must lie from 0 to {tokenizer.vocab - 1:,}, as {tokenizer.name}'s do. Name the tokenizer that "
            "made them."
        )
    names = [name for name in ("labels", "attention_mask", *TOKEN_MASKS) if record.get(name) is not None]
    lists = {name: _integers(record, name) for name in names}
    if name := next((name for name, values in lists.items() if len(values) != len(ids)), None):
        raise ValueError(f"{name} has {len(lists[name]):,} entries, but input_ids has {len(ids):,}.")
    is_real, labels = lists.pop("attention_mask", np.ones_like(ids)) != 0, lists.pop("labels", ids)
    if ((labels != ids) & (labels != _IGNORED)).any():
        raise ValueError(f"each of labels must be {_IGNORED}, or the id in the same place. Do not shift them.")
    is_target = np.logical_and.reduce([labels != _IGNORED, *lists.values()])
    lengths = _integers(record, "seq_lengths") if record.get("seq_lengths") is not None else np.array([len(ids)])
    if lengths.sum() != len(ids) or (lengths < 0).any():
        raise ValueError(f"seq_lengths must add up to the {len(ids):,} of input_ids.")
    renderings = []
    for start, stop in itertools.pairwise([0, *lengths.cumsum()]):
        real = start + np.flatnonzero(is_real[start:stop])
        bounds = 1 + np.flatnonzero(np.diff(is_target[real[1:]], prepend=False, append=False))
        if runs := [(first, last) for first, last in bounds.reshape(-1, 2).tolist()]:
            renderings.append(Rendering(ids[real][: runs[-1][1]], runs, [last for _, last in runs]))
    return renderings


def _integers(record: dict, name: str) -> np.ndarray:
    values = record[name]
    if not isinstance(values, list) or not all(isinstance(value, int) and abs(value) < 2**40 for value in values):
        raise ValueError(f"{name} is {shown(values)}, not a list of integers.")
    return np.array(values, np.int64)
