"""Import and export, without transformers or a network."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models

import jaxhp
from jaxhp.base.config import families
from jaxhp.base.errors import InputError
from jaxhp.data.tokenizers.tokenizer import load_tokenizer
from jaxhp.models.gpt import types_of
from jaxhp.models.hf import weights as hf_weights
from jaxhp.models.hf.places import places_of
from jaxhp.models.hf.written_config import config_for
from jaxhp.run.load.model_source import find_model
from jaxhp.run.load.starting import load_weights
from tests import tiny

FAMILIES = {
    "gpt2": {"model__layers": 2},
    "llama": {"model__layers": 2, "model__family": "llama", "model__kv_heads": 2, "model__tie_embeddings": False},
}


def write(folder, family):
    program = tiny.program(**FAMILIES[family])
    arch, weights = program.recipe.model.arch, tiny.random_weights(program)
    places = places_of(hf_weights.shapes_of(types_of(arch)), families.FAMILIES[family])
    hf_weights.write_weights(folder, places, types_of(arch), lambda _: weights, {})
    (folder / "config.json").write_text(json.dumps(config_for(arch)[1]))
    return weights


@pytest.mark.parametrize("family", FAMILIES)
def test_sharded_files_load_straight_onto_a_mesh(tmp_path, family, monkeypatch):
    monkeypatch.setattr(hf_weights, "SHARD_BYTES", 40_000)
    weights = write(tmp_path, family)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    program = tiny.program("fsdp=2,pipe=2,tensor=2", **FAMILIES[family])
    for name, found in tiny.logical(program, load_weights(find_model(tmp_path), program)[0]).items():
        np.testing.assert_array_equal(found, weights[name], err_msg=name)


def test_keys_without_a_prefix_masks_and_bfloat16_load(tmp_path):
    weights, path = write(tmp_path, "gpt2"), tmp_path / "model.safetensors"
    tensors = {key.removeprefix("transformer."): a.astype(ml_dtypes.bfloat16) for key, a in load_file(path).items()}
    save_file(tensors | {"h.0.attn.bias": np.ones((1, 1, 16, 16), np.float32)}, path)
    expected = weights["blocks.1.attn.value.kernel"].astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(jaxhp.load(tmp_path).module.blocks[1].attn.value.kernel[...], expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t.pop("model.norm.weight"), "no tensor model.norm.weight"),
        (lambda t: t.update({"model.norm.weight": np.ones(3, "f4")}), r"model.norm.weight is F32 \[3\]"),
        (lambda t: t.update({"model.layers.0.self_attn.q_proj.bias": np.ones(32, "f4")}), "q_proj.bias, which"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(tmp_path, damage, message):
    write(tmp_path, "llama")
    damage(tensors := load_file(tmp_path / "model.safetensors"))
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=message):
        _ = jaxhp.load(tmp_path).module


def test_an_output_layer_that_the_config_wrongly_calls_tied_is_refused(tmp_path):
    write(tmp_path, "gpt2")
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file(tensors | {"lm_head.weight": 2 * tensors["transformer.wte.weight"]}, path)
    with pytest.raises(InputError, match="tie_word_embeddings"):
        _ = jaxhp.load(tmp_path).module


def test_a_start_token_is_known_and_can_be_left_out_of_a_saved_tokenizer(tmp_path):
    spec = json.loads(Tokenizer(models.WordLevel({"a": 0, "<s>": 1, "</s>": 2}, unk_token="a")).to_str())
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    spec["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [start, text],
        "pair": [start, text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
    tokenizer = load_tokenizer(str(tmp_path))
    assert (tokenizer.start, tokenizer.encode("a").tolist()) == ((1,), [0])
    tokenizer.save(tmp_path / "saved", adds_start=False)
    saved = load_tokenizer(str(tmp_path / "saved"))
    assert (saved.start, saved.identity) == ((), tokenizer.identity)


def test_a_cached_sharded_model_loads_offline(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--some--model", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    monkeypatch.setattr(hf_weights, "SHARD_BYTES", 40_000)
    weights = write(snapshot, "llama")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    np.testing.assert_array_equal(jaxhp.load("some/model").module.tokens.embedding[...], weights["tokens.embedding"])
    with pytest.raises(InputError, match="cannot be fetched"):
        jaxhp.load("some/other")
