"""From the data settings to a tokenizer and streams of tokens."""

import itertools
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from jaxhp.base.config.settings import DataSettings
from jaxhp.base.errors import InputError
from jaxhp.base.files.paths import as_path, file_id, reading
from jaxhp.base.files.remote import AnyPath
from jaxhp.base.terminal import warn
from jaxhp.data.chat.conversations import Index
from jaxhp.data.find.forms import require_form, unused_preferences
from jaxhp.data.find.inputs import Use, and_more, find_inputs
from jaxhp.data.find.kinds import WITH_FIELDS, Input, parts_beside, refuse_pointers
from jaxhp.data.find.splits import shared_depth
from jaxhp.data.formats import token_files as formats
from jaxhp.data.formats.disk import Array, edges
from jaxhp.data.formats.expansion import refuse_past_memory
from jaxhp.data.formats.reading import Form, Reading
from jaxhp.data.formats.stream import TokenFile, TokenStream
from jaxhp.data.prepare.cache import Cache
from jaxhp.data.prepare.encoding import EDGE, Encoding, separator
from jaxhp.data.prepare.prepared import (
    Prepared,
    Record,
    all_conversations,
    read_prepared,
    read_record,
    template_identity,
)
from jaxhp.data.sampling.corpus import IGNORED, Boundaries, Corpus, DataSet, split_corpus
from jaxhp.data.sampling.packing import Conversations
from jaxhp.data.sampling.pairs import Pairs
from jaxhp.data.sampling.prompts import Prompts
from jaxhp.data.sampling.source import Source
from jaxhp.data.sampling.windows import Windows
from jaxhp.data.tokenizers.tokenizer import Tokenizer, load_saved, load_tokenizer

MOST_LOSSES = 64  # more validation sets than this, as a shell's `*` may give, have only their pooled loss
_READERS = {
    "llm.c": formats.read_llmc,
    "megatron": formats.read_megatron,
    "numpy": formats.read_numpy,
    "datatrove": formats.read_datatrove,
}


def named_inputs(settings: DataSettings) -> list[Input]:
    """The files for training and for validation. `open_corpus` says which are left out."""
    train = find_inputs(settings.train, lambda _: None, use="training")
    return train + find_inputs(settings.validation, lambda _: None, use="validation")


def choose_tokenizer(settings: DataSettings) -> Tokenizer | None:
    """Loads the named tokenizer, or else the one that prepared data records, or else bytes for text."""
    inputs = named_inputs(settings)  # first, so that a wrong path is refused before a download
    if settings.tokenizer is not None:
        return load_tokenizer(settings.tokenizer)
    if prepared := next((source for source in inputs if source.kind == "prepared"), None):
        record = read_record(prepared.path.parent)
        is_plain = record.tokenizer_identity == "bytes" and not record.chat_template
        return (
            load_tokenizer("bytes") if is_plain else load_saved(Cache.of(settings).on_disk(prepared).parent.absolute())
        )
    if tokens := next((source for source in inputs if not source.raw), None):
        raise InputError(f"{tokens.path} does not record its tokenizer. Name it with --data.tokenizer.")
    return load_tokenizer("bytes")


def open_corpus(
    settings: DataSettings,
    tokenizer: Tokenizer | None,
    context: int,
    vocab: int,
    trained_on: str | None = None,
    form: Form = "windows",
) -> Corpus:
    """Opens the training and validation data. Validation files are left out of training folders and globs.

    `trained_on` is the fingerprint of the run that is being resumed. If that run read the same files in an older way,
    it keeps that way, and so its samples.

    A window and each side of a pair have up to `context + 1` tokens, and a prompt has up to `context`.
    """
    if settings.weights and len(settings.weights) != len(settings.train):
        raise InputError(
            f"data.weights has {len(settings.weights)} entries and data.train has {len(settings.train)}. "
            "Give one weight for each, and quote a glob so that it counts as one."
        )
    if form != "windows" and not settings.train:
        raise InputError(f"the run trains on {form}, which the built-in corpus lacks. Set --data.train.")
    today = _Opener(settings, tokenizer, context, form=form)
    try:
        corpus = today.corpus(vocab)
    except InputError:  # such as too few tokens, which the run may have had enough of
        if as_begun := _as_begun(today, vocab, trained_on):
            return as_begun
        today.report()
        raise
    if corpus.fingerprint != trained_on and (as_begun := _as_begun(today, vocab, trained_on)):
        return as_begun
    today.report()
    Cache.of(settings).trim()
    return corpus


def _as_begun(today: "_Opener", vocab: int, trained_on: str | None) -> Corpus | None:
    """The corpus with that fingerprint, if an older reading of the files gives it."""
    if not trained_on or today.form != "windows":
        return None
    for keeps_apart in (True, False) if today.settings.validation else (True,):
        older = _Opener(today.settings, today.tokenizer, today.context, as_released=True)
        with suppress(InputError):
            if (corpus := older.corpus(vocab, keeps_apart)).fingerprint == trained_on:
                older.report()
                warn(
                    "the run began with an older reading of its data, and keeps it, so that its samples stay the same. "
                    "A fork or a new run would leave out or mend what docs/data.md and docs/conversations.md list"
                )
                return corpus
    return None


def _short_names(paths: Sequence[str]) -> list[str]:
    """Without the folder that all are in."""
    parts = [path.rstrip("/").split("/") for path in paths]
    shared = shared_depth(parts)
    return ["/".join(own[shared:]) for own in parts]


def open_windows(settings: DataSettings, tokenizer: Tokenizer | None, context: int, vocab: int) -> Source:
    """Every window of all of `settings.train`, joined end to end."""
    boundaries = _boundaries(settings, tokenizer)
    opener = _Opener(settings, tokenizer, context)
    sets = opener.sets([find_inputs(settings.train, warn)])
    opener.report()
    Cache.of(settings).trim()
    return split_corpus(sets, None, 0, context, vocab, [1], boundaries).train


def _boundaries(settings: DataSettings, tokenizer: Tokenizer | None) -> Boundaries:
    if settings.mask_after_eot:
        _require_eot(tokenizer, "mask_after_eot")
    return Boundaries(tokenizer.eot if tokenizer else None, settings.mask_after_eot, bool(settings.separate_documents))


def _require_eot(tokenizer: Tokenizer | None, setting: str) -> None:
    if tokenizer is None or tokenizer.eot is None:
        raise InputError(
            f"data.{setting} can have no effect: the tokenizer {tokenizer.name if tokenizer else 'none'} has no "
            "end-of-text token. Leave it out, or name a tokenizer that has one."
        )


@dataclass
class _Opener:
    """One reading of the data. Its notes wait, since a resumed run may go on with another."""

    settings: DataSettings
    tokenizer: Tokenizer | None
    context: int
    as_released: bool = False
    form: Form = "windows"
    notes: list[str] = field(default_factory=list)

    def report(self) -> None:
        for note in dict.fromkeys(self.notes):
            warn(note)

    def corpus(self, vocab: int, keeps_apart: bool = True) -> Corpus:
        """Unless `keeps_apart`, validation files stay in the training folders, as in the oldest runs."""
        settings = self.settings
        boundaries = _boundaries(settings, self.tokenizer) if self.form == "windows" else IGNORED
        validation = find_inputs(settings.validation, self.notes.append, use=self._use("validation"))
        held_out = {file_id(source.path) for source in validation}
        groups = [[name] for name in settings.train] if settings.weights else [settings.train]
        apart, use = held_out if keeps_apart else (), self._use("training")
        train = [find_inputs(names, self.notes.append, held_out=apart, use=use) for names in groups]
        if both := [one.path for inputs in train for one in inputs if held_out and file_id(one.path) in held_out]:
            remedy = "" if self.as_released else ". Name other files in --data.train"
            self.notes.append(
                f"{and_more(both)} is both trained on and validated on, so the validation loss is too low{remedy}"
            )
        if paired := next(filter(None, (unused_preferences(inputs, self._reading) for inputs in train)), None):
            self.notes.append(
                f"{paired.path} also has chosen and rejected, which are not read. --objective dpo trains on those "
                "preferences"
            )
        sets = self.sets([*train, validation] if validation else train)
        held = sets.pop() if validation else None
        parts: dict[str, DataSet] = {}
        if validation:
            parts = self._validation_sets()
        elif settings.validation_fraction and 1 < len(sets) <= MOST_LOSSES:
            parts = dict(zip(_short_names(settings.train), sets, strict=True))
        fraction, weights = settings.validation_fraction, settings.weights or [1]
        corpus = split_corpus(sets, held, fraction, self.context, vocab, weights, boundaries, parts)
        if self.form != "windows" and self.tokenizer and self.tokenizer.chat_templates:  # every reply ends as a turn
            return replace(corpus, conversations=len(corpus.train))
        return corpus

    def sets(self, found: Sequence[Sequence[Input]]) -> list[DataSet]:
        """A data set for each list of inputs. Whatever can be refused quickly is, before a long text is tokenized."""
        everything = [source for inputs in found for source in inputs]
        if not self.as_released:
            refuse_pointers(everything)
        require_form(everything, self._reading)
        _check(everything, self.settings, self.tokenizer)
        _check_memory(everything, Cache.of(self.settings))
        are_conversations = [all_conversations(inputs, self._reading) for inputs in found]
        if self.settings.separate_documents and not all(are_conversations):
            _require_eot(self.tokenizer, "separate_documents")
        quickest_first = sorted(range(len(found)), key=lambda n: sum(source.size for source in found[n] if source.raw))
        sets = {number: self._set(found[number]) for number in quickest_first}
        return [sets[number] for number in range(len(found))]

    @property
    def _reading(self) -> Reading:
        return Reading.of(self.settings, self.as_released, self.form)

    def _use(self, use: Use) -> Use:
        return "as released" if self.as_released else use

    def _validation_sets(self) -> dict[str, DataSet]:
        """Each entry of `settings.validation` by its name, if there are several."""
        entries = self.settings.validation
        if not 1 < len(entries) <= MOST_LOSSES:
            return {}
        names: dict[tuple[Input, ...], str] = {}  # a token file and its index are one set
        for entry, name in zip(entries, _short_names(entries), strict=True):
            names.setdefault(tuple(find_inputs([entry], lambda _: None, use=self._use("validation"))), name)
        sets = {}
        for inputs, name in names.items() if len(names) > 1 else ():
            try:
                sets[name] = self._set(inputs)
            except InputError as error:  # such as too few tokens, which do count in the pooled loss
                self.notes.append(f"{name} gets no validation loss of its own: {error}")
        return sets

    def _set(self, inputs: Sequence[Input]) -> DataSet:
        if self.form == "prompts":
            tokenizer = _for_text(self.tokenizer, inputs[0].path)
            return Prompts(inputs, tokenizer, self._reading, self.context, self.notes.append)
        if self.form == "pairs":
            return Pairs(list(self._conversation_files(inputs)), self.context, self.notes.append)
        if all_conversations(inputs, self._reading):
            files = list(self._conversation_files(inputs))
            return Conversations(files, self.context, self.notes.append, cuts=not self.as_released)
        stream = TokenStream(list(self._files(inputs)) if inputs else [self._built_in()])
        Windows([(stream, 0, len(stream))], self.context, 0)  # refuses one that is too short
        return stream

    def _tokenized(self, sources: Sequence[Input]) -> tuple[AnyPath, Prepared]:
        name = and_more([source.path for source in sources])
        return as_path(name), Cache.of(self.settings).tokens(sources, _for_text(self.tokenizer, name), self._reading)

    def _files(self, inputs: Sequence[Input]) -> Iterator[TokenFile]:
        files: list[tuple[TokenFile, bool]] = []  # and whether jaxhp tokenized it
        for raw, run in itertools.groupby(inputs, lambda source: source.raw):
            if raw:
                path, (tokens, _) = self._tokenized(list(run))
                files.append((TokenFile(path, tokens), True))
            else:
                files += [(TokenFile(one.path, _read(one, self.settings)), one.kind == "prepared") for one in run]
        yield files[0][0]
        for (before, after_ours), (file, ours) in itertools.pairwise(files):
            # Our tokens end with a document and no end-of-text. Other trainers' shards may be cut anywhere.
            if (after_ours or ours) and self.tokenizer:
                last, first = edges(before.tokens, EDGE)[1], edges(file.tokens, EDGE)[0]
                options = replace(self._reading, start_token=ours and self._reading.start_token)
                if end := separator(last, first, self.tokenizer, options):
                    yield TokenFile(file.path, np.array(end))
            yield file

    def _conversation_files(self, inputs: Sequence[Input]) -> Iterator[tuple[TokenFile, Index]]:
        cache = Cache.of(self.settings)
        for raw, run in itertools.groupby(inputs, lambda source: source.raw):
            if raw:
                found = dict([self._tokenized(list(run))])
            else:
                found = {source.path.parent: read_prepared(cache.on_disk(source).parent) for source in run}
            yield from ((TokenFile(path, tokens), index) for path, (tokens, index) in found.items() if index)

    def _built_in(self) -> TokenFile:
        """The modules at the top of the running Python's standard library."""
        name = Path("the built-in corpus")
        tokenizer = _for_text(self.tokenizer, name)
        paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
        inputs = [Input(path, "text", path.stat().st_size) for path in paths]
        if tokenizer.identity == "bytes":  # as quick as reading a cache
            return TokenFile(name, np.concatenate(list(Encoding(inputs, tokenizer, self._reading))))
        return TokenFile(name, Cache.of(self.settings).tokens(inputs, tokenizer, self._reading).tokens)


def _check(inputs: Sequence[Input], settings: DataSettings, tokenizer: Tokenizer | None) -> None:
    is_used = {"dtype": any(one.kind == "bare" for one in inputs), "field": any(one.has_fields for one in inputs)}
    for key, what in {"dtype": "a bare token file", "field": WITH_FIELDS}.items():
        if (value := getattr(settings, key)) != DataSettings.model_fields[key].default and not is_used[key]:
            raise InputError(f"data.{key} is {value!r}, but can have no effect: no input is {what}. Leave it out.")
    wholes: dict[AnyPath, str | None] = {}  # by the folder that holds the parts
    for folder in (source.path.parent for source in inputs if source.kind == "prepared"):
        record = read_record(folder)
        if parts_beside(folder) and wholes.setdefault(folder.parent, record.part_of) != record.part_of:
            raise InputError(
                f"{folder} was prepared from other files or with other flags than the parts before it, so documents "
                "may be missing or come twice. Prepare all parts alike."
            )
        if tokenizer:
            _check_prepared(folder, record, settings, tokenizer)


def _check_prepared(folder: AnyPath, record: Record, settings: DataSettings, tokenizer: Tokenizer) -> None:
    if not tokenizer.matches(record.tokenizer_identity):
        raise InputError(
            f"{folder} was prepared with the tokenizer {record.tokenizer}, which is not the same "
            f"as {tokenizer.name}. Prepare the text again with that one, or give the text itself."
        )
    if record.chat_template:
        if record.chat_template != template_identity(tokenizer):
            raise InputError(
                f"{folder} was rendered with another chat template than {tokenizer.name}'s. Prepare it again."
            )
        return
    for key in "mask_after_eot", "separate_documents":
        if getattr(settings, key) and record.eot != tokenizer.eot:
            raise InputError(
                f"{folder} ends documents with token {record.eot}, but {tokenizer.name} with {tokenizer.eot}, so "
                f"data.{key} would find no document's end. Prepare the text again with that one."
            )
    if settings.start_token is not None and settings.start_token != record.start_token:
        raise InputError(
            f"data.start_token is {settings.start_token}, but {folder} was prepared "
            f"{'with' if record.start_token else 'without'} --start-token. Prepare the text again, or give it as it is."
        )


def _check_memory(inputs: Sequence[Input], cache: Cache) -> None:
    compressed, unpacked = [], 0
    for source in inputs:
        with reading(source.path):
            if source.kind == "numpy" and (size := formats.unpacked_size(cache.on_disk(source))):
                compressed.append(source.path)
                unpacked += size
    if compressed:
        refuse_past_memory(and_more(compressed), unpacked)


def _read(source: Input, settings: DataSettings) -> Array:
    path, dtype = Cache.of(settings).on_disk(source), settings.dtype
    with reading(source.path):
        if source.kind == "prepared":
            return read_prepared(path.parent).tokens
        if source.kind != "bare":
            return _READERS[source.kind](path)
        tokens = formats.read_bare(path, dtype)
    # Ids read at half their width are all in range, so nothing else would notice.
    [head] = tokens.read([(0, min(len(tokens), 4096))])
    if len(head) >= 64 and head[1::2].max() <= 3 < np.median(head[::2]):
        warn(
            f"every second id in {source.path} is near 0, as if its tokens were wider than {dtype}. Check --data.dtype"
        )
    return tokens


def _for_text(tokenizer: Tokenizer | None, name: object) -> Tokenizer:
    if tokenizer is None:
        raise InputError(f"{name} is text, so data.tokenizer cannot be none. Name one, such as bytes.")
    return tokenizer
