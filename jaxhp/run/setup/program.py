"""The GPT as a `Task`."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import AbstractMesh, Mesh

from jaxhp.base.errors import InputError
from jaxhp.base.terminal import counted
from jaxhp.core.parameters import bind, constants
from jaxhp.core.precision.policy import dtype_policy, layer_rule
from jaxhp.core.weights import Arrays, Weights
from jaxhp.data.sampling.windows import Tokens
from jaxhp.engine.layout.initialize import draw
from jaxhp.engine.layout.partition import Partition
from jaxhp.engine.pipeline.stack import must_scan
from jaxhp.engine.step.program import Program
from jaxhp.engine.task import require_metric_names
from jaxhp.layers.attention.kernels import Kernel, choose_kernel
from jaxhp.layers.logits import loss_chunks
from jaxhp.layers.lora import declare, with_adapters
from jaxhp.layers.per_example import OwnMLPs
from jaxhp.models.custom import CustomGPT
from jaxhp.models.gpt import GPT
from jaxhp.objectives.next_token import GPTStages
from jaxhp.run.settings.recipe import Recipe


class GPTTask:
    """Next-token prediction with the built-in GPT.

    Args:
      kernel: the attention kernel, unless `custom` has its own.
      record_peaks: report the largest activation of every part of a block, for an audit.
    """

    def __init__(
        self, recipe: Recipe, kernel: Kernel, custom: CustomGPT | None = None, record_peaks: bool = False
    ) -> None:
        self.arch, self.kernel, self.record_peaks = recipe.architecture, kernel, record_peaks
        self.custom = custom or CustomGPT()
        logged = (
            "balance_loss",
            "dropped_tokens",
            "token_accuracy",
            "target_tokens",
            *(["z_loss"] if self.arch.z_loss else []),
        )
        require_metric_names(self.custom.loss_terms, taken=logged)
        if isinstance(self.custom.attention, nnx.Module):
            raise InputError(
                "a CustomGPT's attention must be a function, with no parameters. For one that has some, build your own "
                "model with jaxhp.layers.Attention(attend=module)."
            )
        if self.custom.mlp and recipe.layout.mesh.context > 1:
            raise InputError("the mesh has a context axis, but your own MLP is given whole sequences. Drop that axis.")
        self._mlps = OwnMLPs(self.custom.mlp, self.arch, recipe.config.seed) if self.custom.mlp else None
        self.lora = recipe.config.lora
        self.gpt = self._build()
        self.constants = constants(self.gpt)

        precision, context = recipe.config.precision, self.arch.context
        level, compute, keep_fp32 = precision.level, recipe.compute, precision.keep_fp32
        rules = level, compute, keep_fp32, precision.allow_half
        self.policy = dtype_policy(self.gpt, *rules)
        self.logits = layer_rule(self.gpt, self.gpt.output, level, compute, keep_fp32).compute
        unequal = bool(precision.keep_fp32 or precision.allow_half or self._mlps or record_peaks)  # an audit adds rules
        unequal |= len(set(map(self.arch.attention_of, range(self.arch.layers)))) > 1
        scan = must_scan(recipe.layout, recipe.platform, unequal)
        self.partition = Partition(declare(recipe, self.gpt), recipe.layout, scan)
        if self._mlps and recipe.compute != "float32":
            self._mlps.decorate_in(self.gpt, *rules)
        ids, loss_weights = jax.ShapeDtypeStruct((context + 1,), np.int32), jax.ShapeDtypeStruct((context,), np.float32)
        positions = jax.ShapeDtypeStruct((context,), np.int32) if self.arch.separate_documents else None
        self.example = Tokens(ids, loss_weights, positions)  # type: ignore[arg-type]

    def initial_params(self, seed: Array) -> Arrays:
        built = self._mlps.initial_parameters(seed) if self._mlps else {}
        return {
            key: leaf.stack(built, jnp) if leaf.names[0] in built else draw(leaf, seed)
            for key, leaf in self.partition.stored.items()
        }

    def stages(self, shared: Weights, training: bool) -> GPTStages:
        return GPTStages(self, training)

    def has_inner_loops(self, training: bool) -> bool:
        layout, mesh = self.partition.layout, self.partition.layout.mesh
        rows = self.partition.stored["tokens.embedding"].shape[0] // (mesh.pipe * mesh.tensor)
        chunks = loss_chunks(layout.micro_tokens(self.arch.context), rows, self.arch.width)
        expert_rounds = self.arch.experts > 0 and mesh.expert * mesh.context > 1 and not training
        return chunks > 1 or expert_rounds

    def module(self, params: Arrays) -> nnx.Module:
        return bind(self._build(), params)

    def describe(self) -> dict[str, str]:
        arch, kernel = self.arch, self.kernel
        parts = [arch.family, counted(arch.layers, "layer"), f"width {arch.width}", f"{arch.heads} heads"]
        parts.append(f"vocabulary {arch.vocab:,}")
        if arch.experts:
            parts.append(f"{arch.experts} experts")
        if self.custom.replaced:
            parts.append(f"your own {' and '.join(sorted(self.custom.replaced))}")
        rows = {"model": f"{self.partition.parameters:,} parameters: {', '.join(parts)}"}
        if not self.custom.attention:
            rows["kernel"] = f"{kernel.name} attention" + (f" ({kernel.why})" if kernel.why else "")
        return rows

    def _build(self) -> GPT:
        gpt = GPT(self.arch, self.custom.attention, self._mlps.layers() if self._mlps else None)
        return with_adapters(gpt, self.lora, self.arch.family)


def gpt_program(
    recipe: Recipe, mesh: Mesh | AbstractMesh, kernel: Kernel | None = None, record_peaks: bool = False
) -> Program:
    """The program of the built-in GPT and optimizer. Without a `kernel`, one is tried on the mesh's devices."""
    return Program(GPTTask(recipe, kernel or kernel_for(recipe, mesh), record_peaks=record_peaks), recipe, mesh)


def kernel_for(recipe: Recipe, mesh: Mesh | AbstractMesh) -> Kernel:
    assert isinstance(mesh, Mesh), "with no device to try a kernel on, one must be given"
    return choose_kernel(recipe.architecture, recipe.layout, recipe.compute, recipe.platform, mesh.local_devices[0])
