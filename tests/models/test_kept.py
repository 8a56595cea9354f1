"""Fine-tuning works under its defaults, and what it has learned is never rounded away."""

import json
import shutil

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import jaxhp
from jaxhp.base.config.flat import flatten
from jaxhp.cli import main
from jaxhp.core.spmd.noise import rounded_at_random
from jaxhp.run.load.model_source import find_model
from jaxhp.run.setup.job import set_up
from tests import chats, runs, stand_in
from tests.imported import weights_of

SMALL = "--model.context 64 --batch.size 4 --mesh 1x1x1"
TABLES = "model.embed_tokens.weight", "lm_head.weight"


def train(out, more):
    assert main(["train", "--out", str(out), *SMALL.split(), *more.split()]) == 0
    return out


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return chats.write_model(tmp_path_factory.mktemp("kept") / "base", dtype="bfloat16")


@pytest.fixture(scope="module")
def data(base):
    return chats.sums(base.parent / "sums.jsonl")


@pytest.fixture(scope="module")
def first(base, data):
    """Most of its changes are smaller than half a step of bfloat16."""
    settings = "--lora.rank 2 --lora.targets mlp --steps 4 --optimizer.lr 2e-4"
    return train(base.parent / "first", f"--init {base} --data.train {data} {settings}")


def share_kept(base, tuned, other):
    """How much of the change from `base` to `tuned` is in `other`. Each is a dict of weights."""
    base, tuned, other = (
        np.concatenate([w[n].astype("f8").ravel() for n in sorted(base)]) for w in (base, tuned, other)
    )
    return (other - base) @ (tuned - base) / np.sum((tuned - base) ** 2)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_rounding_at_random_keeps_the_mean_and_the_values_that_fit(dtype):
    step, rounded = float(jnp.finfo(dtype).eps), jax.jit(rounded_at_random, static_argnums=1)
    for value, neighbours in (1 + 0.1 * step, [1, 1 + step]), (-1 + 0.1 * step, [-1, -1 + step / 2]):
        found = np.asarray(rounded(np.full((200, 200), value, "f4"), dtype, 5), "f8")
        assert sorted(set(found.flat)) == neighbours and found.mean() == pytest.approx(value, abs=0.005 * step)
    every = np.arange(2**16, dtype="u2").view(dtype)
    every = every[np.abs(every.astype("f4")) >= float(jnp.finfo(dtype).tiny)]  # a CPU may flush the smaller ones
    np.testing.assert_array_equal(np.asarray(rounded(every.astype("f4"), dtype, 5)).view("u2"), every.view("u2"))


def test_a_fine_tune_is_rounded_at_random_whatever_its_config_calls_the_base(base, data, tmp_path):
    upcast = shutil.copytree(base, tmp_path / "upcast")
    (upcast / "config.json").write_text((base / "config.json").read_text().replace("bfloat16", "float32"))
    run = train(tmp_path / "run", f"--init {upcast} --data.train {data} --steps 2 --optimizer.lr 1e-4")
    half = jaxhp.load(run).export(tmp_path / "half", dtype="bfloat16")
    assert share_kept(weights_of(base), weights_of(run), weights_of(half)) == pytest.approx(1, abs=0.15)


def test_a_bfloat16_export_keeps_the_change_and_the_bits_of_all_else(base, first, tmp_path):
    before, tuned = weights_of(base), weights_of(first)
    assert share_kept(before, tuned, {name: a.astype(ml_dtypes.bfloat16) for name, a in tuned.items()}) < 0.7
    wide = jaxhp.load(first).export(tmp_path / "wide")
    assert find_model(wide).settings["precision.compute"] == "bfloat16"
    assert json.loads((wide / "config.json").read_text())["dtype"] == "float32"  # which transformers loads it in
    for model in first, wide:
        half = weights_of(jaxhp.load(model).export(tmp_path / f"{model.name}-half", dtype="bfloat16"))
        assert share_kept(before, tuned, half) == pytest.approx(1, abs=0.15)
        assert all(np.array_equal(half[name], before[name]) for name in before if ".mlp." not in name)


@pytest.mark.parametrize("second", ["--lora.rank 2 --lora.targets query", "--lora.rank 3", "--freeze tokens"])
def test_a_second_stage_computes_with_the_first_and_exports_it(base, data, first, tmp_path, monkeypatch, second):
    states, first_state = [], jaxhp.engine.step.engine.Engine.first_state

    def noted(program, *arrays):
        state = first_state(program, *arrays)
        states.append(
            program.partition.unstack(jax.device_get(state.params))
            | program.frozen.unstack(jax.device_get(state.frozen))
        )
        return state

    monkeypatch.setattr(jaxhp.engine.step.engine.Engine, "first_state", noted)
    run = train(tmp_path / "run", f"--init {first} --data.train {data} {second} --steps 1 --optimizer.lr 1e-12")
    before, tuned, [held] = weights_of(base), weights_of(first), states
    used = {name: held[name].astype(ml_dtypes.bfloat16).astype("f4") for name in before}
    for layer in [name.removesuffix(".lora_a") for name in held if name.endswith(".lora_a")]:
        used[f"{layer}.kernel"] += 2 * held[f"{layer}.lora_a"] @ held[f"{layer}.lora_b"]
    assert share_kept(before, tuned, used) == pytest.approx(1, abs=0.15)
    assert share_kept(before, tuned, weights_of(run)) == pytest.approx(1, abs=1e-3 if "lora" in second else 0.15)


@pytest.mark.slow
def test_weights_that_are_rounded_at_random_are_the_same_after_a_resume_on_any_mesh(data, first, tmp_path):
    settings = f"--init {first} --data.train {data} --lora.rank 2 --lora.targets query --steps 3 --exact"
    whole = train(tmp_path / "whole", settings)
    train(tmp_path / "parts", f"{settings} --stop-after 1")
    assert main(["train", "--out", str(tmp_path / "parts"), "--mesh", "fsdp=2"]) == 0
    assert runs.timeless(runs.metrics(tmp_path / "parts")) == runs.timeless(runs.metrics(whole))
    assert jaxhp.replay(whole, 1, 3, config=jaxhp.Config(mesh="1x1x1"))


def test_frozen_weights_of_a_float32_model_come_out_bit_for_bit_also_from_a_fork(data, tmp_path):
    base = chats.write_model(tmp_path / "base")
    before = weights_of(base)
    train(tmp_path / "run", f"--init {base} --data.train {data} --lora.rank 2 --lora.targets query --steps 1")
    shutil.rmtree(base)
    after = weights_of(train(tmp_path / "fork", f"--fork {tmp_path}/run"))
    assert {name for name in before if not np.array_equal(before[name], after[name])} == {
        f"blocks.{layer}.attn.query.kernel" for layer in (0, 1)
    }


def test_a_users_frozen_layer_and_the_gains_of_a_norm_come_back_unchanged(tmp_path):
    class HeadNorm(nnx.Module):
        def __init__(self):
            self.weight = nnx.Param(jnp.ones((2, 2)))

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.first, self.second, self.norm = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs), HeadNorm()

    net = Net(nnx.Rngs(0))
    kernel, config = np.array(net.first.kernel[...]), {"steps": 2, "mesh": "1x1x1", "freeze": ["first"]}
    trained = jaxhp.train(
        jaxhp.Config(out=tmp_path / "run", **config),
        model=lambda rngs: net,
        loss=lambda model, x: model.second(model.first(x)).astype("f4").sum(),
        data=np.ones((4, 4), "f4"),
    ).model
    np.testing.assert_array_equal(trained.first.kernel[...], kernel)
    np.testing.assert_array_equal(trained.norm.weight[...], 1)


def test_tokens_that_the_model_never_saw_start_well_and_train(tmp_path):
    """`<turn>` is blank, and `<end>` is like a spare row. `<a>` takes another, and `<s>` is blank but never used."""
    base = chats.write_model(tmp_path / "base")
    tensors, config = load_file(base / "model.safetensors"), json.loads((base / "config.json").read_text())
    for key in TABLES:
        tensors[key] = np.concatenate([tensors[key] + 1, np.full((4, 16), -2, "f4")])
        tensors[key][[chats.START, chats.TURN]], tensors[key][chats.END] = 0, -2.001
    save_file(tensors, base / "model.safetensors")
    (base / "config.json").write_text(json.dumps(config | {"vocab_size": chats.VOCAB + 4}))
    data = chats.write_lines(tmp_path / "a.jsonl", [{"messages": chats.turns("<a>?", "<a>")}] * 4)
    more, new = chats.write_tokenizer(tmp_path / "more", more=["<a>"]), [chats.TURN, chats.END, chats.VOCAB]
    run = train(tmp_path / "run", f"--init {base} --data.train {data} --data.tokenizer {more} --lora.rank 2 --steps 2")
    assert find_model(run).settings["lora.tokens"] == new
    tuned = load_file(jaxhp.load(run).export(tmp_path / "tuned") / "model.safetensors")
    for key in TABLES:
        np.testing.assert_array_equal(np.delete(tuned[key], new, 0), np.delete(tensors[key], new, 0))
        mean = np.delete(tensors[key][: chats.VOCAB], [chats.START, chats.TURN], 0).mean(0)
        moved = np.abs(tuned[key][new] - [mean, tensors[key][chats.END], mean]).max(1)
        assert (moved > 1e-4).all() and (moved < 0.05).all()
    start = {"init": str(base), "data": {"train": [str(data)], "tokenizer": str(more)}, "mesh": "1x1x1"}
    for settings, changed in ({"lora": {"rank": 2, "tokens": [3]}}, None), ({"freeze": ["tokens"]}, [chats.VOCAB]):
        starts = set_up(flatten(start | settings)).source.rows[-1].get("tokens.embedding")
        assert (starts and starts.tokens) == changed  # a row that does not train keeps what the model had in it


def chosen(**settings):
    job = set_up(flatten({"mesh": "1x1x1"} | settings))
    found = job.recipe.in_force()
    return [found[key] for key in ("steps", "batch.size", "model.context", "optimizer.lr")], len(job.corpus.train)


def test_a_fine_tune_makes_a_few_epochs_in_steps_that_suit_its_data(base, first, tmp_path, monkeypatch):
    def start(count, reply="yes", init=base):
        records = [{"messages": chats.turns(f"{n:05}", reply)} for n in range(count)]  # 30 tokens, with `yes`
        train = chats.write_lines(tmp_path / f"{count}.jsonl", records)
        return {"init": str(init), "data": {"train": [str(train)], "validation_fraction": 0}, "lora": {"rank": 2}}

    assert chosen(**start(72)) == chosen(**start(72), mesh="fsdp=8") == ([27, 8, 32, 5e-4], 72)
    assert chosen(**start(72), epochs=0.5, batch={"size": 5}, optimizer={"lr": 0.1}) == ([8, 5, 32, 0.1], 72)
    assert chosen(**start(2400)) == ([225, 8, 128, 2e-4], 600)
    assert chosen(**start(72), steps=10)[0] == [10, 32, 2048, 2e-4]
    for length in {}, {"steps": 10}:  # the first run's context would cut these
        assert chosen(**start(8, "y" * 100, first), **length)[0][2] == 128
    monkeypatch.setattr("jaxhp.run.settings.sizing.LONG_EPOCH", 8)
    assert chosen(**start(72))[0][0] == 9


def test_the_short_context_that_a_run_chose_is_for_its_own_data_alone(base, data, tmp_path):
    assert main(f"train --init {base} --data.train {data} --epochs 0.1 --mesh 1x1x1 --out {tmp_path}/run".split()) == 0
    run, longer = (
        str(tmp_path / "run"),
        chats.write_lines(tmp_path / "b.jsonl", [{"messages": chats.turns("a", "b" * 99)}] * 2),
    )
    assert find_model(run).settings["model.context"] == chosen(fork=run)[0][2] == 32
    assert jaxhp.load(run).evaluate(longer, mesh="1x1x1").tokens == 2 * (99 + 2)
    (long_text := tmp_path / "a.txt").write_text(runs.TEXT * 4)
    assert chosen(init=run, data={"train": [str(long_text)]})[0][2] == 2048
    assert chosen(fork=run, data={"train": [str(longer)]})[0][2] == 2048
    with pytest.raises(jaxhp.InputError, match=r"size of the data led to --batch\.size 8"):
        chosen(init=run, data={"train": [str(data)]}, mesh="data=16")


def test_epochs_stand_in_for_steps_also_in_a_file_and_on_a_resume(text, tmp_path, monkeypatch, refusal):
    stand_in.install(monkeypatch)
    (file := tmp_path / "a.yaml").write_text("steps: 500\nmodel: {layers: 1, width: 16, heads: 2, context: 16}")
    words = f"train {file} --data.train {text} --batch.size 8 --mesh 1x1x1 --out {tmp_path}/run".split()
    for epochs in 0.5, 0.5, 1.5:
        assert main([*words, "--epochs", str(epochs)]) == 0
        *_, before, last = runs.metrics(tmp_path / "run")
        assert before["epoch"] < epochs <= last["epoch"]
    assert "Keep one" in refusal([*words, "--epochs", 2, "--steps", 9])
