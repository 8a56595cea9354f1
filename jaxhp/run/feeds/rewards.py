"""A user's reward functions: finding them, and calling them as TRL does."""

import asyncio
import copy
import importlib.util
import inspect
import json
import math
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from jaxhp.base.errors import InputError, RunError, did_you_mean, first_line
from jaxhp.base.files.paths import absolute
from jaxhp.base.runtime import cluster
from jaxhp.core.metrics import RESERVED
from jaxhp.data.sampling.prompts import Prompt

Reward = Callable[..., Any]
Reply = tuple[Prompt, str, list[int]]  # with its text and its ids

_FAILURES = Exception, SystemExit, asyncio.CancelledError  # a function may run a completion that calls `exit`
_LOGGED = "reward", "reward_std", "frac_reward_zero_std", "entropy", "kl", *RESERVED


class Judged(NamedTuple):
    rewards: np.ndarray  # [completion, function]: NaN for None
    metrics: dict[str, float]  # from `log_metric`
    columns: dict[str, list]  # from `log_extra`


def load_rewards(functions: Sequence[Reward], names: Sequence[str]) -> list[Reward]:
    """Those that are given in Python, or else those named as `FILE.py:NAME`."""
    if functions and names:
        raise InputError("rewards and grpo.rewards are both given. Keep one.")
    modules = cache(_imported)
    found = [*functions, *(_named(name, modules) for name in names)]
    if not found:
        raise InputError(
            "the objective is grpo, so the run needs its reward functions, whose code jaxhp never stores. Name them "
            "with --grpo.rewards FILE.py:NAME, or pass `rewards` in Python."
        )
    return found


def names_of(functions: Sequence[Reward]) -> list[str]:
    """A name that has come before gets a number."""
    inner = [getattr(function, "func", function) for function in functions]  # of a `partial`
    names = [getattr(function, "__name__", type(function).__name__) for function in inner]
    return [f"{name}_{place + 1}" if name in names[:place] else name for place, name in enumerate(names)]


def judge(
    functions: Sequence[Reward], replies: Sequence[Reply], group: int, step: int, steps: int, advice: str
) -> Judged:
    """The leading process calls each function once, on all the replies in order, so that no layout changes the call.

    If one fails, all processes raise RunError, with that `advice`. `group` replies in a row have the same prompt.
    """
    found, failure = None, None
    with cluster.no_timeout():
        try:
            found = _judged(functions, replies, group, step, steps, advice) if cluster.leads() else None
        except RunError as error:
            failure = error
    found, message = cluster.exchange([found, failure and str(failure)])[0]
    if message:
        raise failure or RunError(message)
    rewards, metrics, columns = found
    return Judged(np.array(rewards, np.float64).T, metrics, columns)


def _judged(
    functions: Sequence[Reward], replies: Sequence[Reply], group: int, step: int, steps: int, advice: str
) -> list[Any]:
    metrics, columns, names = defaultdict(list), defaultdict(list), names_of(functions)

    def log_metric(name: str, value: float) -> None:
        if name in _LOGGED or name.startswith(("val_", "completions", *(f"rewards/{one}/" for one in names))):
            raise ValueError(f"log_metric is given the name {name}, which is taken")
        metrics[name].append(float(value))

    beside = {
        "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
        "log_metric": log_metric,
        "log_extra": lambda name, values: columns[name].extend(
            json.loads(json.dumps(list(values), default=str), parse_constant=str)
        ),
    }
    rewards = []
    for name, function in zip(names, functions, strict=True):
        try:
            rewards.append(_called(function, replies, beside))
        except _Fault as fault:
            fault = fault if fault.prompt else _in_one_group(function, replies, group, beside) or fault
            prompt = fault.prompt or replies[0][0]
            which = "the prompt" if fault.prompt else "the batch that begins with the prompt"
            message = f"the reward function {name} {fault}, for {which} {_shown(prompt)} ({prompt.place})."
            raise RunError(f"{message} {advice}") from fault.__cause__
    whole = {name: values for name, values in columns.items() if len(values) == len(replies)}
    return [rewards, {name: float(np.mean(values)) for name, values in metrics.items()}, whole]


class _Fault(Exception):
    """Its text follows the function's name."""

    prompt: Prompt | None = None

    def at(self, prompt: Prompt) -> "_Fault":
        self.prompt = prompt
        return self


def _called(function: Reward, replies: Sequence[Reply], beside: dict[str, Any]) -> list[float | None]:
    prompts = [prompt for prompt, _, _ in replies]
    names = dict.fromkeys(name for prompt in prompts for name in prompt.columns)
    arguments: dict[str, Any] = {name: [prompt.columns.get(name) for prompt in prompts] for name in names} | {
        "prompts": [prompt.given for prompt in prompts],
        "completions": [
            text if isinstance(prompt.given, str) else [{"role": "assistant", "content": text}]
            for prompt, text, _ in replies
        ],
        "completion_ids": [ids for _, _, ids in replies],
    }
    arguments = {name: list(map(copy.deepcopy, values)) for name, values in arguments.items()} | beside
    parameters = inspect.signature(function).parameters
    if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    try:
        result = function(**arguments)
        if inspect.iscoroutine(result):
            result = _event_loop().submit(_runner().run, result).result()
    except _FAILURES as error:
        *_, frame = traceback.extract_tb(error.__traceback__)
        where = (
            f"; the data has {', '.join(names) or 'no other column'}"
            if frame.filename == __file__
            else f" at {Path(frame.filename).name}:{frame.lineno}"
        )
        raise _Fault(f"raised {type(error).__name__} ({first_line(error)}){where}") from error

    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(replies):
        found = f"{len(values)} values" if isinstance(values, list | tuple) else f"{result!r:.60}"
        raise _Fault(f"returned {found}, not a list of one for each of the {len(replies)} completions")
    for prompt, value in zip(prompts, values, strict=True):
        if value is not None and not _is_finite(value):
            raise _Fault(f"returned {value!r:.60}, not a finite number or None").at(prompt)
    return [None if value is None else float(value) for value in values]


def _in_one_group(function: Reward, replies: Sequence[Reply], group: int, beside: dict[str, Any]) -> _Fault | None:
    """A function that fails on a batch does not say where, so it is called on one prompt at a time."""
    for first in range(0, len(replies), group):
        try:
            _called(function, replies[first : first + group], beside)
        except _Fault as fault:
            return fault.at(replies[first][0])
    return None


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def _shown(prompt: Prompt) -> str:
    return f"{prompt.given if isinstance(prompt.given, str) else prompt.given[-1]['content']!r:.200}"


@cache
def _event_loop() -> ThreadPoolExecutor:
    """A thread of its own, as a notebook's has a loop already."""
    return ThreadPoolExecutor(1, "jaxhp-rewards")


@cache
def _runner() -> asyncio.Runner:
    """One loop for all steps, as a client that a function keeps is bound to it."""
    return asyncio.Runner()


def _named(name: str, modules: Callable[[str], ModuleType]) -> Reward:
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py") or not attribute.isidentifier():
        raise InputError(f"grpo.rewards has {name}, but each must be FILE.py:NAME, as in rewards.py:is_correct.")
    module = modules(absolute(file))
    if not callable(function := getattr(module, attribute, None)):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(f"{file} has no function {attribute}. {did_you_mean(attribute, defined, 'Check the name.')}")
    return function


def _imported(path: str) -> ModuleType:
    """As `import` would in its folder, so that it finds the files beside it and its functions can be pickled."""
    file = Path(path)
    if not file.is_file():
        raise InputError(f"grpo.rewards names {path}, which is no file. Check the path.")
    name = file.stem if file.stem not in sys.modules else f"jaxhp_rewards_{file.stem}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path += [] if str(file.parent) in sys.path else [str(file.parent)]
    try:
        spec.loader.exec_module(module)
    except _FAILURES as error:
        raise InputError(
            f"{path} cannot be imported ({type(error).__name__}: {first_line(error)}). Mend it."
        ) from error
    return module
