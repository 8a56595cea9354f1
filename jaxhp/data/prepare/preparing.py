"""Writing a prepared folder. Many inputs are tokenized in pieces, side by side, which outlive a kill."""

import dataclasses
import errno
import functools
import hashlib
import json
import multiprocessing
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from jaxhp.base.errors import InputError, RunError
from jaxhp.base.files.paths import reading, version
from jaxhp.base.files.remote import AnyPath, is_url
from jaxhp.base.files.staging import kept_work, remove_other_work, staged
from jaxhp.base.terminal import duration, progress, say, warn
from jaxhp.data.chat.conversations import ConversationEncoding, Index
from jaxhp.data.chat.pairs import encoding_of
from jaxhp.data.find.kinds import RECORD, TOKENS, Input
from jaxhp.data.formats.disk import blocks, edges
from jaxhp.data.formats.reading import Reading
from jaxhp.data.prepare.encoding import EDGE, THREADS, Encoding, separator, token_dtype, usable_cores
from jaxhp.data.prepare.prepared import (
    CHAT_FORMAT,
    PAIRS_FORMAT,
    TEXT_FORMAT,
    Record,
    all_conversations,
    no_examples,
    read_prepared,
    read_record,
    template_identity,
    write_index,
)
from jaxhp.data.sampling.windows import digest
from jaxhp.data.tokenizers.tokenizer import Tokenizer, load_tokenizer

PIECE_BYTES = 2**26  # of whole input files; a piece is begun once the one before has this many
_READING = 3  # raise it when the same files come to give other tokens, so that no cache entry is served
_LEAST_THREADS = 4  # of a worker, which keep the cores busy while it reads and while the last pieces end
_HASHED = 2**26  # bytes; reading more than this at every start would be felt
_MB = 10**6
_CHECK_ROOM_EVERY = 2**24  # bytes of tokens
_ROOM_MARGIN = 4  # later inputs may give far fewer tokens for their size than the first ones

Advance = Callable[[int], None]  # is told of each number of the inputs' bytes that are done


def prepare(
    inputs: Sequence[Input],
    tokenizer: Tokenizer,
    options: Reading,
    out: Path,
    check: Callable[[], None] = lambda: None,
    processes: int | None = None,
    part_of: str | None = None,
) -> Record:
    """Fills `out`, which must be new or empty, wholly or not at all. Raises OSError if it cannot be written.

    Args:
      check: is called once the work is done, and may raise to keep it from becoming `out`.
      processes: work in pieces, with up to this many. They import the main script, so only a command may start them.
      part_of: as in `Record`.
    """
    pieces, chat = _pieces(inputs) if processes else [], all_conversations(inputs, options)
    job = identity(inputs, tokenizer, options) if pieces[1:] else "whole"
    with kept_work(out, job) as work, staged(out, RECORD) as folder:
        with _progress(sum(source.size for source in inputs)) as advance:
            if pieces[1:]:
                remove_other_work(work)
                folders = {work / str(number): piece for number, piece in enumerate(pieces)}
                _write_pieces(folders, tokenizer, options, chat, advance, processes or 1)
                record = _join(list(folders), tokenizer, options, folder)
            else:
                record = _write(inputs, tokenizer, options, chat, folder, advance)
        if not record.tokens:
            raise no_examples(inputs, chat, options.form)
        if not chat and tokenizer.eot is None and record.documents > 1:
            warn(f"{tokenizer.name} has no end-of-text token, so nothing separates the documents")
        record = _describe(folder, dataclasses.replace(record, part_of=part_of), None)
        tokenizer.save(folder)
        check()
    return record


def share_of(inputs: list[Input], part: int, parts: int) -> list[Input]:
    """One of `parts` runs of the inputs, whose numbers of files are as equal as can be."""
    if parts > len(inputs):
        raise InputError(f"--part asks for {parts:,} parts, but a part is whole files, and there are {len(inputs):,}.")
    return inputs[part * len(inputs) // parts : (part + 1) * len(inputs) // parts]


def whole_of(inputs: Sequence[Input], tokenizer: Tokenizer, options: Reading) -> str:
    """What hosts that prepare the parts of one data set must agree on. Each may have the files in another folder."""
    files = [(source.path.name, source.size) for source in inputs]
    return digest(files, tokenizer.identity, options.field, options.start_token, *_form(options))[:32]


def identity(inputs: Sequence[Input], tokenizer: Tokenizer, options: Reading) -> str:
    """Of the tokens that these would give."""
    facts: list[object] = [1 if options.as_released else _READING, tokenizer.identity, tokenizer.eot, options.field]
    if options.start_token:
        facts.append(tokenizer.start)
    if tokenizer.chat_templates:
        facts += [template_identity(tokenizer), options.template_date]
    hashed = hashlib.sha256(repr((*facts, *_form(options))).encode())
    small = sum(source.size for source in inputs) <= _HASHED
    for source in inputs:
        hashed.update(repr((source.kind, _stamp(source.path, by_content=small))).encode())
    return hashed.hexdigest()[:32]


def _form(options: Reading) -> list[str]:
    """For a hash. Windows add nothing to it, so that the hashes in caches and in prepared parts hold."""
    return [] if options.form == "windows" else [options.form]


def _stamp(path: AnyPath, by_content: bool) -> object:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest() if by_content and not is_url(path) else version(path)


def _pieces(inputs: Sequence[Input]) -> list[list[Input]]:
    pieces: list[list[Input]] = []
    size = PIECE_BYTES
    for source in inputs:
        if size >= PIECE_BYTES:
            pieces.append([])
            size = 0
        pieces[-1].append(source)
        size += source.size
    return pieces


def _write(
    inputs: Sequence[Input], tokenizer: Tokenizer, options: Reading, chat: bool, folder: Path, advance: Advance
) -> Record:
    """All of a prepared folder but its tokenizer."""
    total, done, checked = sum(source.size for source in inputs), 0, 0

    def count(read: int) -> None:
        nonlocal done
        done += read
        advance(read)

    encoding = (encoding_of(options) if chat else Encoding)(inputs, tokenizer, options, count)
    with (folder / TOKENS).open("wb") as file:
        for ids in encoding:
            file.write(ids.data)
            if file.tell() >= checked + _CHECK_ROOM_EVERY:
                checked = file.tell()
                _require_room(folder, checked * (total / done - 1))
        tokens = file.tell() // encoding.dtype.itemsize
    made_by = (tokenizer.vocab, tokenizer.eot, tokenizer.name, tokenizer.identity)
    record = Record(TEXT_FORMAT, tokens, encoding.documents, encoding.dtype.name, *made_by)
    if isinstance(encoding, ConversationEncoding):
        number = PAIRS_FORMAT if options.form == "pairs" else CHAT_FORMAT
        record = dataclasses.replace(record, format=number, chat_template=template_identity(tokenizer))
        return _describe(folder, record, encoding.index)
    return _describe(folder, dataclasses.replace(record, start_token=options.start_token), None)


def _describe(folder: Path, record: Record, index: Index | None) -> Record:
    if index:
        write_index(folder, index)
    (folder / RECORD).write_text(json.dumps(dataclasses.asdict(record), indent=2) + "\n")
    return record


def _write_pieces(
    pieces: dict[Path, list[Input]],
    tokenizer: Tokenizer,
    options: Reading,
    chat: bool,
    advance: Advance,
    processes: int,
) -> None:
    """Fills each folder that an earlier attempt has not."""
    sizes = {folder: sum(source.size for source in inputs) for folder, inputs in pieces.items()}
    if done := [folder for folder in pieces if (folder / RECORD).exists()]:
        say(f"going on: {len(done):,} of {len(pieces):,} pieces are tokenized already")
        advance(sum(sizes[folder] for folder in done))
    waiting = [folder for folder in pieces if folder not in done]
    if (workers := min(processes, len(waiting))) <= 1:
        for folder in waiting:
            with staged(folder, RECORD) as draft:
                _write(pieces[folder], tokenizer, options, chat, draft, advance)
        return
    with _workers(workers) as pool:
        futures = {pool.submit(_write_piece, pieces[one], tokenizer.name, options, chat, one): one for one in waiting}
        for future in as_completed(futures):
            future.result()
            advance(sizes[futures[future]])


_load_once = functools.cache(load_tokenizer)


def _write_piece(inputs: Sequence[Input], tokenizer_name: str, options: Reading, chat: bool, folder: Path) -> None:
    tokenizer = _load_once(tokenizer_name)
    assert tokenizer
    with staged(folder, RECORD) as draft:
        _write(inputs, tokenizer, options, chat, draft, lambda _: None)


@contextmanager
def _workers(count: int) -> Iterator[ProcessPoolExecutor]:
    """Processes that end with the block, whatever they are doing, and with this process."""
    threads = min(max(usable_cores() // count, _LEAST_THREADS), usable_cores())
    context = multiprocessing.get_context("spawn")
    listening, held = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(count, context, _begin_work, (threads, listening))
    try:
        yield pool
        pool.shutdown()
    except BrokenProcessPool:
        raise RunError("a process that tokenizes was killed, perhaps for memory. Run it again to go on.") from None
    finally:
        held.close()
        pool.shutdown(cancel_futures=True)


def _begin_work(threads: int, parent: Connection) -> None:
    def end_with_parent() -> None:
        parent.poll(None)  # nothing is ever sent, so this waits until the other end is closed
        os._exit(1)

    os.environ.setdefault(THREADS, str(threads))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _join(pieces: Sequence[Path], tokenizer: Tokenizer, options: Reading, folder: Path) -> Record:
    """Gives the files that `_write` gives for all the pieces' inputs at once."""
    records = [read_record(piece) for piece in pieces]
    if any(record.tokenizer_identity != tokenizer.identity for record in records):
        raise InputError(f"the tokenizer {tokenizer.name} changed while it was in use. Run it again.")
    first, dtype = records[0], token_dtype(tokenizer)
    indexes, documents, last = [], 0, np.array([], dtype)
    with (folder / TOKENS).open("wb") as file:
        for piece, record in zip(pieces, records, strict=True):
            tokens, index = read_prepared(piece)
            if record.documents and not index:
                beginning, ending = edges(tokens, EDGE)
                if documents:
                    file.write(np.array(separator(last, beginning, tokenizer, options), dtype).data)
                last = ending
            file.writelines(block.data for block in blocks(tokens))
            documents += record.documents
            indexes += [index] if index else []
        record = dataclasses.replace(first, tokens=file.tell() // dtype.itemsize, documents=documents)
    return _describe(folder, record, Index.joined(indexes) if indexes else None)


def _require_room(folder: Path, estimate: float) -> None:
    """Fails as a full disk would, but before it is full, if the tokens still to come are far more than it holds."""
    free = shutil.disk_usage(folder).free
    if 0 < free < estimate / _ROOM_MARGIN:  # some mounted buckets report no space at all
        cause = f"the tokens need about {estimate / _MB:,.0f} MB more, and {free / _MB:,.0f} MB is free"
        raise OSError(errno.ENOSPC, cause)


@contextmanager
def _progress(total: int) -> Iterator[Advance]:
    if total < _MB:
        yield lambda _: None
        return
    done, began = 0, time.monotonic()
    with progress("tokenizing MB", 0, total // _MB) as show:

        def advance(read: int) -> None:
            nonlocal done
            done += read
            if done // _MB > (done - read) // _MB:
                rate = done / (time.monotonic() - began)
                show(done // _MB, f"{rate / _MB:.1f} MB/s  {duration(max(total - done, 0) / rate)} left")

        yield advance
