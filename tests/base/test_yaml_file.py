"""What is written is read back, text stays as typed, and data is not mistaken for settings."""

import os
import threading
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxhp.base.config.yaml_file import MAX_BYTES, read_settings, settings_text
from jaxhp.base.errors import InputError


def read(folder, text):
    (folder / "c.yaml").write_text(text, encoding="utf-8")
    return read_settings(folder / "c.yaml")


def test_ten_thousand_named_files_are_read_back(tmp_path):
    names = [f"/srv/corpus/a folder of many texts/{n}.txt" for n in range(10_000)]
    as_released = "steps: 4\ndata:\n  train:\n" + "".join(f"  - {name}\n" for name in names)
    assert settings_text({"steps": 4, "data.train": names}) == as_released
    assert read(tmp_path, as_released) == {"steps": 4, "data.train": names}


@pytest.mark.slow
def test_a_hundred_thousand_files_are_read_back(tmp_path):
    stored = {"data.train": [f"/srv/{n}.txt" for n in range(100_000)]}
    assert read(tmp_path, settings_text(stored)) == stored


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.text(min_size=1) | st.binary(min_size=1).map(os.fsdecode) | st.text("0189.e_-:xo ~=<#'\n", min_size=1))
@example("a\x85b")
@example("a  " * 2000 + "b")
@example("caf\udce9.txt")
@example("null")
@example("<<")
def test_any_name_is_read_back(tmp_path_factory, name):
    stored = {"data.train": [name], "data.validation": [name, name]}
    assert read(tmp_path_factory.getbasetemp(), settings_text(stored)) == stored


@pytest.mark.parametrize("typed", ["1.10", "007", "1e3", "0x10", "1_000", "2024-01-01", "true", ".inf", "="])
def test_text_stays_as_typed(tmp_path, typed):
    found = read(
        tmp_path, f"out: {typed}\ndata:\n  <<: {{field: {typed}}}\n  train: [{typed}]\nprecision.keep-fp32: {typed}"
    )
    assert found == {"out": typed, "data.field": typed, "data.train": [typed], "precision.keep_fp32": [typed]}


def test_nothing_is_still_unset_and_an_alias_is_text_only_where_text_belongs(tmp_path):
    assert read(tmp_path, "init:\nfork: null\noptimizer: {lr: &lr 0.10}\nout: *lr") == {
        "optimizer.lr": 0.1,
        "out": "0.10",
    }


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        ("", "Some plain words of a long book\n"),
        ("", '{"text": "one document"}\n'),
        ("[", '"one document", '),
        ('{"train": [', '"' + "a long document " * 20 + '", '),
    ],
    ids=["text", "JSON Lines", "JSON array", "JSON object"],
)
def test_a_corpus_is_refused_without_being_read_to_its_end(tmp_path, start, repeated):
    os.mkfifo(pipe := tmp_path / "corpus")
    written = []

    def write():
        with suppress(BrokenPipeError), pipe.open("w") as file:
            file.write(start)
            while sum(written) < 8 * MAX_BYTES:
                written.append(file.write(repeated * 100))

    (writer := threading.Thread(target=write)).start()
    with pytest.raises(InputError, match=r"--data\.train|not valid YAML"):
        read_settings(pipe)
    writer.join()
    assert sum(written) < 2 * MAX_BYTES
