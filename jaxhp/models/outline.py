"""What the GPT declares before it is built."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from jaxhp.base.arithmetic import divisors, one_of
from jaxhp.base.config.families import FAMILIES
from jaxhp.base.config.families.llama import LLAMA
from jaxhp.base.config.flat import Flat
from jaxhp.base.config.layout import Layout, MeshShape
from jaxhp.base.config.settings import ParallelSettings
from jaxhp.base.errors import InputError
from jaxhp.base.terminal import counted
from jaxhp.core.outline import Costs, Outline, Text
from jaxhp.models.architecture import Architecture
from jaxhp.models.counts import layer_flops, token_flops
from jaxhp.models.custom import CustomGPT
from jaxhp.models.hf.written_config import config_for

DROPOUT = 0.1  # that `verify` gives a model that has none


@dataclass(frozen=True, kw_only=True)
class GPTOutline(Outline):
    arch: Architecture

    @classmethod
    def of(cls, arch: Architecture) -> "GPTOutline":
        return cls(Text(arch.context, arch.vocab, arch.separate_documents, arch.z_loss), arch=arch)

    @property
    def costs(self) -> Costs:
        from jaxhp.models.costs import GPTCosts  # it loads Flax, which a refusal of bad input should not wait for

        return GPTCosts(self.arch)

    def builder(self, given: CustomGPT | None) -> Callable[..., Any]:
        return (given or CustomGPT()).builder(self.arch)

    def settings(self) -> Flat:
        """Any other that is unset stays so. Attention's dropout, for one, then follows a fork's `model.dropout`."""
        return {f"model.{key}": getattr(self.arch, key) for key in ("kv_heads", "mlp_width", "max_context", "vocab")}

    def require_fit(self, mesh: MeshShape, parallel: ParallelSettings) -> None:
        """The advice is always to change the mesh: a resumed or pretrained model's shape is fixed."""
        arch = self.arch
        if mesh.expert > 1 and not arch.experts:
            raise InputError(
                f"the mesh's expert axis is {mesh.expert}, but the model has no experts. "
                "Drop that axis, or for a new model set --model.experts."
            )
        heads, widths = ["heads", "kv_heads", "full_kv_heads", "delta_key_heads"], ["expert_width", "shared_width"]
        split_by = {
            "tensor": [*heads, "mlp_width", *widths, *(["context"] if parallel.sequence else [])],
            "fsdp": ["width", "latent_width", "latent_query_width", "layer_input_width"],
            "expert": ["experts"],
        }
        for axis, keys in split_by.items():
            sizes = {key: getattr(arch, key) for key in keys}
            for key, size in sizes.items():
                if size % mesh.sizes[axis]:
                    raise InputError(
                        f"model.{key} is {size}, but must be a multiple of the mesh's {axis} axis "
                        f"({mesh.sizes[axis]}). Make that axis {one_of(divisors(math.gcd(*sizes.values())))}."
                    )
        _check_context_axis(mesh, parallel, arch)
        if arch.layers < mesh.pipe * parallel.interleave:
            chunks = f" of {parallel.interleave} chunks" if parallel.interleave > 1 else ""
            raise InputError(
                f"model.layers is {arch.layers}, too few for {mesh.pipe} pipeline stages{chunks}. "
                f"Make the mesh's pipe axis{' times parallel.interleave' if chunks else ''} {arch.layers} or less."
            )

    def narrowed(self, layout: Layout, memory: float, flops: float) -> Outline:
        arch, mesh = self.arch, layout.mesh
        arch = replace(arch, dropout=arch.dropout or DROPOUT, attention_dropout=arch.attention_dropout or DROPOUT)
        weights = 4 * (arch.layers * layer_flops(arch)[0] / 2 * max(arch.experts, 1) + arch.vocab * arch.width)
        is_light = weights * (mesh.replicas * mesh.context + 4) <= memory
        is_quick = token_flops(arch) * layout.batch * arch.context <= flops
        return self.of(arch if is_light and is_quick else _smallest(arch, layout))

    def sizes(self) -> dict[str, Any]:
        return asdict(self.arch)

    def other_names(self, layer: str) -> Iterable[str]:
        """Those on Hugging Face."""
        own, as_mlp = FAMILIES[self.arch.family], re.sub("^experts", "mlp", layer)
        singly = (own.experts.singly or {}).get(layer.removeprefix("mlp."), layer)
        for path in own.modules.get(layer, singly), LLAMA.modules.get(as_mlp, layer):
            yield from (path, path.rpartition(".")[2])

    def export_limits(self, original: Mapping[str, Any], adapted: Iterable[tuple[int, ...]]) -> Iterable[str]:
        try:
            config_for(self.arch, dict(original))
        except InputError as error:
            yield f"this run cannot be exported: {error}"
        if any(len(shape) > 2 for shape in adapted) and not FAMILIES[self.arch.family].experts.in_peft:
            yield (
                f"this run can be exported only merged, as it has adapters on {self.arch.family}'s experts. For "
                "`export --adapter`, name other layers with --lora.targets."
            )

    def describe(self) -> str:
        arch = self.arch
        parts = [arch.family, counted(arch.layers, "layer"), f"width {arch.width}", f"{arch.heads} heads"]
        return ", ".join([*parts, f"vocabulary {arch.vocab:,}", *([f"{arch.experts} experts"] if arch.experts else [])])


def _smallest(arch: Architecture, layout: Layout) -> Architecture:
    """One that splits over the mesh as `arch` does."""
    mesh = layout.mesh
    group, chunks = min(arch.heads // arch.kv_heads, 2), mesh.pipe * layout.interleave
    kv_heads = mesh.tensor * (2 if mesh.tensor == 1 else 1)
    group = math.lcm(kv_heads * group, mesh.tensor * mesh.context) // kv_heads
    width = math.lcm(4 * kv_heads * group, mesh.fsdp, 32)
    unroll = layout.unroll
    depth = 2 if arch.layers <= unroll * chunks else unroll + 1  # a scanned chunk stays scanned
    context, head_width = math.lcm(16, mesh.tensor * mesh.context), width // (kv_heads * group)
    # Each kind of block comes once in a pattern, and once more where keys and values are reused.
    patterns = {key: "".join(dict.fromkeys(getattr(arch, key))) for key in ("window_pattern", "delta_pattern")}
    kinds = len(patterns["window_pattern"])
    layers = min(arch.layers, max(chunks * depth + arch.layers % chunks, 2 * kinds * bool(arch.shared_kv_layers)))
    sizes: dict[str, Any] = {
        **dict.fromkeys(("head_width", "delta_key_width", "value_width"), head_width),
        **dict.fromkeys(("mlp_width", "expert_width", "shared_width"), 2 * width),
        **dict.fromkeys(("latent_width", "latent_query_width", "layer_input_width"), width),
        **dict.fromkeys(("heads", "delta_key_heads"), kv_heads * group),
        "delta_heads": kv_heads * group * min(arch.delta_heads // arch.delta_key_heads, 2),
        **dict.fromkeys(("kv_heads", "full_kv_heads"), kv_heads * group if arch.latent_width else kv_heads),
        "full_head_width": head_width if arch.full_head_width == arch.head_width else 2 * head_width,
        "score_width": head_width if arch.score_width == arch.head_width else 2 * head_width,
        "rope_width": 2,
        "rope_share": max(arch.rope_share, 0.5),
        "sliding_window": min(arch.sliding_window or 0, context // 2),
        "dense_layers": 1,
        "shared_kv_layers": min(arch.shared_kv_layers, layers - kinds),
        "vocab": min(arch.vocab, 257),
    }
    had = {key: size for key, size in sizes.items() if getattr(arch, key)}
    return replace(arch, layers=layers, width=width, context=context, max_context=context, **patterns, **had)  # type: ignore[arg-type]


def _check_context_axis(mesh: MeshShape, parallel: ParallelSettings, arch: Architecture) -> None:
    """It splits what `tensor` leaves to a device: the heads within attention, and the positions everywhere else."""
    every = math.gcd(arch.heads, arch.delta_key_heads)
    heads, positions = every // mesh.tensor, arch.context // (mesh.tensor if parallel.sequence else 1)
    if heads % mesh.context or positions % mesh.context:
        left = f"of the model's {every} heads each tensor device has {heads}, and it " if mesh.tensor > 1 else ""
        raise InputError(
            f"the mesh's context axis is {mesh.context}, but {left}must divide both the {heads} heads and the "
            f"{positions} positions. Make that axis {one_of(divisors(math.gcd(heads, positions)))}."
        )
