import subprocess
import sys
from pathlib import Path

import pytest

from jaxhp.base.config.flat import build, values
from jaxhp.base.config.layout import MeshShape, parse_mesh
from jaxhp.base.config.settings import Config
from jaxhp.base.config.yaml_file import read_settings, settings_text
from jaxhp.base.errors import InputError
from jaxhp.run.settings import resume
from jaxhp.run.settings.recipe import resolve
from tests import tiny

CONFIGS = Path(__file__).parents[2] / "configs"


def read(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    return read_settings(tmp_path / "c.yaml")


def test_yaml_takes_exponents_powers_dashes_and_lone_items(tmp_path):
    text = "optimizer: {lr: 1e-4}\nprecision:\n  loss-scale: {initial: 2^10}\ndata.train: a.txt\nmesh: {tensor: 2}"
    expected = {"optimizer.lr": 1e-4, "precision.loss_scale.initial": 1024, "data.train": ["a.txt"], "mesh": "tensor=2"}
    assert read(tmp_path, text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer: {lr: abc}", "optimizer.lr is 'abc'"),
        ("optimizer: {lr: -1e-3}", "optimizer.lr is -0.001: it should be greater than 0"),
        ("optimizer: {lr: .nan}", "optimizer.lr is nan"),
        ("steps: true", "steps is True"),
        ("optimizer: {weigth_decay: 0}", "Did you mean optimizer.weight_decay"),
        ("lr: 1e-3", "Did you mean optimizer.lr"),
        ("model: 4", "group of settings"),
        ("steps: 1\nsteps: 2", "line 2 is not valid YAML"),
        ("model: {width: 8}\nmodel.width: 16", "set twice"),
        ("- steps", "expected `key: value`"),
        ("steps: " + "[" * 5000, "levels of nesting"),
        ("a: &a [1]\nb: [" + "*a," * 100 + "]", "aliases"),
        ("#" * 300_000, "bytes at most"),
        ("%YAML 1.3\n---\nsteps: 2", "a version other than 1.1 or 1.2"),
        ("steps: 2\ntensorboard: !!bool maybe", "line 2 is not valid YAML: 'maybe' is no bool"),
        ("steps: !!int ''", "line 1 is not valid YAML: '' is no int"),
        ("steps:\xa0200", "Line 1 holds U+00A0 (no-break space)"),
        ("# a\xa0note\nmodel:\n\xa0\xa0layers: 2", "Line 3 holds U+00A0 (no-break space)"),
        ("quantize: {bits: 8}", "unknown setting quantize. `jaxhp train --help` lists"),
        ("optimiser: {lr: 1}", "Did you mean optimizer?"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_yaml_names_the_file_and_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=r"c\.yaml") as error:
        read(tmp_path, text)
    assert message in str(error.value)


def test_meshes():
    assert parse_mesh("2x4x8") == MeshShape(data=2, pipe=4, tensor=8)
    assert parse_mesh("tensor=2, data=-1").filled(9) == MeshShape(data=4, tensor=2)
    assert parse_mesh(None).filled(8) == MeshShape(data=8)
    for text in ("2x2", "0x1x1", "-1x-1x2", "data=2,data=2", "model=2", "2x2x2x2"):
        with pytest.raises(InputError, match="mesh is"):
            parse_mesh(text)


@pytest.mark.parametrize(
    ("mesh", "batch", "expected"),
    [
        ("2x2x2", {}, (32, 4, 4)),
        ("8x1x1", {}, (32, 4, 1)),
        ("2x2x2", {"size": 12}, (12, 1, 6)),
        ("2x1x1", {"micro": 2}, (32, 2, 8)),
        ("2x1x1", {"micro": 3, "accumulation": 5}, (30, 3, 5)),
        ("2x1x1", {"local": 6, "accumulation": 2}, (12, 3, 2)),
        ("1x1x1", {"size": 512}, (512, 128, 4)),
    ],
)
def test_any_consistent_few_of_the_batch_settings_fix_the_rest(mesh, batch, expected):
    layout = resolve(Config(batch=batch), parse_mesh(mesh), "cpu", 257).layout
    assert (layout.batch, layout.micro, layout.accumulation) == expected


@pytest.mark.parametrize(
    ("platform", "given", "expected"),
    [("gpu", None, ("float16", "dynamic")), ("tpu", None, ("bfloat16", "off")), ("cpu", "float32", ("float32", "off"))],
)
def test_the_dtype_follows_the_platform_and_the_loss_scale_the_dtype(platform, given, expected):
    recipe = resolve(Config(precision={"compute": given}), MeshShape(), platform, 257)
    assert (recipe.compute, recipe.scale_mode) == expected


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_resolve_and_what_is_stored_resolves_to_the_same(path, tmp_path):
    config = build(read_settings(path))
    mesh = parse_mesh(config.mesh).filled(1)
    stored = resolve(config, mesh, "gpu", 257).in_force()
    assert resolve(build(read(tmp_path, settings_text(stored))), mesh, "gpu", 257).in_force() == stored


def test_the_default_config_holds_the_defaults():
    assert values(build(read_settings(CONFIGS / "default.yaml"))) == values(Config())


def test_on_resume_what_followed_from_a_changed_setting_follows_it_again():
    stored = tiny.recipe("2x2x2", precision__compute="bfloat16", precision__level="O1").in_force()

    def resumed(given):
        inherited = resume.inherit(stored, given)
        config = build(inherited | given)
        return resolve(config, parse_mesh(config.mesh), "cpu", None, inherited)

    assert resumed({}).in_force() == stored
    assert resumed({"mesh": "8x1x1"}).layout.batch == 16
    assert resumed({"precision.compute": "float16"}).scale_mode == "dynamic"
    assert "precision.level" not in resumed({"precision.compute": "float32"}).in_force()
    assert resumed({"optimizer.lr": 1e-5}).schedule.floor == pytest.approx(1e-6)
    assert resumed({"steps": 999}).schedule.decay == 200


@pytest.mark.parametrize(
    ("mesh", "interleave", "micro"), [("data=2,pipe=2", 2, 1), ("-1x2x1", 2, None), ("1x4x1", None, None)]
)
def test_only_another_mesh_drops_the_interleaving_however_it_is_spelled(mesh, interleave, micro):
    stored = tiny.recipe("2x2x1", parallel__interleave=2, batch__micro=1).in_force()
    kept = resume.inherit(stored, {"mesh": mesh})
    assert (kept.get("parallel.interleave"), kept.get("batch.micro")) == (interleave, micro)


def test_settings_and_help_do_not_import_jax():
    code = "import sys, jaxhp.cli.train, jaxhp.run.settings.recipe; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
