"""Tokenizers, conversations, exports and adapters, against transformers and peft."""

import json

import numpy as np
import pytest

import jaxhp
from jaxhp.data.tokenizers.spec import byte_spec
from jaxhp.data.tokenizers.tokenizer import load_tokenizer
from tests import chats, runs, tiny
from tests.data.files import corpus
from tests.imported import assert_same_logits, program_of, weights_of
from tests.models.test_families import FAMILIES

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [" a", "a</s>a the", "  the  12 <extra>e\u0301 <pad>", "isn't\n\n<s> 数 <|endoftext|>"]


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def make(transformers):
    return pytest.importorskip("tests.models.families.make")


def pieces_spec():
    """As Llama 2's tokenizer.json is, with special tokens that are normalized."""
    letters = [
        "<unk>",
        "<s>",
        "</s>",
        "▁",
        *"ahetisn</>",
        "▁a",
        "th",
        "the",
        "▁the",
        *(f"<0x{n:02X}>" for n in range(256)),
    ]
    model = {"type": "BPE", "vocab": {letter: n for n, letter in enumerate(letters)}, "byte_fallback": True}
    model["merges"] = [["▁", "a"], ["t", "h"], ["th", "e"], ["▁", "the"]]
    steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    flags = byte_spec()["added_tokens"][0] | {"normalized": True}
    added = [flags | {"id": n, "content": letter} for n, letter in enumerate(letters[:3])]
    parts = {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None, "decoder": None}
    return byte_spec() | parts | {"model": model, "added_tokens": added}


def bytes_spec():
    spec = byte_spec()
    merges = [["Ġ", "Ġ"], ["t", "h"], ["th", "e"], ["1", "2"], ["Ġ", "12"]]
    spec["model"]["vocab"] |= {"<|endoftext|>": 256} | {a + b: 257 + n for n, (a, b) in enumerate(merges)}
    spec["model"]["merges"] = merges
    return spec


EXTRA = {"added_tokens_decoder": {"300": {"content": "<extra>", "special": False, "lstrip": True}}}


@pytest.mark.parametrize(
    ("spec", "model_type", "config"),
    [
        (pieces_spec, "llama", {"tokenizer_class": "LlamaTokenizer"}),
        (pieces_spec, "llama", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True, **EXTRA}),
        (pieces_spec, None, {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False, "pad_token": "<pad>"}),
        (pieces_spec, "mistral", {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>", **EXTRA}),
        (pieces_spec, "gemma3_text", {}),
        (bytes_spec, "llama", {"tokenizer_class": "GPT2Tokenizer", "additional_special_tokens": ["<extra>"]}),
        (bytes_spec, "llama", {"tokenizer_class": "LlamaTokenizerFast", "eos_token": "<|endoftext|>"}),
        (bytes_spec, "qwen2", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        (bytes_spec, "qwen3", {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}),
        (
            bytes_spec,
            "qwen3",
            {"tokenizer_class": "Qwen2Tokenizer", "extra_special_tokens": {"image_token": "<extra>"}},
        ),
        (None, "gpt2", {"add_bos_token": True}),
    ],
)
def test_a_tokenizer_and_its_saved_copy_give_autotokenizers_ids(transformers, tmp_path, spec, model_type, config):
    files = {"tokenizer_config.json": config} | ({"config.json": {"model_type": model_type}} if model_type else {})
    files |= {"tokenizer.json": spec()} if spec else {"vocab.json": bytes_spec()["model"]["vocab"]}
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    if not spec:
        (tmp_path / "merges.txt").write_text(
            "#version: 0.2\n" + "\n".join(map(" ".join, bytes_spec()["model"]["merges"]))
        )
    ours, original = load_tokenizer(str(tmp_path)), transformers.AutoTokenizer.from_pretrained(tmp_path)
    ours.save(tmp_path / "saved")
    copy = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    for text in TEXTS:
        ids = original(text).input_ids
        assert [*ours.start, *ours.encode(text).tolist()] == ids == copy(text).input_ids
        assert ours.decode(ids) == original.decode(ids) == copy.decode(ids)
    assert (ours.eot, ours.vocab) == (original.eos_token_id, len(original))
    assert (copy.special_tokens_map, copy.padding_side) == (original.special_tokens_map, original.padding_side)
    assert sorted(copy.all_special_ids) == sorted(original.all_special_ids)
    assert load_tokenizer(str(tmp_path / "saved")).identity == ours.identity


CONVERSATIONS = [
    chats.turns("Hi", "Well|Hello"),
    chats.turns("2+2", "add|4", "and 3?", "more|7"),
    [{"role": "system", "content": "Be short"}, *chats.turns("Why?", " So\n", "Oh", "Yes", "unanswered")],
    *(chats.turns("a" * n, "b " * n) for n in range(1, 5)),
]


@pytest.mark.parametrize(
    ("template", "family", "layouts"),
    [
        ("SmolLM2's", "llama", {"1x1x1": {}, "2x2x2": {}}),
        ("rewriting", "qwen3_5_text", {"fsdp=2,tensor=2": {"parallel.sequence": True}}),
    ],
    ids=["SmolLM2's", "rewriting"],
)
def test_packed_conversations_give_the_loss_and_gradients_of_each_alone(
    transformers, torch, make, tmp_path, template, family, layouts
):
    folder = tmp_path / "model"
    if template == "rewriting":
        chats.write_tokenizer(folder, chats.REWRITING)
    else:
        transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 160, "pad_token_id": tokenizer.pad_token_id}
    model = make.random_model(family, **sizes)
    model.save_pretrained(folder)

    losses = []
    for messages in CONVERSATIONS:
        for turn in [n for n, message in enumerate(messages) if message["role"] == "assistant"]:
            prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
            ids = torch.tensor(tokenizer.apply_chat_template(messages[: turn + 1])["input_ids"])
            first = int((ids[: len(prompt)] == torch.tensor(prompt)).cumprod(0).sum())
            each = torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
            losses.append(each[first - 1 :])
    expected = torch.cat(losses).mean()
    expected.backward()
    make.save_gradients(model, tmp_path / "gradients")

    data = chats.write_lines(tmp_path / "a.jsonl", [{"messages": messages} for messages in CONVERSATIONS])
    source = corpus(data, context=160, tokenizer=str(folder), separate_documents=True).train
    assert 1 < len(source) <= 4
    batch = source.batch(np.where(np.arange(4) < len(source), np.arange(4), -1))
    for mesh, more in layouts.items():
        program = program_of(folder, mesh, {"batch.size": 4, "data.separate_documents": True} | more)
        loss, gradients = tiny.loss_and_gradients(program, weights_of(folder), batch)
        np.testing.assert_allclose(loss, expected.item(), rtol=1e-5)
        tiny.assert_same_gradients(gradients, weights_of(tmp_path / "gradients"))


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_reads_the_config_that_jaxhp_writes_for_a_model_of_its_own(
    transformers, torch, make, tmp_path, family
):
    """Experts are saved fused, which is transformers' other form."""
    make.random_model(family).save_pretrained(tmp_path / "model", save_original_format=False)
    model = jaxhp.load(tmp_path / "model")
    model._source.provenance.clear()
    export = model.export(tmp_path / "export")
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(export), make.HERE / family / "model")


def test_an_adapter_on_gpt2_gives_the_merged_logits_in_peft(transformers, torch, tmp_path, text):
    """It holds queries, keys and values in one tensor, of which two parts are adapted. `test_adapters.py` has Llama."""
    peft, base = pytest.importorskip("peft"), chats.write_model(tmp_path / "base")
    config = transformers.GPT2Config(vocab_size=chats.VOCAB, n_embd=16, n_layer=2, n_head=2, activation_function="gelu")
    transformers.GPT2LMHeadModel(config).save_pretrained(base)
    lora = {"rank": 2, "alpha": 5, "targets": ["query", "value", "out", "mlp"]}
    settings = {"model": {"context": 16}, "optimizer": {"lr": 0.05}, "precision": {"compute": "float32"}}
    settings |= {"data": {"train": [text]}, "batch": {"size": 4}, "steps": 3, "mesh": "1x1x1"}
    run = jaxhp.train(jaxhp.Config(init=base, lora=lora, out=tmp_path / "run", **settings)).out
    assert runs.metrics(run)[-1]["grad_norm"] > 0
    adapter, merged = (jaxhp.load(run).export(tmp_path / f"{a}", adapter=a) for a in (True, False))
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(adapter), run)
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(merged), run)
