"""Fine-tuning a tiny chat model, from `--init` to its export."""

import json
import shutil
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxhp
from jaxhp.base.config.flat import flatten
from jaxhp.cli import main
from jaxhp.data.tokenizers.tokenizer import load_tokenizer
from jaxhp.engine.generate.queue import Drawn
from jaxhp.engine.layout import reshard
from jaxhp.run.load.completion import Completion, Stops
from jaxhp.run.setup.job import set_up
from tests import chats, runs
from tests.data.files import tokenizer_file
from tests.imported import weights_of

LORA = "--lora.rank 2 --lora.targets query down --model.context 64 --batch.size 4 --steps 4 --optimizer.lr 0.03"


def train(out, more):
    assert main(["train", "--out", str(out), *more.split()]) == 0
    return runs.metrics(out)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return chats.write_model(tmp_path_factory.mktemp("tuning") / "base", dtype="bfloat16")


@pytest.fixture(scope="module")
def run(base):
    """Its frozen weights are saved in several parts, as a large model's are."""
    data, out = chats.sums(base.parent / "sums.jsonl"), base.parent / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reshard, "PIECE_BYTES", 30_000)
        train(out, f"--init {base} --data.train {data} {LORA} --mesh 1x1x1 --checkpoint.every 2")
    return out


def test_a_checkpoint_holds_what_trains_and_the_run_holds_the_rest_once(run, base):
    for tree in "params", "mu", "nu":
        assert {name.rpartition(".")[2] for name in runs.saved_arrays(run / "checkpoints/4", tree)} == {
            "lora_a",
            "lora_b",
        }
    parts = [runs.saved_arrays(part) for part in (run / "frozen").glob("part*")]
    frozen = {name: array for part in parts for name, array in part.items()}
    assert len(parts) > 1 and frozen["tokens.embedding"].dtype == ml_dtypes.bfloat16
    np.testing.assert_equal({name: array.astype("f4") for name, array in frozen.items()}, weights_of(base))


@pytest.mark.slow
def test_it_resumes_bit_for_bit_and_forks_without_the_model_that_it_started_from(run, tmp_path, refusal):
    copy = shutil.copytree(run, tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints/4")
    (copy / "config.yaml").write_text((copy / "config.yaml").read_text().replace("/base", "/gone"))
    assert runs.timeless(train(copy, "")) == runs.timeless(runs.metrics(run))
    runs.assert_same_checkpoint(copy / "checkpoints/4", run / "checkpoints/4")

    forked = train(tmp_path / "fork", f"--fork {copy}/checkpoints/2 --mesh fsdp=2,pipe=2 --stop-after 1")
    assert forked[0]["loss"] == pytest.approx(runs.metrics(run)[2]["loss"], rel=0.01)  # in bfloat16
    assert "Use --init" in refusal(["train", "--fork", copy, "--lora.rank", 4, "--out", tmp_path / "other"])
    shutil.rmtree(copy / "frozen")
    assert "needs its run's frozen weights" in refusal(["export", copy, "--out", tmp_path / "export"])
    assert weights_of(tmp_path / "fork").keys() == weights_of(run).keys()


def test_an_export_merges_the_adapters_and_gives_back_all_else(run, base, tmp_path):
    merged = jaxhp.load(run).export(tmp_path / "merged")
    adapter = jaxhp.load(run).export(tmp_path / "adapter", adapter=True)
    expected = {key: tensor.astype("f4") for key, tensor in load_file(base / "model.safetensors").items()}
    factors = load_file(adapter / "adapter_model.safetensors")
    for key in [key for key in factors if "lora_A" in key]:
        change = 2 * factors[key.replace("lora_A", "lora_B")] @ factors[key]
        assert abs(change).max() > 1e-3
        expected[key.removeprefix("base_model.model.").replace(".lora_A", "")] += change
    for key, tensor in load_file(merged / "model.safetensors").items():
        np.testing.assert_allclose(tensor, expected[key], atol=1e-6, rtol=0, err_msg=key)
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == str(base)

    generation = json.loads((merged / "generation_config.json").read_text())
    assert (generation["eos_token_id"], generation["temperature"]) == ([256, 7, chats.END], 0.6)
    config = json.loads((merged / "tokenizer_config.json").read_text())
    assert (config["chat_template"], config["padding_side"]) == (chats.CHATML, "left")
    assert load_tokenizer(str(merged)).start == (chats.START,)


def test_a_bfloat16_model_comes_back_as_it_was(base, tmp_path):
    assert main(["export", str(base), "--out", str(tmp_path / "again"), "--dtype", "bfloat16"]) == 0
    found, expected = (load_file(folder / "model.safetensors") for folder in (tmp_path / "again", base))
    np.testing.assert_equal(*({key: a.view("u2") for key, a in tensors.items()} for tensors in (found, expected)))


def test_eval_counts_the_assistants_tokens_and_gives_the_loss_that_the_run_saw(run, tmp_path):
    held_out = chats.write_lines(tmp_path / "last.jsonl", [{"prompt": "39+39", "completion": "78"}])
    found = jaxhp.load(run).evaluate(held_out, mesh="1x1x1")
    assert found.tokens == len("78") + 2  # and the end of the turn, with its new line
    assert found.loss == pytest.approx(runs.metrics(run)[-1]["val_loss"], rel=0.01)  # which was in bfloat16


def test_chat_prints_the_reply_alone_and_says_why_it_stopped(run, capsys, monkeypatch):
    prompts = []

    def queue(placed, given, count, *_):
        prompts.extend(given)
        return SimpleNamespace(turns=lambda _: [Drawn(0, [*"né".encode(), 7, 65][:count], True)])

    monkeypatch.setattr("jaxhp.run.load.placed.Placed.queue", queue)
    for tokens, why in (9, "3 tokens: the model gave \\x07"), (3, "3 tokens: --tokens allows no more"):
        assert main(["sample", str(run), "--chat", "--system", "s", "--prompt", "u", "--tokens", str(tokens)]) == 0
        assert capsys.readouterr() == ("né\n", f"Stopped after {why}.\n")
    rendered = "<turn>system\ns<end>\n<turn>user\nu<end>\n<turn>assistant\n"
    assert jaxhp.load(run).tokenizer.decode(prompts[0]) == rendered


def test_text_streams_as_soon_as_its_characters_are_whole():
    tokenizer, seen = load_tokenizer("bytes"), []
    tokens = (seen.append(token) or token for token in ("a数" * 4).encode())
    pieces = [(piece, len(seen)) for piece in Completion(tokenizer, b"hi", tokens, Stops())]
    assert pieces[:3] == [("hi", 0), ("a", 1), ("数", 4)] and "".join(piece for piece, _ in pieces) == "hi" + "a数" * 4


def test_a_run_of_bytes_that_stand_for_unknown_characters_streams_whole(tmp_path):
    """As Llama 2's and Gemma's tokenizers spell them. Their decoder spoils a run that is cut within a character."""
    model = {"type": "BPE", "vocab": {f"<0x{n:02X}>": n for n in range(256)} | {"a": 256}, "merges": []}
    steps = {"pre_tokenizer": None, "decoder": {"type": "ByteFallback"}, "added_tokens": []}
    tokenizer = load_tokenizer(tokenizer_file(tmp_path, model=model | {"byte_fallback": True}, **steps))
    assert "".join(Completion(tokenizer, [], iter("a数据科学家a".encode()), Stops())) == "a数据科学家a"


def test_a_named_tokenizers_template_comes_with_its_end_token(base, tmp_path):
    named = chats.write_tokenizer(tmp_path / "named", "{{ eos_token }}")
    (named / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    assert jaxhp.load(base, tokenizer=str(named)).tokenizer.eot == chats.END


def in_force(**settings):
    return set_up(flatten(settings | {"mesh": "1x1x1"})).recipe.in_force()


def test_init_chooses_defaults_for_fine_tuning_and_a_stored_run_keeps_its_own(base, run, tmp_path):
    (text := tmp_path / "a.txt").write_text(runs.TEXT * 4)
    keys = ("model.context", "precision.compute", "optimizer.lr", "data.start_token", "data.separate_documents")
    start = {"init": str(base), "data": {"train": [str(text)]}, "steps": 200}
    assert [in_force(**start).get(key) for key in keys] == [2048, "bfloat16", 2e-5, True, None]
    assert in_force(**start, optimizer={"min_lr": 3e-5})["optimizer.lr"] == pytest.approx(3e-4)
    assert in_force(**start, precision={"loss_scale": {"initial": 16}})["precision.compute"] == "float16"
    assert jaxhp.load(base).architecture.context == 131072
    assert in_force(**start, lora={"rank": 1})["optimizer.lr"] == 2e-4
    assert [in_force(out=str(run), init=str(base)).get(key) for key in keys] == [64, "bfloat16", 0.03, None, True]


def test_added_tokens_grow_the_embedding_from_the_mean_of_the_others(base, text, tmp_path, capsys, refusal):
    more = chats.write_tokenizer(tmp_path / "more", more=["<a>", "<b>", "<c>"])
    settings = f"--init {base} --data.train {text} --model.context 16 --batch.size 2 --steps 1 --mesh 1x1x2"
    train(tmp_path / "run", f"{settings} --data.tokenizer {more} --freeze tokens head")
    out, err = capsys.readouterr()
    assert "chosen  --precision.compute bfloat16 --optimizer.lr 2e-05 --data.start-token" in out
    assert "the added tokens do not learn" in err
    export = jaxhp.load(tmp_path / "run").export(tmp_path / "export")
    assert jaxhp.load(export).tokenizer.encode("<c>").tolist() == [chats.VOCAB + 2]
    for name in "tokens.embedding", "head.embedding":
        grown, old = weights_of(export)[name], weights_of(base)[name]
        np.testing.assert_array_equal(grown[:-3], old)
        np.testing.assert_allclose(grown[-3:], np.tile(old.mean(0), (3, 1)), rtol=2**-8)
    assert "only adds tokens" in refusal(["train", *settings.split(), "--data.tokenizer", "bytes"])
