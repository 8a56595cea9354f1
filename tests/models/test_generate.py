"""The loop of generation on token ids, and then on text and files."""

import copy
import json
import pickle
import re
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from flax import nnx

import jaxhp
from examples.hybrid_lm import Hybrid
from jaxhp.base.config.chips import CHIPS
from jaxhp.base.runtime.devices import make_mesh
from jaxhp.cli import main
from jaxhp.core.parameters import bind
from jaxhp.data.tokenizers.tokenizer import load_tokenizer
from jaxhp.engine.generate.decoder import Rows
from jaxhp.engine.generate.generator import Generator, capacity_for
from jaxhp.engine.generate.queue import Queue
from jaxhp.engine.generate.sampling import Sampling, draw
from jaxhp.run.load.completion import Reply, Stops
from jaxhp.run.load.lines_file import LinesFile
from jaxhp.run.setup.program import abstract_program
from jaxhp.tools.plan.gpu import _absent_devices
from tests import chats, own, tiny
from tests.imported import program_of, weights_of
from tests.models.test_families import FAMILIES

pytestmark = pytest.mark.every_jax

GREEDY = Sampling(temperature=0)
PROMPTS = [np.random.default_rng(n).integers(32, size=n).tolist() for n in (5, 1, 11, 2, 16, 8, 3, 7, 4, 9)]
MIXED = {
    "model__family": "gemma3",
    "model__kv_heads": 2,
    "model__sliding_window": 3,
    "model__experts": 4,
    "model__experts_per_token": 1,  # so that the tokens of a prompt travel in rounds
    "lora__rank": 2,
}


def generated(program, weights, prompts, count, sampling=GREEDY, rows=4, alike=1):
    """With the state of training as it is. There are more prompts than `rows`, so those are used again."""
    generator = Generator(program.task, program.mesh, program.mesh.devices.flat[0].platform, alike)
    text = program.recipe.model.text
    params = jax.device_put(program.partition.stack(weights), program.state_shardings.params)
    frozen = jax.device_put(program.frozen.stack(weights), program.state_shardings.frozen)
    advance, found = partial(generator.advance, params, frozen, np.int32(0)), [[] for _ in prompts]
    for drawn in Queue(generator, advance, rows, text.context, prompts, count, sampling.rules(text.vocab)).turns(3):
        found[drawn.sample] += drawn.tokens
    return found


def telling(program):
    """Weights so large that a token depends on all before it."""
    return {name: 5 * weight for name, weight in tiny.random_weights(program).items()}


def leaky_attention(q, k, v, head, mask):
    return jax.nn.softmax(jnp.where(mask, q @ k.T / (1.0 + head.astype(q.dtype)), -1e9)) @ v


class RunningMean(nnx.Module):
    """It declares no state, and has no value on zeros."""

    def __init__(self, width, rngs):
        self.linear = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, x):
        directions = self.linear(x) / jnp.linalg.norm(x, axis=1, keepdims=True)
        return jnp.tri(16) @ directions / jnp.arange(1.0, 17)[:, None]


@pytest.mark.parametrize(
    ("model", "mesh", "settings"),
    [
        (partial(Hybrid, width=16, pattern="CAC"), "context=2,pipe=2,tensor=2", {}),
        (
            jaxhp.CustomGPT(attention=leaky_attention, mlp=RunningMean),
            "1x1x1",
            {"model__layers": 2, "model__sliding_window": 5},
        ),
    ],
    ids=["declared state", "no declared state"],
)
def test_the_cache_gives_what_whole_passes_give_also_past_the_context(model, mesh, settings):
    program = own.program({"model": model}, mesh, model__context=16, model__vocab=65, **settings)
    weights = telling(program)
    whole = jax.jit(lambda tokens: bind(program.model.module, weights)(tokens))
    replies = generated(program, weights, PROMPTS, 14)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        window = list(prompt)
        for token in reply:
            window = window[-8:] if len(window) > 16 else window
            assert token == whole(np.int32([window + [0] * (16 - len(window))]))[0, len(window) - 1].argmax()
            window.append(token)
    assert np.shape(replies) == (10, 14) and len(np.unique(replies)) > 10


def test_rows_that_share_the_reading_of_a_prompt_draw_what_each_would_alone():
    """Some are parted by a replica's end or a refill. One prompt begins another, and is followed there by zeros."""
    model = partial(Hybrid, width=16, pattern="CA")
    program = own.program({"model": model}, "data=2,tensor=2", model__context=16, model__vocab=65)
    prompts = [prompt for prompt in [[7, 3], [7, 3, 0], *PROMPTS[:5]] for _ in range(3)]
    draw_with = partial(generated, program, telling(program), prompts, 7, Sampling(temperature=8), 5)
    assert draw_with(alike=3) == (expected := draw_with(alike=1))
    assert expected[0] != expected[1]


def copies_of_the_cache(platform, alike=1):
    """In the compiled loop of a bfloat16 model, whose cache has a shape that nothing else has."""
    recipe = tiny.recipe("1x1x1", platform, model__layers=2, model__context=416, precision__compute="bfloat16")
    mesh = make_mesh(recipe.layout.mesh, jax.devices() if platform == "cpu" else _absent_devices(CHIPS["h100"], 1))
    generator, whole = Generator(abstract_program(recipe).task, mesh, platform, alike), jax.NamedSharding(mesh, jax.P())
    params = {key: one.update(sharding=whole) for key, one in generator.held.shapes.items()}
    rows, zero = Rows.idle(56, 416), np.int32(0)
    lowered = generator.advance.lower(params, {}, zero, generator.cache_types(56, 416), rows, GREEDY.rules(65), zero)
    text = lowered.compile().as_text()
    assert "[56,4,416,8]" in text
    kernels = re.sub(r"(?ms)^%(fused|wrapped)_[^\n]*\{$.*?^\}$", "", text)  # what is inside one is never stored
    made = re.findall(r"%(\S+) = \w+\[(?:56,4|224),(?:416,8|8,416)\]\S* ([\w-]+)\(", kernels)
    writes = [name for name, operation in made if operation not in ("parameter", "get-tuple-element", "bitcast")]
    assert writes
    return [name for name in writes if not re.search("scatter|update", name)]  # those write in place


@pytest.mark.parametrize("alike", [1, 8])
def test_no_token_copies_the_cache(alike):
    assert copies_of_the_cache("cpu", alike) == []


@cache
def seeded(mesh, rows, **settings):
    return sample_of(tiny.program(mesh, **MIXED, **settings), rows)


def sample_of(program, rows):
    sampling = Sampling(temperature=8, top_k=40, top_p=0.95, repetition_penalty=1.1, seed=2**40)
    return generated(program, telling(program), [*PROMPTS, PROMPTS[0]], 9, sampling, rows)


@pytest.mark.parametrize(
    ("mesh", "rows", "settings"),
    [
        ("fsdp=2,expert=2,context=2,tensor=2", 5, {"parallel__sequence": True, "parallel__unroll": 1}),
        pytest.param("fsdp=2,pipe=2", 3, {"parallel__zero": 1, "parallel__interleave": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_seeded_sample_is_the_same_at_any_batch_on_any_mesh(mesh, rows, settings):
    expected = seeded("1x1x1", 11)
    assert seeded(mesh, rows, **settings) == expected
    assert expected[0] != expected[-1]  # of one prompt


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", *FAMILIES])
def test_greedy_replies_are_transformers(family, tmp_path):
    """The windows are of 4 or 5 tokens."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from tests.models.families.make import random_model

    if family == "gpt2":
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=32, n_positions=24, n_embd=16, n_layer=2, n_head=2)
        config.initializer_range, config.bos_token_id, config.eos_token_id = 0.5, 1, 2
        theirs = transformers.GPT2LMHeadModel(config).eval()
    else:
        theirs = random_model(family, max_position_embeddings=24)
    theirs.save_pretrained(tmp_path)
    theirs.generation_config.eos_token_id = None
    given = [torch.tensor([prompt]) for prompt in PROMPTS]
    expected = [theirs.generate(one, attention_mask=torch.ones_like(one), max_new_tokens=8)[0, -8:] for one in given]
    mesh = "pipe=2,tensor=2" if family in ("qwen3_5_text", "gemma4_text") else "1x1x1"  # a stage waits with its state
    found = generated(program_of(tmp_path, mesh, {}), weights_of(tmp_path), PROMPTS, 8)
    assert found == [reply.tolist() for reply in expected]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, np.array([1, 16, 4, 9]) / 30),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
        ({"min_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"suppress_tokens": [3], "repetition_penalty": 2}, np.array([10, 16, 20, 0]) / 46),
    ],
    ids=str,
)
def test_tokens_are_drawn_in_the_right_shares(options, expected):
    logits = np.log(np.tile(np.float32([0.1, 0.4, 0.2, 0.3, 9]), (8000, 1)))  # the tokenizer lacks the last
    earlier, seeds = np.tile(np.int32([1, -1]), (8000, 1)), np.arange(8000, dtype=np.uint32)
    drawn = np.bincount(jax.jit(draw)(logits, Sampling(**options).rules(4), seeds, earlier), minlength=4) / 8000
    np.testing.assert_allclose(drawn, expected, atol=0.02)
    assert ((drawn == 0) == (np.array(expected) == 0)).all()


def test_lengths_fall_into_few_buckets():
    assert {capacity_for(n, 1000) for n in range(1, 2000)} == {256, 384, 512, 768, 1000}
    assert all(capacity_for(n, 1000) >= n for n in range(1, 1001))


@pytest.mark.parametrize("at_once", [1, 2, 16])
def test_a_stop_string_ends_the_text_before_any_of_it_is_shown(at_once):
    reply, tokens = Reply(load_tokenizer("bytes"), b"ab", Stops(strings=["é!?", "abc", "xabcd"])), "cé!xabcd".encode()
    shown = [reply.add(tokens[n : n + at_once], False) for n in range(0, 8, at_once)]
    assert ("".join(shown), reply.reason, reply.stop_token) == ("cé!x", "stop", "abc")


def test_a_reply_ends_at_a_stop_token_that_the_devices_drew_past():
    reply = Reply(load_tokenizer("bytes"), b"", Stops(tokens=b"!"))
    assert (reply.add(b"ab!c!", False), reply.reason, reply.tokens) == ("ab", "stop", 2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = chats.write_model(tmp_path_factory.mktemp("generate") / "model")
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 64}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": list(range(128, 256))}))
    return folder


def interrupt(file):
    """In the middle of a line, once a second writer has been turned away."""
    with pytest.raises(jaxhp.InputError, match="another process is writing"), LinesFile(file.path, ""):
        pass
    with file.path.open("ab") as same:
        same.write(b'{"id"')
    raise KeyboardInterrupt


def test_a_file_gets_the_replies_of_sample_in_order_beside_its_own_fields(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("jaxhp.base.terminal._PLAIN_EVERY_SECONDS", 0)
    records = [{"id": n, "prompt": "ab" * n} for n in range(4)] + [{"id": 4, "messages": chats.turns("hi")}]
    table = pa.Table.from_pylist([{"prompt": None, "messages": None} | record for record in records])
    pq.write_table(table, tmp_path / "in.parquet")
    loaded = jaxhp.load(model)
    whole = [loaded.sample("ab" * n, 40)[2 * n :] for n in range(4)] + [loaded.sample("hi", 40, chat=True)]
    stop = whole[1][20:22]
    words = ["sample", model, "--prompts", tmp_path / "in.parquet", "--out", tmp_path / "out.jsonl", f"--stop={stop}"]
    assert main([*map(str, words), "--tokens", "40", "--batch", "2"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("prompt 5/5")
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert [line["completion"] for line in lines] == [text.partition(stop)[0] for text in whole]
    assert lines[1]["finish_reason"] == "stop" and "length" in [line["finish_reason"] for line in lines]
    assert all(record.items() <= line.items() for record, line in zip(records, lines, strict=True))

    again = partial(loaded.generate_file, tmp_path / "in.parquet", tmp_path / "again.jsonl", 40, stop=stop, batch=2)
    add = LinesFile.add
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LinesFile, "add", lambda file, record: interrupt(file) if file.lines == 2 else add(file, record))
        again()
    assert "has 2 lines. The same command goes on" in capsys.readouterr().err
    with pytest.raises(jaxhp.InputError, match="was begun with another model, other prompts or other options"):
        again(seed=1)
    assert again().read_bytes() == (tmp_path / "out.jsonl").read_bytes() and not list(tmp_path.glob("*.unfinished"))

    with pytest.raises(jaxhp.InputError, match=r"no option max_new_tokens\. It has tokens"):
        loaded.generate(iter(["a"]), max_new_tokens=1)
    with pytest.raises(jaxhp.RunError, match=r"No space left on device.* 0 whole lines"):
        loaded.generate_file(tmp_path / "in.parquet", "/dev/full", 1, batch=1)
    loaded.module.final_norm.scale[...] *= np.nan
    with pytest.raises(jaxhp.RunError, match="prompt 1 are not finite"):
        loaded.generate(["a"])


@pytest.mark.parametrize(
    ("second", "words", "message"),
    [
        ({"prompt": "a" * 64}, "--out NEW", "line 2: the prompt has 65 tokens, but the model takes 64"),
        ({"text": "a"}, "--out NEW", "line 2: it has neither prompt nor messages"),
        ({"prompt": 3}, "--out NEW", "line 2: prompt is 3"),
        ({"messages": chats.turns("a", "b")}, "--out NEW", "line 2: its messages leave nothing to reply to"),
        ({"prompt": "a"}, "--out IN", "which exists"),
        ({"prompt": "a"}, "--out NEW/out.jsonl", "cannot write"),
        ({"prompt": "a"}, "", "needs --out"),
    ],
)
def test_bad_input_is_refused_before_any_work(model, tmp_path, refusal, second, words, message):
    prompts = chats.write_lines(tmp_path / "in.jsonl", [{"prompt": "a"}, second])
    more = words.replace("NEW", str(tmp_path / "new")).replace("IN", str(prompts)).split()
    assert message in refusal(["sample", model, "--prompts", prompts, *more])
    assert list(tmp_path.iterdir()) == [prompts] and len(prompts.read_text().splitlines()) == 2


@pytest.mark.slow
def test_a_loaded_model_of_ones_own_generates(text, tmp_path):
    build = partial(Hybrid, width=16, pattern="C")
    settings = {"data": {"train": text}, "model": {"context": 16}, "batch": {"size": 4}, "optimizer": {"lr": 0.03}}
    jaxhp.train(jaxhp.Config(out=tmp_path, steps=30, mesh="1x1x1", **settings), model=build)
    net, ids = jaxhp.load(tmp_path, model=build), list(b"3 t")
    for _ in range(4):
        ids.append(int(net(jnp.array([ids + [0] * (8 - len(ids))]))[0, len(ids) - 1].argmax()))
    assert net.generate(["3 t"], tokens=4, temperature=0) == [bytes(ids[3:]).decode()]
    assert net.generate(["3 t"], tokens=4, temperature=0, compute="bfloat16") == [bytes(ids[3:]).decode()]
    mean = jax.tree.map(lambda one, other: (one + other) / 2, net, jaxhp.load(tmp_path, model=build))
    assert copy.deepcopy(mean).generate(["3 t"], tokens=4, temperature=0) == [bytes(ids[3:]).decode()]
    assert pickle.loads(pickle.dumps(net.writer)) is None

    class Mixing(Hybrid):
        splits_positions = False

    with pytest.raises(jaxhp.InputError, match="generation gives a device a part of each sequence, which Mixing"):
        jaxhp.load(tmp_path, model=partial(Mixing, width=16, pattern="C")).generate(["a"])
