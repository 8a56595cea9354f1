"""The accelerators that jaxhp has figures for.

Sources. TPU memory, bandwidth and FLOPs: JAX's own table, `jax/_src/tpu_info.py`, but Google's Cloud TPU page for the
v5p. TPU links, and GPU memory, bandwidth and FLOPs: "How to Scale Your Model" (github.com/jax-ml/scaling-book, tpus.md
and gpus.md). The V100's FLOPs, the T4, the 40 GB A100, GPU links and the other GPUs' peaks: NVIDIA's figures as others
quote them. A GPU's float32 rate is its CUDA cores times twice its clock. GPUs are SXM parts, in hosts of 8.
"""

import math
import re
from dataclasses import dataclass

from jaxhp.base.errors import InputError

GIB = 2**30
HOST_GPUS = 8
USABLE = 0.9  # of a chip's memory; the runtime and fragmentation take the rest
BETWEEN_HOSTS = 25e9  # bytes a second for each GPU: an assumption, of one 200 Gb/s adapter each


@dataclass(frozen=True)
class Chip:
    name: str
    platform: str
    memory: int  # bytes
    memory_rate: float  # bytes a second
    flops: float  # a second, of dense half-precision products
    float32_flops: float  # in full precision: no TF32 on a GPU, and six bfloat16 passes on a TPU
    link_rate: float  # bytes a second that one collective sends: on a TPU, along one axis of the torus
    kinds: tuple[str, ...]  # JAX's `device_kind`s, as patterns; other variants have other peaks

    @property
    def usable_memory(self) -> float:
        return USABLE * self.memory

    def runs(self, compute: str) -> bool:
        """Whether its matrix units take that half-precision dtype."""
        if compute == "float16":
            return self.platform == "gpu"
        return compute == "bfloat16" and self.name not in ("V100", "T4")


CHIPS = {
    chip.name.lower(): chip
    for chip in (
        Chip("V100", "gpu", 32 * GIB, 0.90e12, 125e12, 15.7e12, 150e9, ("V100-SXM",)),
        Chip("T4", "gpu", 16 * 10**9, 0.32e12, 65e12, 8.1e12, 16e9, (r"\bT4$",)),
        Chip("A100-40GB", "gpu", 40 * GIB, 1.555e12, 312e12, 19.5e12, 300e9, (r"\bA100\b.*40GB",)),
        Chip("A100", "gpu", 80 * GIB, 2.0e12, 312e12, 19.5e12, 300e9, (r"\bA100\b",)),
        Chip("H100", "gpu", 80 * GIB, 3.35e12, 990e12, 67e12, 450e9, ("H100 80GB HBM3",)),
        Chip("H200", "gpu", 140 * GIB, 4.8e12, 990e12, 67e12, 450e9, ("H200$",)),
        Chip("B200", "gpu", 178 * GIB, 7.67e12, 2250e12, 74e12, 900e9, (r"\bB200$",)),
        Chip("v4", "tpu", 32 * GIB, 1.23e12, 275e12, 275e12 / 6, 90e9, ("TPU v4$",)),
        Chip("v5e", "tpu", 16 * GIB, 0.82e12, 197e12, 197e12 / 6, 90e9, ("TPU v5 lite", "TPU v5e")),
        Chip("v5p", "tpu", 95 * GIB, 2.765e12, 459e12, 459e12 / 6, 180e9, ("TPU v5p?$",)),
        Chip("v6e", "tpu", 32 * GIB, 1.64e12, 920e12, 920e12 / 6, 180e9, ("TPU v6 lite", "TPU v6e")),
    )
}
# Dense bfloat16 FLOPs a second of devices that `plan` does not know, by `device_kind`. A TPU7x device is half a chip.
_OTHER_PEAKS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "GB200": 2500e12, "L40S": 362e12, "TPU7x": 1155e12}


@dataclass(frozen=True)
class Target:
    chip: Chip
    topology: str | None = None  # of a TPU slice, such as 2x4

    @property
    def devices(self) -> int | None:
        return math.prod(map(int, self.topology.split("x"))) if self.topology else None


def parse_target(text: str) -> Target:
    name, colon, topology = re.sub(r"^tpu[ _-]?", "", text.strip().lower()).partition(":")
    if name not in CHIPS:
        raise InputError(f"target is {text!r}, but must be one of {', '.join(chip.name for chip in CHIPS.values())}.")
    if colon and (CHIPS[name].platform != "tpu" or not re.fullmatch(r"[1-9]\d{0,2}(x[1-9]\d{0,2}){1,2}", topology)):
        raise InputError(f"target is {text!r}, but only a TPU takes a topology, as in v5e:2x4 or v5p:2x2x2.")
    return Target(CHIPS[name], topology or None)


def find_chip(device_kind: str) -> Chip | None:
    if "MIG" in device_kind:  # a part of a GPU
        return None
    return next((chip for chip in CHIPS.values() if any(re.search(kind, device_kind) for kind in chip.kinds)), None)


def peak_flops(device_kind: str, compute: str) -> float | None:
    """None where it is not known."""
    if chip := find_chip(device_kind):
        return chip.flops if chip.runs(compute) else None
    half = ("bfloat16",) if device_kind.startswith("TPU") else ("bfloat16", "float16")
    if compute not in half or "MIG" in device_kind:
        return None
    return next((peak for kind, peak in _OTHER_PEAKS.items() if kind in device_kind), None)
