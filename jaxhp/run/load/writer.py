"""Text from a saved model: for one prompt as it comes, or for many at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax

from jaxhp.base.config.flat import build
from jaxhp.base.errors import InputError
from jaxhp.base.runtime.host import settings_restored
from jaxhp.core.parameters import parameters
from jaxhp.core.protocols import Model
from jaxhp.core.weights import Arrays
from jaxhp.data.tokenizers.tokenizer import Tokenizer
from jaxhp.engine.generate.queue import Queue
from jaxhp.engine.layout.reshard import Read
from jaxhp.run.load.completion import Completion, Reply, Stops
from jaxhp.run.load.generation import Options
from jaxhp.run.load.model_source import ModelSource
from jaxhp.run.load.placed import Placed, held_in
from jaxhp.run.load.prompts import Prompt, Prompts
from jaxhp.run.settings.recipe import outline_of
from jaxhp.run.setup.own import OwnParts

TURN = 16  # tokens that the devices draw before the host looks for stop strings, and for rows to refill


class Current(NamedTuple):
    """A model's weights as they are now."""

    reading: Callable[[], AbstractContextManager[Read]]
    held: Arrays  # by a module, which the user may have changed. Empty if they are the files'


class Writer:
    """It keeps the weights on the devices, and the compiled loop, from one call to the next."""

    def __init__(self, source: ModelSource, tokenizer: Tokenizer | None, platform: str, own: OwnParts) -> None:
        if not tokenizer:
            raise InputError(f"{source.name} has no tokenizer. Name one with --tokenizer.")
        self._source, self._tokenizer, self._platform, self._own = source, tokenizer, platform, own
        model = outline_of(build(source.settings), None, own.names).settings()
        self._vocab = model["model.vocab"]
        self._positions = model.get("model.max_context") or source.settings["model.context"]
        self._step = source.manifest.step if source.manifest else 0
        self._placed: dict[tuple[str | None, str | None, bool], Placed] = {}  # the latest, by mesh, dtype and form
        self._filled_from: Arrays | None = None

    @property
    def model_name(self) -> str:
        return f"{self._source.name} after step {self._step}"

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_templates)

    def options(self, tokens: int | None, **given: Any) -> Options:
        return Options.of(self._source.provenance, self._source.name, tokens, **given)

    def stream(self, weights: Current, prompt: str, options: Options) -> Completion:
        if any("\ud800" <= character <= "\udfff" for character in prompt + (options.system or "")):
            raise InputError("the prompt is not valid UTF-8.")
        if options.chat and not prompt:
            raise InputError("chat needs the user's turn: give --prompt.")
        try:
            found = self._prompts(options).read(prompt)
        except ValueError as error:
            raise InputError(str(error)) from None
        queue, stops = self._queue(weights, [found], options)
        tokens = (one for drawn in queue.turns(1) for one in drawn.tokens)
        return Completion(self._tokenizer, found.shown, tokens, stops[found.is_chat])

    def generate(self, weights: Current, prompts: Iterable[Any], options: Options) -> list[str]:
        listed = list(prompts)
        if isinstance(prompts, str | Mapping) or any(isinstance(one, dict) and "role" in one for one in listed[:1]):
            raise InputError("generate is given one prompt, but takes a list of them. Pass [prompt].")
        found = self.read(listed, options, lambda n, problem: InputError(f"prompts[{n}]: {problem}"))
        return [reply.text for reply in self.replies(weights, found, options)]

    def read(self, prompts: Sequence[Any], options: Options, blame: Callable[[int, str], InputError]) -> list[Prompt]:
        """`blame(n, problem)` names the prompt that is at fault."""
        reader, found = self._prompts(options), []
        for number, prompt in enumerate(prompts):
            try:
                found.append(reader.read(prompt))
            except ValueError as error:
                raise blame(number, str(error)) from None
            if (length := len(found[-1].ids)) > self._positions:
                raise blame(
                    number, f"the prompt has {length:,} tokens, but the model takes {self._positions:,}. Shorten it."
                )
        return found

    def replies(
        self,
        weights: Current,
        prompts: Sequence[Prompt],
        options: Options,
        show: Callable[[int, int], None] = lambda ended, tokens: None,
        first: int = 0,
    ) -> Iterator[Reply]:
        """In order from the `first`, as soon as those before have ended too. `show` is told how far all have come."""
        if first >= len(prompts):
            return
        queue, stops = self._queue(weights, prompts, options)
        queue.skip(first)
        begun: dict[int, Reply] = {}
        given, ended, tokens = first, first, 0
        for sample, new, is_last, _ in queue.turns(TURN):
            if sample not in begun:
                begun[sample] = Reply(self._tokenizer, prompts[sample].shown, stops[prompts[sample].is_chat])
            begun[sample].add(new, is_last)
            if begun[sample].reason:
                queue.end(sample)
                ended += 1
            show(ended, tokens := tokens + len(new))
            while given in begun and begun[given].reason:
                yield begun.pop(given)
                given += 1

    def _prompts(self, options: Options) -> Prompts:
        return Prompts(self._source, self._tokenizer, self._vocab, options.chat, options.system)

    def _queue(self, weights: Current, prompts: Sequence[Prompt], options: Options) -> tuple[Queue, dict[bool, Stops]]:
        """With the stops by `is_chat`. The devices are told those that hold for every prompt."""
        kinds = {prompt.is_chat for prompt in prompts}
        stops = {is_chat: Stops(self._prompts(options).stop_tokens(is_chat), options.stop) for is_chat in kinds}
        rules = options.sampling.rules(min(self._tokenizer.vocab, self._vocab), stops[all(kinds)].tokens)
        placed, ids = self._placed_for(weights, options), [prompt.ids for prompt in prompts]
        return placed.queue(ids, options.tokens, rules, self._positions, options.batch, self._step), stops

    def _placed_for(self, weights: Current, options: Options) -> Placed:
        source = self._source if weights.held else self._source.as_trained
        if (key := (options.mesh, options.compute, source.keeps_adapters)) not in self._placed:
            self._placed, self._filled_from = {key: Placed(source, self._own, self._platform, *key[:2])}, None
        if self._filled_from is None or not _are_same(self._filled_from, weights.held):
            self._filled_from = None
            self._placed[key].fill(weights.reading())
            self._filled_from = weights.held
        return self._placed[key]


@dataclass(eq=False)
class OwnWriter:
    """`Model.writer`, for a user's model. It needs the run's tokenizer only once it is called."""

    source: ModelSource
    model: Any
    tokenizer: str | None
    platform: str

    @settings_restored()
    def __call__(self, module: Model, prompts: Sequence[Any], tokens: int | None, **options: Any) -> list[str]:
        held, writer = parameters(module), self._writer
        weights = Current(lambda: nullcontext(held_in(held)), held)
        return writer.generate(weights, prompts, writer.options(tokens, **options))

    def __eq__(self, other: object) -> bool:
        """It is part of its model's structure as a pytree, which the same model from another load must match."""
        return isinstance(other, OwnWriter) and self._tokens == other._tokens

    def __hash__(self) -> int:
        return hash(self._tokens)

    def __deepcopy__(self, _: object) -> "OwnWriter":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle of the model has no writer, whose files, devices and builder cannot travel."""
        return type(None), ()

    @property
    def _tokens(self) -> tuple[str | None, ...]:
        return self.tokenizer, self.source.manifest.tokenizer if self.source.manifest else None

    @cached_property
    def _writer(self) -> Writer:
        return Writer(self.source, self.source.tokenizer(self.tokenizer), self.platform, OwnParts(self.model))


def _are_same(one: Arrays, other: Arrays) -> bool:
    """A NumPy array may have been changed in place."""
    return one.keys() == other.keys() and all(isinstance(a, jax.Array) and a is other[n] for n, a in one.items())
