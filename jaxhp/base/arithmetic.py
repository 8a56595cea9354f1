"""Whole numbers that must divide each other."""

import math
from collections.abc import Sequence


def round_up(number: int, multiple: int) -> int:
    return (number + multiple - 1) // multiple * multiple


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def one_of(sizes: Sequence[int]) -> str:
    """Offers sizes in a message."""
    return f"one of {', '.join(map(str, sizes))}" if len(sizes) > 1 else str(sizes[0])
