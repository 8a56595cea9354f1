"""The programs in examples/ run and learn, and their models keep promise 1."""

import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import jaxhp
from examples import post_training
from jaxhp.run.feeds.rewards import judge, load_rewards
from tests import chats, drawn, own, runs
from tests.data.files import corpus
from tests.own import as_users_have_it  # noqa: F401

FOLDER = Path(__file__).parents[1] / "examples"
MESHES = {
    "vision_transformer": ["data=2,fsdp=2", "4x1x1", "fsdp=2,pipe=2"],
    "own_blocks": ["2x2x2", "1x1x4", "fsdp=2,pipe=2"],
    "custom_gpt": ["2x2x2", "1x1x4", "fsdp=2,pipe=2"],
}


@cache
def on_one_device(name):
    parts, settings = own.example(name, dropout=0.1)
    return own.gradients(parts, **settings)


OPTIONS = {"name": list(MESHES), "mesh": [0, 1, 2], "micro": [1, 2]}  # a mesh goes by its place in `MESHES`
CASES = drawn.cases(OPTIONS, drawn.pairs(OPTIONS, *OPTIONS))


@pytest.mark.parametrize("case", drawn.first_quick(CASES, 1, also=pytest.mark.every_jax))
def test_with_dropout_the_gradients_equal_one_devices(case):
    name = case["name"]
    parts, settings = own.example(name, dropout=0.1)
    found = own.gradients(parts, MESHES[name][case["mesh"]], batch__micro=case["micro"], **settings)
    own.assert_same_step(found, on_one_device(name))


@pytest.mark.parametrize("name", [path.stem for path in sorted(FOLDER.glob("*.py"))])
def test_an_example_needs_no_private_name_collective_or_partition_spec(name):
    text = (FOLDER / f"{name}.py").read_text()
    assert set(re.findall(r"jaxhp\.(\w+)", text)) <= set(jaxhp.__all__) and "jaxhp.layers." not in text
    assert not re.search(r"PartitionSpec|shard|psum|\._", text)


def test_the_post_training_data_is_read_whole_and_only_a_short_right_reply_is_rewarded(tmp_path):
    post_training.write_data(tmp_path)
    tokenizer = str(chats.write_tokenizer(tmp_path / "tokenizer"))

    def read(name, form):
        path = str(tmp_path / f"{name}.jsonl")
        return corpus(path, form=form, tokenizer=tokenizer, context=256)

    def prompts(name):
        source = read(name, "prompts").train
        return source.batch(np.arange(len(source)))

    assert read("chats", "windows").conversations
    assert [read(name, "pairs").epoch for name in ("pairs", "pairs-held-out")] == [496, 64]
    trained, held_out = prompts("prompts"), prompts("prompts-held-out")
    assert len({str(prompt.given) for prompt in trained + held_out}) == 496 + 64

    prompt = held_out[0]
    right = prompt.columns["answer"]
    (wrong,) = post_training.places_in(prompt.given[-1]["content"]) - {right}
    replies = [(f"The {right}.", 4), (f"The {wrong}.", 4), (f"{right} or {wrong}", 4), (f"The {right}, or", 12)]
    rewards = load_rewards([], [f"{FOLDER}/post_training.py:correct"])
    judged = judge(rewards, [(prompt, text, [0] * tokens) for text, tokens in replies], 4, 0, 1, advice="")
    assert judged.rewards.ravel().tolist() == [1, 0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "most"), [("vision_transformer", 0.1), ("own_blocks", 0.1), ("custom_gpt", 4.0), ("hybrid_lm", 3.2)]
)
def test_an_example_runs_and_learns(name, most, tmp_path):
    done = subprocess.run([sys.executable, FOLDER / f"{name}.py", tmp_path / "run"], capture_output=True, text=True)
    assert done.returncode == 0 and "warning" not in done.stderr.lower(), done.stderr
    last = runs.metrics(tmp_path / "run")[-1]
    assert last["val_loss"] < most and last["loss_scale"] > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "run", "metric", "least"),
    [("own-model", "net", "val_accuracy", 0.9), ("own-language-model", "parallel", "val_token_accuracy", 0.2)],
)
def test_a_guides_first_program_runs_and_learns(page, run, metric, least, tmp_path):
    code = re.search(r"```python\n(.*?)```", (FOLDER.parent / f"docs/{page}.md").read_text(), re.S)[1]
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0 and "warning" not in done.stderr.lower(), done.stderr
    assert runs.metrics(tmp_path / "runs" / run)[-1][metric] > least
