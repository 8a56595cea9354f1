"""What the GPT's step costs one device, by formula. The state's memory is exact; the rest are estimates."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from jaxhp.base.arithmetic import divisors
from jaxhp.base.config.layout import Layout
from jaxhp.core.outline import Placed, Traffic
from jaxhp.layers import AttentionShape, Experts, Logits
from jaxhp.models.architecture import Architecture

LEAST_POSITIONS = 2048  # of a sequence on one device; the context axis is not searched for shorter runs of them


class _Activations(NamedTuple):
    """Bytes for one token in one layer."""

    needed: float  # by its backward pass
    kept: float  # from the forward pass; the rest is recomputed


@dataclass(frozen=True)
class GPTCosts:
    """Implements `Costs`."""

    arch: Architecture

    def token_flops(self, frozen: bool) -> int:
        return self.arch.token_flops(frozen)

    def axis_sizes(self) -> dict[str, list[int]]:
        arch = self.arch
        return {
            "tensor": divisors(arch.kv_heads),
            "pipe": list(range(1, arch.layers + 1)),
            "expert": divisors(arch.experts or 1),
            "context": [size for size in divisors(arch.heads) if size == 1 or arch.context >= size * LEAST_POSITIONS],
        }

    def memory(self, placed: Placed) -> dict[str, int]:
        arch, (layout, held, size, sum_bytes, _, kernel, _) = self.arch, placed
        mesh, zero, trained = layout.mesh, layout.zero_stage, held.trained
        copies, sums = held.copies_and_sums(layout, size, sum_bytes)
        # A scan returns its layers' gradients together, before they join the sums.
        fresh = sums // layout.interleave if held.scanned and (layout.accumulation > 1 or mesh.pipe > 1) else 0
        if layout.exact:  # a microbatch's gradients are whole, whatever the ZeRO stage
            fresh = 4 * trained.whole
        elif arch.experts and layout.accumulation > 1:  # a layer's, to which its rounds add
            fresh = max(fresh, 4 * trained.layer)
        workspace = self._attention.workspace_bytes(layout, kernel, size)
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
        arch, (layout, held, size, sum_bytes, _, kernel, _) = self.arch, placed
        mesh, tokens = layout.mesh, layout.micro_tokens(arch.context)
        # Bytes for one token in one layer: norms and residuals, the activation function, and scores in blockwise form.
        stream = 26 * size * arch.width / (mesh.tensor if layout.sequence else 1)
        hidden = (8 if arch.traits.gated else 5) * size * self._routed_rows * arch.mlp_width / mesh.tensor
        scores = 20 * arch.heads * arch.context / mesh.tensor if kernel == "blockwise" else 0
        # A scan, and a pipeline's ring, each copy what is kept into a stack and out again.
        stacks = held.scanned + (mesh.pipe > 1)
        copies = 4 * stacks * self._layer(placed).kept
        layer = (stream + hidden + scores) * (1 if layout.recompute == "none" else 1.4) + copies
        logits = 4 * size * held.table / arch.width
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
        dense, attention = arch.layer_flops()
        trained = held.trained
        forward = (
            dense * (2 + trained.layer / held.layer + again) + attention * (3.5 + (layout.recompute != "none"))
        ) / mesh.tensor
        copies = tuple(axis for axis in ("data", "expert", "context") if mesh.sizes[axis] > 1)
        heads = (
            tokens * size * 2 * (arch.heads + self._attention.key_heads(mesh)) * arch.head_width / mesh.tensor
        )  # q, k, v and y
        zero = layout.zero_stage
        weights = held.weight_bytes(size)
        each_tick = passes * weights.layer + microbatches * 2 * weights.table
        scattered = passes * trained.layer + microbatches * 2 * trained.table
        traffic = {
            ("all-reduce", ("tensor",)): (passes * (4 + again) + 2 * microbatches) * stream,
            ("all-gather", ("tensor",)): (2 * ticks + 5 * microbatches)
            * stream
            * (mesh.pipe > 1 and not layout.sequence),
            ("permute", ("pipe",)): 2 * ticks * stream / mesh.tensor * (mesh.pipe > 1),
            ("all-reduce", ("pipe",)): 4 * microbatches * stream / mesh.tensor,
            ("all-to-all", ("expert",)): passes * (4 + 2 * again) * stream * self._arrivals(layout),
            ("all-gather", ("fsdp",)): (2 + again) * each_tick if zero == 3 else weights.whole,
            ("reduce-scatter", ("fsdp",)): 4 * scattered if zero > 1 else sum_bytes * trained.whole,
            ("all-to-all", ("context",)): passes * (2 + (layout.recompute != "none")) * heads,
            ("all-reduce", copies): sum_bytes * trained.owned,
        }
        flops = tokens * (passes * forward + microbatches * (4 * held.table + 2 * trained.table))
        return traffic, flops

    @cached_property
    def _attention(self) -> AttentionShape:
        arch = self.arch
        sizes = arch.heads, arch.kv_heads, arch.head_width, arch.context
        return AttentionShape(*sizes, tuple(arch.windows), arch.attention_dropout, arch.separate_documents)

    @property
    def _routed_rows(self) -> float:
        return Experts.rows(self.arch.experts_per_token) if self.arch.experts else 1

    def _arrivals(self, layout: Layout) -> float:
        tokens, devices = layout.micro_tokens(self.arch.context), layout.mesh.expert
        return Experts.arrivals(tokens, self.arch.experts_per_token, devices) if self.arch.experts else 0

    def _layer(self, placed: Placed) -> _Activations:
        arch, (layout, held, size, _, platform, kernel, _) = self.arch, placed
        mesh = layout.mesh
        stream = size * arch.width / (mesh.tensor if layout.sequence else 1)
        heads = size * arch.heads * arch.head_width / mesh.tensor
        routed = self._routed_rows
        hidden = size * routed * arch.mlp_width / mesh.tensor
        inward = 2 if arch.traits.gated else 1
        dense_inputs = size * arch.width * (2 + self._arrivals(layout))
        # The input of `attn.out` is the kernel's result, which takes room of its own once it is transposed or stacked.
        attended = 0 if kernel == "cudnn" and mesh.pipe == mesh.context == 1 and not held.scanned else heads
        attention = self._attention.kept_bytes(mesh, kernel, size, platform) / mesh.tensor + attended
        norm_inputs = (4 if arch.traits.post_norms else 2) * stream
        if arch.qk_norm:
            norm_inputs += heads * (1 + arch.kv_heads / arch.heads)
        activated = 0 if arch.experts else hidden  # experts compute it again
        needed = norm_inputs + dense_inputs + attention + inward * hidden + activated
        products = 2 * stream + heads * (1 + 2 * arch.kv_heads / arch.heads) + inward * hidden
        products += size * arch.width * self._arrivals(layout)
        return _Activations(needed, {"none": needed, "selective": products, "full": stream}[layout.recompute])

    def _activations(self, placed: Placed) -> float:
        arch, (layout, held, size, *_), layer = self.arch, placed, self._layer(placed)
        mesh, tokens = layout.mesh, layout.micro_tokens(arch.context)
        slots = 2 * layout.interleave * mesh.pipe if mesh.pipe > 1 else 1  # the ring, and the slot that is being read
        rows = held.table // arch.width
        logits = 2 * size * rows / Logits.chunks(tokens, rows, arch.width)  # and their gradient
        # An unrolled layer is recomputed while the one after it is still finishing its weights' gradients.
        working = layer.needed * (1 if held.scanned or layout.recompute == "none" else 2)
        return tokens * (layer.kept * held.layers * slots + max(working, logits))
