import argparse
import re
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from jaxhp.base.errors import InputError, Interrupted
from jaxhp.base.files.paths import local_folder
from jaxhp.base.terminal import counted, duration, say, warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="files, folders, globs or URLs: text, JSON Lines or Parquet"
    )
    parser.add_argument("--tokenizer", default="bytes", help="bytes, a Hugging Face name or a tokenizer.json [bytes]")
    parser.add_argument(
        "--field", default="text", help="the field or column that holds the text or the messages [text]"
    )
    parser.add_argument("--start-token", action="store_true", help="begin each document with the tokenizer's")
    parser.add_argument("--part", metavar="I/N", help="do share I of N of the files, from 0, into a folder within DIR")
    parser.add_argument("--processes", type=int, metavar="N", help="the most that tokenize side by side [one a core]")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")


def run(arguments: argparse.Namespace) -> None:
    from jaxhp.base.files.staging import refuse_occupied
    from jaxhp.data.find.inputs import find_inputs
    from jaxhp.data.find.kinds import RECORD, part_name, refuse_pointers
    from jaxhp.data.formats.reading import Reading
    from jaxhp.data.prepare.encoding import usable_cores
    from jaxhp.data.prepare.prepared import read_prepared, read_record
    from jaxhp.data.prepare.preparing import prepare, share_of, whole_of
    from jaxhp.data.tokenizers.tokenizer import load_tokenizer

    out, began = local_folder(arguments.out, "--out"), time.monotonic()
    if arguments.processes is not None and arguments.processes < 1:
        raise InputError(f"--processes is {arguments.processes}, but must be 1 or more.")
    inputs = find_inputs(arguments.inputs, warn, want_text=True, use="training")
    refuse_pointers(inputs)
    if tokens := next((source for source in inputs if not source.raw), None):
        raise InputError(f"{tokens.path} holds tokens already. Give it to --data.train as it is.")
    if arguments.field != "text" and not any(source.has_fields for source in inputs):
        raise InputError(
            f"--field is {arguments.field!r}, but can have no effect: no input is JSON Lines (.jsonl) or Parquet."
        )
    share, options = inputs, Reading(arguments.field, arguments.start_token)
    if is_part := arguments.part is not None:
        part = _parse_part(arguments.part)
        share, out = share_of(inputs, *part), out / part_name(*part)
    try:
        if not (was_done := is_part and (out / RECORD).exists()):
            refuse_occupied(out)
        if (tokenizer := load_tokenizer(arguments.tokenizer)) is None:
            raise InputError("--tokenizer cannot be none, as the inputs are text. Name one, such as bytes.")
        whole = whole_of(inputs, tokenizer, options) if is_part else None
        if was_done and read_record(out).part_of == whole:  # so that a whole array of jobs can be submitted again
            say(f"{out} is done already")
            return
        processes = arguments.processes or usable_cores()
        with _unwinding_on_sigterm():
            record = prepare(share, tokenizer, options, out, processes=processes, part_of=whole)
    except OSError as error:
        raise InputError(f"{out} cannot be written ({error.strerror or error}). Choose another --out.") from None
    documents = counted(record.documents, "conversation" if record.chat_template else "document")
    say(f"wrote {record.tokens:,} {record.dtype} tokens from {documents} in {duration(time.monotonic() - began)}")
    if index := read_prepared(out).conversations:
        targets, longest = (index.targets[:, 1] - index.targets[:, 0]).sum(), index.lengths.max()
        say(f"{targets:,} of the tokens are targets, and the longest conversation needs a context of {longest - 1:,}")
        if omissions := index.omissions():
            warn(f"these are left out: {'; '.join(omissions)}")
    say(f"{'once all parts are done, ' if arguments.part else ''}train on them with --data.train {arguments.out}")


def _parse_part(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,5})/(\d{1,5})", text)
    if not found or int(found[1]) >= int(found[2]):
        raise InputError(f"--part is {text!r}, but must be I/N with I from 0 to N - 1, such as 0/8.")
    return int(found[1]), int(found[2])


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Makes SIGTERM raise, as Ctrl-C does, so that the unfinished files are removed."""

    def stop(number: int, _: object) -> NoReturn:
        raise Interrupted(number)

    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
