"""Leaving a run with a model, and starting another from it."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxhp
from jaxhp.base.config.settings import CheckpointSettings
from jaxhp.cli import main
from jaxhp.cli.plot import draw
from jaxhp.run.store.retention import unwanted
from tests import runs

CONSTANT = "--optimizer.schedule constant --optimizer.warmup-steps 0"


@pytest.fixture(scope="module")
def run(tmp_path_factory, text):
    out = tmp_path_factory.mktemp("run")
    saves = "--checkpoint.keep 1 --checkpoint.keep-every 5 --checkpoint.keep-best 2 --eval.every 1"
    runs.train(out, text, f"{CONSTANT} --model.dropout 0.1 --tensorboard {saves}")
    return out


def test_kept_checkpoints_and_tensorboard_events(run):
    best = sorted(runs.metrics(run), key=lambda line: line["val_loss"])[:2]
    assert {int(path.name) for path in (run / "checkpoints").iterdir()} == {5, 10, 12, *runs.column(best, "step")}
    assert b"val_loss" in next((run / "tensorboard").iterdir()).read_bytes()


def test_retention_spares_the_newest_the_multiples_and_the_best():
    settings = CheckpointSettings(keep=2, keep_every=4, keep_best=True)
    assert unwanted(list(range(1, 11)), {2: 3.0, 3: 1.0, 6: 2.0}, settings) == [1, 2, 5, 6, 7]


def test_a_fork_with_no_change_goes_on_as_its_parent_did_and_resumes_by_itself(run, tmp_path):
    fork = ["train", "--fork", str(run / "checkpoints/5"), "--out", str(tmp_path), "--steps", "7", *CONSTANT.split()]
    assert main([*fork, "--stop-after", "3", "--checkpoint.no-keep-best"]) == main(fork) == 0
    lines = runs.metrics(tmp_path)
    assert runs.column(lines, "step") == list(range(1, 8))
    assert runs.column(lines, "loss") == runs.column(runs.metrics(run)[5:], "loss")
    runs.assert_same_checkpoint(tmp_path / "checkpoints/7", run / "checkpoints/12")


def test_a_fork_may_change_data_and_batch_and_has_a_schedule_of_its_own(run, tmp_path):
    (other := tmp_path / "other.txt").write_text(runs.TEXT.upper())
    config = {"data": {"train": other}, "batch": {"size": 4}, "optimizer": {"warmup_steps": 4}}
    result = jaxhp.train(jaxhp.Config(fork=run, out=tmp_path / "fork", steps=2, **config))
    np.testing.assert_allclose(runs.column(runs.metrics(result.out), "lr"), [2.5e-4, 5e-4], rtol=1e-6)


def test_an_export_evaluates_samples_and_trains_like_its_run(run, text, tmp_path, capsys):
    moved = shutil.copytree(run, tmp_path / "moved")
    export = jaxhp.load(moved).export(tmp_path / "export")
    assert len({path.stat().st_mode for path in export.iterdir()}) == 1
    assert main(["eval", str(export), "--data", str(text), "--mesh", "2x2x2", "--json"]) == 0
    found, expected = json.loads(capsys.readouterr().out), jaxhp.load(run).evaluate(text, mesh="1x1x1")
    assert found["tokens"] == expected.tokens == (len(runs.TEXT) - 1) // 16 * 16
    assert found["loss"] == pytest.approx(expected.loss, rel=1e-5) == np.log(expected.perplexity)

    assert main(["sample", str(export), "--prompt", "3 times", "--tokens", "5", "--top-k", "3", "--seed", "4"]) == 0
    assert capsys.readouterr().out == jaxhp.load(run).sample("3 times", 5, top_k=3, seed=4) + "\n"

    words = f"--data.train {text} --model.context 8 --batch.size 8 --mesh 1x1x1 --steps 2".split()
    tune = ["train", "--init", str(export), "--out", str(tmp_path / "tuned"), *words]
    assert main([*tune, "--stop-after", "1"]) == 0
    shutil.rmtree(export)
    assert main(tune) == 0
    assert runs.metrics(tmp_path / "tuned")[0]["loss"] < runs.metrics(run)[0]["loss"] - 0.2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --init RUN", "set --data.train"),
        ("train --init RUN --fork RUN", "both given"),
        ("train --fork RUN --model.width 32", "model.width is 32, but the model to start from has 16"),
        ("train --init RUN --data.train TEXT --model.context 32", "takes 16 tokens at most"),
        ("train --fork RUN --data.tokenizer none", "has another"),
        ("train --fork RUN/checkpoints/5 --out RUN", "no fork of it"),
        ("eval RUN --data TEXT --tokenizer none", "has another"),
        ("export RUN --out RUN", "not an empty folder"),
        ("eval RUN/tensorboard --data TEXT", "is no run directory"),
        ("eval RUN/checkpoints/99 --data TEXT", "neither a folder nor"),
        ("sample RUN --top-p 0", "top_p is 0.0"),
        ("plot RUN/checkpoints --out a.png", "has no metrics"),
    ],
)
def test_bad_input(run, text, refusal, words, message):
    assert message in refusal(words.replace("RUN", str(run)).replace("TEXT", str(text)).split())


def test_changed_weights_are_the_ones_that_evaluate_sample_and_export_use(run, text, tmp_path):
    model = jaxhp.load(run)
    model.module.tokens.embedding[...] = 0 * model.module.tokens.embedding[...]  # it is the output layer too
    assert model.evaluate(text, mesh="1x1x1").loss == pytest.approx(np.log(257))
    assert model.sample("a", 2, temperature=0) == "a\0\0"
    assert not load_file(model.export(tmp_path / "export") / "model.safetensors")["transformer.wte.weight"].any()


def test_a_plot_marks_skipped_steps(run, tmp_path):
    assert main(["plot", str(run), "--out", str(tmp_path / "run.png")]) == 0
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    lines = runs.metrics(run)
    lines[3] |= {"skipped": True, "loss": None, "grad_norm": None}
    for panel in draw({"run": lines}).axes:
        assert [list(line.get_xdata()) for line in panel.lines if line.get_marker() == "x"] == [[4]]
