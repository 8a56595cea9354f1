"""The accumulator of `--exact`: as `Accumulator`, but no bit depends on which device adds which microbatch."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxhp.base.config.layout import Layout
from jaxhp.core.precision.loss_scale import LossScale
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd.exact_sum import FEW, ExactSum, FewTerms, bin_width
from jaxhp.core.spmd.opaque import apart
from jaxhp.core.weights import Arrays
from jaxhp.engine.layout.partition import Partition, Stored
from jaxhp.engine.step.accumulate import spec_axes

PACK_ELEMENTS = 2**22  # on a device. A larger gradient is a pack of its own, which saves copying it


def few_terms(layout: Layout) -> int | None:
    """How many terms a device adds to each of its sums, if they are few. A pipeline adds one on every tick."""
    count = layout.accumulation * (layout.mesh.fsdp if layout.zero_stage > 1 else 1)
    return count if count <= FEW and layout.mesh.pipe == 1 else None


class ExactSums(NamedTuple):
    packs: list[ExactSum | FewTerms]
    count: ExactSum  # type: ignore[assignment]


@dataclass(frozen=True)
class Pack:
    """Gradients that are split and summed alike, end to end in one array, which saves kernels and collectives.

    The array is `[shard, element]`, with a row for each of ZeRO's shards, or one row if ZeRO does not split them.
    """

    shapes: dict[str, tuple[int, ...]]  # of a device's shard of each
    dims: dict[str, int]  # that ZeRO splits, or 0
    shards: int
    copies: tuple[str, ...]  # the axes of the devices that hold the same shard, and have summed other tokens

    def packed(self, gradients: Arrays) -> Array:
        """From `[term, ...]` for each gradient to `[term, shard, element]`, padded for `copies` to share."""
        rows = []
        for key, dim in self.dims.items():
            terms = gradients[key]
            by_shard = terms.reshape(len(terms), math.prod(self.shapes[key][:dim]), self.shards, -1).swapaxes(1, 2)
            rows.append(by_shard.reshape(len(terms), self.shards, -1))
        array = jnp.concatenate(rows, -1)
        return jnp.pad(array, [(0, 0), (0, 0), (0, -array.shape[-1] % c.size(self.copies))])

    def unpacked(self, row: Array) -> Arrays:
        gradients, start = {}, 0
        for key, shape in self.shapes.items():
            gradients[key] = row[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
        return gradients


@dataclass(frozen=True)
class ExactAccumulator:
    """Sums the gradients of the `partition`'s parameters. They arrive whole, whatever the ZeRO stage."""

    partition: Partition

    @property
    def width(self) -> int:
        return bin_width(self.partition.layout.terms)

    def local(self, params: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        return jax.tree.map(lambda leaf: c.mark_varying(leaf, self.partition.summed_over), params)

    def init(self, params: Arrays) -> ExactSums:
        """`params` has the gradients' types."""
        like = {key: leaf[None] for key, leaf in params.items()}
        room = few_terms(self.partition.layout)
        zeros_like = partial(FewTerms.zeros_like, room=room) if room else ExactSum.zeros_like
        packs = [zeros_like(self._own_terms(pack, like)[0], self.width) for pack in self._packs]
        return ExactSums(packs, ExactSum.zeros_like(c.vary(jnp.zeros(()), self.partition.summed_over), self.width))

    def add(self, sums: ExactSums, gradients: Arrays, count: Array | int) -> ExactSums:
        """Each gradient is `[term, ...]`: those of different microbatches must not have been added to each other."""
        packs = [
            total.plus(self._own_terms(pack, gradients)) for pack, total in zip(self._packs, sums.packs, strict=True)
        ]
        return ExactSums(packs, sums.count.plus(jnp.asarray(count, jnp.float32)[None]))

    def finish(self, sums: ExactSums, loss_scale: LossScale) -> Arrays:
        """Sums over the devices, rounds once, and only then divides by the count and the loss scale."""
        gradients: Arrays = {}
        count = sums.count.summed_over(self.partition.summed_over).rounded()
        for pack, total in zip(self._packs, sums.packs, strict=True):
            # An all-reduce in its two halves. Between them each device finishes its share, so float32 travels back.
            scattered = ("fsdp", *pack.copies) if pack.shards > 1 and self.partition.layout.zero == 1 else pack.copies
            share = total.scattered_over(scattered).rounded()
            share = apart(loss_scale.unscale(share, count))
            gradients |= pack.unpacked(c.gather(share, pack.copies, 0, to="invarying"))
        return gradients

    def _own_terms(self, pack: Pack, gradients: Arrays) -> Array:
        """In place of the reduce-scatter of ZeRO 2 and 3, a device is sent its shard of each peer's gradient."""
        terms = apart(pack.packed(gradients))
        return c.all_to_all(terms, "fsdp", 1, 0) if pack.shards > 1 and self.partition.layout.zero > 1 else terms

    @cached_property
    def _packs(self) -> list[Pack]:
        packs: list[Pack] = []
        newest: dict[tuple[frozenset[str], bool], Pack] = {}
        for key, leaf in self.partition.stored.items():
            split = frozenset(spec_axes(leaf.spec))
            pack = newest.get((split, leaf.stacked))  # a tick has as many terms for all that are stacked, or are not
            sizes = map(math.prod, [self._shard_shape(leaf), *(pack.shapes.values() if pack else ())])
            if pack is None or pack.shards * sum(sizes) > PACK_ELEMENTS:
                copies = tuple(axis for axis in self.partition.summed_over if axis not in split)
                shards = self.partition.sizes["fsdp"] if "fsdp" in split else 1
                packs.append(pack := Pack({}, {}, shards, copies))
                newest[split, leaf.stacked] = pack
            pack.shapes[key], pack.dims[key] = self._shard_shape(leaf), (leaf.fsdp_dim or 0) % max(len(leaf.shape), 1)
        return packs

    def _shard_shape(self, leaf: Stored) -> tuple[int, ...]:
        parts = (math.prod(self.partition.sizes[axis] for axis in axes) for axes in leaf.splits)
        return tuple(length // count for length, count in zip(leaf.shape, parts, strict=True))
