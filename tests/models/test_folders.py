"""A model's folder, or its name, means what it means to transformers."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import errors
from safetensors.numpy import load_file, save_file

import jaxhp
from jaxhp.base.errors import InputError
from jaxhp.cli import main
from jaxhp.data.tokenizers.tokenizer import load_tokenizer
from jaxhp.models.hf import weights as hf_weights
from jaxhp.run.load.model_source import find_model
from tests import chats, runs

TUNE = "--lora.rank 2 --model.context 16 --batch.size 2 --steps 1 --mesh 1x1x1"


@pytest.fixture
def base(tmp_path):
    return chats.write_model(tmp_path / "base")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_head_that_the_config_calls_tied_is_compared_to_its_last_row(base, monkeypatch):
    monkeypatch.setattr(hf_weights, "_COMPARED_ROWS", 64)
    edit(base / "config.json", tie_word_embeddings=True)
    tensors = load_file(base / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    save_file(tensors, base / "model.safetensors")
    assert jaxhp.load(base).module.head is None
    tensors["lm_head.weight"][-1, -1] += 1
    save_file(tensors, base / "model.safetensors")
    with pytest.raises(InputError, match="tie_word_embeddings"):
        _ = jaxhp.load(base).module


@pytest.mark.parametrize(
    ("stated", "given", "expected"),
    [
        ({"do_sample": True, "temperature": 0.6}, {}, {"temperature": 0.6, "top_k": 50, "tokens": 100}),
        ({"do_sample": True, "top_k": 3, "max_new_tokens": 7}, {"top_k": 0}, {"top_k": 0, "tokens": 7}),
        ({"temperature": 0.6, "repetition_penalty": 1.3}, {}, {"temperature": 0, "repetition_penalty": 1.3}),
        ({"temperature": 0.6, "num_beams": 1, "top_p": None}, {"seed": 1}, {"temperature": 0.6, "top_k": 0}),
        ({"stop_strings": "Q:"}, {}, {"stop": ["Q:"]}),
        (None, {}, {"temperature": 1, "top_k": 0}),
        ({"num_beams": 4}, {}, "have num_beams"),
        ({"top_p": "high"}, {}, "generation settings .* are wrong"),
    ],
    ids=str,
)
def test_the_generation_config_gives_the_defaults_of_sample(base, monkeypatch, stated, given, expected):
    calls, path = [], base / "generation_config.json"
    path.write_text(json.dumps(stated)) if stated else path.unlink()
    monkeypatch.setattr("jaxhp.run.load.writer.Writer.stream", lambda *call: calls.append(call) or ())
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            jaxhp.load(base).sample("a", **given)
        return
    jaxhp.load(base).sample("a", **given)
    [(*_, options)] = calls
    assert expected.items() <= (vars(options.sampling) | vars(options)).items()


@pytest.mark.slow
def test_a_repetition_penalty_and_suppressed_tokens_give_the_text_of_transformers(base):
    transformers = pytest.importorskip("transformers")
    plain = jaxhp.load(base).sample("abab", 12, temperature=0)
    stated = {"repetition_penalty": 1.8, "suppress_tokens": list(range(128, chats.VOCAB)), "max_new_tokens": 12}
    (base / "generation_config.json").write_text(json.dumps(stated))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    ids = transformers.AutoModelForCausalLM.from_pretrained(base).generate(**tokenizer("abab", return_tensors="pt"))
    assert jaxhp.load(base).sample("abab") == tokenizer.decode(ids[0, 1:]) != plain


def test_the_tokenizers_other_files_pass_through_a_run_to_its_export(base, text, tmp_path):
    (base / "tokenizer.model").write_bytes(b"\0pieces")
    (base / "additional_chat_templates").mkdir()
    (base / "additional_chat_templates/tool_use.jinja").write_text("tools")
    more = chats.write_tokenizer(tmp_path / "more", more=["<a>"])
    (more / "chat_template.jinja").unlink()
    edit(more / "tokenizer_config.json", chat_template=None)
    assert (
        main(f"train --init {base} --data.train {text} --data.tokenizer {more} {TUNE} --out {tmp_path}/r".split()) == 0
    )
    shutil.rmtree(base)
    export = jaxhp.load(tmp_path / "r").export(tmp_path / "export")
    assert (export / "tokenizer.model").read_bytes() == b"\0pieces"
    config = json.loads((export / "tokenizer_config.json").read_text())
    assert config["added_tokens_decoder"][str(chats.VOCAB)]["content"] == "<a>"
    assert load_tokenizer(str(export)).chat_templates == {"default": chats.CHATML, "tool_use": "tools"}


def test_a_run_is_refused_in_a_models_folder_and_one_that_is_there_already_is_what_opens(base, text, tmp_path, refusal):
    before = sorted(base.iterdir())
    assert "holds a model" in refusal(f"train --init {base} --data.train {text} {TUNE} --out {base}".split())
    assert sorted(base.iterdir()) == before
    runs.train(tmp_path / "run", text, "--steps 1")
    shutil.copytree(tmp_path / "run", base, dirs_exist_ok=True)
    assert find_model(base).manifest.step == 1


def test_an_adapter_is_refused_for_a_base_that_has_changed(base, text, tmp_path, refusal, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(f"train --init base --data.train {text} {TUNE} --out run".split()) == 0
    adapter = jaxhp.load("run").export("adapter", adapter=True)
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    config = (base / "config.json").read_text()
    edit(base / "config.json", rms_norm_eps=0.5)
    assert "has changed since the run began" in refusal(["export", "run", "--adapter", "--out", "again"])
    (base / "config.json").write_text(config)
    save_file({key: 2 * a for key, a in load_file(base / "model.safetensors").items()}, base / "model.safetensors")
    assert "has changed since the run began" in refusal(["export", "run", "--adapter", "--out", "again"])
    assert "an adapter for other weights" in refusal(["export", adapter, "--out", "again"])
    assert main(["export", "run", "--out", "merged"]) == 0


@pytest.fixture
def hub(base, tmp_path, monkeypatch):
    """Serves `some/model` in place of the library's download, and moves its main branch after the first file."""
    hub = SimpleNamespace(main="a" * 40, asked=[], failures={})
    snapshots = tmp_path / "models--some--model/snapshots"
    shutil.copytree(base, snapshots / hub.main)

    def download(repository, filename, revision):
        path, hub.main = snapshots / (revision or hub.main) / filename, "b" * 40
        hub.asked.append(path.parent)
        if filename in hub.failures:
            raise hub.failures[filename]
        if not path.exists():
            raise errors.RemoteEntryNotFoundError.__new__(errors.RemoteEntryNotFoundError)
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    return hub


def test_a_name_stands_for_one_commit_which_the_adapter_records(hub, text, tmp_path):
    assert main(f"train --init some/model --data.train {text} {TUNE} --out {tmp_path}/run".split()) == 0
    adapter = jaxhp.load(tmp_path / "run").export(tmp_path / "adapter", adapter=True)
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("some/model", "a" * 40)
    np.testing.assert_array_equal(
        *(jaxhp.load(m).module.head.embedding[...] for m in (adapter, f"some/model@{'a' * 40}"))
    )
    assert hub.asked and all("b" * 40 not in path.parts for path in hub.asked)


def test_a_file_that_cannot_be_fetched_is_not_taken_for_one_that_the_model_lacks(hub, tmp_path):
    name = f"some/model@{'a' * 40}"
    hub.failures["generation_config.json"] = errors.LocalEntryNotFoundError("the connection dropped")
    (snapshot := tmp_path / "models--some--model/snapshots" / ("a" * 40) / "generation_config.json").unlink()
    with pytest.raises(InputError, match=r"generation_config\.json cannot be fetched.*HF_HUB_OFFLINE"):
        find_model(name)
    (mark := snapshot.parents[2] / ".no_exist" / ("a" * 40) / snapshot.name).parent.mkdir(parents=True)
    mark.touch()
    assert "generation" not in find_model(name).provenance
    hub.failures["config.json"] = errors.GatedRepoError.__new__(errors.GatedRepoError)
    with pytest.raises(InputError, match=r"gated.*HF_TOKEN"):
        find_model(name)
