"""Prompts for a model to reply to while it trains."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from jaxhp.base.config.settings import DataSettings
from jaxhp.base.errors import InputError
from jaxhp.cli import main
from jaxhp.data.find.defaults import form_of
from jaxhp.data.sampling import prompts as module
from jaxhp.data.tokenizers.tokenizer import load_tokenizer
from tests import chats
from tests.chats import turns, write_lines
from tests.data.files import corpus
from tests.data.test_against_trl import RECORDS, tiny_llama, tokenizer_with

ASKED = "<turn>user\nq<end>\n<turn>assistant\n"


@pytest.fixture
def tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return str(chats.write_tokenizer(tmp_path / "tokenizer"))


def prompts(*train, context=100, **settings):
    return corpus(*train, context=context, form="prompts", **settings)


def listed(source):
    return source.batch(np.arange(len(source)))


def test_each_way_to_write_a_prompt_asks_alike_and_keeps_the_other_fields(tokenizer):
    answered = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "r"}]
    records = [
        {"prompt": "q", "label": False},
        {"prompt": turns("q"), "label": [1, {"a": None}]},
        {"conversations": answered},
        {"instruction": "q"},
        {"prompt": ASKED},
    ]
    found = prompts(write_lines("a.jsonl", records), tokenizer=tokenizer)
    read = listed(found.train)
    assert [load_tokenizer(tokenizer).decode(one.ids) for one in read] == [ASKED] * 4 + [f"<s>{ASKED}"]
    assert [one.given for one in read] == ["q", *[turns("q")] * 3, ASKED]
    empty = dict.fromkeys(["label", "conversations", "instruction"])
    others = [{key: value for key, value in record.items() if key != "prompt"} for record in records]
    assert [one.columns for one in read] == [empty | other for other in others]
    assert read[1].place == "a.jsonl, line 2" and all(one.is_chat for one in read) and found.conversations
    assert found.train.batch(np.array([-1, 0])) == [None, read[0]]


def test_a_table_keeps_its_cells_and_the_field_names_the_prompt(tokenizer):
    Path("a.csv").write_text("question,label\nab,1\nc,2\n")
    found = prompts("a.csv", field="question")
    first, second = listed(found.train)
    assert (list(first.ids), first.given, first.is_chat, found.conversations) == (list(b"ab"), "ab", False, 0)
    assert (first.columns["label"], second.columns["label"]) == ("1", "2")


def test_long_prompts_are_left_out_and_a_context_that_just_holds_the_rest_reads_nothing(tokenizer, capsys, monkeypatch):
    records = [{"prompt": "a" * length, "answer": 1} for length in (3, 9, 4, 2)]
    path = write_lines("a.jsonl", records)
    roomy = prompts(path, context=8, validation_fraction=0.1)
    assert "left out: 1 of 4 prompts" in capsys.readouterr().err and roomy.longest == 4
    assert [[one.given for one in listed(part)] for part in (roomy.train, roomy.validation)] == [
        ["aaa", "aaaa"],
        ["aa"],
    ]
    with monkeypatch.context() as patch:
        patch.setattr(module, "read_prompts", None)
        tight = prompts(path, context=4, validation_fraction=0.1)
        assert (tight.fingerprint, listed(tight.train)) == (roomy.fingerprint, listed(roomy.train))
        with pytest.raises(InputError, match=r"the shortest has 2 tokens.* --model\.context"):
            prompts(path, context=1)
    write_lines(path, [records[0] | {"answer": 2}, *records[1:]])
    assert prompts(path, context=8).fingerprint != roomy.fingerprint


def test_repeats_of_a_mix_are_consecutive_and_go_on_from_their_cursors(tokenizer):
    files = [write_lines(f"{name}.jsonl", [{"prompt": f"{name}{n}"} for n in range(5)]) for name in "ab"]
    once = prompts(*files, weights=[2, 1])
    thrice = replace(once, repeats=3)
    assert thrice.batch(1, np.arange(36)) == [one for one in once.batch(1, np.arange(12)) for _ in range(3)]
    assert (thrice.epoch, thrice.cursors(12)) == (30, once.cursors(4))
    forked = replace(once, repeats=2).continued(thrice.cursors(9), 6)
    assert forked.batch(1, np.arange(6, 18, 2)) == once.batch(1, np.arange(3, 9))


@pytest.mark.parametrize("record", [{"prompt": "q", "answer": 4}, {"messages": turns("q")}])
def test_prompts_alone_are_told_from_what_has_a_reply(tokenizer, record, refusal, capsys):
    path = write_lines("a.jsonl", [record])
    assert form_of(DataSettings(train=path)) == "prompts"
    with pytest.raises(InputError, match=r"add --grpo\.rewards or --distill\.teacher"):
        corpus(path, tokenizer=tokenizer)
    assert "nothing to prepare" in refusal(["prepare", path, "--out", "out"])
    assert main(["prepare", path, "--tokenizer", tokenizer, "--show", "1"]) == 0
    assert "a.jsonl, line 1: 20 tokens, 0 targets" in capsys.readouterr().out
    for later in {"messages": turns("q", "r", "u")}, {"prompt": "q", "completion": "r"}, {"prompt": "q", "text": "t"}:
        assert form_of(DataSettings(train=write_lines("b.jsonl", [record, later]))) == "windows"


@pytest.mark.parametrize(
    ("record", "error"),
    [
        ({"question": "q"}, r"there is no prompt or messages \(it has 'question'\)\. .* --data\.field"),
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": 7}, "prompt is 7, not a string or a list of messages"),
        ({"prompt": ["q"]}, "prompt has no message to reply to"),
        ({"prompt": turns("q", "r")}, "its messages leave nothing to reply to"),
        ({"prompt": "q", "image": "a.png"}, "it has the field image, but the model reads only text"),
        ({"prompt": "<extra>"}, "the prompt holds <extra>, which the model has no embedding for"),
    ],
)
def test_a_malformed_prompt_is_refused_with_its_line(tokenizer, record, error):
    chats.write_tokenizer(Path(tokenizer), more=["<extra>"])
    with pytest.raises(InputError, match=rf"a\.jsonl, line 2: {error}"):
        prompts(write_lines("a.jsonl", [{"prompt": "q"}, record]), tokenizer=tokenizer, vocab=chats.VOCAB)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama3_1", "qwen3", None])
def test_prompts_have_the_ids_of_trls_grpo_trainer(tmp_path, name):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizer = tokenizer_with(name and (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text())
    given = [RECORDS[kind]["messages"][:-1] for kind in ("plain", "system", "long")] if name else ["The gate is "]
    options, records = {"enable_thinking": False}, [{"prompt": prompt} for prompt in given]
    config = trl.GRPOConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, report_to=[], chat_template_kwargs=options)
    data = datasets.Dataset.from_list(records)
    trainer = trl.GRPOTrainer(tiny_llama(tokenizer), lambda **_: [], config, data, processing_class=tokenizer)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    path = write_lines(tmp_path / "a.jsonl", [record | {"chat_template_kwargs": options} for record in records])
    ours = listed(prompts(path, context=1000, tokenizer=str(tmp_path / "tokenizer")).train)
    assert [list(one.ids) for one in ours] == trainer._tokenize_prompts(given)[0]
    assert [one.given for one in ours] == given
