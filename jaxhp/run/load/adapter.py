"""Reading the folder of a LoRA adapter that peft, or `export --adapter`, has saved."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from jaxhp.base.config.families import Family
from jaxhp.base.errors import InputError
from jaxhp.base.files.hub import JsonObject, find_file, is_folder
from jaxhp.base.terminal import warn
from jaxhp.models.hf.places import EXPERT, Place, places_of, text_keys

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TOKENS, HEAD = "tokens.embedding", "head.embedding"
TABLES = TOKENS, HEAD, "layer_inputs.tokens.embedding"  # each has a row for each token
ROWS = "token_adapter.trainable_tokens_delta"  # despite its name, it holds the rows themselves

# The keys of the config that are read here, or that the tensors make plain, or that matter only to training.
_UNDERSTOOD = re.compile(
    r"peft_(type|version)|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode|r|use_rslora|bias"
    r"|lora_(alpha|dropout)|(target|exclude)_modules|layers_(to_transform|pattern)|(rank|alpha)_pattern|fan_in_fan_out"
    r"|modules_to_save|trainable_token_indices|ensure_weight_tying|init_lora_weights|eva_config|megatron_core"
    r"|qalora_group_size"
)
_KEEPS_THE_BASE = (True, False, "gaussian", "orthogonal", "eva")  # peft's other initializations change it on loading
_MERGE_IT = "Merge it with peft's merge_and_unload, and give the model that results."


class Rows(NamedTuple):
    """Values for some rows of a table."""

    tokens: list[int]
    values: np.ndarray  # float32 [token, width]

    def only(self, tokens: list[int]) -> "Rows":
        kept = np.isin(self.tokens, tokens)
        return Rows(np.array(self.tokens)[kept].tolist(), self.values[kept])


@dataclass(frozen=True)
class Adapter:
    """What it changes in its base model, by the names of our parameters."""

    factors: dict[str, np.ndarray]  # such as `blocks.0.attn.query.lora_a`. Each `lora_b` holds its scale
    rows: dict[str, Rows]
    replaced: dict[str, np.ndarray]
    unties: bool  # the base has one table, which the adapter changes in two ways
    base_fingerprint: str | None  # jaxhp records one

    @property
    def fingerprint(self) -> int:
        arrays = [*self.factors.values(), *self.replaced.values(), *(rows.values for rows in self.rows.values())]
        return reduce(lambda digest, array: zlib.crc32(array.tobytes(), digest), arrays, 0)


def base_of(name: str, config: JsonObject) -> str:
    """The model that the adapter `name` goes on. Refuses an adapter that computes anything but LoRA."""
    wanted: dict[str, list[object]] = {
        "peft_type": ["LORA"],
        "task_type": ["CAUSAL_LM", None],
        "init_lora_weights": [None, *_KEEPS_THE_BASE],
    }
    for key, value in ({"peft_type": None} | config).items():
        if value not in wanted.get(key, [value]) or (value and not _UNDERSTOOD.fullmatch(key)):
            raise InputError(f"{name} is an adapter whose {key} is {value!r:.60}, which jaxhp lacks. {_MERGE_IT}")
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not base or not isinstance(base, str):
        raise InputError(f"{name} is an adapter that names no base model. Set base_model_name_or_path in its {CONFIG}.")
    return f"{base}@{revision}" if revision and not is_folder(base) else base


def read_adapter(name: str, config: JsonObject, family: Family, shapes: Mapping[str, tuple[int, ...]]) -> Adapter:
    """`shapes` are those of the base model's parameters."""
    tensors, recorded = _tensors(name, family)
    factors, rows, replaced = {}, {}, {}
    unused = set(tensors)

    def take(key: str, shape: tuple[int, ...]) -> np.ndarray | None:
        """The experts' tensors are stacked."""
        keys = Place(key).keys(shape)
        unused.difference_update(keys)
        if tensors.keys().isdisjoint(keys):
            return None
        return np.stack([tensors[one] for one in keys]) if EXPERT in key else tensors[key]

    with_head = {HEAD: shapes[TOKENS], **shapes}
    for ours, place in places_of(with_head, family).items():
        shape = with_head[ours]
        module, layer = place.key.removesuffix(".weight"), ours.rpartition(".")[0]
        try:
            if (whole := take(place.key, shape)) is not None:
                replaced[ours] = _own_columns(whole.swapaxes(place.swapped, -1), place)
                _require_shape(ours, replaced[ours].shape, shape)
            infix = "lora_embedding_{}" if ours.endswith(".embedding") and ours != HEAD else "lora_{}.weight"
            a, b = (take(f"{module}.{infix.format(factor)}", shape) for factor in "AB")
            if a is not None or b is not None:
                pair = _factors(a, b, _scale(config, module, a.shape[-2]), place, transposed=ours != HEAD)  # type: ignore[arg-type, union-attr]
                _require_shape(ours, (*pair[0].shape[:-1], pair[1].shape[-1]), shape)
                factors[f"{layer}.lora_a"], factors[f"{layer}.lora_b"] = pair
            if (values := take(f"{module}.{ROWS}", shape)) is not None:
                rows[ours] = Rows(_trained_tokens(config, module), values)
                _require_shape(layer, values.shape, (len(rows[ours].tokens), shape[1]))
        except (TypeError, ValueError, KeyError, AttributeError, re.error) as error:
            raise InputError(f"{name} is an adapter that does not fit its base model, at {module}: {error}.") from None
    if unused:
        raise InputError(
            f"{name} is an adapter with the tensor {min(unused)}, which jaxhp has no place for. {_MERGE_IT}"
        )

    unties = HEAD not in shapes and _unties(name, config, factors, rows, replaced)
    if HEAD not in shapes and not unties:
        for changes in rows, replaced:
            if HEAD in changes:
                changes[TOKENS] = changes.pop(HEAD)  # type: ignore[assignment]
    return Adapter(factors, rows, replaced, unties, recorded.get("base_fingerprint"))


def _tensors(name: str, family: Family) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """In float32, by the names that they have in the base model; and the file's metadata."""
    path = find_file(name, WEIGHTS)
    if not path:
        raise InputError(f"{name} is an adapter with no {WEIGHTS}. jaxhp loads no pickles: save it as safetensors.")
    try:
        with safe_open(path, "np") as file:
            found, recorded = {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a whole safetensors file ({error}). Fetch it again.") from None
    inner = {key: re.sub(r"^base_model\.model\.|(token_adapter\.)?base_layer\.", "", key) for key in found}
    by_inner, keys = {inner[key]: array for key, array in found.items()}, text_keys(inner.values(), family)
    if others := by_inner.keys() - keys.values():
        warn(f"{name} also adapts {min(others)}, outside the language model. Such parts stay as the base has them.")
    return {usual: by_inner[key].astype(np.float32) for usual, key in keys.items()}, recorded


def _own_columns(array: np.ndarray, place: Place) -> np.ndarray:
    if array.shape[-1] != place.width:
        raise ValueError(f"it has {array.shape[-1]} outputs, and the base {place.width}")
    return array[..., place.own]


def _require_shape(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    """A table may have been resized."""
    if found[name in TABLES :] != wanted[name in TABLES :]:
        raise ValueError(f"it has the shape {found}, and the base {wanted}")


def _scale(config: JsonObject, module: str, rank: int) -> float:
    patterns = config.get("alpha_pattern") or {}
    matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = next(matching, config.get("lora_alpha", 8))
    if not isinstance(alpha, int | float) or not np.isfinite(alpha):
        raise ValueError(f"its lora_alpha is {alpha!r:.40}, and not a number")
    return alpha / (rank**0.5 if config.get("use_rslora") else rank)


def _factors(a: np.ndarray, b: np.ndarray, scale: float, place: Place, transposed: bool) -> list[np.ndarray]:
    """Two whose product is the change to our parameter. Where a tensor holds several, each needs only some ranks."""
    left, right = (a.mT, scale * _own_columns(b.mT, place)) if transposed else (b, scale * a)
    needed = right.any(axis=-1).reshape(-1, right.shape[-2]).any(axis=0)
    return [left[..., needed], right[..., needed, :]]


def _trained_tokens(config: JsonObject, module: str) -> list[int]:
    indices = config["trainable_token_indices"]
    if isinstance(indices, dict):  # an output layer that is tied has those of the embedding
        indices = next(
            (tokens for key, tokens in indices.items() if module.endswith(key)), next(iter(indices.values()))
        )
    return [int(token) for token in indices]


def _unties(name: str, config: JsonObject, factors: Mapping, rows: Mapping[str, Rows], replaced: Mapping) -> bool:
    """Whether peft leaves the two uses of a tied table with different values."""
    is_adapted = any(f"{layer}.lora_a" in factors for layer in ("tokens", "head"))
    if {TOKENS, HEAD} <= replaced.keys():
        is_copied = not np.array_equal(replaced[TOKENS], replaced[HEAD])
    else:
        is_copied = bool(replaced.keys() & {TOKENS, HEAD} and config.get("modules_to_save"))
        is_copied &= not config.get("ensure_weight_tying")
    has_other_rows = {TOKENS, HEAD} <= rows.keys() and rows[TOKENS].tokens != rows[HEAD].tokens
    if has_other_rows or (is_adapted and config.get("ensure_weight_tying")) or (rows and (is_adapted or is_copied)):
        raise InputError(f"{name} is an adapter that changes a tied embedding in a way that jaxhp lacks. {_MERGE_IT}")
    return is_adapted or is_copied
