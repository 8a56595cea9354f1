import contextlib
import gzip
import os
import signal
import subprocess

import jax
import numpy as np
import pytest

import jaxhp
from jaxhp.data.formats import stream
from jaxhp.engine.step import step
from jaxhp.models.counts import token_flops
from jaxhp.run.loop.metrics import Pace
from jaxhp.run.store.manifest import read_manifest
from tests import runs, tiny


@pytest.mark.every_jax
def test_the_step_is_traced_once(tmp_path, text, monkeypatch):
    traces, update = [], step.update
    monkeypatch.setattr(step, "update", lambda *args: traces.append(1) or update(*args))
    runs.train(tmp_path, text, "--checkpoint.every 5 --eval.every 4")
    assert len(traces) == 1


def test_train_from_python_in_a_relative_folder_with_a_space(tmp_path, text, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = jaxhp.Config(out="my run", mesh="1x1x1", steps=12, data={"train": text}, batch={"size": 8})
    config.model = {"layers": 2, "width": 16, "heads": 2, "context": 16}
    config.checkpoint.every, config.checkpoint.keep, config.eval.every = 3, 2, 5
    result = jaxhp.train(config)
    lines = runs.metrics(tmp_path / "my run")
    assert (result.out, result.step, result.val_loss) == (tmp_path / "my run", 12, lines[-1]["val_loss"])
    counts = ["epoch", "tokens", "target_tokens", "seconds", "token_accuracy"]
    assert list(lines[0]) == ["step", "loss", "grad_norm", "lr", "loss_scale", "skipped", *counts]
    assert [line["step"] for line in lines if "val_loss" in line] == [5, 10, 12]
    assert sorted(path.name for path in (result.out / "checkpoints").iterdir()) == ["12", "9"]
    said = capsys.readouterr().out
    assert f"jaxhp train --out '{result.out}'" in said and "\x1b" not in said


def test_a_failing_forward_pass_stops_the_run_and_saves_no_nan(tmp_path, text, refusal):
    words = runs.arguments(tmp_path, text, "--optimizer.lr 1000 --precision.loss-scale.max-skips 3")
    message = refusal(words, status=1)
    assert "3 steps in a row" in message and "the loss is not finite" in message and "blocks.0" in message
    lines = runs.metrics(tmp_path)
    assert runs.column(lines, "skipped") == [False, True, True, True]
    assert lines[-1]["loss"] is None and "blocks.0.mlp.up.kernel" in lines[-1]["overflow"]
    manifest = read_manifest(tmp_path / "checkpoints/4")
    assert (manifest.updates, manifest.samples) == (1, 4 * 8)
    for tree in ("params", "mu", "nu"):
        assert all(np.isfinite(a).all() for a in jax.tree.leaves(runs.saved_arrays(tmp_path / "checkpoints/4", tree)))


def test_failing_gradients_are_told_apart_from_a_failing_loss(tmp_path, text, refusal):
    static = "--precision.loss-scale.mode static --precision.loss-scale.initial 2^40 --precision.loss-scale.max-skips 2"
    assert "the gradients are not finite" in refusal(runs.arguments(tmp_path, text, static), status=1)
    assert all(line["loss"] is not None for line in runs.metrics(tmp_path))


def test_a_bad_token_met_late_stops_the_run_with_its_work_saved(tmp_path, refusal, monkeypatch):
    monkeypatch.setattr(stream.TokenStream, "sampled", lambda self: [(0, 10)])  # as for a file of billions
    tokens = np.ones(1400, np.uint16)
    tokens[707] = 257
    tokens.tofile(tmp_path / "tokens.bin")
    message = refusal(runs.arguments(tmp_path / "run", tmp_path / "tokens.bin", "--data.tokenizer bytes"))
    assert "offset 707 has id 257" in message
    assert (tmp_path / f"run/checkpoints/{len(runs.metrics(tmp_path / 'run'))}").is_dir()


def test_a_run_that_diverges_keeps_its_good_checkpoints_and_fails_at_its_end(tmp_path, text, refusal):
    runs.train(tmp_path, text, "--stop-after 4 --checkpoint.every 2 --checkpoint.keep 1")
    assert "not finite" in refusal(["train", "--out", tmp_path, "--optimizer.lr", "1000"], status=1)
    assert (tmp_path / "checkpoints/4").is_dir()


@pytest.mark.parametrize("terminal", [True, False], ids=["terminal", "pipe whose reader leaves"])
def test_ctrl_c_saves_and_exits_130(tmp_path, text, terminal):
    ours, theirs = os.openpty() if terminal else os.pipe()
    words = runs.command(runs.arguments(tmp_path, text, "--steps 100000 --eval.every 1"))
    with subprocess.Popen(words, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        seen = b""
        while b"tokens/s" not in seen:
            seen += (chunk := os.read(ours, 4096))
            assert chunk, seen
        assert (b"\x1b[" in seen) == terminal
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):
            while terminal and os.read(ours, 4096):
                pass
        os.close(ours)
    assert process.returncode == 130
    assert (tmp_path / f"checkpoints/{len(runs.metrics(tmp_path))}").is_dir()


@pytest.mark.every_jax
def test_a_profile_holds_steps_and_is_not_stored(tmp_path, text):
    runs.train(tmp_path, text, "--profile")
    (trace,) = (tmp_path / "profile").rglob("perfetto_trace.json.gz")
    assert b"train_step" in gzip.decompress(trace.read_bytes())
    assert "profile" not in (tmp_path / "config.yaml").read_text().replace(str(text), "")


def test_utilisation_is_shown_only_where_the_peak_is_known():
    recipe = tiny.recipe("2x1x1", precision__compute="bfloat16")
    at_half_peak = 16 * 16 * token_flops(recipe.model.arch) / 990e12
    assert "MFU 50.0%" in Pace(recipe, "NVIDIA H100 80GB HBM3", 100).after(at_half_peak, 1)
    assert Pace(recipe, "cpu", 100).after(2.0, 45) == "128 tokens/s  0:01:30 left"


def test_an_evaluation_one_skip_short_of_the_limit_is_recorded(tmp_path, text):
    lines = runs.train(tmp_path, text, "--precision.loss-scale.max-skips 1 --eval.every 5")
    assert [line["step"] for line in lines if "val_loss" in line] == [5, 10, 12]
