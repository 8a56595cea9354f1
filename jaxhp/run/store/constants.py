"""A checkpoint holds only a sketch of each of a model's constants, to notice when they are built otherwise."""

from collections.abc import Mapping

import numpy as np
from jax.typing import ArrayLike

Sketch = list[float]  # the norm, and then products with a few fixed waves

_FREQUENCIES = (0.0, 0.7, 1.3, 2.9)
_TOLERANCE = 1e-2  # of the norm. A hash would not do: a table of sines differs from one platform to another


def sketch(constant: ArrayLike) -> Sketch:
    values = np.nan_to_num(np.asarray(constant).real.astype(np.float64).ravel(), posinf=1.0, neginf=-1.0)
    waves = (np.cos(frequency * np.arange(values.size)) for frequency in _FREQUENCIES)
    return [float(np.linalg.norm(values)), *(float(values @ wave) for wave in waves)]


def first_changed(constants: Mapping[str, ArrayLike], sketches: Mapping[str, Sketch]) -> str | None:
    """The name of a constant that is not as it was sketched."""
    for name, then in sketches.items():
        if name in constants and not np.allclose(sketch(constants[name]), then, rtol=1e-5, atol=_TOLERANCE * then[0]):
            return name
    return None
