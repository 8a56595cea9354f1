import json
import random
import subprocess
import sys

import pytest

from jaxhp.data.tokenizers import pieces
from jaxhp.data.tokenizers.tokenizer import load_tokenizer
from tests.data.files import ids, small_bpe

TEXT = " the naïve  is\r\n\t数据 🙂 12345 . <|endoftext|> \x7f\xad"
HUB = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "google-bert/bert-base-multilingual-cased"]


@pytest.fixture(params=["bytes", "small"])
def tokenizer(request, tmp_path):
    return load_tokenizer(small_bpe(tmp_path / "source") if request.param == "small" else "bytes")


def test_a_saved_tokenizer_is_the_same_one(tmp_path, tokenizer):
    tokenizer.save(tmp_path / "saved")
    for name in tmp_path / "saved", tmp_path / "saved/tokenizer.json":
        copy = load_tokenizer(str(name))
        assert (copy.identity, copy.vocab, copy.eot) == (tokenizer.identity, tokenizer.vocab, 256)
        assert copy.decode(tokenizer.encode(TEXT)) == TEXT


def test_decoding_tolerates_part_of_a_character_and_unknown_ids(tokenizer):
    assert tokenizer.decode([*tokenizer.encode("a数")[:-1], 10**6, -1]) == "a\ufffd"


def test_identity_follows_what_a_tokenizer_does_and_not_how_it_is_written(tmp_path):
    first = load_tokenizer(small_bpe(tmp_path))
    spec = json.loads((tmp_path / "tokenizer.json").read_text())
    spec["model"] |= {"merges": [" ".join(pair) for pair in spec["model"]["merges"]], "byte_fallback": False}
    spec["truncation"] = {"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    del spec["pre_tokenizer"]["use_regex"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec, sort_keys=True))
    second = load_tokenizer(str(tmp_path))
    assert second.identity == first.identity and second.encode(TEXT).tolist() == first.encode(TEXT).tolist()
    assert load_tokenizer(small_bpe(tmp_path, "prefixed")).identity != first.identity


def test_the_end_of_text_and_the_chat_template_are_kept(tmp_path):
    small_bpe(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "the"}}))
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    load_tokenizer(str(tmp_path)).save(tmp_path / "saved")
    assert load_tokenizer(str(tmp_path / "saved")).eot == 260
    assert json.loads((tmp_path / "saved/tokenizer_config.json").read_text())["chat_template"] == "{{ messages }}"


def test_the_data_package_imports_no_jax():
    code = "import sys, jaxhp.data.find.sources, jaxhp.cli.prepare; exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [None, "gpt2", "llama"])
@pytest.mark.parametrize("name", ["bytes", *HUB])
def test_transformers_loads_a_saved_tokenizer(tmp_path, name, model_type):
    transformers = pytest.importorskip("transformers")
    tokenizer = load_tokenizer(name)
    tokenizer.save(tmp_path)
    if model_type:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs.encode(TEXT, add_special_tokens=False) == tokenizer.encode(TEXT).tolist()
    assert (theirs.eos_token_id, len(theirs)) == (tokenizer.eot, tokenizer.vocab)
    assert load_tokenizer(str(tmp_path)).identity == tokenizer.identity


@pytest.mark.slow
@pytest.mark.parametrize("name", HUB)
def test_real_tokenizers_give_the_ids_of_the_whole_text(tmp_path, monkeypatch, name):
    monkeypatch.setattr(pieces, "PIECE", 400)
    words = [*TEXT, "the ", "isn't", "\n\n", "    ", "2024", "<|endoftext|>", "。"]
    (tmp_path / "a.txt").write_text(text := "".join(random.Random(0).choices(words, k=100_000)))
    assert ids(tmp_path / "a.txt", tokenizer=name) == load_tokenizer(name).encode(text).tolist()
