"""The tensors of a Hugging Face model's safetensors files, each read only as far as it is indexed."""

import json
import math
import os
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxhp.base.errors import InputError
from jaxhp.base.files.hub import find_file, read_json, read_optional
from jaxhp.models.hf.config import text_part

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
FP8 = "F8_E4M3"

Index = tuple[slice, ...]  # for every dimension, with both ends and no step


class Tensor(NamedTuple):
    shape: list[int]
    dtype: str  # as safetensors names it
    part: Callable[[Index], np.ndarray]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * int(re.findall(r"\d+|$", self.dtype)[0] or 8) // 8  # BOOL names no bits

    def whole(self) -> np.ndarray:
        return self.part(tuple(slice(0, length) for length in self.shape))


def open_tensors(model: str) -> dict[str, Tensor]:
    """By name. Those that are stored in MXFP4, or in FP8 with scales, are decoded."""
    tensors: dict[str, Tensor] = {}
    for path in weight_paths(model):
        try:
            file = safe_open(path, "np")
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} is not a whole safetensors file ({error}). Fetch it again.") from None
        tensors |= {key: _stored(path, file, key) for key in file.keys()}  # noqa: SIM118
    quantized = text_part(read_optional(model, "config.json")).get("quantization_config") or {}
    for key in list(tensors) if quantized else ():
        stem = key.removesuffix("_blocks")
        if key != stem and f"{stem}_scales" in tensors:
            tensors[stem] = _from_mxfp4(key, tensors.pop(key), tensors.pop(f"{stem}_scales"))
        elif f"{key}_scale_inv" in tensors:
            block = quantized.get("weight_block_size") or (128, 128)
            tensors[key] = _from_fp8(key, tensors[key], tensors.pop(f"{key}_scale_inv"), block)
        elif key.endswith(".activation_scale"):
            del tensors[key]
    return tensors


def _stored(path: Path, file: safe_open, key: str) -> Tensor:
    lazy = file.get_slice(key)
    shape, dtype = lazy.get_shape(), lazy.get_dtype()
    if dtype == FP8:
        return Tensor(shape, dtype, lambda index: _mapped(path, key, shape)[index])
    return Tensor(shape, dtype, lambda index: lazy[index] if index else file.get_tensor(key))


def _mapped(path: Path, key: str, shape: list[int]) -> np.ndarray:
    """The library gives NumPy no FP8."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return np.memmap(path, ml_dtypes.float8_e4m3fn, "r", file.tell() + header[key]["data_offsets"][0], tuple(shape))


def _from_mxfp4(key: str, blocks: Tensor, scales: Tensor) -> Tensor:
    """Each `[expert, output, block]` has 32 floats of 4 bits, the low half of a byte first, and a power of two."""
    if blocks.shape != [*scales.shape, 16] or len(scales.shape) != 3 or {blocks.dtype, scales.dtype} != {"U8"}:
        raise InputError(f"{key} is {blocks.dtype} {blocks.shape} with scales {scales.shape}, which is no MXFP4.")
    experts, outputs, count = scales.shape

    def of_expert(expert: int, columns: slice) -> np.ndarray:
        index = slice(expert, expert + 1), columns, slice(0, count)
        pairs, exponents = blocks.part((*index, slice(0, 16)))[0], scales.part(index)[0].astype(np.int32) - 127
        values = np.stack([pairs & 15, pairs >> 4], -1).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        return np.ldexp(values, exponents[..., None, None]).reshape(len(values), -1).T.astype(ml_dtypes.bfloat16)

    def part(index: Index) -> np.ndarray:
        return np.stack([of_expert(expert, index[2])[index[1]] for expert in range(experts)[index[0]]])

    return Tensor([experts, 32 * count, outputs], "BF16", part)


def _from_fp8(key: str, values: Tensor, scales: Tensor, block: Sequence[int]) -> Tensor:
    """There is one scale for the tensor, or one for each block of its last two dimensions."""
    sizes = [*[1] * (len(values.shape) - 2), *block] if np.prod(scales.shape) > 1 else values.shape
    counts = [-(-length // size) for length, size in zip(values.shape, sizes, strict=False)]
    if np.prod(counts) != np.prod(scales.shape):
        raise InputError(f"{key} is {values.shape} with scales {scales.shape}, which are not for blocks of {block}.")

    def part(index: Index) -> np.ndarray:
        blocks = (np.arange(one.start, one.stop) // size for one, size in zip(index, sizes, strict=True))
        return (
            values.part(index).astype(np.float32) * scales.whole().astype(np.float32).reshape(counts)[np.ix_(*blocks)]
        )

    return Tensor(values.shape, "F32", part)


def has_weights(model: str) -> bool:
    return any(find_file(model, name) for name in (SINGLE, INDEX))


def weight_paths(model: str) -> list[Path]:
    if single := find_file(model, SINGLE):
        return [single]
    index = find_file(model, INDEX)
    if not index:
        raise InputError(
            f"{model} has no {SINGLE} within reach. jaxhp loads no pickles: convert such weights to safetensors."
        )
    found = {name: find_file(model, name) for name in sorted(set(read_json(index).get("weight_map", {}).values()))}
    if missing := [name for name, path in found.items() if not path]:
        raise InputError(f"{model} lacks {missing[0]}, which its {INDEX} lists. Fetch it again.")
    return [path for path in found.values() if path]


def fingerprint(model: str) -> int:
    """Of a model's weights: of 4 KiB from each MiB, where they are large."""
    digest = 0
    for path in weight_paths(model):
        skipped = 2**20 if path.stat().st_size > 2**24 else 0
        with path.open("rb") as file:
            while piece := file.read(4096):
                digest = zlib.crc32(piece, digest)
                file.seek(skipped, os.SEEK_CUR)
    return digest
