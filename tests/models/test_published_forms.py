"""Models as they are published: inside one that reads images, quantised, or stretched by YaRN."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxhp
from jaxhp.base.errors import InputError
from jaxhp.core.outline import RopeScaling
from jaxhp.models.hf.written_config import config_for
from tests import chats, runs
from tests.imported import assert_same_logits, weights_of
from tests.models.test_families import FAMILIES, FOLDER, rewritten

pytestmark = pytest.mark.slow
torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
make, peft = pytest.importorskip("tests.models.families.make"), pytest.importorskip("peft")

VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
UNIFIED_VISION = {"mm_embed_dim": 8, "output_proj_dims": 8, "mm_posemb_size": 4, "patch_size": 2}
WRAPPERS = {
    "gemma3_text": ("gemma3", VISION | {"image_size": 8, "patch_size": 2}, {"mm_tokens_per_image": 4}),
    "gemma4_text": ("gemma4", VISION | {"num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4}, {}),
    "gemma4_unified_text": ("gemma4_unified", UNIFIED_VISION, {}),
    "ministral3": ("mistral3", VISION | {"image_size": 8, "patch_size": 2}, {"tie_word_embeddings": False}),
    "qwen3_5_text": ("qwen3_5", QWEN_VISION, {}),
    "qwen3_5_moe_text": ("qwen3_5_moe", QWEN_VISION, {}),
}
TARGETS = {"gemma4_text": ["all-linear"], "qwen3_5_moe_text": ["attn", "delta", "shared"]}


def wrapped(family, folder, **changes):
    model_type, vision, more = WRAPPERS[family]
    text = make.config_of(family, **changes).to_dict()
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=dict(vision), **more)
    torch.manual_seed(0)
    model = make.randomized(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")
    return model


def loaded(folder, kind=transformers.AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not any(report.values()), report
    return model


def tuned(base, out, **settings):
    """A few steps on token ids, at a rate that changes the logits."""
    tokens = out.with_suffix(".npy")
    np.save(tokens, np.random.default_rng(0).integers(32, size=400))
    settings = {"model": {"context": 12}, "optimizer": {"lr": 0.05}, "precision": {"compute": "float32"}} | settings
    settings |= {"data": {"train": [tokens], "tokenizer": "none"}, "batch": {"size": 4}, "steps": 2, "mesh": "1x1x1"}
    run = jaxhp.train(jaxhp.Config(init=base, out=out, **settings)).out
    assert runs.metrics(run)[-1]["grad_norm"] > 0
    return run


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_model_that_reads_images_is_tuned_and_goes_out_whole(family, tmp_path):
    base = tmp_path / "base"
    assert_same_logits(wrapped(family, base), base)
    run = tuned(base, tmp_path / "run", lora={"rank": 2, "tokens": [3], "targets": TARGETS.get(family, [])})
    merged, adapter = (jaxhp.load(run).export(tmp_path / f"{a}", adapter=a) for a in (False, True))

    before, after = (load_file(folder / "model.safetensors") for folder in (base, merged))
    assert before.keys() == after.keys() and (merged / "preprocessor_config.json").exists()
    changed = [key for key in before if not np.array_equal(before[key], after[key])]
    assert changed and all("language_model" in key or "lm_head" in key for key in changed)
    kind = transformers.AutoModelForImageTextToText
    assert_same_logits(loaded(merged, kind), run)
    assert_same_logits(peft.PeftModel.from_pretrained(loaded(base, kind), adapter), run)
    assert_same_logits(loaded(merged, kind), adapter)


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "gemma4_experts", "qwen3_5_moe_text"])
def test_adapters_on_experts_are_merged_and_go_to_peft_where_it_takes_them(family, tmp_path, capsys):
    run = tuned(FOLDER / family / "model", tmp_path / "run", lora={"rank": 2})
    assert ("only merged" in capsys.readouterr().err) == (family != "deepseek_v3")
    assert_same_logits(loaded(jaxhp.load(run).export(tmp_path / "merged")), run)
    if family != "deepseek_v3":
        with pytest.raises(InputError, match="Export it merged"):
            jaxhp.load(run).export(tmp_path / "adapter", adapter=True)
        return
    adapter = jaxhp.load(run).export(tmp_path / "adapter", adapter=True)
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(adapter), run)


@pytest.mark.parametrize(
    ("family", "key"),
    [
        ("qwen3_5_text", "mtp.fc.weight"),
        ("deepseek_v3", "model.layers.2.eh_proj.weight"),
        ("gemma4_text", "model.layers.3.self_attn.k_proj.weight"),
    ],
)
def test_a_tensor_for_other_programs_is_carried_over_while_the_original_is_there(family, key, tmp_path, capsys):
    extra = np.arange(6, dtype=np.float16).reshape(2, 3)
    base = rewritten(family, tmp_path, lambda tensors: tensors | {key: extra})
    model = jaxhp.load(base)
    np.testing.assert_array_equal(
        load_file(model.export(tmp_path / "a") / "model.safetensors")[key], extra, strict=True
    )
    if family == "qwen3_5_text":
        run = tuned(base, tmp_path / "run")
        save_file(load_file(base / "model.safetensors") | {key: -extra}, base / "model.safetensors")
        assert key not in load_file(jaxhp.load(run).export(tmp_path / "b") / "model.safetensors")
        assert "only the language model" in capsys.readouterr().err


def test_mxfp4_files_give_the_weights_that_transformers_decodes(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    make.random_model("gpt_oss", hidden_size=64, intermediate_size=32).save_pretrained(tmp_path / "plain")
    plain = load_file(tmp_path / "plain/model.safetensors")
    packed, rng = dict(plain), np.random.default_rng(0)
    for key in [key for key in plain if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = packed.pop(key).shape
        scales = packed[f"{key}_scales"] = rng.integers(120, 127, (experts, outputs, inputs // 32), np.uint8)
        blocks = packed[f"{key}_blocks"] = rng.integers(256, size=(*scales.shape, 16), dtype=np.uint8)
        plain[key] = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales)).float().numpy()
    shutil.copytree(tmp_path / "plain", tmp_path / "packed")
    for name, tensors in ("plain", plain), ("packed", packed):
        save_file({key: np.ascontiguousarray(a) for key, a in tensors.items()}, tmp_path / name / "model.safetensors")
    with_quantization(tmp_path / "packed", {"quant_method": "mxfp4"})
    np.testing.assert_equal(weights_of(tmp_path / "packed"), weights_of(tmp_path / "plain"))
    export = jaxhp.load(tmp_path / "packed").export(tmp_path / "export")
    np.testing.assert_equal(load_file(export / "model.safetensors"), plain)
    assert jaxhp.load(tmp_path / "packed")._source.settings["precision.compute"] == "bfloat16"
    assert "quantization_config" not in json.loads((export / "config.json").read_text())


@pytest.mark.parametrize(("family", "block"), [("deepseek_v3", [2, 4]), ("ministral3", None)])
def test_fp8_files_give_the_weights_that_transformers_decodes(family, block, tmp_path):
    from safetensors.torch import save_file as save_torch

    shutil.copytree(FOLDER / family / "model", tmp_path / "packed")
    tensors = {key: torch.tensor(array) for key, array in load_file(tmp_path / "packed/model.safetensors").items()}
    torch.manual_seed(0)
    for key in [key for key in tensors if key.endswith(("_proj.weight", "_mqa.weight"))]:
        counts = [length // size for length, size in zip(tensors[key].shape, block, strict=True)] if block else []
        if block and any(length % size for length, size in zip(tensors[key].shape, block, strict=True)):
            continue
        tensors |= {key: tensors[key].to(torch.float8_e4m3fn), f"{key}_scale_inv": 0.5 + torch.rand(counts)}
    save_torch(tensors, tmp_path / "packed/model.safetensors", {"format": "pt"})
    with_quantization(tmp_path / "packed", {"quant_method": "fp8", "weight_block_size": block})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed", dtype=torch.float32)
    assert_same_logits(theirs, tmp_path / "packed")
    assert_same_logits(loaded(jaxhp.load(tmp_path / "packed").export(tmp_path / "export")), tmp_path / "packed")


def test_a_processor_finds_the_chat_template_in_an_export(tmp_path):
    wrapped("qwen3_5_text", tmp_path / "base", vocab_size=chats.VOCAB)
    base = chats.write_tokenizer(tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": chats.CHATML}))
    (base / "tokenizer_config.json").write_text('{"processor_class": "Qwen3VLProcessor"}')
    export = jaxhp.load(base).export(tmp_path / "export")
    assert transformers.ProcessorMixin.get_processor_dict(export)[0]["chat_template"] == chats.CHATML


def test_a_mistral_3_that_is_saved_as_tied_keeps_the_head_that_it_has(tmp_path):
    theirs = wrapped("ministral3", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    assert_same_logits(theirs, tmp_path)


def with_quantization(folder, quantization):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization, "dtype": None}))


@pytest.mark.parametrize("family", [family for family in FAMILIES if not family.startswith("gemma4")])
def test_a_model_that_is_given_yarn_is_exported_with_it(family, tmp_path):
    """Each of these numbers changes some rate, or the scores."""
    arch = jaxhp.load(FOLDER / family / "model").architecture
    arch = replace(
        arch, rope_scaling=RopeScaling("yarn", 3, 64, 1, 4, beta_slow=0.1, beta_fast=4, attention_factor=1.3)
    )
    folder = rewritten(family, tmp_path, config=lambda config: config_for(arch, config)[1])
    assert jaxhp.load(folder).architecture.rope_scaling == arch.rope_scaling
    assert_same_logits(loaded(folder), folder)
