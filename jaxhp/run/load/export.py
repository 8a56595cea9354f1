"""The folders that transformers and peft load."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxhp.base.config.families import FAMILIES
from jaxhp.base.config.settings import LoraSettings
from jaxhp.base.errors import InputError
from jaxhp.base.files.hub import JsonObject, is_folder, read_optional
from jaxhp.base.files.staging import refuse_occupied, staged
from jaxhp.base.terminal import warn
from jaxhp.core.spmd.noise import rounded_at_random, seed_of
from jaxhp.data.chat import ChatTemplate
from jaxhp.data.tokenizers.tokenizer import Tokenizer, load_tokenizer
from jaxhp.models.architecture import Architecture
from jaxhp.models.gpt import types_of
from jaxhp.models.hf.config import half_dtype, settings_from
from jaxhp.models.hf.places import EXPERT, TEXT, Place, joined, places_of
from jaxhp.models.hf.tensors import fingerprint, has_weights
from jaxhp.models.hf.weights import Types, shapes_of, write_weights
from jaxhp.models.hf.written_config import config_for, same_rope
from jaxhp.run.load.adapter import CONFIG, ROWS, TABLES, WEIGHTS
from jaxhp.run.load.model_source import ModelSource
from jaxhp.run.load.origin import NOT_EXPORTED, carried_from, is_wrapped
from jaxhp.run.load.provenance import stop_tokens

Read = Callable[[Collection[str]], Mapping[str, np.ndarray]]  # the float32 parameters of these names
_rounded = jax.jit(rounded_at_random, static_argnums=1)


class Export:
    """One model's files. Raises InputError if no family of transformers can hold it.

    Args:
      dtype: of the weights that are written.
    """

    def __init__(self, arch: Architecture, source: ModelSource, tokenizer: Tokenizer | None, dtype: np.dtype) -> None:
        self._arch, self._source, self._provenance, self._dtype = arch, source, source.provenance, dtype
        self._tokenizer, self._adds_start = tokenizer, source.expects_start
        name, self._config = config_for(arch, source.provenance.get("config"))
        self._family, self._types = FAMILIES[name], types_of(arch)
        self._places = places_of(shapes_of(self._types), self._family)

    def write_model(self, out: Path, read: Read) -> None:
        types = {name: one.update(dtype=self._dtype_of(name)) for name, one in self._types.items()}
        config, places, untouched = self._text_config(), self._places, {}
        if carried := carried_from(self._provenance.get("origin"), self._family):
            config, places = carried.around(config), carried.weights.places_for(types)
            untouched = carried.weights.untouched

        def read_in_range(names: Collection[str]) -> dict[str, np.ndarray]:
            return {name: self._cast(name, array) for name, array in read(names).items()}

        with self._folder(out, "config.json", config) as draft:
            write_weights(draft, places, types, read_in_range, untouched)
            if carried:
                carried.write_processor(
                    draft, self._tokenizer.chat_templates.get("default") if self._tokenizer else None
                )
            self._warn_of_rebuilt_tokenizer(draft)

    def write_adapter(self, out: Path, lora: LoraSettings, factors: Mapping[str, np.ndarray], read: Read) -> None:
        """`factors` are the adapters' by name, such as `blocks.0.attn.query.lora_a`."""
        assert lora.rank
        factors = _with_whole_experts(factors, self._types, lora.rank)
        layers: defaultdict[str, dict[Place, str]] = defaultdict(dict)  # ours, by their module and the place in it
        for layer in [name.removesuffix(".lora_a") for name in factors if name.endswith(".lora_a")]:
            place = self._places[f"{layer}.kernel"]
            if self._types[f"{layer}.kernel"].ndim == 3 and not self._family.experts.in_peft:
                raise InputError(
                    f"the run has adapters on {self._family.name}'s experts, which jaxhp cannot write in peft's form. "
                    "Export it merged, or for a new run name other layers with --lora.targets."
                )
            layers[place.key.removesuffix(".weight")][place] = layer
        in_wrapper = is_wrapped(self._provenance.get("origin"))

        def path(module: str) -> str:
            """As peft names it."""
            return "base_model.model." + (re.sub(r"^model\.", f"model.{TEXT}", module) if in_wrapper else module)

        tensors: dict[str, np.ndarray] = {}
        ranks = {}
        for module, parts in layers.items():
            a, b = _joined(
                {place: (factors[f"{name}.lora_a"], factors[f"{name}.lora_b"]) for place, name in parts.items()}
            )
            for factor, array in {"lora_A": a, "lora_B": b}.items():
                tensors |= Place(f"{path(module)}.{factor}.weight", swapped=-2).tensors(self._cast(module, array))
            ranks[module.split(".", 3)[-1].rpartition(f"{EXPERT}.")[2]] = b.shape[-2]  # within a block, or an expert
        trained_tokens = {}
        for name, table in read([name for name in TABLES if lora.tokens and name in self._types]).items():
            module = self._places[name].key.removesuffix(".weight")
            tensors[f"{path(module)}.{ROWS}"] = self._cast(name, table[lora.tokens])
            trained_tokens[module.rpartition(".")[2]] = lora.tokens
        targets = sorted(ranks)
        wider = {module: rank for module, rank in ranks.items() if rank != lora.rank}
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self._base_model(lora),
            "revision": self._provenance.get("revision"),
            "r": lora.rank,
            "lora_alpha": lora.scale * lora.rank,
            "rank_pattern": wider,
            "alpha_pattern": {module: lora.scale * rank for module, rank in wider.items()},
            "target_modules": rf".*{TEXT}(.*\.)?({'|'.join(targets)})" if in_wrapper else targets,
            "trainable_token_indices": trained_tokens or None,
            "fan_in_fan_out": not self._family.transposed,
            "inference_mode": True,
        }
        recorded = {"format": "pt"}
        if "fingerprint" in self._provenance:
            recorded["base_fingerprint"] = str(self._provenance["fingerprint"])
        with self._folder(out, CONFIG, config) as draft:
            save_file(tensors, draft / WEIGHTS, recorded)
        self._warn_of_new_stop()

    def _warn_of_new_stop(self) -> None:
        """peft ignores an adapter's generation_config.json, so a base model that has learned to chat would not stop."""
        end, base = self._tokenizer and ChatTemplate(self._tokenizer).end_of_turn(), self._provenance.get("config")
        if base and end in set(stop_tokens(self._provenance)) - set(stop_tokens({"config": base})):
            warn(f"peft keeps the base model's stop token, so give its `generate` this one: eos_token_id={end}.")

    @contextmanager
    def _folder(self, out: Path, config_name: str, config: JsonObject) -> Iterator[Path]:
        """Writes all but the weights. `out` is filled once the block ends."""
        try:
            refuse_occupied(out)
            with staged(out, config_name) as draft:
                (draft / config_name).write_text(json.dumps(config, indent=2))
                if generation := self._provenance.get("generation"):
                    (draft / "generation_config.json").write_text(json.dumps(generation, indent=2))
                if self._tokenizer:
                    self._tokenizer.save(draft, self._adds_start)
                else:
                    warn("the model has no tokenizer, so the folder has none. Name one with --tokenizer.")
                yield draft
                for path in draft.glob("*.safetensors"):  # the library makes them private
                    shutil.copymode(draft / config_name, path)
        except (OSError, SafetensorError) as error:
            raise InputError(f"out is {out}, which cannot be written ({error}). Choose another.") from None

    def _text_config(self) -> JsonObject:
        tokenizer, original = self._tokenizer, self._provenance.get("config")
        eot = tokenizer.eot if tokenizer else None
        start = tokenizer.start[0] if tokenizer and tokenizer.start and self._adds_start else eot
        tokens = {"bos_token_id": start, "eos_token_id": eot}
        if original:
            tokens = {key: original[key] for key in tokens if key in original}
        config = self._config | tokens | {"dtype": self._dtype.name, "torch_dtype": self._dtype.name}
        half = (
            "bfloat16" if self._source.settings.get("precision.compute") == "bfloat16" else half_dtype(original or {})
        )
        if half and half != self._dtype.name:  # for a run that starts from this export
            config["original_dtype"] = half
        return {key: value for key, value in config.items() if key not in NOT_EXPORTED}

    def _dtype_of(self, name: str) -> np.dtype:
        return np.dtype(np.float32) if name.endswith(self._family.float32) else self._dtype

    def _cast(self, name: str, array: np.ndarray) -> np.ndarray:
        if self._dtype_of(name) != self._dtype:
            return array
        if self._source.rounds_at_random:
            cast = np.asarray(_rounded(array, self._dtype, seed_of(name)))
        else:
            with np.errstate(over="ignore"):
                cast = array.astype(self._dtype, copy=False)
        if self._dtype == np.float16 and np.isinf(cast).any():
            raise InputError(f"{name} holds {np.abs(array).max():g}, which is too large for float16. Use bfloat16.")
        return cast

    def _base_model(self, lora: LoraSettings) -> str | None:
        """Refuses an adapter that would not give the run's model there."""
        name, config = self._provenance.get("name"), self._provenance.get("config", {})
        if config and not same_rope(self._arch, config):
            raise InputError(
                "the run changed its model's rope settings, which an adapter cannot hold. Export it merged."
            )
        added = range(config.get("vocab_size", self._arch.vocab), self._tokenizer.vocab if self._tokenizer else 0)
        if name and not set(added) & set(range(self._arch.vocab)) <= set(lora.tokens):
            raise InputError(f"the run added tokens to {name}, which its adapters lack. Export it merged.")
        if name and is_folder(name) and not self._is_unchanged(name):
            raise InputError(
                f"{name} has changed since the run began, so the adapter does not fit it. Put it back, or export the "
                "run merged, which needs nothing from there."
            )
        if not name:
            origin = self._source.settings.get("init", "what the run started from")
            warn(
                f"the adapter's base is not a whole Hugging Face model. Export {origin}, or if this run went on from "
                "its adapters then their base, and give that to peft.PeftModel.from_pretrained."
            )
        return name

    def _is_unchanged(self, folder: str) -> bool:
        """Runs of format 2 recorded only the config."""
        then = self._provenance.get("fingerprint")
        same_weights = has_weights(folder) and (then is None or then == fingerprint(folder))
        now, config = read_optional(folder, "config.json"), self._provenance["config"]
        return same_weights and settings_from(now, folder) == settings_from(config, folder)

    def _warn_of_rebuilt_tokenizer(self, folder: Path) -> None:
        """For some families transformers replaces a tokenizer's steps, whatever its files say."""
        theirs = load_tokenizer(str(folder)) if self._tokenizer else None
        if self._tokenizer and theirs and theirs.identity != self._tokenizer.identity:
            warn(
                f"for a {self._family.model_type} model, AutoTokenizer changes this tokenizer's steps, and may give "
                "other ids. Load it with PreTrainedTokenizerFast."
            )


def _joined(parts: Mapping[Place, tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """One adapter for a tensor that holds several kernels side by side. Its rank is the sum of theirs."""
    padded = [joined({place: b}) for place, (_, b) in parts.items()]
    return np.concatenate([a for a, _ in parts.values()], -1), np.concatenate(padded, -2)


def _with_whole_experts(factors: Mapping[str, np.ndarray], types: Types, rank: int) -> dict[str, np.ndarray]:
    """peft loads experts' adapters only if all three of their layers have one. A missing one gets zeros."""
    adapted = {name.rsplit(".", 2)[0] for name in factors}
    zeros = {}
    for name, kernel in types.items():
        if kernel.ndim == 3 and name.endswith(".kernel") and name.rsplit(".", 2)[0] in adapted:
            (experts, inward, outward), layer = kernel.shape, name.removesuffix(".kernel")
            zeros[f"{layer}.lora_a"] = np.zeros((experts, inward, rank), np.float32)
            zeros[f"{layer}.lora_b"] = np.zeros((experts, rank, outward), np.float32)
    return zeros | dict(factors)
