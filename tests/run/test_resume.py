import shutil

import numpy as np
import pytest

from jaxhp.cli import main
from tests import runs, stand_in

# The scale starts where it must fall, and doubles often enough to fall again; 12 steps are more than an epoch.
RESTLESS = (
    "--mesh 2x2x2 --model.dropout 0.1 --precision.loss-scale.initial 2^26 --precision.loss-scale.maximum 2^30 "
    "--precision.loss-scale.growth-interval 2"
)


@pytest.mark.every_jax
def test_twelve_steps_equal_seven_a_new_process_and_five(tmp_path, text):
    straight = runs.train(tmp_path / "straight", text, RESTLESS)
    assert any(runs.column(straight[7:], "skipped")) and not all(runs.column(straight[:7], "skipped"))
    assert len(runs.train(tmp_path / "split", text, f"{RESTLESS} --stop-after 7")) == 7
    done = runs.in_new_process(["train", "--out", tmp_path / "split"])
    assert done.returncode == 0, done.stderr
    assert runs.timeless(runs.metrics(tmp_path / "split")) == runs.timeless(straight)
    runs.assert_same_checkpoint(tmp_path / "split/checkpoints/12", tmp_path / "straight/checkpoints/12")


@pytest.mark.slow
def test_a_stop_just_after_a_back_off_in_the_second_epoch_goes_on_bit_for_bit(tmp_path, text):
    settings = f"{RESTLESS} --mesh 1x1x1 --steps 24 --checkpoint.every 1 --checkpoint.keep 0"
    straight = runs.train(tmp_path, text, settings)
    epoch = len(runs.TEXT) // 16 // 8
    back_off = next(line["step"] for line in straight[epoch + 1 : 2 * epoch] if line["skipped"])
    (tmp_path / "checkpoints/24").rename(tmp_path / "expected")
    for step in range(back_off + 1, 24):
        shutil.rmtree(tmp_path / f"checkpoints/{step}")
    assert main(["train", "--out", str(tmp_path), "--checkpoint.every", "0"]) == 0
    assert runs.timeless(runs.metrics(tmp_path)) == runs.timeless(straight)
    runs.assert_same_checkpoint(tmp_path / "checkpoints/24", tmp_path / "expected")
    assert runs.column(straight, "tokens") == [step * 8 * 16 for step in range(1, 25)]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, text):
    out = tmp_path_factory.mktemp("finished")
    runs.train(out, text, "--mesh 2x2x2 --model.dropout 0.1 --precision.compute float32 --checkpoint.every 6")
    return out


@pytest.fixture
def halfway(finished, tmp_path):
    """As if it had been killed during its last save."""
    out = shutil.copytree(finished, tmp_path / "run")
    (out / "checkpoints/12").rename(out / "checkpoints/12.orbax-checkpoint-tmp")
    return out


@pytest.mark.every_jax
@pytest.mark.parametrize("mesh", ["8x1x1", "1x1x1"])
def test_a_checkpoint_goes_on_at_another_mesh_with_the_same_losses(finished, halfway, mesh, capsys):
    assert main(["train", "--out", str(halfway), "--mesh", mesh]) == 0
    assert f"mesh: 2x2x2 -> {mesh}" in capsys.readouterr().out
    found, expected = runs.metrics(halfway), runs.metrics(finished)
    for key in ("step", "loss", "grad_norm", "lr"):
        np.testing.assert_allclose(runs.column(found, key), runs.column(expected, key), rtol=1e-5)
    np.testing.assert_allclose(found[-1]["val_loss"], expected[-1]["val_loss"], rtol=1e-5)


@pytest.mark.every_jax
def test_a_checkpoint_holds_one_unpadded_float32_array_for_each_layer_and_parameter(finished):
    arrays = runs.saved_arrays(finished / "checkpoints/12")
    assert arrays["tokens.embedding"].shape == (257, 16)
    assert arrays["blocks.1.mlp.up.kernel"].shape == (16, 64)
    assert len(arrays) == 4 + 2 * 16
    assert {array.dtype for array in arrays.values()} == {np.dtype("float32")}


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ("--seed 1", "seed"),
        ("--model.width 32", "model.width"),
        ("--batch.size 16", "batch.size"),
        ("--batch.local 8", "batch.size"),
        ("--data.train", "data.train"),
    ],
)
def test_another_run_is_refused_and_nothing_is_written(halfway, refusal, change, key):
    before = {path: path.read_bytes() for path in halfway.glob("*.*") if path.name != ".lock"}
    assert key in refusal(["train", "--out", halfway, *change.split()])
    assert {path: path.read_bytes() for path in before} == before


def test_a_validation_file_may_not_hand_the_held_out_tail_to_training(halfway, text, refusal):
    assert "changes what is held out" in refusal(["train", "--out", halfway, "--data.validation", text])


def test_data_is_known_by_content_and_a_finished_run_says_so(finished, text, tmp_path, capsys):
    moved = tmp_path / "moved.bin"
    np.frombuffer(text.read_bytes(), np.uint8).astype(np.uint16).tofile(moved)
    assert main(["train", "--out", str(finished), "--data.train", str(moved), "--data.tokenizer", "bytes"]) == 0
    assert "is finished, at step 12" in capsys.readouterr().out


@pytest.mark.slow
def test_a_checkpoint_passes_through_every_kind_of_layout(tmp_path, text):
    model = "--model.layers 5 --model.experts 2 --model.dropout 0.1 --precision.compute float32 --steps 8"
    model += " --model.capacity-factor 1.25"
    expected = runs.train(tmp_path / "straight", text, model)
    layouts = [
        "fsdp=2,expert=2,pipe=2,tensor=2 --parallel.sequence --parallel.interleave 2",
        "data=2,fsdp=2,pipe=3 --parallel.zero 1",
        "fsdp=8 --parallel.zero 2",
        "1x1x1",
    ]
    for number, layout in enumerate(layouts, 1):
        found = runs.train(tmp_path / "moved", text, f"{model} --stop-after {2 * number} --mesh {layout}")
    for key in ("loss", "grad_norm", "balance_loss", "dropped_tokens"):
        np.testing.assert_allclose(runs.column(found, key), runs.column(expected, key), rtol=1e-5, err_msg=key)


def test_attention_dropout_is_part_of_the_run_though_the_run_did_not_set_it(tmp_path, text, refusal, monkeypatch):
    stand_in.install(monkeypatch)
    stand_in.train(tmp_path, text, "--model.dropout 0.1 --stop-after 1")
    message = refusal(stand_in.arguments(tmp_path, text, "--model.attention-dropout 0"))
    assert "model.attention_dropout is 0.0, but the run in --out has 0.1" in message
    assert len(stand_in.train(tmp_path, text, "--model.attention-dropout 0.1 --stop-after 2")) == 2
