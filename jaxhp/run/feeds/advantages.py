"""From rewards to advantages, with TRL's conventions. NaN stands for a reward that a function did not give."""

from collections.abc import Mapping, Sequence

import numpy as np

EPSILON = 1e-4  # added to the deviation


def summed(rewards: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """From `[completion, function]` to `[completion]`."""
    return (np.ma.masked_invalid(rewards) * np.array(weights or [1.0])).sum(1).filled(np.nan)


def advantages(rewards: np.ndarray, scale: str) -> np.ndarray:
    """Of `[prompt, completion]`. It is exactly 0 without a reward, and where a group's are all equal."""
    given = np.ma.masked_invalid(rewards)
    above_least = given - given.min(1, keepdims=True)  # the mean of equal numbers need not be that number
    centred = above_least - above_least.mean(1, keepdims=True)
    if scale != "none":
        centred /= (given.std(ddof=1) if scale == "batch" else given.std(1, ddof=1, keepdims=True)) + EPSILON
    return centred.filled(0.0)


def summary(rewards: np.ndarray, by_function: Mapping[str, np.ndarray]) -> dict[str, float]:
    """The metrics of `[prompt, completion]`, and of each function's part in them."""
    given = np.ma.masked_invalid(rewards)
    found = {
        "reward": given.mean(),
        "reward_std": given.std(ddof=1),
        "frac_reward_zero_std": ((given.ptp(1) == 0).filled(False) & (given.count(1) > 1)).mean(),
    }
    for name, values in by_function.items():
        given = np.ma.masked_invalid(values)
        found |= {f"rewards/{name}/mean": given.mean(), f"rewards/{name}/std": given.std(ddof=1)}
    return {name: float(np.ma.filled(value, np.nan)) for name, value in found.items()}
