"""A trained model that its settings describe, to evaluate, sample from or export."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxhp.base.config.flat import Flat, build
from jaxhp.base.config.layout import MeshShape
from jaxhp.base.errors import InputError
from jaxhp.base.files.paths import local_folder
from jaxhp.base.runtime.devices import find_devices, make_mesh
from jaxhp.base.runtime.host import settings_restored
from jaxhp.core.parameters import parameters
from jaxhp.core.protocols import Model
from jaxhp.data.find.defaults import data_defaults, kinds_of
from jaxhp.data.find.sources import open_windows
from jaxhp.engine.layout.reshard import Read, Resharder
from jaxhp.models.gpt import types_of
from jaxhp.models.resolve import resolve_architecture
from jaxhp.run.load.completion import Completion
from jaxhp.run.load.export import Export
from jaxhp.run.load.model_source import ModelSource
from jaxhp.run.load.placed import held_in, recipe_to_use
from jaxhp.run.load.prompts_file import complete_file
from jaxhp.run.load.starting import read_weights, weights_for
from jaxhp.run.load.weights import ModelWeights
from jaxhp.run.load.writer import Current, Writer
from jaxhp.run.loop.evaluate import Snapshot, evaluate
from jaxhp.run.settings.origin import room_for_conversations
from jaxhp.run.setup.own import BUILT_IN
from jaxhp.run.setup.program import Program


@dataclass(frozen=True)
class Evaluation:
    loss: float
    perplexity: float
    tokens: int  # the targets that the loss is a mean of


class LanguageModel:
    """A trained model, as `jaxhp.load` returns it.

    Attributes:
      architecture: its family and sizes.
      tokenizer: its tokenizer, or None if it has none.
    """

    def __init__(self, source: ModelSource, named: str | None, platform: str) -> None:
        tokenizer = source.tokenizer(named)
        self._source, self._platform, self.tokenizer = source, platform, tokenizer
        self.architecture = resolve_architecture(build(source.settings_for_new_data).model, None)
        # A model's own tokenizer may have tokens past its embedding, as Gemma 3's has one for images.
        if tokenizer and tokenizer.vocab > self.architecture.vocab and named:
            raise InputError(
                f"the tokenizer has {tokenizer.vocab} tokens, but the model has {self.architecture.vocab}. "
                "Name the one that it was trained with."
            )

    @cached_property
    @settings_restored()
    def module(self) -> Model:
        """The Flax NNX model on one device: `module(tokens)` gives logits. A run's adapters are merged into it.

        Its other methods all use the weights that it holds, also after they are changed. These are never quantised.

        Example:
          >>> module = jaxhp.load("runs/first").module
          >>> logits = module(jnp.array([[72, 105]]))  # [sample, position, vocab]
        """
        program = self._program(self._source, {"mesh": "1x1x1", "precision.compute": "float32"})
        with self._reading() as read:
            weights = read(Resharder(program.task.partition, program.mesh).logical)
        return program.model.with_weights(optax.tree.cast(weights, jnp.float32))

    @settings_restored()
    def evaluate(
        self,
        data: str | os.PathLike | Sequence[str | os.PathLike],
        *,
        context: int | None = None,
        mesh: str | None = None,
        compute: str = "float32",
        **data_settings: Any,
    ) -> Evaluation:
        """Measures the mean loss over every window of `data`.

        Args:
          data: files, folders or globs of text, conversations or tokens, as `data.train` takes them.
          context: the tokens in a window. The default is the model's own. For conversations it is 2,048, within
            the model's limit, or a run's own if that is longer.
          mesh: the devices' layout, as for `train`. The default puts every device on `data`.
          compute: `float32`, `float16` or `bfloat16`.
          **data_settings: the `data.` settings without their prefix, such as `dtype` and `field`. A run's own
            `start_token`, `separate_documents` and `template_date` are the defaults.

        Returns:
          An `Evaluation`: the loss in nats a token, its perplexity, and the number of tokens that were predicted.

        Raises:
          InputError: a setting is wrong, or the data cannot be read or is shorter than one window.

        Example:
          >>> result = jaxhp.load("runs/first").evaluate("held-out.txt")
          >>> loss, perplexity = result.loss, result.perplexity
        """
        given: Flat = {"mesh": mesh, "precision.compute": compute, "data.train": data}
        given |= {"model.context": self.architecture.context if context is None else context}
        given |= {f"data.{key}": value for key, value in data_settings.items()}
        carried = ("data.separate_documents", "data.template_date")
        given = {key: value for key, value in self._source.settings.items() if key in carried} | given
        expects_start = bool(self._source.settings.get("data.start_token", not self._source.manifest))
        chosen = data_defaults(build(given).data, self.tokenizer, expects_start)
        if context is None and any(kinds_of(build(given).data)):
            chosen["model.context"] = room_for_conversations(self._source.settings)
        program = self._program(self._source if "module" in vars(self) else self._source.as_trained, given | chosen)
        windows = open_windows(
            program.recipe.config.data, self.tokenizer, program.recipe.context, self.architecture.vocab
        )
        with self._reading(program, as_trained=True) as read:
            params, frozen = read_weights(read, self._source, program)
        means, tokens = evaluate(program, Snapshot(params, frozen), windows)
        if not tokens:
            raise InputError("the data has no target that counts, so it has no loss: mask_after_eot leaves all out.")
        with np.errstate(over="ignore"):
            return Evaluation(means["loss"], float(np.exp(means["loss"])), tokens)

    def sample(
        self,
        prompt: str = "",
        tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        chat: bool = False,
        system: str | None = None,
        mesh: str | None = None,
        compute: str | None = None,
    ) -> str:
        """Continues `prompt` until it has `tokens` more tokens, or the model gives one of its stop tokens.

        What is left out comes from the model's generation_config.json. Without one it draws 100 tokens from the whole
        vocabulary, at temperature 1.

        Args:
          prompt: the text to continue. If it is empty, the model starts a new document.
          tokens: the most tokens to generate, up to 2**20.
          temperature: divides the logits. 0 always takes the likeliest token.
          top_k: draws only from this many of the likeliest tokens. 0 is no limit.
          top_p: draws only from the fewest tokens whose probabilities add up to this.
          min_p: draws only from tokens that are at least this share as likely as the likeliest.
          repetition_penalty: makes each token that has come before less likely, as in transformers. 1 is none.
          seed: the same seed gives the same text.
          stop: one text or several. The first to be generated ends the new text, and is left out of it.
          chat: the prompt is a user's turn, which the model's chat template renders.
          system: with `chat`, a system turn to put before it.
          mesh: the devices to split the weights over. The default is one, or all if the model is too large for one.
          compute: `float32`, `float16` or `bfloat16`. The default is float32 on CPU, and elsewhere the model's own.

        Returns:
          The prompt followed by the new text. With `chat`, the reply alone.

        Raises:
          InputError: the model has no tokenizer or chat template, an argument is out of range, or the prompt is not
            valid UTF-8.

        Example:
          >>> jaxhp.load("runs/first").sample("Once", tokens=20, temperature=0.8).startswith("Once")
          True
        """
        sampling: Any = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        sampling |= {"repetition_penalty": repetition_penalty, "seed": seed, "stop": stop, "compute": compute}
        return "".join(self.stream(prompt, tokens, chat=chat, system=system, mesh=mesh, **sampling))

    @settings_restored()
    def stream(
        self,
        prompt: str = "",
        tokens: int | None = None,
        *,
        chat: bool = False,
        system: str | None = None,
        mesh: str | None = None,
        **sampling: Any,
    ) -> Completion:
        """Does what `sample` does, a piece at a time.

        Args:
          prompt, tokens, chat, system, mesh: as for `sample`.
          **sampling: its other arguments.

        Returns:
          An iterable of pieces of text. Once it has ended, its `reason` is `stop` if the model gave its `stop_token`,
          or else `length`.

        Raises:
          InputError: as for `sample`.

        Example:
          >>> completion = jaxhp.load("runs/first").stream("Once", tokens=20)
          >>> text, why = "".join(completion), completion.reason
        """
        options = self._writer.options(tokens, chat=chat, system=system, mesh=mesh, **sampling)
        return self._writer.stream(self._current(), prompt, options)

    @settings_restored()
    def generate(
        self, prompts: Sequence[Any], tokens: int | None = None, *, batch: int | None = None, **options: Any
    ) -> list[str]:
        """Continues many prompts at a time.

        A prompt's random numbers come from the seed and its place in the list, whatever the batch and the mesh.

        Args:
          prompts: texts, lists of messages, or records that have either as `prompt` or `messages`.
          tokens: the most to generate for each.
          batch: the most prompts at a time. The default is 64 for each replica, or fewer if memory is short.
          **options: the other arguments of `sample`. `chat` makes each text a user's turn.

        Returns:
          The new text of each, without its prompt.

        Raises:
          InputError: as for `sample`, or a prompt is malformed or too long for the model. Nothing has been generated.

        Example:
          >>> replies = jaxhp.load("runs/first").generate(["Once", "Twice"], tokens=20, temperature=0.7, seed=0)
        """
        return self._writer.generate(self._current(), prompts, self._writer.options(tokens, batch=batch, **options))

    @settings_restored()
    def generate_file(
        self, prompts: str | os.PathLike, out: str | os.PathLike, tokens: int | None = None, **options: Any
    ) -> Path:
        """Does what `generate` does for a file of records, and shows its progress.

        Args:
          prompts: JSON Lines, a JSON array, CSV, TSV or Parquet, whose records have `prompt` or `messages`.
          out: a new file. It gets each record as a line of JSON, in order and as soon as it can, with `completion` and
            `finish_reason` added. That is `stop` or `length`. If the same call was stopped, it goes on in that file.
          tokens, **options: as for `generate`.

        Returns:
          The absolute path of `out`.

        Raises:
          InputError: as for `generate`, with the line at fault; or `out` exists and is not this job's to finish.
          RunError: `out` cannot be written.
        """
        return complete_file(self._writer, self._current(), prompts, out, self._writer.options(tokens, **options))

    @settings_restored()
    def export(self, out: str | os.PathLike, *, dtype: str = "float32", adapter: bool = False) -> Path:
        """Writes a folder that transformers loads, with the config, weights and tokenizer: all, or nothing.

        It holds one file's weights in memory at a time.

        Args:
          out: a new or empty folder.
          dtype: of the weights: `float32`, `bfloat16` or `float16`.
          adapter: write only a LoRA run's adapters, for `peft`. Otherwise they are merged into the weights.

        Returns:
          The folder's absolute path.

        Raises:
          InputError: `out` holds something or cannot be written, no family of transformers can hold the model, or
            `adapter` is asked of a model that has none.

        Example:
          >>> folder = jaxhp.load("runs/first").export("exported")
          >>> (folder / "model.safetensors").exists()
          True
        """
        if dtype not in ("float32", "bfloat16", "float16"):
            raise InputError(f"dtype is {dtype!r}, but must be float32, bfloat16 or float16.")
        out, lora = local_folder(out, "out"), build(self._source.settings).lora
        if adapter and not lora.rank:
            raise InputError(f"{self._source.name} is no run with --lora.rank, so it has no adapters to export.")
        export = Export(self.architecture, self._source, self.tokenizer, jnp.dtype(dtype))
        mesh, types = make_mesh(MeshShape(), find_devices(self._platform, MeshShape())), types_of(self.architecture)

        def on_host(read: Read, names: Collection[str]) -> dict[str, np.ndarray]:
            arrays = read({name: types[name].update(sharding=jax.NamedSharding(mesh, jax.P())) for name in names})
            return {name: np.asarray(array, np.float32) for name, array in arrays.items()}

        if adapter:
            with self._files() as weights:
                export.write_adapter(out, lora, weights.adapters(mesh), partial(on_host, weights.read))
        else:
            with self._reading() as read:
                export.write_model(out, partial(on_host, read))
        return out

    @cached_property
    def _writer(self) -> Writer:
        return Writer(self._source, self.tokenizer, self._platform, BUILT_IN)

    def _current(self) -> Current:
        return Current(
            partial(self._reading, as_trained=True), parameters(self.module) if "module" in vars(self) else {}
        )

    @contextmanager
    def _files(self, program: Program | None = None, as_trained: bool = False) -> Iterator[ModelWeights]:
        """Keeps a checkpoint from being pruned meanwhile."""
        self._source = self._source.reopened()
        source = self._source.as_trained if as_trained else self._source
        try:
            yield weights_for(source, program) if program else ModelWeights(source)
        finally:
            self._source.release()

    @contextmanager
    def _reading(self, program: Program | None = None, as_trained: bool = False) -> Iterator[Read]:
        """The weights that `module` holds, if it exists. Or else the files', so that no device need hold them all."""
        if "module" not in vars(self):
            with self._files(program, as_trained) as files:
                yield files.read
            return
        expected, weights = types_of(self.architecture), parameters(self.module)
        for name in expected | weights:
            found = np.shape(weights[name]) if name in weights else None
            wanted = expected[name].shape if name in expected else None
            if found != wanted:
                raise InputError(
                    f"module's {name} has the shape {found}, but the architecture's has {wanted}. "
                    "Change the weights' values only."
                )
        yield held_in(weights)

    def _program(self, source: ModelSource, given: Flat) -> Program:
        return Program(*recipe_to_use(source, self._platform, given))
