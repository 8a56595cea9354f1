"""LoRA (Hu et al., 2021): which of the GPT's layers get adapters, and what its parameters then are."""

from fnmatch import fnmatchcase

from flax import nnx

from jaxhp.base.config.families import FAMILIES, LLAMA, FamilyName
from jaxhp.base.config.settings import LoraSettings
from jaxhp.base.errors import InputError
from jaxhp.core.parameters import declarations
from jaxhp.engine.layout.partition import Declared
from jaxhp.layers.dense import Dense, is_adapter
from jaxhp.models.gpt import GPT
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.setup.frozen import frozen_by, with_frozen, with_no_decay

_LAYERS = ("attn.query", "attn.key", "attn.value", "attn.out", "mlp.gate", "mlp.up", "mlp.down")  # of a block


def with_adapters(gpt: GPT, lora: LoraSettings, family: FamilyName) -> GPT:
    """Adds them to `gpt` itself, if `lora` has a rank. Every block gets the same ones."""
    if not lora.rank:
        return gpt
    names = {path: _names(gpt.blocks[0], path, family) for path in _LAYERS if _layer(gpt.blocks[0], path)}
    chosen = set() if lora.targets else set(names)
    for target in lora.targets:
        found = {path for path in names if any(fnmatchcase(name, target) for name in names[path])}
        if not found:
            raise InputError(
                f"lora.targets has {target}, but every block gets the same adapters, on some of {', '.join(names)}. "
                "Name those, and leave whole blocks out with --freeze."
            )
        chosen |= found
    for block in gpt.blocks:
        for path in chosen:
            layer = _layer(block, path)
            assert layer
            layer.add_adapter(lora.rank, lora.scale)
    return with_rows(gpt, lora)


def with_rows(gpt: GPT, lora: LoraSettings) -> GPT:
    """Adds those of them that are outside the blocks."""
    if lora.tokens and max(lora.tokens) >= gpt.output.vocab:
        raise InputError(f"lora.tokens has {max(lora.tokens)}, but the model's ids end at {gpt.output.vocab - 1}.")
    for table in filter(None, (gpt.tokens, gpt.head)) if lora.tokens else ():
        table.add_adapter(lora.tokens)
    return gpt


def declare(recipe: Recipe, gpt: GPT | None = None) -> dict[str, Declared]:
    """The parameters of the recipe's GPT, marked as `lora`, `freeze` and `optimizer.no_decay` say."""
    config, arch = recipe.config, recipe.architecture
    gpt = gpt or with_adapters(GPT(arch), config.lora, arch.family)
    declared, frozen = declarations(gpt), frozen_by(config.freeze, gpt)
    if config.lora.rank:
        frozen |= {name for name in declared if not is_adapter(name)}
    return with_no_decay(with_frozen(declared, frozen, gpt, recipe), gpt, recipe)


def _layer(block: nnx.Module, path: str) -> Dense | None:
    part, name = path.split(".")
    return getattr(getattr(block, part), name, None)


def _names(block: nnx.Module, path: str, family: FamilyName) -> set[str]:
    """What a target may call the layer: its path, a part of that, a type, or its name on Hugging Face."""
    part, name = path.split(".")
    types = [kind.__name__ for kind in type(getattr(block, part)).__mro__]
    theirs = [record.modules.get(path, path) for record in (FAMILIES[family], LLAMA)]
    last_parts = [their_path.rpartition(".")[2] for their_path in theirs]
    return {
        path,
        f"blocks.*.{path}",
        f"blocks.*.{part}",
        part,
        name,
        "Dense",
        "all-linear",
        *types,
        *theirs,
        *last_parts,
    }
