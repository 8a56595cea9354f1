"""Each family against a tiny random model that transformers wrote and ran. `families/make.py` writes them."""

import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxhp
from jaxhp.base.errors import InputError
from jaxhp.engine.step.traced import trace_step
from jaxhp.models.counts import layer_flops
from jaxhp.models.hf.config import settings_from
from jaxhp.models.hf.written_config import config_for
from jaxhp.tools.plan.counts import count_step
from tests import tiny
from tests.imported import logits_of, program_of, trained, weights_of

FOLDER = Path(__file__).parent / "families"
FAMILIES = sorted(path.parent.name for path in FOLDER.glob("*/outputs.npz"))
SLOW = pytest.mark.slow
QUICK = ("llama", "1x1x1"), ("qwen3_moe", "1x1x1"), ("gemma3_text", "2x2x2"), ("qwen3_5_text", "1x1x1")


@pytest.mark.every_jax
@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_are_transformers(family):
    expected = np.load(FOLDER / family / "outputs.npz")
    # With its four layers of unscaled scores, transformers' own logits are 4e-5 from those that it finds in float64.
    bound = 1e-4 if family == "gemma4_text" else 2e-5
    found = logits_of(jaxhp.load(FOLDER / family / "model").module, expected["tokens"][:, :-1])
    np.testing.assert_allclose(found, expected["logits"], atol=bound)


SEQUENCE, SELECTIVE = {"parallel.sequence": True}, {"parallel.recompute": "selective"}
LAYOUTS = [
    *((family, "1x1x1", {}) for family in ("llama", "qwen3_moe", "qwen3_5_text")),
    *((family, "2x2x2", {}) for family in FAMILIES if family != "mixtral"),  # whose mesh below has those axes too
    ("qwen3_moe", "fsdp=2,expert=2,tensor=2", SEQUENCE),
    ("mixtral", "data=2,expert=2,pipe=2,tensor=2", SELECTIVE),
    ("olmo3", "fsdp=2,context=2,tensor=2", SEQUENCE),
    ("gpt_oss", "fsdp=2,expert=2,context=2,tensor=2", SEQUENCE | SELECTIVE),
    ("qwen3_5_moe_text", "fsdp=2,expert=2,context=2,tensor=2", SEQUENCE),
    ("gemma4_text", "fsdp=2,pipe=2,context=2,tensor=2", SEQUENCE | {"parallel.recompute": "full"}),
    ("gemma4_experts", "fsdp=2,expert=2,tensor=2", SEQUENCE),
    ("deepseek_v3", "fsdp=2,expert=2,context=2,tensor=2", SEQUENCE),
]


@pytest.mark.parametrize(
    ("family", "mesh", "settings"),
    [
        pytest.param(family, mesh, settings, marks=[] if (family, mesh) in QUICK else SLOW)
        for family, mesh, settings in LAYOUTS
    ],
)
def test_packed_documents_have_the_loss_and_gradients_that_transformers_gives_each_alone(family, mesh, settings):
    """The logits show that the importer puts each tensor in its place, so it may read the gradients too."""
    folder, expected = FOLDER / family, np.load(FOLDER / family / "outputs.npz")
    program = program_of(folder / "model", mesh, {"batch.size": 4, "data.separate_documents": True} | settings)
    batch = expected["tokens"], np.ones((4, 12), np.float32), expected["positions"]
    loss, gradients = tiny.loss_and_gradients(program, weights_of(folder / "model"), batch)
    np.testing.assert_allclose(loss, expected["loss"], rtol=1e-5)
    tiny.assert_same_gradients(gradients, trained(weights_of(folder / "gradients")))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_formulas_have_the_models_products_and_attention_which_trace_in_half_precision(family):
    settings = {"batch.size": 4, "precision.compute": "bfloat16", "lora.rank": 2, "precision.keep_fp32": ["*.out"]}
    program = program_of(FOLDER / family / "model", "tensor=2", settings)
    arch, model = program.recipe.model.arch, program.model
    kernels = [one for name, one in model.declared.items() if re.fullmatch(r"(blocks|layer_inputs)\..*kernel", name)]
    used = sum(math.prod(one.shape[-2:]) * (arch.experts_per_token if len(one.shape) > 2 else 1) for one in kernels)
    assert layer_flops(arch)[0] == 2 * used // arch.layers
    by_formula, by_layers = program.recipe.costs._attention.values(), model.attention().values()
    assert {one._replace(windows=()) for one in by_formula} == {one._replace(windows=()) for one in by_layers}
    assert count_step(trace_step(program)).flops > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_gives_back_what_transformers_wrote(family, tmp_path):
    original = FOLDER / family / "model"
    export = jaxhp.load(original).export(tmp_path / "export")
    found, expected = (load_file(folder / "model.safetensors") for folder in (export, original))
    np.testing.assert_equal(found, expected)
    for name in "config.json", "generation_config.json":
        assert json.loads((export / name).read_text()).items() >= json.loads((original / name).read_text()).items()


def rewritten(family, tmp_path, tensors=lambda tensors: tensors, config=lambda config: config):
    folder = shutil.copytree(FOLDER / family / "model", tmp_path / "model")
    save_file(tensors(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config(json.loads((folder / "config.json").read_text()))))
    return folder


def test_gemma_with_a_vision_tower_and_the_keys_of_transformers_4_is_its_language_model(tmp_path):
    def with_images(config):
        older = {"rope_theta": 50.0, "rope_local_base_freq": 7.0, "sliding_window_pattern": 2}
        older["rope_scaling"] = {"rope_type": "linear", "factor": 2.0}
        text = {key: value for key, value in config.items() if key not in ("rope_parameters", "layer_types")}
        return {"model_type": "gemma3", "text_config": text | older}

    def nested(tensors):
        return {f"language_model.{key}": a for key, a in tensors.items()} | {"vision_tower.x": np.ones(2, "f4")}

    model, original = jaxhp.load(rewritten("gemma3_text", tmp_path, nested, with_images)), FOLDER / "gemma3_text/model"
    assert model.architecture == jaxhp.load(original).architecture
    np.testing.assert_equal(weights_of(tmp_path / "model"), weights_of(original))


@pytest.mark.parametrize(
    "feature",
    [
        {"model_type": "olmo2"},
        {"rope_scaling": {"rope_type": "longrope", "factor": 4}},
        {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}},
        {"attention_bias": True},
        {"hidden_act": "relu"},
        {"is_causal": False},
        {"sliding_window": 8},
        {"quantization_config": {"bits": 4}},
        {"scale_attn_by_inverse_layer_idx": True, "model_type": "gpt2"},
        {"mlp_only_layers": [0], "model_type": "qwen3_moe"},
        {"final_logit_softcapping": 30.0, "model_type": "gemma3_text"},
        {"layer_types": ["linear_attention"], "model_type": "gemma3_text"},
    ],
    ids=lambda feature: next(iter(feature)),
)
def test_a_feature_that_is_not_implemented_is_refused_by_name(feature):
    with pytest.raises(InputError, match=f"m: {next(iter(feature))} is .* does not implement"):
        settings_from({"model_type": "llama"} | feature, "m")


def test_aliases_count_and_a_window_that_is_switched_off_does_not():
    assert settings_from({"model_type": "gpt2", "num_attention_heads": 4}, "m")["model.heads"] == 4
    assert "model.sliding_window" not in settings_from({"model_type": "qwen2", "sliding_window": 4096}, "m")


@pytest.mark.parametrize(
    ("settings", "holder"),
    [
        ({"experts": 4}, "mixtral"),
        ({"experts": 4, "experts_per_token": 1}, "its routing|model.qk_norm"),
        ({"experts": 4, "experts_per_token": 1, "qk_norm": True}, "qwen3_moe"),
        ({"sliding_window": 4}, "mistral"),
        ({"qk_norm": True, "sliding_window": 4, "window_pattern": "SF"}, "qwen3"),
        ({"rope_pattern": "RN"}, "smollm3"),
        ({"family": "gpt2", "experts": 4}, "model.experts"),
    ],
)
def test_a_model_from_scratch_exports_as_a_family_that_can_hold_it(settings, holder):
    arch = tiny.recipe(**{f"model__{key}": value for key, value in ({"family": "llama"} | settings).items()}).model.arch
    if "." in holder:
        with pytest.raises(InputError, match=f"differs in ({holder})"):
            config_for(arch)
    else:
        assert config_for(arch)[0] == holder


def test_gemma_4_with_yarn_is_told_early_that_no_export_can_hold_it():
    folder, yarn = FOLDER / "gemma4_text/model", {"model.rope_scaling.kind": "yarn"}
    outline = program_of(folder, "1x1x1", yarn | {"model.rope_scaling.original_context": 8}).recipe.model
    (limit,) = outline.export_limits(json.loads((folder / "config.json").read_text()), [])
    assert "cannot be exported" in limit and "no yarn rotary positions" in limit


def test_yarn_must_be_told_the_original_context():
    with pytest.raises(InputError, match="original-context"):
        tiny.recipe(model__family="llama", model__rope_scaling__kind="yarn")


@pytest.mark.parametrize(
    ("family", "newer", "older"),
    [
        (
            "gemma4_experts",
            "per_layer_config",
            {"global_head_dim": 16, "num_global_key_value_heads": 2, "layer_types": ["sliding_attention"] * 2},
        ),
        (
            "olmo3",
            "rope_parameters",
            {
                "rope_theta": 5e5,
                "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 4096},
            },
        ),
    ],
)
def test_the_keys_that_were_published_give_the_blocks_of_those_that_transformers_saves(family, newer, older, tmp_path):
    """Gemma's last layer is full, whatever its config says."""
    folder = rewritten(family, tmp_path, config=lambda config: {k: config[k] for k in config if k != newer} | older)
    assert jaxhp.load(folder).architecture.blocks == jaxhp.load(FOLDER / family / "model").architecture.blocks


def test_qwens_decay_stays_float32_in_a_run_and_in_an_export(tmp_path):
    folder = FOLDER / "qwen3_5_text/model"
    policy = program_of(folder, "1x1x1", {"precision.compute": "bfloat16"}).task.policy
    assert [policy[f"blocks.0.delta.{name}"].compute for name in ("log_rate", "key.kernel")] == ["float32", "bfloat16"]
    tensors = load_file(jaxhp.load(folder).export(tmp_path, dtype="bfloat16") / "model.safetensors")
    wide = {key.partition("linear_attn.")[2] for key, tensor in tensors.items() if tensor.dtype == np.float32}
    assert wide == {"A_log", "norm.weight"}
