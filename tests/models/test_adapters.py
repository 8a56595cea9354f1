"""Adapters that peft writes, and those that it reads."""

import json
import shutil

import numpy as np
import pytest

import jaxhp
from jaxhp.base.errors import InputError
from jaxhp.cli import main
from tests import chats, runs
from tests.imported import assert_same_logits, logits_of

pytestmark = pytest.mark.slow
TUNE = "--model.context 64 --batch.size 4 --steps 3 --optimizer.lr 0.02 --precision.compute float32 --mesh 1x1x1"
OPTIONS = {
    "patterns": {"rank_pattern": {"1.mlp.up_proj": 5}, "alpha_pattern": {"q_proj": 11}, "use_rslora": True},
    "some layers": {"target_modules": ["v_proj"], "layers_to_transform": [1], "trainable_token_indices": [9, 3]},
    "tables": {"target_modules": ["embed_tokens", "lm_head", "o_proj"]},
    "whole modules": {"modules_to_save": ["lm_head", "norm"], "bias": "all"},
}


@pytest.fixture(scope="module")
def libraries():
    return [pytest.importorskip(name) for name in ("torch", "transformers", "peft")]


def write_base(libraries, folder, family):
    """GPT-2 has biases, one table, and three of our layers in one tensor. Qwen2 is tied too."""
    if family == "gpt2":
        sizes = {"vocab_size": chats.VOCAB, "n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.2}
        model = libraries[1].GPT2LMHeadModel(libraries[1].GPT2Config(**sizes))
    else:
        make = pytest.importorskip("tests.models.families.make")
        model = make.random_model(family, vocab_size=chats.VOCAB, max_position_embeddings=64)
    model.save_pretrained(folder)
    return chats.write_tokenizer(folder)


def write_adapter(libraries, base, folder, **options):
    torch, transformers, peft = libraries
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", **{"r": 2, "lora_alpha": 3, "target_modules": "all-linear"} | options
    )
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    torch.manual_seed(1)
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.data.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt2", {"bias": "all"}), *((family, OPTIONS[name]) for name in OPTIONS for family in ("llama", "qwen2"))],
    ids=["gpt2", *(f"{name}, {tables}" for name in OPTIONS for tables in ("two tables", "tied"))],
)
def test_an_adapter_and_its_export_give_the_logits_of_peft(libraries, tmp_path, family, options):
    _, transformers, peft = libraries
    adapter = write_adapter(
        libraries, write_base(libraries, tmp_path / "base", family), tmp_path / "adapter", **options
    )
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(adapter), adapter)
    merged = jaxhp.load(adapter).export(tmp_path / "merged")
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(merged), adapter)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora is True"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"lora_alpha": float("nan")}, "lora_alpha is nan"),
        ({"of_a_later_peft": 3}, "of_a_later_peft"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/no/such/folder"}, "whose base model cannot be loaded"),
        ({"base_model_name_or_path": "other"}, "does not fit its base model"),
    ],
)
def test_an_adapter_that_would_compute_something_else_is_refused_by_name(
    libraries, tmp_path, monkeypatch, changes, message
):
    monkeypatch.chdir(tmp_path)
    write_base(libraries, tmp_path / "other", "mistral")
    path = (
        write_adapter(libraries, write_base(libraries, tmp_path / "base", "llama"), tmp_path / "a")
        / "adapter_config.json"
    )
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        jaxhp.load(path.parent)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_stage_after_stage_gives_one_adapter_on_the_first_base_with_its_new_tokens(libraries, tmp_path, family):
    torch, transformers, peft = libraries
    first = write_adapter(
        libraries, write_base(libraries, tmp_path / "base", family), tmp_path / "first", **OPTIONS["some layers"]
    )
    data, more = chats.sums(tmp_path / "sums.jsonl", 8), chats.write_tokenizer(tmp_path / "more", more=["<a>", "<b>"])
    shutil.copy(tmp_path / "base/config.json", more)  # by which transformers chooses the tokenizer's class
    third = f"--init {tmp_path}/second --lora.rank 4 --lora.alpha 1"
    stages = {"second": f"--init {first} --data.tokenizer {more} --lora.rank 3", "third": third}
    for name, start in (stages | {"still": f"{third} --optimizer.lr 1e-12"}).items():
        words = f"train {TUNE} {start} --data.train {data} --data.validation {data} --out {tmp_path / name}"
        assert main(words.split()) == 0
    before = jaxhp.load(tmp_path / "second").evaluate(data, context=64).loss
    assert runs.metrics(tmp_path / "still")[-1]["val_loss"] == pytest.approx(before, rel=1e-5)
    assert runs.metrics(tmp_path / "third")[-1]["val_loss"] < before

    adapter = jaxhp.load(tmp_path / "third").export(tmp_path / "adapter", adapter=True)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    assert_same_logits(theirs, tmp_path / "third")
    merged = jaxhp.load(tmp_path / "third").export(tmp_path / "merged")
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(merged), tmp_path / "third")
    tokens = np.array([[3, chats.VOCAB, chats.VOCAB + 1, 9]])
    for ours in tmp_path / "third", adapter:
        np.testing.assert_allclose(
            theirs(torch.tensor(tokens)).logits.detach(), logits_of(jaxhp.load(ours).module, tokens), atol=1e-4
        )


@pytest.mark.parametrize(("family", "targets"), [("qwen3_moe", "all-linear"), ("mixtral", "mlp.up")])
def test_adapters_on_experts_give_the_runs_logits_in_peft_and_here(libraries, tmp_path, family, targets):
    *_, peft = libraries
    base, data = write_base(libraries, tmp_path / "base", family), chats.sums(tmp_path / "sums.jsonl", 8)
    words = f"train {TUNE} --init {base} --lora.rank 3 --lora.alpha 5 --lora.targets {targets} --out {tmp_path}/run"
    assert main(f"{words} --data.train {data} --data.validation {data}".split()) == 0
    adapter = jaxhp.load(tmp_path / "run").export(tmp_path / "adapter", adapter=True)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    for ours in tmp_path / "run", adapter:
        assert_same_logits(theirs, ours)
    with theirs.disable_adapter(), pytest.raises(AssertionError):
        assert_same_logits(theirs, adapter)
