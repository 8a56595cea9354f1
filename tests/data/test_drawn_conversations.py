"""Drawn conversations under drawn templates: what is trained is learned whole or counted, in every file format."""

import gzip
import itertools
import json
import random
import re
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxhp.data.chat import ChatTemplate, sequences
from jaxhp.data.chat.conversations import ConversationEncoding
from jaxhp.data.chat.messages import read_conversation
from jaxhp.data.chat.targets import common_ids, tokenized
from jaxhp.data.find.inputs import find_inputs
from jaxhp.data.formats.reading import Reading
from jaxhp.data.tokenizers.tokenizer import load_tokenizer
from tests import chats
from tests.data.files import small_bpe

TRAITS = {
    "calls": [None, "encoded", "encoded", "verbatim"],
    "reasoning": [None, "always", "this round", "this round, even if empty", "last"],
    "drops": [None, None, None, "developer", "tool", "tools"],
    "numbered": [False, False, True],  # so that an excerpt is not rendered as the whole is
    "tool ends": ["", ";"],  # while another turn follows, as in Hermes 3's
    "ending": ["", "<|endoftext|>"],
}
FILLER = {"messages": chats.turns("ask", "fill")}  # so that no file is mostly left out
WORD = re.compile(r"w\d+w")


def template_with(traits):
    shown = {
        None: "false",
        "always": "m.thinking",
        "this round": "m.thinking and loop.index0 > user.last",
        "this round, even if empty": "loop.index0 > user.last",
        "last": "m.thinking and loop.index0 == said.last",
    }[traits["reasoning"]]
    arguments = "c.function.arguments | tojson" if traits["calls"] == "encoded" else "'' + c.function.arguments"
    parts = [
        "{% set user = namespace(last=-1) %}{% set said = namespace(last=-1) %}{% for m in messages %}",
        "{% if m.role == 'user' %}{% set user.last = loop.index0 %}{% endif %}",
        "{% if m.role == 'assistant' %}{% set said.last = loop.index0 %}{% endif %}{% endfor %}{{ bos_token }}",
        "{{ tools | tojson if tools }}" * (traits["drops"] != "tools"),
        f"{{% for m in messages %}}{{% if m.role != {str(traits['drops'])!r} %}}",
        "{{ loop.index if m.role == 'user' }}" * traits["numbered"],
        "<turn>{{ m.role }}:",
        f"{{% if m.role == 'assistant' and {shown} %}}<think>{{{{ m.reasoning_content }}}}</think>{{% endif %}}",
        "{{ m.content | trim }}",
        f"{{% for c in m.tool_calls %}}({{{{ c.function.name }}}} {{{{ {arguments} }}}}){{% endfor %}}"
        * bool(traits["calls"]),
        f"{{{{ {traits['tool ends']!r} if m.role == 'tool' and not loop.last }}}}<end>{{% endif %}}{{% endfor %}}",
        f"{{{{ '<turn>assistant:' if add_generation_prompt else {traits['ending']!r} }}}}",
    ]
    return "".join(parts)


class Drawing:
    """Conversations in which no word comes twice, and what should become of each trained turn."""

    def __init__(self, seed):
        self.rng, self._numbers = random.Random(seed), itertools.count()
        self.traits = {name: self.rng.choice(choices) for name, choices in TRAITS.items()}
        self.learned, self.left_out = [], 0  # for each turn: its texts, and the words that must come before them
        self.records = [self._record() for _ in range(8)]

    def _word(self):
        return f"w{next(self._numbers)}w"

    def _text(self):
        return self._word() + self.rng.choice([" ", "\n\n", ' "é" ', " 数 ", " <b> ", "\\"]) + self._word()

    def _record(self):
        record, self._causes, self._is_lost = {"messages": []}, [], False
        self._is_wanted = self.rng.random() < 0.9
        if not self._is_wanted:
            record["label"] = False
        if self.rng.random() < 0.4:
            record["tools"] = [{"function": {"name": self._cause(self._word(), "tools"), "about": "Looks."}}]
        for role in self.rng.choice([[], [], ["system"], ["developer"]]):
            record["messages"].append(self._context(role))
        if self.rng.random() < 0.2:
            record["messages"].append(self._reply())
        for _ in range(self.rng.choice([1, 2, 3, 7])):
            record["messages"].append(self._context("user"))
            for _ in range(self.rng.choice([0, 0, 0, 1, 4])):
                record["messages"] += [self._reply(calls=self.rng.choice([1, 2])), self._context("tool")]
            record["messages"].append(self._reply())
        return record

    def _cause(self, text, kind):
        self._causes.append(text)
        self._is_lost |= self.traits["drops"] == kind
        return text

    def _context(self, role):
        return {"role": role, "content": self._cause(self._text(), role)}

    def _reply(self, calls=0):
        message, texts = {"role": "assistant"}, []
        if reasons := self.rng.random() < 0.3:
            texts.append(message.setdefault(self.rng.choice(["reasoning_content", "thinking"]), self._text()))
        if calls:
            functions = [{"name": self._word(), "arguments": {self._word(): self._word()}} for _ in range(calls)]
            texts += WORD.findall(str(functions))
            written = self.rng.choice([dict, json.dumps])
            message["tool_calls"] = [{"function": one | {"arguments": written(one["arguments"])}} for one in functions]
        elif self.rng.random() < 0.3:
            message["content"] = [{"type": "text", "text": self._text(), "weight": n} for n in (0, 1, 1)]
            self.rng.shuffle(message["content"])
            texts += [part["text"] for part in message["content"] if part["weight"]]
        else:
            texts.append(self._text())
            message["content"] = texts[-1] + self.rng.choice(["", "\n", "<end>"])
        self._is_lost |= bool(calls and not self.traits["calls"])
        if self.rng.random() < 0.2:
            message[self.rng.choice(["weight", "loss_weight"])] = 0
        elif self._is_wanted and (self._is_lost or (reasons and not self.traits["reasoning"])):
            self.left_out += 1
        elif self._is_wanted:
            self.learned.append((texts, list(self._causes)))
        self._causes.append(texts[-1])
        return message


def write_parquet(path, records, messages):
    """`messages` makes the column from a list of each record's."""
    columns = {"messages": messages([record["messages"] for record in records])}
    pq.write_table(pa.table(columns | {key: [one.get(key) for one in records] for key in ("tools", "label")}), path)


def json_typed(lists):
    return pa.array([[json.dumps(message) for message in messages] for messages in lists]).cast(pa.list_(pa.json_()))


def as_structs(lists):
    """A column has one type, so all contents are parts and all arguments are strings."""

    def alike(message):
        functions = [call["function"] for call in message.get("tool_calls", [])]
        calls = [
            one | {"arguments": json.dumps(a)} if isinstance(a := one["arguments"], dict) else one for one in functions
        ]
        content = [{"text": message["content"]}] if isinstance(message.get("content"), str) else message.get("content")
        return message | {"content": content, "tool_calls": [{"function": one} for one in calls]}

    return pa.array([[alike(message) for message in messages] for messages in lists])


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


WRITERS = {
    "a.json": lambda path, records: path.write_text(json.dumps(records, indent=1), "utf-16"),
    "strings.jsonl.gz": lambda path, records: path.write_bytes(
        gzip.compress(
            lines(one | {key: json.dumps(one.get(key, [])) for key in ("messages", "tools")} for one in records)
        )
    ),
    "json.parquet": lambda path, records: write_parquet(path, records, json_typed),
    "structs.parquet": lambda path, records: write_parquet(path, records, as_structs),
}


def encoded(path, tokenizer):
    encoding = ConversationEncoding(find_inputs([str(path)], print), tokenizer, Reading(), int)
    ids = [token for sequence in encoding for token in sequence.tolist()]
    return ids, encoding.index.lengths.tolist(), encoding.index.targets.tolist(), encoding.index.left_out


def drawn(folder, seed):
    drawing = Drawing(seed)
    tokenizer = load_tokenizer(str(chats.write_tokenizer(folder / "tokenizer", template_with(drawing.traits))))
    records = drawing.records + [FILLER] * drawing.left_out
    return drawing, records, tokenizer, encoded(chats.write_lines(folder / "a.jsonl", records), tokenizer)


@pytest.mark.parametrize("seed", range(24))
def test_each_trained_turn_is_learned_whole_after_its_cause_or_is_counted(tmp_path, monkeypatch, seed):
    drawing, records, tokenizer, found = drawn(tmp_path, seed)
    ids, lengths, runs, left_out = found
    starts = [0, *itertools.accumulate(lengths)]
    targets = [tokenizer.decode(ids[start:stop]) for start, stop in runs]
    assert left_out.total() == drawing.left_out
    assert Counter(WORD.findall(" ".join(targets))) == Counter(
        WORD.findall(str([t for t, _ in drawing.learned]).replace("\\n", " "))
    )
    assert "<turn>" not in "".join(targets)
    assert "".join(targets).count("<end>") == len(drawing.learned) + drawing.left_out
    for texts, causes in drawing.learned:
        [start, *_] = [
            next(run[0] for run, target in zip(runs, targets, strict=True) if text in target) for text in texts
        ]
        before = tokenizer.decode(ids[max(one for one in starts if one < start) : start])
        assert all(cause in before for cause in causes)
    for name in random.Random(seed).sample(sorted(WRITERS), 2):
        WRITERS[name](tmp_path / name, records)
        assert encoded(tmp_path / name, tokenizer) == found, name
    monkeypatch.setattr(sequences, "_SHORT", 10**6)
    assert encoded(tmp_path / "a.jsonl", tokenizer) == found, "without excerpts"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_what_datasets_writes_as_parquet_gives_the_same_tokens(tmp_path, seed):
    datasets = pytest.importorskip("datasets")
    _, _, tokenizer, found = drawn(tmp_path, seed)
    datasets.Dataset.from_json(str(tmp_path / "a.jsonl"), cache_dir=str(tmp_path)).to_parquet(tmp_path / "a.parquet")
    assert "arrow.json" in str(pq.read_schema(tmp_path / "a.parquet"))
    assert encoded(tmp_path / "a.parquet", tokenizer) == found


@pytest.mark.parametrize("family", ["gpt2", "prefixed", "llama"])
def test_a_target_begins_where_the_tokens_of_the_text_before_it_part_from_those_of_the_whole(tmp_path, family):
    rng, tokenizer = random.Random(0), load_tokenizer(small_bpe(tmp_path, family))
    text = "".join(rng.choices(["the", "is", "a", " ", "  ", " " * 150, "\n", "é", "<|endoftext|>"], k=900))
    bounds = sorted(rng.sample(range(9, len(text)), 300))
    counts = [common_ids(tokenizer.encode(text[:bound]), tokenizer.encode(text)) for bound in bounds]
    found = tokenized(text, [[span] for span in zip(bounds[::2], bounds[1::2], strict=True)], tokenizer)
    assert found.targets == [
        (start, stop) for start, stop in zip(counts[::2], counts[1::2], strict=True) if start < stop
    ]


def rounds(count, **more):
    return [turn | more for turn in chats.turns(*(f"{n:04}" for n in range(2 * count)))]


def calls(count):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}
    return [
        *chats.turns("Go"),
        *[call, {"role": "tool", "content": "Nothing"}] * count,
        *chats.turns("", "Done", "So?", "No")[1:],
    ]


@pytest.mark.parametrize(
    ("conversation", "reasoning", "expected"),
    [
        (rounds, "this round, even if empty", 1),
        (calls, "this round, even if empty", 1),
        (lambda count: rounds(count, thinking="Hm"), None, 0),
    ],
    ids=["rounds", "calls", "left out"],
)
def test_a_long_conversation_is_one_sequence_and_takes_linear_work(tmp_path, conversation, reasoning, expected):
    traits = {name: choices[0] for name, choices in TRAITS.items()} | {"calls": "encoded", "reasoning": reasoning}
    tokenizer = load_tokenizer(str(chats.write_tokenizer(tmp_path, template_with(traits))))

    def characters(count):
        template, work = ChatTemplate(tokenizer), []
        render, encode = template.render, type(tokenizer).encode_batch
        template.render = lambda *given, **more: work.append(text := render(*given, **more)) or text
        tokenizer.encode_batch = lambda texts: work.extend(texts) or encode(tokenizer, texts)
        read = read_conversation({"messages": conversation(count)}, "text", template)
        assert len(list(sequences.Sequences(read, template))) == expected
        return sum(map(len, work))

    assert characters(160) < 4.2 * characters(40)
