"""The rules that each setting carries, for resuming, forking and storing."""

import json
import shutil
from pathlib import Path

import pytest

from jaxhp.base.config.flat import BINDINGS, FIELDS, RULES, build
from jaxhp.base.config.layout import parse_mesh
from jaxhp.base.config.rules import Binding, Rules
from jaxhp.base.errors import InputError
from jaxhp.models.hf.config import settings_from
from jaxhp.run.settings import origin, resume
from jaxhp.run.settings.merge import merge_settings
from jaxhp.run.settings.recipe import resolve

RELEASED = Path(__file__).parents[1] / "released"
NOTHING_IDLE = {"mesh": "fsdp=2,pipe=2,tensor=2", "model.family": "llama", "model.experts": 2}


def recipe(settings, *own, inherited=()):
    config = build(settings)
    return resolve(config, parse_mesh(config.mesh).filled(1), "cpu", 257, inherited, frozenset(own))


def stored_by(settings, *own):
    return recipe(settings, *own).in_force()


def continued(inherited, given, *own):
    return recipe(inherited | given, *own, inherited=inherited).in_force()


def resumed(stored, given, *own):
    resume.refuse_another_run(stored, given)
    in_force = continued(resume.inherit(stored, given), given, *own)
    resume.refuse_another_run(stored, in_force)
    return in_force


def from_before(monkeypatch, key, older):
    """The settings of a run from before `key` existed, had it been added with this rule."""
    monkeypatch.setitem(RULES, key, RULES[key] | {"older": older})
    return {name: value for name, value in stored_by({}).items() if name != key}


def test_every_setting_that_the_release_lacked_states_what_older_runs_had():
    released = json.loads((RELEASED / "surface.json").read_text())["settings"]
    added = [key for key in FIELDS if key not in released and BINDINGS[key] is not Binding.NOT_STORED]
    assert [key for key in added if "older" not in RULES[key]] == []


def test_a_setting_with_an_older_value_is_always_stored_so_that_no_new_run_passes_for_an_older_one():
    for settings in ({}, NOTHING_IDLE):
        stored = stored_by(settings)
        assert resume.with_older(stored) == stored


def test_every_stated_rule_exists_and_every_older_value_is_valid():
    assert {name for rules in RULES.values() for name in rules} <= Rules.__annotations__.keys()
    build({key: rules["older"] for key, rules in RULES.items() if "older" in rules})


def test_every_model_setting_binds():
    assert [key for key in FIELDS if key.startswith("model.") and not resume.defines_run(key)] == []


def test_an_idle_setting_that_binds_wakes_only_through_one_that_binds_too():
    for key in filter(resume.defines_run, FIELDS):
        if rule := RULES[key].get("idle"):
            by_strength = [Binding.BINDS_RUN, Binding.BINDS_TRAINED, Binding.BINDS_WEIGHTS]
            enough = {*by_strength[by_strength.index(BINDINGS[key]) :], Binding.BINDS_DATA}
            assert {BINDINGS[waker] for waker in (rule.key, *rule.also)} <= enough, key


def test_an_older_run_goes_on_with_the_value_that_it_had(monkeypatch):
    stored = from_before(monkeypatch, "model.tie_embeddings", older=False)
    assert resumed(stored, {})["model.tie_embeddings"] is False
    assert resume.changes(stored, resumed(stored, {"model.tie_embeddings": False})) == {}
    for start in (origin.from_fork, origin.from_init):
        assert start(stored, {})["model.tie_embeddings"] is False


@pytest.mark.parametrize("start", [resume.refuse_another_run, origin.from_fork, origin.from_init])
@pytest.mark.parametrize(("older", "message"), [(1e-6, "has 1e-06"), (None, "was made without it")])
def test_a_setting_that_did_not_exist_or_was_unset_still_binds(monkeypatch, start, older, message):
    stored = from_before(monkeypatch, "model.norm_eps", older)
    with pytest.raises(InputError, match=f"model.norm_eps is 1e-05, but .* {message}"):
        start(stored, {"model.norm_eps": 1e-5})


def test_a_setting_that_was_idle_wakes_with_its_default_and_not_its_older_value(monkeypatch):
    stored = from_before(monkeypatch, "parallel.zero", older=1)
    assert resume.changes(stored, resumed(stored, {"mesh": "fsdp=2"}))["parallel.zero"] == "unset -> 3"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model.rope_theta": 5.0}, "can have no effect: model.family is gpt2"),
        ({"model.rope_theta": 5.0, "model.family": "llama"}, "model.family is 'llama', but the run"),
        ({"model.balance_weight": 1.0, "model.experts": 2}, "model.experts is 2, but the run"),
    ],
)
def test_a_setting_that_was_idle_cannot_change(given, message):
    with pytest.raises(InputError, match=message):
        resumed(stored_by({}), given)


@pytest.mark.parametrize(("family", "key", "had"), [("gpt2", "model.mlp_width", 3072), ("llama", "model.kv_heads", 32)])
def test_init_holds_a_size_that_config_json_leaves_out_to_what_it_comes_to(family, key, had):
    model = settings_from({"model_type": family}, "a-model")
    assert key not in model
    origin.from_init(model, {key: had})
    with pytest.raises(InputError, match=f"the model to start from has {had}"):
        origin.from_init(model, {key: 8})


def test_a_binding_setting_that_is_deleted_from_config_yaml_keeps_its_value(tmp_path):
    out = shutil.copytree(RELEASED / "format-1/run", tmp_path / "run")
    whole = merge_settings({"out": str(out)}).config
    (out / "config.yaml").write_text("steps: 9\n")
    edited = merge_settings({"out": str(out), "model.width": whole.model.width}).config
    assert (edited.model, edited.batch.size, edited.steps) == (whole.model, whole.batch.size, 9)


@pytest.mark.parametrize(
    ("given", "same"),
    [
        ({"precision.level": "O1"}, False),
        ({"precision.loss_scale.initial": 64.0}, False),
        ({"precision.loss_scale.hysteresis": 2, "optimizer.lr": 1.0}, True),
    ],
)
def test_the_loss_scale_outlives_a_change_of_its_rules_but_not_of_the_precision(given, same):
    stored = stored_by({})
    assert resume.same_loss_scale(stored, resumed(stored, given)) == same


def section(name):
    return {key for key in FIELDS if key.startswith(name)}


REPLACED = {
    "model": section("model.") | section("data.") | {"parallel.sequence", "objective"},
    "data": section("data.") - {"data.tokenizer"},
    "optimizer": section("optimizer.") - {"optimizer.clip_norm"},
    "attention": {"model.attention_dropout"},
    "mlp": {"model.mlp_width", "model.experts", "model.experts_per_token", "parallel.sequence"},
    "loss_terms": set(),
}


@pytest.mark.parametrize("part", REPLACED)
def test_what_a_part_replaces_is_not_stored(part):
    everything = stored_by(NOTHING_IDLE | {"model.attention_dropout": 0.1, "data.tokenizer": "bytes"})
    without_experts = {"model.capacity_factor", "model.balance_weight"} if part == "mlp" else set()
    assert continued(everything, {}, part).keys() == everything.keys() - REPLACED[part] - without_experts


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [
        ("model", "model.layers", 2),
        ("model", "data.tokenizer", "bytes"),
        ("data", "data.train", ["a.txt"]),
        ("attention", "model.attention_dropout", 0.0),
        ("mlp", "model.experts", 4),
        ("mlp", "model.mlp_width", 64),
    ],
)
def test_what_a_part_replaces_is_refused(part, key, value):
    with pytest.raises(InputError, match=f"{key} is .* no effect: the run has its own {part}"):
        recipe({key: value}, part)


def test_an_own_optimizer_warns_of_the_rate_and_keeps_the_clipping(capsys):
    stored = stored_by({"optimizer.lr": 0.5, "optimizer.clip_norm": 2.0}, "optimizer")
    assert capsys.readouterr().err.endswith("are ignored: optimizer.lr.\n")
    assert resumed(stored, {"optimizer.lr": 0.1}, "optimizer") == stored
    assert stored["optimizer.clip_norm"] == 2.0


@pytest.mark.parametrize("own", [*([part] for part in REPLACED), ["model", "data", "optimizer"]], ids="+".join)
def test_a_run_with_its_own_parts_resumes_forks_and_inits(own):
    stored = stored_by({}, *own)
    assert resumed(stored, {}, *own) == stored
    assert resumed(stored, {"mesh": "2x1x1"}, *own)["batch.local"] == 16
    for start in (origin.from_fork, origin.from_init):
        given = {"seed": 1} | ({} if "optimizer" in own else {"optimizer.lr": stored["optimizer.lr"]})
        assert continued(start(stored, given), given, *own) == stored | {"seed": 1}


@pytest.mark.parametrize("part", ["model", "data", "mlp"])
def test_a_run_does_not_resume_without_the_part_that_replaced_a_binding_setting(part):
    with pytest.raises(InputError, match="the run in --out was made without it"):
        resumed(stored_by({}, part), {})
