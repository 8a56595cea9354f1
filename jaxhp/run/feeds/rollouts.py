"""Batches that the model writes, on the training mesh, with the weights that are about to learn from them."""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxhp.base.errors import InputError
from jaxhp.base.runtime import cluster
from jaxhp.base.runtime.devices import device_memory
from jaxhp.base.terminal import warn
from jaxhp.core.batches import Rows
from jaxhp.core.metrics import Mean
from jaxhp.data.sampling.prompts import Prompt
from jaxhp.data.sampling.source import Source
from jaxhp.engine.generate.generator import rows_that_fit
from jaxhp.engine.generate.queue import Queue
from jaxhp.engine.generate.sampling import Sampling
from jaxhp.engine.step.memory import state_memory
from jaxhp.run.feeds.advantages import advantages, summary, summed
from jaxhp.run.feeds.feed import Fed, Feed
from jaxhp.run.feeds.rewards import Judged, judge, names_of
from jaxhp.run.load.provenance import stop_tokens
from jaxhp.run.loop.evaluate import Snapshot, Sums, add_to, held_out_numbers, measure
from jaxhp.run.loop.metrics import number
from jaxhp.run.setup.job import Job
from jaxhp.run.setup.program import Program
from jaxhp.run.store.metrics_file import Line

TURN = 64  # tokens that the devices draw without the host
TRIAL_TOKENS = 4
TRY_AGAIN = "Mend the function, and run the same command again."


class Completion(NamedTuple):
    prompt: Prompt
    ids: list[int]  # with its stop token
    is_cut_off: bool
    checksum: int


def feed_for(job: Job, program: Program) -> Feed:
    if not job.recipe.draws:
        return Feed(job, program)
    return (RewardedRollouts if job.recipe.draws.are_rewarded else Rollouts)(job, program)


def rows_at_a_time(program: Program, memory: float | None) -> int:
    """On each replica, whose devices each have that `memory`, or None on CPU."""
    generator, recipe = program.generator, program.recipe
    if recipe.config.batch.generate:
        return recipe.config.batch.generate
    free = memory and memory - sum(state_memory(program).values())
    share = math.ceil(recipe.layout.batch / generator.replicas)
    return max(min(share, rows_that_fit(generator, recipe.context, free)), 1)


class Rollouts(Feed):
    """Every process gets every completion, so which device wrote one has no bearing on which learns from it."""

    def __init__(self, job: Job, program: Program) -> None:
        super().__init__(job, program)
        if not job.tokenizer:
            raise InputError("the run generates text, so it needs a tokenizer. Set data.tokenizer.")
        assert job.recipe.draws
        self._draws, self._tokenizer, self._size = job.recipe.draws, job.tokenizer, job.recipe.layout.batch
        self._stops = {*stop_tokens(job.provenance), *([] if job.tokenizer.eot is None else [job.tokenizer.eot])}
        self._rows = rows_at_a_time(program, device_memory(job.mesh.local_devices[0]))

    def read(self, firsts: Iterable[int]) -> AbstractContextManager[Iterator[int]]:
        return nullcontext(iter(firsts))

    def fed(self, read: int, weights: Snapshot) -> Fed:
        return self._fed(self._complete(self._prompts(read), weights, read, self._draws.tokens), weights.step)

    def trial(self, weights: Snapshot) -> Fed:
        completions = self._complete(self._prompts(0), weights, 0, min(self._draws.tokens, TRIAL_TOKENS))
        return Fed(self._batch(completions), self._metrics(completions))

    def held_out(self, weights: Snapshot, source: Source, batches: int) -> Sums:
        """One completion of each prompt, with the same noise in every evaluation."""
        sums: Sums = {}
        for first, numbers in held_out_numbers(source, batches, self._size):
            completions = self._complete(source.batch(numbers[numbers >= 0]), weights, -1 - first, self._draws.tokens)
            lengths = {name: _mean(values) for name, values in _lengths(completions).items()}
            add_to(sums, self._evaluate(completions, weights, first) | lengths)
        return sums

    def _fed(self, completions: list[Completion], step: int) -> Fed:
        lines = [self._line(completion, step) for completion in completions]
        return Fed(self._batch(completions), self._metrics(completions), lines)

    def _evaluate(self, completions: list[Completion], weights: Snapshot, first: int) -> Sums:
        return measure(self.program, weights, self._batch(completions), first)

    def _prompts(self, first: int) -> list[Prompt]:
        first -= first % self._draws.completions  # a fork may have another number of them than its parent
        return self.job.read_samples(first + np.arange(self._size))

    def _complete(self, prompts: Sequence[Prompt], weights: Snapshot, key: int, tokens: int) -> list[Completion]:
        """A token's noise follows from the seed, the `key`, its prompt's place among these, and its position."""
        recipe, generator = self.job.recipe, self.program.generator
        assert recipe.model.text
        sampling = Sampling(self._draws.temperature, seed=recipe.config.seed + 2**32 * (key % 2**64))
        rules = sampling.rules(min(self._tokenizer.vocab, recipe.model.text.vocab), self._stops)
        jax.block_until_ready(weights.params)  # the cache need not fit beside the step before
        advance = partial(cluster.call, generator.advance, weights.params, weights.frozen, np.int32(weights.step))
        queue = Queue(generator, advance, self._rows, recipe.context, [one.ids for one in prompts], tokens, rules)
        drawn: list[list[int]] = [[] for _ in prompts]
        checksums = [0] * len(prompts)
        for sample, new, _, checksums[sample] in queue.turns(TURN):
            drawn[sample] += new
            cluster.progressed()
        return list(map(Completion, prompts, drawn, [ids[-1] not in self._stops for ids in drawn], checksums))

    def _batch(self, completions: Sequence[Completion]) -> Rows:
        """This process's rows. Any past the last completion are padding."""
        ids, is_target = np.zeros((2, self._size, self.job.recipe.context + 1), np.int32)
        for row, completion in enumerate(completions):
            sequence = [*completion.prompt.ids, *completion.ids]
            ids[row, : len(sequence)] = sequence
            is_target[row, len(completion.prompt.ids) : len(sequence)] = 1
        own = self.program.own_rows
        return Rows({"ids": ids[own], "loss_weights": is_target[own, 1:].astype(np.float32)}, own < len(completions))

    def _metrics(self, completions: Sequence[Completion]) -> Line:
        line: Line = {name: float(np.mean(values)) for name, values in _lengths(completions).items()}
        line["completions/max_length"] = max(len(one.ids) for one in completions)
        if self.job.recipe.layout.exact:
            drawn = repr([(one.checksum, one.ids) for one in completions])
            line["completions/checksum"] = f"{zlib.crc32(drawn.encode()):08x}"
        return line

    def _text(self, completion: Completion) -> str:
        """As in TRL, without special tokens."""
        ids = completion.ids if completion.is_cut_off else completion.ids[:-1]
        return self._tokenizer.decode([token for token in ids if not self._tokenizer.added.get(token)])

    def _line(self, completion: Completion, step: int) -> Line:
        reason = "length" if completion.is_cut_off else "stop"
        return {
            "step": step + 1,
            "prompt": completion.prompt.given,
            "completion": self._text(completion),
            "finish_reason": reason,
        }


class RewardedRollouts(Rollouts):
    """Each completion has its advantage over the others of its prompt."""

    def trial(self, weights: Snapshot) -> Fed:
        fed = super().trial(weights)
        return fed._replace(batch=self._with(fed.batch, advantage=np.cos(np.arange(self._size))))

    def _fed(self, completions: list[Completion], step: int) -> Fed:
        settings, (batch, metrics, lines) = self.job.recipe.config.grpo, super()._fed(completions, step)
        judged = self._judge(completions, step, settings.completions, TRY_AGAIN)
        rewards = summed(judged.rewards, settings.weights).reshape(-1, settings.completions)
        if np.isnan(rewards).all():
            warn(f"at step {step + 1} every reward is None, so there is nothing to learn from.")
        found = advantages(rewards, settings.scale).ravel()
        if settings.mask_truncated:
            ends = np.array([not one.is_cut_off for one in completions])
            batch.examples["loss_weights"] *= ends[self.program.own_rows, None]
        names = names_of(self.job.own.rewards)
        for row, line in enumerate(lines):
            line |= {"reward": number(rewards.flat[row]), "advantage": found[row].item()}
            line |= {"rewards": dict(zip(names, map(number, judged.rewards[row]), strict=True))} if names[1:] else {}
            line |= {name: values[row] for name, values in judged.columns.items() if name not in line}
        logged = summary(rewards, dict(zip(names, judged.rewards.T, strict=True))) | judged.metrics
        metrics = {name: number(value) for name, value in logged.items()} | metrics
        return Fed(self._with(batch, advantage=found), metrics, lines)

    def _evaluate(self, completions: list[Completion], weights: Snapshot, first: int) -> Sums:
        """What is minimized is minus the reward, so that stands as the loss."""
        advice = f"Step {weights.step} stays without validation. Mend the function for those to come."
        each = self._judge(completions, weights.step, 1, advice if weights.step else TRY_AGAIN).rewards
        rewards, names = summed(each, self.job.recipe.config.grpo.weights), names_of(self.job.own.rewards)
        found = {"loss": -rewards, "reward": rewards}
        found |= {f"rewards/{name}/mean": values for name, values in zip(names, each.T, strict=True) if names[1:]}
        return {name: _mean(values) for name, values in found.items()}

    def _judge(self, completions: Sequence[Completion], step: int, group: int, advice: str) -> Judged:
        replies = [(one.prompt, self._text(one), one.ids) for one in completions]
        return judge(self.job.own.rewards, replies, group, step, self.job.recipe.config.steps, advice)

    def _with(self, batch: Rows, advantage: np.ndarray) -> Rows:
        own = advantage[self.program.own_rows].astype(np.float32)
        return batch._replace(examples=batch.examples | {"advantage": own})


def _lengths(completions: Sequence[Completion]) -> dict[str, np.ndarray]:
    return {
        "completions/mean_length": np.array([len(one.ids) for one in completions], float),
        "completions/clipped_ratio": np.array([one.is_cut_off for one in completions], float),
    }


def _mean(values: np.ndarray) -> Mean:
    return Mean(np.nansum(values), (~np.isnan(values)).sum())
