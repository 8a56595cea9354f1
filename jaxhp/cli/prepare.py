import argparse
import re
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from jaxhp.base.errors import InputError, Interrupted
from jaxhp.base.files.paths import local_folder
from jaxhp.base.terminal import answer, answers_in_colour, counted, duration, muted, say, warn

if TYPE_CHECKING:
    from jaxhp.data.find.kinds import Input
    from jaxhp.data.formats.reading import Reading
    from jaxhp.data.tokenizers.tokenizer import Tokenizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="files, folders, globs or URLs: text, JSON, CSV, TSV, Parquet or save_to_disk's",
    )
    parser.add_argument("--tokenizer", default="bytes", help="bytes, a Hugging Face name or a tokenizer.json [bytes]")
    parser.add_argument(
        "--field", default="text", help="the field or column that holds the text or the messages [text]"
    )
    parser.add_argument(
        "--pairs", action="store_true", help="read chosen and rejected, though there is text or messages"
    )
    parser.add_argument("--start-token", action="store_true", help="begin each document with the tokenizer's")
    parser.add_argument("--part", metavar="I/N", help="do share I of N of the files, from 0, into a folder within DIR")
    parser.add_argument("--processes", type=int, metavar="N", help="the most that tokenize side by side [one a core]")
    parser.add_argument("--show", type=int, metavar="N", help="print the first N examples, with the targets marked")
    parser.add_argument("--out", metavar="DIR", help="a new or empty folder; --show needs none")


def run(arguments: argparse.Namespace) -> None:
    from jaxhp.data.formats.fields import FOR_PROMPTS
    from jaxhp.data.prepare.preparing import share_of

    if arguments.out is None and arguments.show is None:
        raise InputError("--out is required, unless --show is given. See jaxhp prepare --help.")
    out = None if arguments.out is None else local_folder(arguments.out, "--out")
    for flag, count in ("--processes", arguments.processes), ("--show", arguments.show):
        if count is not None and count < 1:
            raise InputError(f"{flag} is {count}, but must be 1 or more.")
    share = inputs = _raw_inputs(arguments)
    options = _reading(arguments, inputs)
    if out and options.form == "prompts":
        raise InputError(
            f"{inputs[0].path} has prompts and no replies, so there is nothing to prepare. Name the replies' field "
            f"completion, or give the file to --data.train as it is. {FOR_PROMPTS}"
        )
    if arguments.part is not None:
        share = share_of(inputs, *_parse_part(arguments.part))
    if arguments.show:
        _show(arguments, share, options)
    if out:
        _write(arguments, inputs, share, options, out)


def _raw_inputs(arguments: argparse.Namespace) -> "list[Input]":
    from jaxhp.data.find.inputs import find_inputs
    from jaxhp.data.find.kinds import WITH_FIELDS, refuse_pointers

    inputs = find_inputs(arguments.inputs, warn, want_text=True, use="training")
    refuse_pointers(inputs)
    if tokens := next((source for source in inputs if not source.raw), None):
        raise InputError(f"{tokens.path} holds tokens already. Give it to --data.train as it is.")
    if arguments.field != "text" and not any(source.has_fields for source in inputs):
        raise InputError(f"--field is {arguments.field!r}, but can have no effect: no input is {WITH_FIELDS}.")
    return inputs


def _reading(arguments: argparse.Namespace, inputs: "list[Input]") -> "Reading":
    from jaxhp.data.find.forms import form_in, require_form, unused_preferences
    from jaxhp.data.formats.reading import Reading

    options = Reading(arguments.field, arguments.start_token)
    options = replace(options, form="pairs" if arguments.pairs else form_in(inputs, options))
    require_form(inputs, options)
    if paired := unused_preferences(inputs, options):
        warn(f"{paired.path} also has chosen and rejected, which are not read. --pairs prepares those preferences")
    return options


def _tokenizer(name: str) -> "Tokenizer":
    from jaxhp.data.tokenizers.tokenizer import load_tokenizer

    if (tokenizer := load_tokenizer(name)) is None:
        raise InputError("--tokenizer cannot be none, as the inputs are text. Name one, such as bytes.")
    return tokenizer


def _show(arguments: argparse.Namespace, inputs: "list[Input]", options: "Reading") -> None:
    from jaxhp.data.prepare.preview import described, first_examples

    tokenizer = _tokenizer(arguments.tokenizer)
    with muted(arguments.out is not None):  # writing it gives the same warnings
        examples = first_examples(inputs, tokenizer, options, min(arguments.show, sys.maxsize - 1))
    for example in examples:
        answer(described(example, tokenizer, answers_in_colour()), end="\n\n")


def _write(
    arguments: argparse.Namespace, inputs: "list[Input]", share: "list[Input]", options: "Reading", out: Path
) -> None:
    from jaxhp.base.files.staging import refuse_occupied
    from jaxhp.data.find.kinds import RECORD, part_name
    from jaxhp.data.prepare.encoding import usable_cores
    from jaxhp.data.prepare.prepared import read_prepared, read_record
    from jaxhp.data.prepare.preparing import prepare, whole_of

    began = time.monotonic()
    if is_part := arguments.part is not None:
        out /= part_name(*_parse_part(arguments.part))
    try:
        if not (was_done := is_part and (out / RECORD).exists()):
            refuse_occupied(out)
        tokenizer = _tokenizer(arguments.tokenizer)
        whole = whole_of(inputs, tokenizer, options) if is_part else None
        if was_done and read_record(out).part_of == whole:  # so that a whole array of jobs can be submitted again
            say(f"{out} is done already")
            return
        processes = arguments.processes or usable_cores()
        with _unwinding_on_sigterm():
            record = prepare(share, tokenizer, options, out, processes=processes, part_of=whole)
    except OSError as error:
        raise InputError(f"{out} cannot be written ({error.strerror or error}). Choose another --out.") from None
    noun = "pair" if record.form == "pairs" else "conversation" if record.chat_template else "document"
    documents = counted(record.documents, noun)
    say(f"wrote {record.tokens:,} {record.dtype} tokens from {documents} in {duration(time.monotonic() - began)}")
    if index := read_prepared(out).conversations:
        targets, longest = (index.targets[:, 1] - index.targets[:, 0]).sum(), index.lengths.max()
        say(f"{targets:,} of the tokens are targets, and the longest {noun} needs a context of {longest - 1:,}")
        if omissions := index.omissions(record.form):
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
