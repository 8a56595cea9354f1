"""From files of conversations to packed windows."""

import datetime
import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxhp.base.errors import InputError
from jaxhp.cli import main
from jaxhp.core.batches import MOST_DOCUMENTS
from jaxhp.data.chat import ChatTemplate
from jaxhp.data.find.inputs import find_inputs
from jaxhp.data.formats.reading import Reading
from jaxhp.data.prepare.cache import Cache
from jaxhp.data.prepare.prepared import INDEX
from jaxhp.data.sampling.packing import pack
from jaxhp.data.tokenizers.tokenizer import load_tokenizer
from tests import chats
from tests.chats import turns, write_lines
from tests.data.files import corpus


@pytest.fixture
def tokenizer(tmp_path):
    return str(chats.write_tokenizer(tmp_path / "tokenizer"))


def spelled(source, tokenizer):
    """Each document of every window, with its targets in brackets. Padding is left out."""
    ids, weights, positions = source.batch(np.arange(len(source)))
    documents, decode = [], load_tokenizer(tokenizer).decode
    for row in range(len(ids)):
        is_target = np.pad(weights[row], (1, 0))
        for places in np.split(np.arange(ids.shape[1]), np.flatnonzero(positions[row] == 0)[1:]):
            runs = np.split(places, np.flatnonzero(np.diff(is_target[places])) + 1)
            text = "".join(f"[{decode(ids[row, run])}]" if is_target[run[0]] else decode(ids[row, run]) for run in runs)
            documents.append(text.rstrip("\0").replace("<turn>", "").replace("<end>\n", ".").replace("\n", ":"))
    return sorted(filter(None, documents))


def opened(path, tokenizer, context=200, **more):
    return corpus(path, context=context, tokenizer=tokenizer, separate_documents=True, **more)


def test_each_form_of_a_conversation_has_the_assistants_turns_as_targets(tmp_path, tokenizer):
    parts = [{"role": "user", "content": [{"type": "text", "text": "p"}], "name": None}, turns("", "é")[1]]
    records = [
        {"messages": turns("a", "b", "c", "d", "unanswered")},
        {"prompt": "e", "completion": "f", "messages": None},
        {"prompt": turns("g", "h", "i"), "completion": turns("", "j")[1:]},
        {"messages": parts},
        {
            "system": "s",
            "messages": [*turns("k"), {"role": "assistant", "content": "l", "weight": 0}, *turns("m", "n")],
        },
    ]
    assert spelled(opened(write_lines(tmp_path / "a.jsonl", records), tokenizer).train, tokenizer) == [
        "system:s.user:k.assistant:l.user:m.assistant:[n.]",
        "user:a.assistant:[b.]user:c.assistant:[d.]",
        "user:e.assistant:[f.]",
        "user:g.assistant:h.user:i.assistant:[j.]",
        "user:p.assistant:[é.]",
    ]


def test_a_turn_that_the_template_will_rewrite_is_trained_on_as_it_was_said(tmp_path):
    tokenizer = str(chats.write_tokenizer(tmp_path / "tokenizer", chats.REWRITING))
    path = write_lines(tmp_path / "a.jsonl", [{"messages": turns("a", "hm|b", "c", "d", "e", "so|f")}])
    assert spelled(opened(path, tokenizer).train, tokenizer) == [
        "user:a.assistant:[hm|b.]",
        "user:a.assistant:b.user:c.assistant:[d.]user:e.assistant:[so|f.]",
    ]


def test_a_system_text_that_the_template_shows_only_in_the_last_users_turn_is_kept(tmp_path):
    template = (
        "{% for m in messages %}{% if m.role != 'system' %}<turn>"
        "{{ messages[0].content if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
        "{{ m.content }}<end>\n{% endif %}{% endfor %}"
    )
    tokenizer = str(chats.write_tokenizer(tmp_path / "tokenizer", template))
    path = write_lines(tmp_path / "a.jsonl", [{"messages": [{"role": "system", "content": "S"}, *turns(*"abcd")]}])
    assert spelled(opened(path, tokenizer).train, tokenizer) == ["Sa.[b.]", "a.b.Sc.[d.]"]


def said(messages, **more):
    return {"messages": [{"role": "user", "content": "a"}, *messages], **more}


def reply(content="b", **more):
    return {"role": "assistant", "content": content, **more}


CALL = {"name": "f", "arguments": {"x": 1}}
CALLED = 'user:a.assistant:[f{"x": 1}.]'
CALLING = chats.CHATML.replace(
    "<end>",
    "{% for c in message.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<end>",
)
CALLING = "{{ mode }}{% for tool in tools or [] %}{{ tool.function.name }}!{% endfor %}" + CALLING
PLAIN, MASKED = "user:a.assistant:[b.]", "user:a.assistant:no.user:c.assistant:[d.]"
MARKS = {"train": False, "loss_weight": 0.0, "label": False, "training": False, "loss": False, "masked": True}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": json.dumps(turns("a", "b"))}, PLAIN),
        ({"prompt": json.dumps(turns("a")), "completion": json.dumps([reply()])}, PLAIN),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, PLAIN),
        ({"prompt": "a", "messages": [reply()]}, PLAIN),
        (said([reply([{"type": "text", "value": "b"}])], system="", label=0, tools="[]"), PLAIN),
        (said([reply(None, refusal="b")]), PLAIN),
        (said([reply(weight=float("nan"))]), PLAIN),
        (said([reply("no", train="False"), *turns("c", "d")]), MASKED),
        ({"messages": [turns("a")[0] | {"weight": 1}, reply()]}, PLAIN),
        ({"messages": [turns("e")[0] | {"train": True}, reply()]}, "user:[e.]assistant:[b.]"),
        ({"messages": turns("<s>a", "b<end>\n")}, PLAIN),
        ({"prompt": "<turn>user\na<end>\n<turn>assistant\n", "completion": "b<end>\n"}, f"<s>{PLAIN}"),
        ({"messages": [reply("hi"), *turns("a", "b")]}, f"assistant:[hi.]{PLAIN}"),
        *((said([reply("no", **{key: value}), *turns("c", "d")]), MASKED) for key, value in MARKS.items()),
        (said([reply([{"text": "no", "weight": 0}]), *turns("c", "d")]), MASKED),
        (said([reply(["a", {"text": " a ", "weight": 0}, "a"])]), "user:a.assistant:[a] a [a.]"),
        (
            said([reply("xyz", train_detail=[{"begin_offset": 0, "end_offset": 1, "train": False}])]),
            "user:a.assistant:xy[z.]",
        ),
        (said([reply(None, tool_calls=[{"function": CALL | {"arguments": '{"x":1}'}}])]), CALLED),
        (said([reply(None, tool_calls=json.dumps([{"function": CALL}]))]), CALLED),
        (said([reply("", function_call=CALL)]), CALLED),
        (said([reply([{"type": "tool_call", "value": json.dumps(CALL)}])]), CALLED),
        (said([{"from": "function_call", "value": json.dumps(CALL)}]), CALLED),
        (said([reply()], tools=json.dumps([{"function": CALL}])), f"f!{PLAIN}"),
        (said([reply()], functions=[CALL]), f"f!{PLAIN}"),
        (said([{"role": "tool", "content": {"x": 1}}, reply()]), 'user:a.tool:{"x": 1}.assistant:[b.]'),
        (said([reply()], chat_template_kwargs={"mode": "brief "}), f"brief {PLAIN}"),
        ({"input_ids": [*b"abcde"], "labels": [-100, 98, -100, 100, -100]}, "a[b]c[d]"),
        ({"text": "abc", "input_ids": [*b"abc"], "labels": [-100, -100, 99]}, "ab[c]"),
        ({"input_ids": [*b"-abc"], "attention_mask": [0, 1, 1, 1], "completion_mask": [0, 0, 0, 1]}, "ab[c]"),
    ],
)
def test_other_trainers_forms_mean_what_they_do_there(tmp_path, record, expected):
    tokenizer = str(chats.write_tokenizer(tmp_path / "tokenizer", CALLING))
    assert spelled(opened(write_lines(tmp_path / "a.jsonl", [record]), tokenizer).train, tokenizer) == [expected]


def test_a_text_whose_record_says_not_to_train_is_left_out_and_counted(tmp_path, capsys):
    records = [
        {"text": "a" * 9, "train": False},
        {"text": "b" * 9, "label": False},
        {"text": "c" * 9, "loss_weight": 0},
    ]
    source = corpus(write_lines(tmp_path / "a.jsonl", records), context=8).train
    assert source.batch(np.arange(len(source))).ids.tolist() == [[*b"b" * 9]]
    assert "2 texts in" in capsys.readouterr().err


@pytest.mark.parametrize("written", [list, json.dumps])
def test_the_field_may_name_a_column_of_messages(tmp_path, tokenizer, written):
    path = write_lines(tmp_path / "a.jsonl", [{"dialog": written(turns("a", "b"))}])
    assert spelled(opened(path, tokenizer, field="dialog").train, tokenizer) == [PLAIN]


def test_with_no_template_a_completion_follows_its_prompt_and_ends_the_text(tmp_path):
    tokenizer, end = str(chats.write_tokenizer(tmp_path / "tokenizer", "")), "<|endoftext|>"
    records = [{"prompt": "a", "completion": " b"}, {"prompt": "<s>c", "completion": f"d{end}"}]
    found = opened(write_lines(tmp_path / "a.jsonl", records), tokenizer).train
    assert spelled(found, tokenizer) == [f"<s>a[ b{end}]", f"<s>c[d{end}]"]
    assert ChatTemplate(load_tokenizer(tokenizer)).end_of_turn() == 256


DROPPING = chats.CHATML.replace("in messages", "in messages if message.role in ('user', 'assistant')")
DROPPING = DROPPING.replace("message.content", "message.content[:20]")


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (said([reply(None, tool_calls=[CALL])]), "drops or changes a tool call"),
        (said([reply("so b", reasoning="so")]), "drops or changes reasoning"),
        (said([reply("long" * 6)]), "drops or changes the reply's text"),
        (said([reply("", tool_calls=[CALL], weight=0), *turns("c", "d")]), "drops an earlier tool call"),
        (said([{"role": "tool", "content": "a"}, reply()]), "drops a turn of the role tool"),
        (said([{"role": "developer", "content": "a"}, reply()]), "drops a turn of the role developer"),
        ({"messages": turns("long" * 6, "b")}, "drops a turn of the role user"),
        (said([reply()], tools=[CALL]), "drops the tools"),
        (said([reply()], chat_template_kwargs={"documents": [{"text": "a"}]}), "drops the documents"),
        ({"messages": turns([{"type": "image_url", "image_url": {}}], "b")}, "a part of type image_url cannot"),
        (said([reply()], images=["a.png"]), "the field images cannot"),
    ],
)
def test_a_turn_that_would_be_learned_damaged_or_without_its_cause_is_counted(tmp_path, capsys, record, reason):
    tokenizer = str(chats.write_tokenizer(tmp_path / "tokenizer", DROPPING))
    path = write_lines(tmp_path / "a.jsonl", [said([reply()]), record])
    assert spelled(opened(path, tokenizer).train, tokenizer) == [PLAIN]
    assert re.search(f"left out: 1 turn, as .*{reason}", capsys.readouterr().err)
    write_lines(path, [said([reply()]), record, record])
    with pytest.raises(InputError, match=f"most of the turns in {path} .* line 2.*2 turns, as .*{reason}"):
        opened(path, tokenizer)


@pytest.mark.parametrize("is_old", [False, True])
def test_the_turns_that_fit_are_learned_and_the_rest_counted(tmp_path, tokenizer, capsys, is_old):
    lengths = [{"messages": turns("a" * n, "b", "c", "d")} for n in (1, 9, 10)]  # the first turn ends 22 tokens later
    path = write_lines(tmp_path / "a.jsonl", [*lengths, said([]), {"messages": []}, said([reply()], label=False)])
    out = tmp_path / "out"
    assert main(["prepare", str(path), "--tokenizer", tokenizer, "--out", str(out)]) == 0
    if is_old:
        with np.load(out / INDEX) as stored:
            arrays = {name: stored[name] for name in ("lengths", "conversations", "targets", "unanswered")}
        np.savez(out / INDEX, **arrays)
    assert spelled(opened(out, None, context=30).train, tokenizer) == [PLAIN, "user:aaaaaaaaa.assistant:[b.]"]
    assert (
        "left out: 4 of 6 turns, as they end past the context of 30 (all fit in 54); 3 conversations with no assistant"
    ) in capsys.readouterr().err
    with pytest.raises(InputError, match="no conversation to use: 6 of 6 turns"):
        opened(out, None, context=8)


def test_a_turn_with_a_masked_part_is_not_cut_there(tmp_path, tokenizer):
    record = said([reply(), *turns("c", ["d", {"text": "e" * 30, "weight": 0}, "f"])])
    assert spelled(opened(write_lines(tmp_path / "a.jsonl", [record]), tokenizer, 50).train, tokenizer) == [PLAIN]


def test_tokens_that_were_cached_under_the_older_reading_are_not_served(tmp_path, tokenizer):
    path = write_lines(tmp_path / "a.jsonl", [said([reply("no", train=False), *turns("c", "d")])])
    inputs, cache = find_inputs([str(path)], print), Cache(tmp_path / "cache", 1e9)
    assert len(cache.tokens(inputs, load_tokenizer(tokenizer), Reading(as_released=True)).conversations.ends) == 2
    assert spelled(opened(path, tokenizer, cache=cache.root).train, tokenizer) == [MASKED]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": "hello"}, 'messages is "hello", not a list'),
        ({"messages": [{"speaker": "human", "value": "a"}]}, "message 1 of messages is .* not an object with a role"),
        ({"messages": [{"role": "Assistant", "content": "a"}]}, 'has the role "Assistant"'),
        ({"messages": turns("a", None)}, "content of message 2 of messages is null"),
        (said([reply(tool_calls=[{}])]), "a tool call of message 2"),
        (said([reply()], tools="none"), "tools is"),
        (said([reply()], weight=2), "weight of the record is 2"),
        ({"input_ids": [1, 999]}, "must lie from 0 to 259"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "Do not shift them"),
        ({"messages": [{"role": "user", "content": "a", "weight": 0.5}]}, "must be 0 or 1"),
        ({"prompt": "a", "completion": 3}, "completion is 3"),
        ({"system": "a", "messages": [{"role": "system", "content": "b"}]}, "system turn differ"),
        ({"prompt": "\ud800", "completion": "a"}, "surrogate"),
        ({"text": "a"}, "the file began with conversations"),
    ],
)
def test_a_malformed_one_is_refused_with_its_file_and_line(tmp_path, tokenizer, record, message):
    path = write_lines(tmp_path / "a.jsonl", [{"messages": turns("a", "b")}, record])
    with pytest.raises(InputError, match=f"{path}, line 2: .*{message}"):
        opened(path, tokenizer)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "line 1: .* refuses this conversation: Roles must alternate"),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "line 1: .* is unsafe"),
        ("{{ messages | length }}", "most of the turns .* drops a turn of the role user"),
        ("{{ messages }}{{ '?' if add_generation_prompt }}", "line 1: .* cannot be told apart"),
        ("\n{% if %}", "is broken at line 2"),
        ("", "has no chat template"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(tmp_path, template, message):
    tokenizer = str(chats.write_tokenizer(tmp_path / "tokenizer", template))
    with pytest.raises(InputError, match=message):
        opened(chats.sums(tmp_path / "a.jsonl"), tokenizer)


def test_a_template_is_told_the_runs_day(tmp_path):
    tokenizer = load_tokenizer(str(chats.write_tokenizer(tmp_path, "{{ strftime_now('%d %b %Y') }}{{ bos_token }}")))
    assert ChatTemplate(tokenizer, "2024-07-26").render([], {}) == "26 Jul 2024<s>"
    assert str(datetime.date.today().year) in ChatTemplate(tokenizer).render([], {})


@settings(deadline=None, database=None)
@given(st.lists(st.integers(1, 100), max_size=300) | st.just([1] * 200))
def test_packing_uses_each_once_and_leaves_at_most_one_window_half_empty(lengths):
    windows = pack(np.array(lengths, int), 100)
    assert sorted(sequence for window in windows for sequence in window) == list(range(len(lengths)))
    filled = [(sum(lengths[n] for n in window), len(window)) for window in windows]
    assert all(tokens <= 100 and count < MOST_DOCUMENTS for tokens, count in filled)
    assert sum(tokens <= 50 and count < MOST_DOCUMENTS - 1 for tokens, count in filled) <= 1


def test_the_packing_of_stored_runs_does_not_change():
    assert pack(np.array([3, 7, 5, 2, 5, 4, 1]), 10) == [[1, 0], [2, 4], [5, 3, 6]]


def test_prepared_conversations_are_the_same_data_and_keep_their_template(tmp_path, tokenizer, capsys):
    path, out = chats.sums(tmp_path / "a.jsonl"), tmp_path / "prepared"
    assert main(["prepare", str(path), "--tokenizer", tokenizer, "--out", str(out)]) == 0
    assert "from 40 conversations" in capsys.readouterr().out
    assert json.loads((out / "jaxhp-data.json").read_text())["format"] == 2
    assert opened(out, None).fingerprint == opened(path, tokenizer).fingerprint
    with pytest.raises(InputError, match="another chat template"):
        opened(out, str(chats.write_tokenizer(tmp_path / "other", chats.REWRITING)))


def test_several_files_are_one_data_set_whose_last_conversations_are_held_out(tmp_path, tokenizer):
    files = [write_lines(tmp_path / f"{n}.jsonl", [{"prompt": n, "completion": c} for c in "xy"]) for n in "abc"]
    assert main(["prepare", str(files[1]), "--tokenizer", tokenizer, "--out", str(tmp_path / "b")]) == 0
    more = {"tokenizer": tokenizer, "separate_documents": True, "validation_fraction": 0.3}
    found = corpus(files[0], tmp_path / "b", files[2], context=60, **more)
    assert spelled(found.train, tokenizer) == [f"user:{n}.assistant:[{c}.]" for n in "ab" for c in "xy"]
    assert spelled(found.validation, tokenizer) == [f"user:c.assistant:[{c}.]" for c in "xy"]


def test_a_mix_deals_windows_of_both_kinds_and_text_starts_again_after_each_end(tmp_path, tokenizer):
    conversations = chats.sums(tmp_path / "a.jsonl")
    text = write_lines(tmp_path / "b.jsonl", [{"text": "abcd"}] * 30)
    more = {"context": 30, "tokenizer": tokenizer, "separate_documents": True, "start_token": True}
    ids, weights, positions = corpus(conversations, text, weights=[1, 1], **more).batch(0, np.arange(8))
    is_text = weights.all(1)
    assert is_text.tolist() == [False, True] * 4 and (ids[~is_text, 0] == chats.TURN).all()
    assert ids[1, :7].tolist() == [chats.START, *b"abcd", 256, chats.START]
    assert positions[1].tolist() == [0, 1, 2, 3, 4, 5] * 5
    with pytest.raises(InputError, match=r"its own entry and add --data\.weights"):
        corpus(conversations, text, **more)


def test_a_line_with_a_text_field_is_text_as_it_always_was(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"prompt": "abc", "completion": "d", "text": "efg"}] * 3)
    for field, first in ("text", b"efg"), ("prompt", b"abc"):
        assert corpus(path, field=field).train.batch(np.array([0])).ids[0, :3].tolist() == list(first)


def test_a_line_with_text_and_messages_is_text_with_a_warning_unless_the_field_says_otherwise(
    tmp_path, tokenizer, capsys
):
    path = write_lines(tmp_path / "a.jsonl", [{"text": "a title", "messages": turns("a", "b")}])
    assert not corpus(path).conversations and "set the field to messages" in capsys.readouterr().err
    assert spelled(opened(path, tokenizer, field="messages").train, tokenizer) == ["user:a.assistant:[b.]"]
