"""Pairs of a chosen and a rejected reply."""

import json
from pathlib import Path

import numpy as np
import pytest

from jaxhp.base.config.settings import DataSettings
from jaxhp.base.errors import InputError
from jaxhp.cli import main
from jaxhp.data.chat.pairs import PairEncoding
from jaxhp.data.find.defaults import data_defaults, form_of
from jaxhp.data.prepare import preparing
from jaxhp.data.tokenizers.tokenizer import load_tokenizer
from tests import chats
from tests.chats import turns, write_lines
from tests.data.files import corpus
from tests.data.test_against_trl import RECORDS, tiny_llama, tokenizer_with

SYSTEM = {"role": "system", "content": "s"}
ASKED = "<turn>system\ns<end>\n<turn>user\nq<end>\n<turn>assistant\nr<end>\n<turn>user\nu<end>\n<turn>assistant\n"


def reply(text):
    return [{"role": "assistant", "content": text}]


def pair(prompt, chosen="yes", rejected="no"):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


@pytest.fixture
def tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return str(chats.write_tokenizer(tmp_path / "tokenizer"))


def pairs(*train, context=100, **settings):
    return corpus(*train, context=context, form="pairs", **settings)


def sides(source):
    """The ids before the targets and those of the targets, for each side of each pair."""
    ids, weights, positions = source.batch(np.arange(len(source)))
    assert positions is None and (ids.dtype, weights.dtype) == (np.int32, np.float32)
    found = []
    for row, weight in zip(ids.reshape(-1, ids.shape[-1]), weights.reshape(-1, weights.shape[-1]), strict=True):
        targets = 1 + np.flatnonzero(weight)
        assert not row[targets[-1] + 1 :].any()
        found.append((row[: targets[0]].tolist(), row[targets].tolist()))
    return found


def texts(source, tokenizer):
    return [tuple(map(load_tokenizer(tokenizer).decode, side)) for side in sides(source)]


def test_each_way_to_write_a_pair_gives_the_same_one_and_only_the_last_reply_is_a_target(tokenizer):
    asked = [SYSTEM, *turns("q", "r", "u")]
    whole = {"chosen": asked + reply("yes"), "rejected": asked + reply("no")}
    share_gpt = [{"from": role, "value": text} for role, text in [("human", "q"), ("gpt", "r"), ("human", "u")]]
    said = {"chosen": {"from": "gpt", "value": "yes"}, "rejected": {"from": "gpt", "value": "no"}}
    records = [
        pair(asked, reply("yes"), reply("no")),
        pair(asked[1:]) | {"system": "s"},
        whole,
        whole | {"prompt": "q", "messages": whole["chosen"]},
        whole | {"prompt": asked},
        said | {"conversations": share_gpt, "system": "s"},
        pair(None) | {"messages": whole["chosen"]},
        pair(None) | {"instruction": "u", "history": [["q", "r"]], "system": "s"},
    ]
    found = pairs(write_lines("a.jsonl", records), tokenizer=tokenizer)
    assert texts(found.train, tokenizer) == [(ASKED, "yes<end>\n"), (ASKED, "no<end>\n")] * len(records)
    padding = found.train.batch(np.array([-1]))
    assert padding.ids.shape == (1, 2, 101) and not padding.ids.any() and not padding.loss_weights.any()


@pytest.mark.parametrize(("prompt", "has_template"), [("q", True), ("q<end>\n<turn>assistant\n", True), ("q", False)])
def test_strings_are_read_as_a_prompt_and_a_completion_are(tokenizer, prompt, has_template):
    tokenizer = tokenizer if has_template else "bytes"
    found = pairs(write_lines("a.jsonl", [pair(prompt)]), tokenizer=tokenizer)
    tuned = corpus(write_lines("b.jsonl", [{"prompt": prompt, "completion": "yes"}]), context=100, tokenizer=tokenizer)
    (ids, weights, _), expected = found.train.batch(np.array([0])), tuned.train.batch(np.array([0]))
    assert np.array_equal(ids[:, 0], expected.ids) and np.array_equal(weights[:, 0], expected.loss_weights)
    assert bool(found.conversations) == has_template


def test_a_long_pair_keeps_its_start_unless_that_shows_no_preference(tokenizer, capsys):
    records = [pair("12345", "ab", "b"), pair("123456"), pair("1", "a", "a"), pair("1234", "abc", "abd"), pair("1")]
    found = pairs(write_lines("a.jsonl", records), context=5)
    ends = "<|endoftext|>"
    assert texts(found.train, "bytes") == [("12345", "a"), ("12345", "b"), ("1", f"yes{ends}"), ("1", f"no{ends}")]
    assert found.longest == 6
    assert capsys.readouterr().err == (
        "warning: of a.jsonl, the context of 5 cuts the end off 1 pair, and these are left out: 1 pair whose two sides "
        "are the same; 1 pair whose prompt fills the context of 5; 1 pair whose two sides differ only past the context "
        "of 5 (all fit in 9)\n"
    )
    with pytest.raises(InputError, match=r"b\.jsonl has no pair to use: .* Raise --model\.context"):
        pairs(write_lines("b.jsonl", records[1:2]), context=5)


def test_a_pair_is_left_out_whole_if_the_template_drops_part_of_one_side(tokenizer, capsys):
    thoughtful = [{"role": "assistant", "content": "no", "reasoning": "hm"}]
    records = [pair("a", rejected=thoughtful), pair("b") | {"train": False}, pair("c")]
    found = texts(pairs(write_lines("a.jsonl", records), tokenizer=tokenizer).train, tokenizer)
    assert [prompt for prompt, _ in found] == ["<turn>user\nc<end>\n<turn>assistant\n"] * 2
    assert "1 pair, as the chat template drops or changes reasoning; 1 pair with no" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"most of the pairs in b\.jsonl cannot be trained on, the first in line 1"):
        pairs(write_lines("b.jsonl", records[:1]), tokenizer=tokenizer)


def test_a_mix_is_the_same_from_the_cache_and_in_a_context_that_just_holds_it(tokenizer, monkeypatch):
    files = [write_lines(f"{name}.jsonl", [pair(name * n) for n in range(1, 9)]) for name in "ab"]
    settings = {"weights": [3, 1], "validation_fraction": 0.25}
    roomy = pairs(*files, **settings)
    monkeypatch.setattr(PairEncoding, "_renderings", None)
    tight = pairs(*files, context=roomy.longest - 1, **settings)
    assert (roomy.longest, tight.fingerprint, tight.origins) == (12, roomy.fingerprint, roomy.origins)
    assert sides(tight.train) == sides(roomy.train) and len(tight.train) == 12
    assert [prompt for prompt, _ in texts(tight.validation_parts["b.jsonl"], "bytes")[::2]] == ["b" * 7, "b" * 8]
    assert sorted(tight.batch(0, np.arange(8)).ids[:, 0, 0]) == list(b"aaaaaabb")
    assert pairs(*files, context=roomy.longest - 2, **settings).fingerprint != roomy.fingerprint


def test_prepared_pairs_are_the_same_pairs_and_are_not_taken_for_conversations(tokenizer, monkeypatch, capsys):
    files = [write_lines(f"{name}.jsonl", [pair(name, "a", "a"), pair(name)]) for name in "ab"]
    monkeypatch.setattr(preparing, "PIECE_BYTES", 1)
    assert main(["prepare", *files, "--tokenizer", tokenizer, "--processes", "1", "--show", "1", "--out", "out"]) == 0
    printed = capsys.readouterr().out
    assert "a.jsonl, line 1, chosen: 23 tokens, 3 targets" in printed and "a.jsonl, line 1, rejected" in printed
    assert "line 2" not in printed and "from 4 pairs" in printed
    assert json.loads(Path("out/jaxhp-data.json").read_text())["format"] == 3
    assert form_of(DataSettings(train="out")) == "pairs"
    assert pairs("out").fingerprint == pairs(*files, tokenizer=tokenizer).fingerprint
    with pytest.raises(InputError, match=r"out was prepared as pairs.* --objective dpo"):
        corpus("out")


def test_a_record_with_messages_too_is_a_conversation_unless_pairs_are_asked_for(tokenizer, capsys):
    record = pair("q", turns("q", "yes"), turns("q", "no"))
    both, only = write_lines("both.jsonl", [record | {"messages": record["chosen"]}]), write_lines("a.jsonl", [record])
    forms = [DataSettings(train=both), DataSettings(train=only), DataSettings(train=only, field="chosen")]
    assert list(map(form_of, forms)) == ["windows", "pairs", "windows"]
    assert data_defaults(forms[0], load_tokenizer(tokenizer), True, "pairs") == {"data.start_token": True}

    tuned = corpus(both, context=100, tokenizer=tokenizer)
    assert capsys.readouterr().err.count("--objective dpo trains on") == 1
    assert corpus(only, context=100, tokenizer=tokenizer, field="chosen").fingerprint == tuned.fingerprint
    expected = pairs(only, tokenizer=tokenizer).fingerprint
    assert pairs(both, tokenizer=tokenizer).fingerprint == expected and not capsys.readouterr().err
    assert main(["prepare", both, "--tokenizer", tokenizer, "--pairs", "--out", "out"]) == 0
    assert pairs("out").fingerprint == expected


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_tables_give_the_same_pairs(tokenizer, suffix):
    pandas = pytest.importorskip("pandas")
    records = [pair(turns('a, "b"\nc'), reply("yes"), reply("no"))]
    getattr(pandas.DataFrame(records), f"to_{suffix}")(path := f"a.{suffix}")
    assert form_of(DataSettings(train=path)) == "pairs"
    expected = pairs(write_lines("a.jsonl", records), tokenizer=tokenizer)
    assert pairs(path, tokenizer=tokenizer).fingerprint == expected.fingerprint


@pytest.mark.parametrize(
    ("record", "error"),
    [
        ({"prompt": "q", "chosen": "a"}, "a pair needs the fields chosen and rejected, but it has 'prompt', 'chosen'"),
        (pair("q", rejected=None), "rejected is null, not a string or a list of messages"),
        (pair(7), "prompt is 7, not a string or a list"),
        ({"chosen": "yes", "rejected": "no"}, "it has no prompt, .* Put it in the field prompt"),
        ({"question": "q", "chosen": "It is", "rejected": "It is not"}, "it has no prompt, so its question would be"),
        (pair("", "It is", "It is not"), "prompt is empty"),
        (pair(None, reply("yes"), reply("no")), "it has no prompt"),
        (pair("q", turns("q", "yes")), "rejected is a string, but the other side is a whole conversation"),
    ],
)
def test_a_malformed_pair_is_refused_with_its_line(tokenizer, record, error):
    with pytest.raises(InputError, match=rf"a\.jsonl, line 2: {error}"):
        pairs(write_lines("a.jsonl", [pair("q"), record]), tokenizer=tokenizer)


def against_trl(folder, tokenizer, groups, context):
    """Ours and DPOTrainer's. The records of a group have the same fields, as a table's rows do."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    config = trl.DPOConfig(str(folder / "trl"), use_cpu=True, bf16=False, max_length=context + 1, report_to=[])
    sets = {str(n): datasets.Dataset.from_list(rows, on_mixed_types="use_json") for n, rows in enumerate(groups)}
    models = tiny_llama(tokenizer), tiny_llama(tokenizer)
    trainer = trl.DPOTrainer(*models, config, train_dataset=sets["0"], eval_dataset=sets, processing_class=tokenizer)
    theirs = []
    for batch in (trainer.data_collator([row]) for one in trainer.eval_dataset.values() for row in one):
        for ids, real, target in zip(*map(batch.get, ["input_ids", "attention_mask", "completion_mask"]), strict=True):
            theirs.append((ids[real > target].tolist(), ids[target > 0].tolist()))
    tokenizer.save_pretrained(folder / "tokenizer")
    path = write_lines(folder / "a.jsonl", [record for group in groups for record in group])
    return sides(pairs(path, context=context, tokenizer=str(folder / "tokenizer")).train), theirs


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "qwen3", "qwen3_5_think"])
def test_conversations_have_the_ids_and_masks_of_trls_dpo_trainer(tmp_path, name):
    template = (Path(pytest.importorskip("trl").__file__).parent / f"chat_templates/{name}.jinja").read_text()
    groups = []
    for kind in "plain", "brief", "system", "tools", *(["reasoning"] if "qwen3" in name else []):
        options = dict(RECORDS[kind])
        *asked, last = options.pop("messages")
        groups.append([options | pair(asked, [last], reply("No."))])
        groups.append([options | {"chosen": [*asked, last], "rejected": asked + reply("No.")}])
    ours, theirs = against_trl(tmp_path, tokenizer_with(template), groups, 1000)
    assert ours == theirs and len(ours) == 2 * len(groups)


@pytest.mark.slow
def test_strings_have_the_ids_and_masks_of_trls_dpo_trainer(tmp_path):
    explicit = [
        pair("The gate is", " shut", " open<|im_end|>"),
        pair("The gate is ", "shut", "\nopen"),  # of which only one merges with the prompt's space
        pair("The gate is", " shut" * 20, " open"),
        pair("The gate is" * 20),
    ]
    implicit = [{"chosen": "The gate is shut", "rejected": "The gate is open"}]
    ours, theirs = against_trl(tmp_path, tokenizer_with(None), [explicit, implicit], 12)
    assert ours == theirs and len(ours) == 8
