"""Draws a few cases from a seed that together hold every value, and every combination that matters."""

import itertools
import operator
import random
from functools import reduce

import pytest


def pairs(options, *names):
    """Every value of each of these options with every value of each other one."""
    return [
        {a: first, b: second}
        for a, b in itertools.combinations(names, 2)
        for first, second in itertools.product(options[a], options[b])
    ]


def cases(options, wanted=(), allowed=lambda **case: True, seed=0):
    """A case is a dict with one value for each option. Each value is in some case, and so is each dict in `wanted`.

    It takes the case that holds the most of what is still wanted, until nothing is. The seed decides among equals.
    """
    wanted = [*wanted, *({name: value} for name, values in options.items() for value in values)]
    suits = {  # bit n says that this value does not contradict wanted[n]
        (name, value): sum(1 << n for n, part in enumerate(wanted) if part.get(name, value) == value)
        for name, values in options.items()
        for value in values
    }
    every = (dict(zip(options, values, strict=True)) for values in itertools.product(*options.values()))
    candidates = [(case, reduce(operator.and_, map(suits.get, case.items()))) for case in every if allowed(**case)]
    random.Random(seed).shuffle(candidates)
    chosen, missing = [], (1 << len(wanted)) - 1
    while missing:
        case, holds = max(candidates, key=lambda candidate: (candidate[1] & missing).bit_count())
        assert holds & missing, f"no allowed case has {wanted[missing.bit_length() - 1]}"
        chosen.append(case)
        missing &= ~holds
    return chosen


def first_quick(cases, count, also=()):
    """As pytest's parameters. The first `count` have the marks in `also`, and the others are slow."""
    names = (" ".join(f"{option}={value}" for option, value in case.items()) for case in cases)
    return [
        pytest.param(case, id=name, marks=also if n < count else pytest.mark.slow)
        for n, (case, name) in enumerate(zip(cases, names, strict=True))
    ]
