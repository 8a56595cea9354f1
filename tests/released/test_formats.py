"""What a released version stored still opens, whole.

Each `format-N` folder was written by the release that introduced that format. It holds runs that were stopped halfway,
and in `RUN.unbroken.json` the metrics of the same run left alone. Never rewrite one. When the format changes,
add a folder with a run that uses what is new.
"""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

import jaxhp
from jaxhp.cli import main
from jaxhp.run.store.manifest import FORMAT_VERSION
from jaxhp.run.store.run_directory import RunDirectory
from tests import own, runs, tiny
from tests.released import parts

pytestmark = pytest.mark.every_jax

HERE = Path(__file__).parent
RUNS = {  # and their data
    "format-1/run": ["format-1/prepared"],
    "format-1/llama-experts": ["format-1/prepared-documents"],
    "format-1/fork": ["format-1/prepared-documents"],
    "format-2/mixed": ["format-1/documents.jsonl", "format-1/prepared"],  # a fork of format-1/run, with a second source
    "format-2/lora": ["format-2/prepared-chats"],
    "format-2/muon": ["format-1/prepared"],
    "format-2/own-model": [],
    "format-2/custom-gpt": ["format-1/prepared"],
    "format-2/exact": ["format-1/prepared"],  # begun on two replicas
    # Today's reading differs: a long conversation, masks, a dropped call, doubled tokens, and a folder's test/.
    "format-2/raw": ["format-2/raw-chats.jsonl", "format-2/raw-texts"],
    "format-3/exact": ["format-1/prepared"],  # the same, with a signature and `parallel.attention`
    "format-3/rows": ["format-2/prepared-chats"],  # a second LoRA stage with `lora.tokens`, and `frozen/` in parts
}
CODE = {"format-2/own-model": parts.own_model, "format-2/custom-gpt": parts.custom_gpt}


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(HERE / "format-1", tmp_path / "released")


def test_every_format_has_a_run():
    assert {name.partition("/")[0] for name in RUNS} == {f"format-{n + 1}" for n in range(FORMAT_VERSION)}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_with_the_recorded_metrics(tmp_path, name):
    run = shutil.copytree(HERE / name, tmp_path / "run")
    data = {"data": {"train": [HERE / path for path in RUNS[name]]}} if RUNS[name] else {}
    mesh = "2x1x1" if name == "format-3/exact" else "1x1x1"  # other replicas would need this processor's bits
    with own.default_promotion() if name in CODE else nullcontext():
        jaxhp.train(jaxhp.Config(out=run, mesh=mesh, **data), **CODE.get(name, dict)())
    found, expected = runs.metrics(run), json.loads((HERE / f"{name}.unbroken.json").read_text())
    assert len(found) == len(expected)
    for line, recorded in zip(found, expected, strict=True):
        assert line.keys() >= recorded.keys()
        for key, value in recorded.items():
            if key != "checksum":  # bits belong to one processor and one version of JAX
                assert line[key] == (value and pytest.approx(value, rel=1e-5, abs=0)), f"{key} of step {line['step']}"


def test_a_fork_of_a_lora_run_resumes_with_the_frozen_weights_that_it_began_with(tmp_path):
    """The parent rounded them to the nearest."""
    data = {"train": [HERE / "format-2/prepared-chats"]}
    fork = {
        "fork": HERE / "format-2/lora",
        "steps": 2,
        "mesh": "1x1x1",
        "data": data,
        "precision": {"compute": "bfloat16"},
    }
    for name, stops in {"whole": [2], "parts": [1, 2]}.items():
        for stop in stops:
            jaxhp.train(jaxhp.Config(out=tmp_path / name, stop_after=stop, **fork))
    runs.assert_same_checkpoint(*(tmp_path / name / "checkpoints/2" for name in ("whole", "parts")))


def test_a_run_keeps_its_older_reading_only_of_the_same_files(tmp_path, capsys):
    run, names = shutil.copytree(HERE / "format-2/raw", tmp_path / "run"), RUNS["format-2/raw"]
    for _ in range(2):  # the second start finds a checkpoint of today's format
        jaxhp.train(jaxhp.Config(out=run, stop_after=4, data={"train": [HERE / name for name in names]}))
        said = capsys.readouterr().err
        assert said.count("older reading") == 1 and "left out of training" not in said
    (fewer := tmp_path / "fewer.jsonl").write_text((HERE / names[0]).read_text().partition("\n")[2])
    with pytest.raises(jaxhp.InputError, match="another run"):
        jaxhp.train(jaxhp.Config(out=run, data={"train": [fewer, HERE / names[1]]}))


def test_a_checkpoint_evaluates_and_samples_as_it_did(released):
    model = jaxhp.load(released / "llama-experts")
    evaluation = model.evaluate(released / "prepared-documents", mesh="1x1x1")
    assert (evaluation.loss, evaluation.tokens) == (pytest.approx(3.993053, rel=1e-5), 800)
    assert model.sample("3 times", 8, temperature=0) == "3 times is 30 is 30 is 2"


def test_the_same_documents_are_prepared_into_the_same_tokens(released):
    then, now = released / "prepared-documents", released / "again"
    words = ["prepare", released / "documents.jsonl", "--tokenizer", then / "tokenizer.json", "--out", now]
    assert main(list(map(str, words))) == 0
    assert (now / "tokens.bin").read_bytes() == (then / "tokens.bin").read_bytes()


def test_the_same_conversations_are_prepared_into_the_same_tokens(tmp_path):
    then, now = HERE / "format-2/prepared-chats", tmp_path / "again"
    words = ["prepare", HERE / "format-2/chats.jsonl", "--tokenizer", then, "--out", now]
    assert main(list(map(str, words))) == 0
    assert (now / "tokens.bin").read_bytes() == (then / "tokens.bin").read_bytes()


@pytest.mark.parametrize(("family", "names"), json.loads((HERE / "parameter-names.json").read_text()).items())
def test_each_family_names_its_parameters_as_checkpoints_do(family, names):
    experts = {"model__experts": 4} if any("router" in name for name in names) else {}
    recipe = tiny.recipe(model__family=family, model__layers=1, model__tie_embeddings=False, **experts)
    assert sorted(tiny.declared(recipe)) == names


def test_an_older_releases_exact_steps_are_not_held_to_this_ones_bits(tmp_path, capsys):
    run, data = shutil.copytree(HERE / "format-2/exact", tmp_path / "run"), {"train": [HERE / "format-1/prepared"]}
    jaxhp.train(jaxhp.Config(out=run, data=data, checkpoint={"keep": 0}))
    assert "the run had an older release of jaxhp" in capsys.readouterr().err
    assert RunDirectory(run).newest_manifest().changed_after == 3
    before, after = jaxhp.replay(run, 1, 3, config=jaxhp.Config(data=data)), jaxhp.replay(run, 4)
    assert before.ok and before.tolerance > 0 and after.ok and after.tolerance == 0
