"""Finding reward functions and calling them. Nothing here compiles."""

import asyncio
import functools
import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from jaxhp import InputError, RunError
from jaxhp.base.config.flat import build
from jaxhp.data.sampling.prompts import Prompt
from jaxhp.run.feeds.rewards import judge, load_rewards, names_of
from jaxhp.run.settings.merge import MergedSettings
from jaxhp.run.setup.post_training import rewards_for
from tests import chats

PROMPTS = [
    Prompt([1], True, "2+2", {"answer": 4, "tags": ["easy"]}, "a.jsonl, line 1"),
    Prompt([2], True, chats.turns("3+3"), {"answer": 6}, "a.jsonl, line 2"),
]
REPLIES = [(prompt, text, [ord(text)]) for prompt in PROMPTS for text in "46"]


def judged(*functions):
    return judge(functions, REPLIES, 2, 7, 10, "Mend it.")


def test_a_function_is_given_what_it_asks_for_in_trls_form_and_cannot_change_the_data():
    given = {}

    def takes_all(**arguments):
        given.update(arguments)
        arguments["tags"][0].clear()
        arguments["log_metric"]("half", 0.5)
        arguments["log_extra"]("guess", np.array([1.5, math.nan, 3, 4]))
        return np.array([True, False, False, True])

    loops = set()

    async def takes_few(completion_ids, answer):
        loops.add(asyncio.get_running_loop())
        return [int(chr(ids[0])) - one if one == 4 else None for ids, one in zip(completion_ids, answer, strict=True)]

    rewards, metrics, columns = judged(takes_all, takes_few, takes_few)
    np.testing.assert_array_equal(rewards[:, :2], [[1, 0], [0, 2], [0, np.nan], [1, np.nan]])
    assert (metrics, columns, len(loops)) == ({"half": 0.5}, {"guess": [1.5, "NaN", 3, 4]}, 1)
    assert given["prompts"] == ["2+2", "2+2", chats.turns("3+3"), chats.turns("3+3")]
    assert given["completions"] == ["4", "6", *([{"role": "assistant", "content": text}] for text in "46")]
    assert given["tags"] == [[], ["easy"], None, None] and PROMPTS[0].columns["tags"] == ["easy"]
    assert given["trainer_state"].global_step == 7
    assert names_of([takes_all, functools.partial(takes_few), takes_few]) == ["takes_all", "takes_few", "takes_few_3"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda answer: [1 / (one - 6) for one in answer], r"raised ZeroDivisionError .* at test_rewards.py:\d+, for"),
        (lambda answer: [one == 6 and sys.exit() for one in answer], "raised SystemExit"),
        (
            lambda answer, log_metric: log_metric("reward", 1) if 6 in answer else [0, 0],
            "raised .* reward, which is taken",
        ),
        (lambda answer: [1 for one in answer if one != 6], "returned 0 values, not a list of one for each of the 2"),
        (lambda answer: [math.nan if one == 6 else 0 for one in answer], "returned nan, not a finite number"),
        (lambda answer: ["1" if one == 6 else 0 for one in answer], "returned '1', not a finite number"),
    ],
)
def test_a_fault_names_the_function_and_the_prompt(function, message):
    with pytest.raises(RunError, match=rf"function <lambda> {message}.* the prompt '3\+3' \(a.jsonl, line 2\)"):
        judged(function)


def test_a_column_that_the_data_lacks_is_named_beside_those_that_it_has():
    with pytest.raises(RunError, match=r"'solution'.*the data has answer, tags"):
        judged(lambda solution: solution)


def test_a_file_is_imported_once_and_finds_its_neighbours(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "beside_the_rewards.py").write_text("ONE = 1")
    (file := tmp_path / "json.py").write_text("from beside_the_rewards import ONE\ndef a(): return ONE\ndef b(): ...")
    a, b = load_rewards([], [f"{file}:a", f"{file}:b"])
    assert a() == 1 and a.__globals__ is b.__globals__ and hasattr(sys.modules["json"], "loads")
    (tmp_path / "broken.py").write_text("def a(:")
    for name, message in {
        f"{file}:c": "has no function c",
        str(file): "must be FILE.py:NAME",
        f"{tmp_path}/none.py:a": "which is no file",
        f"{tmp_path}/broken.py:a": r"cannot be imported \(SyntaxError",
    }.items():
        with pytest.raises(InputError, match=message):
            load_rewards([], [name])


def test_weights_that_are_handed_down_stay_with_their_functions():
    def fork(*functions):
        inherited = {"objective": "grpo", "grpo.weights": [1, 0.2]}
        merged = MergedSettings(build(inherited), inherited, None, {}, None, frozenset())
        return rewards_for(merged, functions, [], SimpleNamespace(rewards=["min", "max"]))

    assert fork(max, min) == [min, max]
    with pytest.raises(InputError, match=r"grpo\.weights are for min, max"):
        fork(max, len)
