"""Real models, downloaded by name, against transformers in float32."""

import argparse
import inspect
import json

import jax
import numpy as np
import optax
import pytest

import jaxhp
from jaxhp.cli import main
from tests import runs

pytestmark = pytest.mark.slow
TEXT = inspect.getsource(argparse)
CONTEXT = 64


def reference(name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)
    return torch, model, transformers.AutoTokenizer.from_pretrained(name)


def window_losses(torch, model, tokens):
    """By transformers' own loss function."""
    rows = torch.as_tensor(tokens).long()[:, None]
    return torch.stack([model(row[:, :-1], labels=row[:, 1:], shift_labels=row[:, 1:]).loss for row in rows])


def windows_of(ids, context):
    return np.lib.stride_tricks.sliding_window_view(np.int32(ids), context + 1)[::context].copy()


@pytest.mark.parametrize(
    ("name", "mesh"),
    [("openai-community/gpt2", "1x2x2"), ("HuggingFaceTB/SmolLM2-135M", "1x2x3")],
)
def test_losses_and_greedy_samples_equal_transformers(name, mesh, tmp_path):
    torch, theirs, tokenizer = reference(name)
    ours = jaxhp.load(name)
    ids = tokenizer(TEXT[:3000], add_special_tokens=False).input_ids
    assert ours.tokenizer.encode(TEXT[:3000]).tolist() == ids
    windows = windows_of(ids, CONTEXT)[:3]
    logits = jax.jit(lambda module: module(windows[:, :-1]))(ours.module)
    found = optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean(-1)
    expected = window_losses(torch, theirs, windows)
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
    np.save(tokens := tmp_path / "tokens.npy", np.int32(ids[: 3 * CONTEXT + 1]))
    for layout in ("1x1x1", mesh):
        evaluation = ours.evaluate(tokens, context=CONTEXT, mesh=layout)
        assert (evaluation.loss, evaluation.tokens) == (pytest.approx(expected.mean().item(), abs=1e-4), 3 * CONTEXT)
    prompt = tokenizer("The capital of France is", add_special_tokens=False, return_tensors="pt")
    expected = tokenizer.decode(theirs.generate(**prompt, max_new_tokens=12, do_sample=False)[0])
    assert ours.sample("The capital of France is", 12, temperature=0) == expected


@pytest.mark.parametrize(
    "settings",
    ["--model.vocab 300", "--model.family llama --model.kv-heads 1 --model.no-tie-embeddings --model.rope-theta 500"],
    ids=["gpt2", "llama"],
)
def test_transformers_loads_an_export_and_gives_evals_loss(tmp_path, text, capsys, settings):
    runs.train(tmp_path / "run", text, f"{settings} --optimizer.lr 0.03")
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "export")]) == 0
    capsys.readouterr()
    assert main(["eval", str(tmp_path / "run"), "--data", str(text), "--mesh", "1x1x1", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    torch, theirs, tokenizer = reference(tmp_path / "export")
    windows = windows_of(tokenizer(runs.TEXT).input_ids, 16)
    assert found["tokens"] == windows[:, 1:].size
    assert found["loss"] == pytest.approx(window_losses(torch, theirs, windows).mean().item(), abs=1e-5)
