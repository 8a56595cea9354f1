"""A run in phases: forks that change the mix, the batch and the context."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxhp
from jaxhp.base.errors import InputError
from jaxhp.cli import main, plot
from jaxhp.run.settings import origin, resume
from tests import runs
from tests.base.test_rules import continued, stored_by
from tests.data.files import corpus

GUIDE = (Path(__file__).parents[2] / "docs/pre-training.md").read_text()
LONGER = {"model.context": 256, "model.rope_theta": 5e5, "model.rope_scaling.kind": "linear"}


def test_a_fork_may_lengthen_a_rotary_model_and_a_resume_may_not():
    parent = stored_by({"model.family": "llama"})
    in_force = continued(origin.from_fork(parent, LONGER), LONGER)
    assert in_force.items() >= (LONGER | {"model.max_context": 256}).items()
    assert continued(origin.from_fork(in_force, {"model.context": 8}), {"model.context": 8})["model.max_context"] == 256
    with pytest.raises(InputError, match=r"rope_theta is 500000.0, but .* with --fork"):
        resume.refuse_another_run(parent, {"model.rope_theta": 5e5})


def test_learned_positions_cannot_be_lengthened():
    parent = stored_by({})
    with pytest.raises(InputError, match="max_context is 256, but the model to start from has 64"):
        origin.from_fork(parent, {"model.max_context": 256})
    with pytest.raises(InputError, match="the model takes 64 tokens at most"):
        continued(origin.from_fork(parent, {"model.context": 256}), {"model.context": 256})


def test_each_source_of_a_mix_is_validated_on_its_own_tail(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "x.txt").write_text(name * 90 + name.upper() * 10)
    mix = corpus(tmp_path / "a/x.txt", tmp_path / "b", weights=[1, 1], validation_fraction=0.1)
    found = {name: set(part.batch(np.arange(len(part))).ids.flat) for name, part in mix.validation_parts.items()}
    assert found == {"a/x.txt": {ord("A")}, "b": {ord("B")}}


def test_each_validation_set_gets_the_loss_that_eval_gives_it(tmp_path, text, capsys):
    sets = {"digits.txt": "12 + 30 = 42\n" * 30, "words.txt": "and that is that. " * 20, "short.txt": "x"}
    for name, content in sets.items():
        (tmp_path / name).write_text(content)
    named = " ".join(str(tmp_path / name) for name in sets)
    last = runs.train(tmp_path / "run", text, f"--data.validation {named} --eval.batches 0")[-1]
    assert "short.txt gets no validation loss of its own" in capsys.readouterr().err
    assert [key for key in last if key.startswith("val_")] == [
        "val_loss",
        "val_token_accuracy",
        "val_loss/digits.txt",
        "val_loss/words.txt",
    ]
    model = jaxhp.load(tmp_path / "run")
    for name in "digits.txt", "words.txt":
        assert last[f"val_loss/{name}"] == pytest.approx(model.evaluate(tmp_path / name).loss, rel=1e-3)
    assert abs(last["val_loss/digits.txt"] - last["val_loss/words.txt"]) > 0.05


@pytest.mark.slow
def test_the_guides_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, line in {"web": "{n} times {n} is {square}.", "books": "Chapter {n}, in which little happens."}.items():
        Path(folder).mkdir()
        pq.write_table(pa.table({"text": [line.format(n=n, square=n * n) for n in range(900)]}), f"{folder}/0.parquet")
    Path("stable.yaml").write_text(re.search(r"```yaml\n(.*?)```", GUIDE, re.DOTALL)[1])
    figures, draw = [], plot.draw
    monkeypatch.setattr(plot, "draw", lambda runs: figures.append(draw(runs)) or figures[-1])
    for command in "".join(re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)).replace("\\\n", "").splitlines():
        assert main(shlex.split(command)[1:]) == 0, command

    stable, decay, long = (runs.metrics(Path("runs", name)) for name in ("stable", "decay", "long"))
    assert decay[0]["lr"] == pytest.approx(stable[-1]["lr"]) and decay[-1]["lr"] == pytest.approx(4e-3 / 20, rel=1e-4)
    assert decay[-1]["val_loss/book-tokens"] < stable[-1]["val_loss/book-tokens"] and long[-1]["loss"] < long[0]["loss"]
    parent = {"checkpoint": str(tmp_path / "runs/decay/checkpoints/20"), "steps": 120, "tokens": 120 * 1024}
    assert json.loads(Path("runs/long/parent.json").read_text()) == parent
    config = json.loads(Path("model/config.json").read_text())
    assert (config["max_position_embeddings"], config["rope_theta"]) == (256, 100_000)
    [figure] = figures
    curves = [line.get_xdata() for line in figure.axes[0].lines if line.get_label().startswith(" runs")]
    assert [(x[0] // 1024, x[-1] // 1024) for x in curves] == [(1, 100), (101, 120), (121, 140)]
    assert len(figure.legends[0].texts) == 3 and all(panel.lines for panel in figure.axes)
