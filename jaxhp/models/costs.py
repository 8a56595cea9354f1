"""What the GPT's step costs one device, by formula. The state's memory is exact; the rest are estimates."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from jaxhp.base.arithmetic import divisors
from jaxhp.base.config.layout import Layout
from jaxhp.core.outline import Placed, Traffic
from jaxhp.layers import AttentionShape, Experts, GatedDeltaNet, Logits
from jaxhp.models.architecture import Architecture, BlockShape
from jaxhp.models.counts import layer_flops, mixer_of, token_flops

LEAST_POSITIONS = 2048  # of a sequence on one device; the context axis is not searched for shorter runs of them
DELTA_PASSES = 12  # over what a delta layer keeps


class _Activations(NamedTuple):
    """Bytes for one token in one layer."""

    needed: float  # by its backward pass
    kept: float  # from the forward pass; the rest is recomputed


@dataclass(frozen=True)
class GPTCosts:
    """Implements `Costs`."""

    arch: Architecture

    def token_flops(self, frozen: bool) -> int:
        return token_flops(self.arch, frozen)

    def axis_sizes(self) -> dict[str, list[int]]:
        arch = self.arch
        return {
            "tensor": divisors(arch.heads),
            "pipe": list(range(1, arch.layers + 1)),
            "expert": divisors(arch.experts or 1),
            "context": [size for size in divisors(arch.heads) if size == 1 or arch.context >= size * LEAST_POSITIONS],
        }

    def memory(self, placed: Placed) -> dict[str, int]:
        arch, (layout, held, size, sum_bytes, _, kernel_of, _) = self.arch, placed
        mesh, zero, trained = layout.mesh, layout.zero_stage, held.trained
        copies, sums = held.copies_and_sums(layout, size, sum_bytes)
        # A scan returns its layers' gradients together, before they join the sums.
        fresh = sums // layout.interleave if held.scanned and (layout.accumulation > 1 or mesh.pipe > 1) else 0
        if layout.exact:  # a microbatch's gradients are whole, whatever the ZeRO stage
            fresh = 4 * trained.whole
        elif arch.experts and layout.accumulation > 1:  # a layer's, to which its rounds add
            fresh = max(fresh, 4 * trained.layer)
        shapes = self._attention.values()
        workspace = max((shape.workspace_bytes(layout, kernel_of(shape), size) for shape in shapes), default=0)
        kinds = {
            "masters": 4 * trained.owned,
            "moments": 8 * trained.owned,
            **({"frozen": held.frozen_bytes} if held.frozen_bytes else {}),
            **({"average": 4 * trained.owned} if placed.averages else {}),
            "weights": copies + (max(held.weight_bytes(size).layer, size * held.table) if zero == 3 else 0),
            "gradients": sums + fresh + 4 * (max(trained.layer, trained.table) if zero > 1 else trained.table),
            "activations": round(self._activations(placed)),
            **({"workspace": workspace} if workspace else {}),
        }
        return kinds | {"total": sum(kinds.values())}

    def bytes_outside_products(self, placed: Placed) -> float:
        """The numbers of passes over each array are those of a step compiled for an H100."""
        arch, (layout, held, size, sum_bytes, _, kernel_of, _) = self.arch, placed
        mesh, tokens = layout.mesh, layout.micro_tokens(arch.context)

        def in_layer(block: BlockShape) -> float:
            """For one token: norms and residuals, the activation function, and what mixes the positions."""
            stream = 26 * size * arch.width / (mesh.tensor if layout.sequence else 1)
            hidden = (8 if arch.traits.gated else 5) * size * sum(self._hidden(block))
            if block.mixer == "delta":
                mixing = DELTA_PASSES * self._kept_by_delta(size)
            else:
                mixing = 20 * arch.heads * arch.context if kernel_of(self._attention[block]) == "blockwise" else 0
            # A scan, and a pipeline's ring, each copy what is kept into a stack and out again.
            copies = 4 * (held.scanned + (mesh.pipe > 1)) * self._layer(placed, block).kept
            return (stream + (hidden + mixing) / mesh.tensor) * (1 if layout.recompute == "none" else 1.4) + copies

        layer, logits = self._mean(in_layer), 4 * size * self._head(held.table) / arch.width
        ticks = layout.interleave * layout.accumulation + mesh.pipe - 1
        activations = tokens * (layer * held.layers * ticks + logits * layout.accumulation)
        to_add = 2 * sum_bytes + 8 * layout.exact  # an exact sum cannot be added to inside a product
        weights_and_sums = layout.accumulation * (2 * size * held.whole + to_add * held.trained.whole)
        unpackings = layout.accumulation * (3 if layout.recompute == "full" else 2)
        return activations + weights_and_sums + unpackings * (held.packed_bytes.whole + size * held.packed.whole)

    def traffic_and_flops(self, placed: Placed) -> tuple[Traffic, float]:
        """The main terms of what `plan` counts in the traced step."""
        arch, (layout, held, size, sum_bytes, *_) = self.arch, placed
        mesh, tokens = layout.mesh, layout.micro_tokens(arch.context)
        microbatches, stream = layout.accumulation, tokens * arch.width * size
        ticks = layout.interleave * microbatches + mesh.pipe - 1
        passes, again = ticks * held.layers, layout.recompute == "full"
        dense, attention = layer_flops(arch)
        trained = held.trained
        forward = (
            dense * (2 + trained.layer / held.layer + again) + attention * (3.5 + (layout.recompute != "none"))
        ) / mesh.tensor
        copies = tuple(axis for axis in ("data", "expert", "context") if mesh.sizes[axis] > 1)
        heads = tokens * size * self._mean(lambda block: self._exchanged(block, layout)) / mesh.tensor
        arrivals = self._mean(lambda block: self._arrivals(block, layout))
        zero = layout.zero_stage
        weights = held.weight_bytes(size)
        each_tick = passes * weights.layer + microbatches * 2 * weights.table
        scattered = passes * trained.layer + microbatches * 2 * trained.table
        traffic = {
            ("all-reduce", ("tensor",)): (passes * (4 + again) + 2 * microbatches) * stream,
            ("all-gather", ("tensor",)): (2 * ticks + 5 * microbatches)
            * stream
            * (mesh.pipe > 1 and not layout.sequence),
            ("permute", ("pipe",)): 2 * ticks * tokens * size * self._carried / mesh.tensor * (mesh.pipe > 1),
            ("all-reduce", ("pipe",)): 4 * microbatches * stream / mesh.tensor,
            ("all-to-all", ("expert",)): passes * (4 + 2 * again) * stream * arrivals,
            ("all-gather", ("fsdp",)): (2 + again) * each_tick if zero == 3 else weights.whole,
            ("reduce-scatter", ("fsdp",)): 4 * scattered if zero > 1 else sum_bytes * trained.whole,
            ("all-to-all", ("context",)): passes * (2 + (layout.recompute != "none")) * heads,
            ("all-reduce", copies): sum_bytes * trained.owned,
        }
        flops = tokens * (passes * forward + microbatches * self._head(4 * held.table + 2 * trained.table))
        return traffic, flops

    @cached_property
    def _blocks(self) -> Counter[BlockShape]:
        return Counter(self.arch.blocks)

    def _mean(self, function: Callable[[BlockShape], float]) -> float:
        return sum(count * function(block) for block, count in self._blocks.items()) / self.arch.layers

    @cached_property
    def _attention(self) -> dict[BlockShape, AttentionShape]:
        arch = self.arch
        return {
            block: AttentionShape(
                arch.heads, block.kv_heads, block.head_width, arch.context,
                (min(block.window or arch.context, arch.context),),
                arch.attention_dropout, arch.separate_documents, arch.traits.sinks,
            )
            for block in self._blocks
            if block.mixer != "delta"
        }  # fmt: skip

    @cached_property
    def _carried(self) -> int:
        """A token's channels that pass from block to block."""
        shared = sum(2 * block.kv_heads * block.head_width for block in self._blocks if block.sharing == "keeps")
        return self.arch.width + shared + self.arch.layers * self.arch.layer_input_width

    def _head(self, of_table: float) -> float:
        """The same amount for the output layer, which may be narrower than the widest table."""
        return of_table * self.arch.width / max(self.arch.width, self.arch.layers * self.arch.layer_input_width)

    def _hidden(self, block: BlockShape) -> tuple[float, float]:
        """A token's channels in dense MLPs, and in experts' with their spare room."""
        arch = self.arch
        dense = block.mlp_width + arch.layer_input_width + block.has_experts * arch.shared_width
        return dense, block.has_experts * Experts.rows(arch.experts_per_token) * arch.expert_width

    def _arrivals(self, block: BlockShape, layout: Layout) -> float:
        tokens, devices = layout.micro_tokens(self.arch.context), layout.mesh.expert
        return Experts.arrivals(tokens, self.arch.experts_per_token, devices) if block.has_experts else 0

    def _exchanged(self, block: BlockShape, layout: Layout) -> float:
        """A token's channels that cross the context axis, with the copies of keys and values that it needs."""
        shape = self._attention.get(block)
        copies = 2 * (shape.key_heads(layout.mesh) - shape.kv_heads) * shape.head_width if shape else 0
        return mixer_of(self.arch, block).exchanged + copies

    def _kept_by_delta(self, size: int) -> float:
        arch = self.arch
        sizes = arch.delta_heads, arch.delta_key_heads, arch.delta_key_width, arch.value_width
        return GatedDeltaNet.kept_bytes(*sizes, size)

    def _kept_by_mixer(self, placed: Placed, block: BlockShape) -> float:
        """For one token, on all `tensor` devices together."""
        arch, (layout, held, size, _, platform, kernel_of, _) = self.arch, placed
        if block.mixer == "delta":
            return self._kept_by_delta(size)
        mesh, shape, mixed = layout.mesh, self._attention[block], mixer_of(arch, block).mixed
        kernel = kernel_of(shape)
        # The input of `attn.out` is the kernel's result, which takes room of its own once it is transposed or stacked.
        is_result = kernel == "cudnn" and mesh.pipe == mesh.context == 1 and not held.scanned
        channels = 0 if is_result and block.mixer == "attention" else mixed
        channels += 2 * mixed * arch.traits.gated_attention
        channels += block.head_width * (arch.qk_norm * (arch.heads + block.kv_heads))
        channels += block.head_width * arch.traits.value_norm * block.kv_heads
        channels += 2 * (arch.latent_width + arch.latent_query_width) * mesh.tensor
        return shape.kept_bytes(mesh, kernel, size, platform) + size * channels

    def _layer(self, placed: Placed, block: BlockShape) -> _Activations:
        arch, (layout, held, size, *_) = self.arch, placed
        mesh, traits, has_input = layout.mesh, arch.traits, bool(arch.layer_input_width)
        per_channel = size / (mesh.tensor if layout.sequence else 1)
        stream, has_both = per_channel * arch.width, block.has_experts and bool(block.mlp_width)
        dense, routed = (size * channels / mesh.tensor for channels in self._hidden(block))
        inward, arrived = (
            (2 if traits.gated else 1) * (dense + routed),
            size * arch.width * self._arrivals(block, layout),
        )
        dense_inputs = size * arch.width * (2 + has_both + has_input) + arrived
        norm_inputs = (2 * traits.pre_norms + 2 * traits.post_norms + 3 * has_both + has_input) * stream
        mixer = self._kept_by_mixer(placed, block) / mesh.tensor
        needed = norm_inputs + dense_inputs + mixer + inward + dense  # experts find their activations again
        products = 2 * stream + size * mixer_of(arch, block).projected / mesh.tensor + inward + arrived
        kept = {"none": needed, "selective": products, "full": stream}[layout.recompute]
        beside = per_channel * (self._carried - arch.width)  # which is stacked only in a loop
        return _Activations(needed, kept + beside * (layout.recompute != "none" and (held.scanned or mesh.pipe > 1)))

    def _activations(self, placed: Placed) -> float:
        arch, (layout, held, size, *_) = self.arch, placed
        mesh, tokens = layout.mesh, layout.micro_tokens(arch.context)
        layers = {block: self._layer(placed, block) for block in self._blocks}
        slots = 2 * layout.interleave * mesh.pipe if mesh.pipe > 1 else 1  # the ring, and the slot that is being read
        rows = round(self._head(held.table)) // arch.width
        logits = 2 * size * rows / Logits.chunks(tokens, rows, arch.width)  # and their gradient
        # An unrolled layer is recomputed while the one after it is still finishing its weights' gradients.
        working = max(one.needed for one in layers.values()) * (1 if held.scanned or layout.recompute == "none" else 2)
        beside = 3 * size * (self._carried - arch.width)  # and two gradients
        kept = self._mean(lambda block: layers[block].kept)
        return tokens * (kept * held.layers * slots + beside + max(working, logits))
