"""The same conversations as `messages`, ShareGPT and Alpaca, in every kind of file, as its own library writes it."""

import csv
import gzip
import json

import numpy as np
import pytest

from jaxhp.base.config.settings import DataSettings
from jaxhp.base.errors import InputError
from jaxhp.data.find.inputs import find_inputs
from jaxhp.data.find.sources import open_corpus
from jaxhp.data.formats import tables
from jaxhp.data.formats.records import records
from jaxhp.data.tokenizers.tokenizer import load_tokenizer
from tests import chats
from tests.chats import turns, write_lines
from tests.data.files import corpus, ids

ALPACA = [
    {"instruction": "Add, then stop;", "input": "1\t2\n\n3", "output": 'It\'s "6".\n', "system": "", "history": []},
    {"instruction": "007", "input": "NA", "output": "1e5", "system": "null", "history": []},
    {"instruction": " naïve 𝄞\u2028\x85", "input": "", "output": '["a"]', "system": "", "history": [["a", "b\\n"]]},
    {"instruction": "", "input": "TRUE", "output": "", "system": "Be brief.", "history": [["c", "d"], ["e", "f"]]},
]
SAID = [
    ("", ["Add, then stop;\n\n1\t2\n\n3", 'It\'s "6".\n']),
    ("null", ["007\n\nNA", "1e5"]),
    ("", ["a", "b\\n", " naïve 𝄞\u2028\x85", '["a"]']),
    ("Be brief.", ["c", "d", "e", "f", "TRUE", ""]),
]


def sharegpt(texts, reply="gpt"):
    return [{"from": ("human", reply)[n % 2], "value": text} for n, text in enumerate(texts)]


FORMS = {
    "messages": [{"messages": [{"role": "system", "content": s}] * bool(s) + turns(*texts)} for s, texts in SAID],
    "sharegpt": [{"conversations": [{"from": "system", "value": s}] * bool(s) + sharegpt(texts)} for s, texts in SAID],
    "sharegpt with a system column": [{"system": s, "conversations": sharegpt(texts, "chatgpt")} for s, texts in SAID],
    "alpaca": ALPACA,
}


def table(path, rows, encoding="utf-8", newline="", above="", below="", extra=(), **dialect):
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", encoding=encoding, newline=newline) as file:
        file.write(above)
        writer = csv.writer(file, **dialect)
        writer.writerow([*rows[0], *extra])
        for row in rows:
            writer.writerow([*(cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()), *extra])
        file.write(below)
    return path


def frame(rows):
    return pytest.importorskip("pandas").DataFrame(rows)


def data_set(rows, **options):
    return pytest.importorskip("datasets").Dataset.from_list(rows, **options)


WRITERS = {
    "a.json": lambda path, rows: path.write_text(json.dumps(rows, indent=1)),
    "plain.csv": table,
    "packed.CSV.gz": table,
    "quoted.tsv": lambda path, rows: table(path, rows, delimiter="\t", quoting=csv.QUOTE_ALL),
    "excel.csv": lambda path, rows: table(path, rows, "utf-8-sig", below=",,\r\n\r\n", extra=["", ""]),
    "semicolons.csv": lambda path, rows: table(path, rows, delimiter=";", below=";;\r\n"),
    "declared.csv": lambda path, rows: table(path, rows, "utf-8-sig", above="sep=|\r\n", delimiter="|"),
    "unicode.tsv": lambda path, rows: table(path, rows, "utf-16", delimiter="\t"),
    "windows.csv": lambda path, rows: table(path, rows, newline="\r\n"),  # also in the cells
    "pandas.csv": lambda path, rows: frame(rows).to_csv(path),
    "datasets.csv": lambda path, rows: data_set(rows).to_csv(path),
    "datasets.parquet": lambda path, rows: data_set(rows).to_parquet(path),
    "saved": lambda path, rows: data_set(rows).save_to_disk(path, num_shards=2),
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    template = chats.CHATML.replace("<end>", "{{ message.tool_calls | tojson if message.tool_calls }}<end>")
    return str(chats.write_tokenizer(tmp_path_factory.mktemp("tokenizer"), template))


@pytest.fixture
def learned(tokenizer):
    """Reads a file into its windows of tokens, and the weights of their targets."""

    def read(path, **settings):
        source = corpus(path, tokenizer=tokenizer, context=400, **settings).train
        return [part.tolist() for part in source.batch(np.arange(len(source)))[:2]]

    return read


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("form", FORMS)
def test_the_same_conversations_give_the_same_tokens_and_targets(tmp_path, learned, form, name):
    WRITERS[name](tmp_path / name, FORMS[form])
    assert learned(tmp_path / name) == learned(write_lines(tmp_path / "expected.jsonl", FORMS["messages"]))


@pytest.mark.parametrize("name", ["plain.csv", "pandas.csv", "datasets.csv", "saved", "json.csv"])
def test_tool_calls_and_masks_come_through_a_table(tmp_path, learned, name):
    def row(arguments, train):
        call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"arguments": arguments, "name": "f"}}]}
        return {"messages": [*turns("a"), call, {"role": "tool", "content": "b"}, *turns("c", "d")], "train": train}

    rows = [row({"city": "it's"}, True), row({"days": [1, 2], "hot": False}, True), row({"city": "masked"}, False)]
    as_json = {"json.csv": lambda path, rows: data_set(rows, on_mixed_types="use_json").to_csv(path)}
    (WRITERS | as_json)[name](tmp_path / name, rows)
    assert learned(tmp_path / name) == learned(write_lines(tmp_path / "expected.jsonl", rows[:2]))


@pytest.mark.parametrize("name", ["plain.csv", "pandas.csv", "datasets.csv"])
@pytest.mark.parametrize(
    ("row", "field"),
    [
        ({"prompt": turns("a"), "completion": turns("", "b")[1:]}, "text"),
        ({"prompt": "[1, 2]", "completion": "{'a': 1}"}, "text"),
        ({"input_ids": list(range(90)), "labels": [-100, *range(1, 90)]}, "text"),
        ({"Chosen": turns("a", "b"), "rejected": turns("a", "c")}, "Chosen"),
    ],
)
def test_the_other_forms_of_a_record_come_through_a_table(tmp_path, learned, name, row, field):
    WRITERS[name](tmp_path / name, [row])
    assert learned(tmp_path / name, field=field) == learned(write_lines(tmp_path / "a.jsonl", [row]), field=field)


def test_an_empty_cell_leaves_a_row_to_its_other_columns(tmp_path, learned):
    empty = dict.fromkeys(["text", "messages", "prompt", "completion", "instruction", "output", "weight"], "")
    rows = [{"messages": turns("a", "b")}, {"prompt": "c", "completion": "d"}, {"instruction": "e", "output": "f"}]
    expected = write_lines(tmp_path / "a.jsonl", [{"messages": turns(*pair)} for pair in ("ab", "cd", "ef")])
    assert learned(table(tmp_path / "a.csv", [empty | row for row in rows])) == learned(expected)


@pytest.mark.parametrize("name", ["a.json", "plain.csv"])
def test_alpacas_text_column_wins_unless_the_field_is_messages(tmp_path, learned, capsys, name):
    WRITERS[name](path := tmp_path / name, [row | {"text": "xy", "prompt": "z"} for row in ALPACA])
    assert ids(path) == [*b"xy", 256] * 3 + [*b"xy"]
    assert capsys.readouterr().err.count("For the conversations, set the field to messages") == 1
    assert learned(path, field="messages") == learned(write_lines(tmp_path / "a.jsonl", FORMS["messages"]))
    assert ids(path, field="input")[-4:] == [*b"TRUE"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"output": None}, "output is null, not a string"),
        ({"input": 7}, "input is 7, not a string"),
        ({"history": [["a"]]}, "history is .* not a list of .instruction, output. pairs"),
    ],
)
def test_a_malformed_alpaca_record_is_refused_with_its_line(tmp_path, learned, change, message):
    with pytest.raises(InputError, match=f"line 2: {message}"):
        learned(write_lines(tmp_path / "a.jsonl", [ALPACA[0], ALPACA[0] | change]))


@pytest.mark.parametrize("name", ["plain.csv", "semicolons.csv", "windows.csv", "pandas.csv", "saved"])
def test_a_text_stays_the_text_that_it_is(tmp_path, name):
    texts = ["007", "NA", "", "1e5", "a, b", "text", json.dumps(turns("a")), "long\n" * 60_000]
    WRITERS[name](tmp_path / name, [{"text": text} for text in texts])
    assert ids(tmp_path / name) == [token for text in filter(None, texts) for token in (256, *text.encode())][1:]


@pytest.mark.parametrize(
    "content",
    [
        "\n,,\n Instruction,OUTPUT \na,b\nc,d",
        'instruction, output\na, "b"\nc, d\n',
        "instruction,output\na,b\n\ufeffinstruction,output\nc,d\n",
        'instruction;"notes, if any";output\ra;;b\rc;;d\r',
        "instruction\tnotes, if any\toutput\na\t\tb\nc\t\td\n",
    ],
    ids=["capitals", "spaces", "joined", "a comma in a name", "tabs"],
)
def test_a_table_is_read_as_people_type_it(tmp_path, learned, content):
    (tmp_path / "a.csv").write_bytes(content.encode())
    expected = write_lines(tmp_path / "a.jsonl", [{"messages": turns(*pair)} for pair in ("ab", "cd")])
    assert learned(tmp_path / "a.csv") == learned(expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'prompt,completion\n"a\nb",c\nd,e, f\n', "line 4: it has 3 cells, but the header in line 1 names 2 columns"),
        (b"prompt,completion,,\na,b, c,\n", "line 2: it has 4 cells, but"),
        (b"prompt,completion\na\nb,c\n", "line 2: it has 1 cell, but"),
        (b"My data,\nprompt,completion\na,b\n", r"names 1 column \('My data'\).*nothing above the header"),
        (b"a,b\nc,d\n", r"no field 'text' \(it has 'a', 'b'\).*first row must name its columns"),
        (b"prompt,completion,Prompt\na,b,c\n", "line 1: the header has 'prompt' more than once"),
        (b"prompt;completion,text\na;b,c\n", "line 1: the header has both commas and semicolons"),
        (b'prompt,completion\na,b\nc,"d\ne,f\n', "line 3: a quote is never closed"),
        (b'prompt\tcompletion\n"a" b\tc\n', "line 2: a cell goes on after its closing quote"),
        (b'prompt\tcompletion\n"a\tb\nc\td\ne"\tf\n', "line 2: a cell that begins with .* look like rows"),
        ("prompt,completion\na,é\n".encode("cp1252"), "line 2: the byte at offset 20 is not UTF-8"),
        ("prompt,completion\na,b\n".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        (b"messages\n[{'role': 'user', 'content': 'it's'}]\n", "line 2: messages is not a whole list of messages"),
        (b"messages\n" + str(turns("a" * 40_000)).encode()[:32_767], "Excel cuts a cell at 32,767 characters"),
        (b"prompt,completion,train\na,b,WAHR\n", 'line 2: the train of the record is "WAHR"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ambiguous_table_is_refused_with_the_cause(tmp_path, learned, content, message):
    (tmp_path / "b.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        learned(tmp_path / "b.csv")


def test_a_broken_table_beside_a_whole_one_is_refused_for_its_own_fault(tmp_path, learned):
    table(tmp_path / "a.csv", ALPACA)
    (tmp_path / "b.csv").write_bytes("prompt,completion\na,é\n".encode("cp1252"))
    with pytest.raises(InputError, match=r"b\.csv, line 2: .* not UTF-8"):
        learned(tmp_path)


def test_a_list_that_numpy_shortened_is_refused(tmp_path, learned):
    data_set([{"messages": turns(*"ab" * 501)}]).to_csv(tmp_path / "a.csv")
    with pytest.raises(InputError, match=r"NumPy wrote \.\.\. for the middle"):
        learned(tmp_path / "a.csv")


def test_a_row_past_the_limit_is_refused_before_the_rest_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "LONGEST_ROW", 1000)
    (tmp_path / "a.csv").write_text("text\n" + "short\n" * 500 + '"open\n' + "more\n" * 10**6)
    [source], read = find_inputs([str(tmp_path / "a.csv")], print), []
    with pytest.raises(InputError, match="line 502: the row is longer than the limit of 1,000"):
        list(records(source, ["text"], read.append))
    assert sum(read) < source.size / 10


@pytest.mark.parametrize("form", ["messages", "alpaca"])
def test_excels_unicode_text_is_not_learned_as_text(tmp_path, form):
    with pytest.raises(InputError, match=r"holds a table.*Name it \.tsv"):
        ids(table(tmp_path / "a.txt", FORMS[form], "utf-16", delimiter="\t"))


def test_what_comes_with_a_table_is_left_out(tmp_path):
    for name in "a.csv", "metadata.csv", "load.py":
        (tmp_path / name).write_text(f"text\n{name}\n")
    assert ids(tmp_path) == [*b"a.csv"]


@pytest.mark.parametrize("content", ["text\nfirst one\nsecond\n", "a,b\r\nc,d,e\r\n", "text\tid\nfirst one\t1\n"])
@pytest.mark.parametrize("name", ["a.csv", "."])
def test_a_run_that_learned_a_table_as_text_resumes_on_that_text(tmp_path, capsys, name, content):
    (folder := tmp_path / "data").mkdir()
    (folder / "a.csv").write_bytes(content.encode())
    np.frombuffer(content.encode(), np.uint8).astype("<u2").tofile(tmp_path / "then.bin")
    then = corpus(tmp_path / "then.bin", tokenizer="bytes").fingerprint
    settings = DataSettings(train=folder / name, validation_fraction=0)
    assert open_corpus(settings, load_tokenizer("bytes"), 4, 257, then).fingerprint == then
    assert "older reading" in capsys.readouterr().err


def test_a_table_of_prompts_keeps_all_its_columns(tmp_path):
    rows = [{"id": "007", "prompt": turns("a"), "tags": "[x]"}]
    [source] = find_inputs([str(table(tmp_path / "a.csv", rows))], print)
    assert [record for _, record in records(source, None, int)] == rows
