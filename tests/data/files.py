"""Writes token files as other trainers do, and small tokenizers of each family."""

import json
import struct

import numpy as np

from jaxhp.base.config.settings import DataSettings
from jaxhp.data.find.sources import choose_tokenizer, open_corpus
from jaxhp.data.tokenizers.spec import byte_spec


def bare(prefix, tokens):
    tokens.tofile(path := prefix.with_suffix(".bin"))
    return [path]


def llmc(prefix, tokens):
    header = np.zeros(256, "<i4")
    header[:3] = (*{2: (20240520, 1), 4: (20240801, 7)}[tokens.itemsize], len(tokens))
    (path := prefix.with_suffix(".bin")).write_bytes(header.tobytes() + tokens.tobytes())
    return [path]


def lengths(tokens):
    return np.array([len(part) for part in np.array_split(tokens, 3)], "<i4")


def megatron(prefix, tokens):
    code = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}
    code = (code | {"uint32": 9, "uint64": 10})[tokens.dtype.name]
    lens = lengths(tokens)
    arrays = (lens, (lens.cumsum() - lens).astype("<i8") * tokens.itemsize, np.arange(4, dtype="<i8"))
    index = prefix.with_suffix(".idx")
    index.write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 3, 4) + b"".join(a.tobytes() for a in arrays))
    return [*bare(prefix, tokens), index]


def lazy(prefix, tokens):
    lens, code = lengths(tokens), {"uint16": 8, "uint32": 9}[tokens.dtype.name]
    header = b"TNTIDX\0\0" + struct.pack("<6Q", 1, code, tokens.itemsize, 3, 3, 4)
    tables = (np.arange(4, dtype="<i8"), np.cumsum([0, *lens], dtype="<i8"), lens, np.arange(4, dtype="<i8"))
    (index := prefix.with_suffix(".idx")).write_bytes(header + b"".join(table.tobytes() for table in tables))
    return [*bare(prefix, tokens), index]


def dolma(prefix, tokens):
    tokens.tofile(path := prefix.with_suffix(".npy"))
    return [path]


def datatrove(prefix, tokens):
    tokens.tofile(path := prefix.with_suffix(".ds"))
    lengths(tokens).cumsum().astype("<u8").tofile(index := prefix.with_suffix(".ds.index"))
    return [path, index]


def paddle(prefix, tokens):
    np.save(ids := prefix.with_name(prefix.name + "_ids.npy"), tokens)
    np.savez(index := prefix.with_name(prefix.name + "_idx.npz"), lens=lengths(tokens), docs=np.arange(4))
    return [ids, index]


def old_paddle(prefix, tokens, save=np.savez):
    save(path := prefix.with_name(prefix.name + "_ids.npz"), lens=lengths(tokens), ids=tokens)
    return [path]


def packed_paddle(prefix, tokens):
    return old_paddle(prefix, tokens, np.savez_compressed)


DTYPES = {
    bare: ["uint16", "uint8", "uint32", "int16", "int32", "int64"],
    llmc: ["uint16", "uint32"],
    megatron: ["uint16", "uint8", "int8", "int16", "int32", "int64", "uint32", "uint64"],
    lazy: ["uint16", "uint32"],
    datatrove: ["uint16", "uint32"],
    paddle: ["uint16", "int32"],
    old_paddle: ["uint16", "int32"],
    packed_paddle: ["uint16", "int32"],
}


def tokenizer_file(folder, **parts):
    folder.mkdir(exist_ok=True)
    (path := folder / "tokenizer.json").write_text(json.dumps(byte_spec() | parts))
    return str(path)


def small_bpe(folder, family="gpt2"):
    """Merges runs of spaces and across words where the family allows, so that a careless cut shows."""
    spec = byte_spec()
    space = "Ġ" if family in ("gpt2", "prefixed") else "▁"
    merges = [[space, space], ["t", "h"], ["th", "e"], [space, "the"], ["a", space], ["i", "s"], [space, "is"]]
    vocab = spec["model"]["vocab"] | {"<|endoftext|>": 256, "▁": 257}
    vocab |= {left + right: 258 + n for n, (left, right) in enumerate(merges)}
    level = spec["pre_tokenizer"] | {"use_regex": True, "add_prefix_space": family == "prefixed"}
    steps = {"pre_tokenizer": level}
    if family == "llama":
        replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        normalizer = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace]}
        steps = {"pre_tokenizer": None, "normalizer": normalizer}
    return tokenizer_file(folder, model={"type": "BPE", "vocab": vocab, "merges": merges}, **steps)


def corpus(*train, context=4, vocab=None, form="windows", **settings):
    settings = DataSettings(train=list(train), **{"validation_fraction": 0} | settings)
    tokenizer = choose_tokenizer(settings)
    return open_corpus(settings, tokenizer, context, vocab or tokenizer.vocab, form=form)


def ids(*train, **settings):
    [(stream, _, _)] = corpus(*train, context=1, **settings).train.spans
    return stream.unchecked([(0, len(stream))])[0].tolist()
