"""What a released version stored still opens, whole.

Each `format-N` folder was written by the release that introduced that format. It holds runs that were stopped halfway,
their prepared data, and in `RUN.unbroken.json` the metrics of the same run left alone. Never rewrite one. When the
format changes, add a folder, from the settings in the last one's config.yaml files.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxhp
from jaxhp.cli import main
from jaxhp.training.manifest import FORMAT_VERSION
from tests import runs


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), ids="format {}".format)
def released(request, tmp_path):
    return shutil.copytree(Path(__file__).parent / f"format-{request.param}", tmp_path / "released")


@pytest.mark.parametrize(
    ("run", "data"), [("run", "prepared"), ("llama-experts", "prepared-documents"), ("fork", "prepared-documents")]
)
def test_a_run_resumes_with_the_recorded_metrics(released, run, data):
    jaxhp.train(jaxhp.Config(out=released / run, mesh="1x1x1", data={"train": released / data}))
    found, expected = runs.metrics(released / run), json.loads((released / f"{run}.unbroken.json").read_text())
    assert len(found) == len(expected)
    for line, recorded in zip(found, expected, strict=True):
        for key, value in recorded.items():
            np.testing.assert_allclose(line[key], value, rtol=1e-5, err_msg=f"{key} of step {line['step']}")


def test_a_checkpoint_evaluates_and_samples_as_it_did(released):
    model = jaxhp.load(released / "llama-experts")
    evaluation = model.evaluate(released / "prepared-documents", mesh="1x1x1")
    assert (evaluation.loss, evaluation.tokens) == (pytest.approx(3.993053, rel=1e-5), 800)
    assert model.sample("3 times", 8, temperature=0) == "3 times is 30 is 30 is 2"


def test_the_same_documents_are_prepared_into_the_same_tokens(released):
    then, now = released / "prepared-documents", released / "again"
    words = ["prepare", released / "documents.jsonl", "--tokenizer", then / "tokenizer.json", "--out", now]
    assert main(list(map(str, words))) == 0
    assert (now / "tokens.bin").read_bytes() == (then / "tokens.bin").read_bytes()
