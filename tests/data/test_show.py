"""`prepare --show`."""

import re
import sys

import pytest

from jaxhp.cli import main
from jaxhp.data.prepare.prepared import read_prepared
from jaxhp.data.tokenizers.spec import byte_spec
from jaxhp.data.tokenizers.tokenizer import load_tokenizer
from tests import chats
from tests.chats import turns, write_lines
from tests.data.files import tokenizer_file


@pytest.fixture
def show(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(records, count, *more, template=chats.CHATML):
        chats.write_tokenizer(tmp_path / "tokenizer", template)
        write_lines("a.jsonl", records)
        assert main(["prepare", "a.jsonl", "--tokenizer", "tokenizer", "--show", str(count), *more]) == 0
        return capsys.readouterr()

    return run


def test_it_marks_the_targets_and_reads_and_writes_no_more(show, tmp_path):
    records = [{"messages": turns("unanswered")}, {"instruction": "a", "input": "b", "output": "é\n\nc"}, "broken"]
    printed = show(records, 1)
    assert printed.out.splitlines() == [
        "a.jsonl, line 2: 30 tokens, 7 targets",
        r"       | <turn>user\n",
        r"       | a\n",
        r"       | \n",
        r"       | b<end>\n",
        r"       | <turn>assistant\n",
        r"target | é\n",
        r"target | \n",
        r"target | c<end>\n",
        "",
    ]
    assert "left out: 1 conversation with no assistant turn" in printed.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jsonl", "tokenizer"]


def text_of(printed, margin=r"(?:target| {6})"):
    return "".join(re.findall(rf"^{margin} \| (.*)", printed, re.MULTILINE)).replace(r"\n", "\n")


def test_it_shows_the_tokens_and_targets_that_are_written(show, tmp_path):
    masked = ["kept ", {"text": "masked", "weight": 0}, " too"]
    records = [{"messages": turns("a", "hm|b", "c", "d")}, {"messages": turns("e", masked)}]
    printed = show(records, 99, "--out", "out", template=chats.REWRITING).out
    tokens, index = read_prepared(tmp_path / "out")
    [ids], decode = tokens.read([(0, len(tokens))]), load_tokenizer("tokenizer").decode
    assert re.findall(r"line (\d): (\d+) tokens", printed) == list(zip("112", map(str, index.lengths), strict=True))
    assert text_of(printed) == decode(ids)
    assert text_of(printed, "target") == "".join(decode(ids[start:stop]) for start, stop in index.targets)


def test_a_text_is_all_targets_with_its_start_and_its_end(show):
    records = [{"text": text} for text in ("a", "", "<s>b<|endoftext|>", "c" * 5000, "d", "e")]
    printed = show(records, 4, "--start-token").out
    assert text_of(printed, "target") == f"<s>a<|endoftext|><s>b<|endoftext|><s>{'c' * 2000}<s>d<|endoftext|>"
    assert "the first 2,000 characters" in printed


def test_a_target_keeps_the_space_that_a_decoder_drops_at_the_start_of_a_text(show, tmp_path):
    def replacing(old, new):
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    decoder = {"type": "Sequence", "decoders": [replacing("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]}
    model = byte_spec()["model"]
    model["vocab"] = model["vocab"] | {"<|endoftext|>": 256, "▁": 257}
    llamas = {"model": model, "normalizer": replacing(" ", "▁"), "pre_tokenizer": None, "decoder": decoder}
    name = tokenizer_file(tmp_path / "strips", **llamas)
    assert load_tokenizer(name).decode(load_tokenizer(name).encode(" b")) == "b"
    assert "target |  b<" in show([{"prompt": "a", "completion": " b"}], 1, "--tokenizer", name).out


@pytest.mark.parametrize(("is_terminal", "no_color", "coloured"), [(False, "", 0), (True, "", 2), (True, "1", 0)])
def test_only_its_own_colours_act_on_a_terminal(show, monkeypatch, is_terminal, no_color, coloured):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    printed = show([{"messages": turns("\x1b[2J\r\x9b\u202e\ntarget | no", "a\x07\nb")}], 1).out
    plain, count = re.subn("\x1b\\[32m(target .*)\x1b\\[0m", r"\1", printed)
    assert count == coloured and plain.replace("\n", "").isprintable()
    assert r"\x1b[2J\r\x9b\u202e" in plain and text_of(plain, "target") == "a\\x07\nb<end>\n"


def test_it_refuses_what_shows_and_writes_nothing(refusal, text, tmp_path):
    assert "--out is required, unless --show" in refusal(["prepare", text])
    assert "--show is 0" in refusal(["prepare", text, "--show", 0])
    (tmp_path / "a.csv").write_text("text\n")
    assert "has no text" in refusal(["prepare", tmp_path / "a.csv", "--show", 1])
