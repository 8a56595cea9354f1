import shutil

import jax.numpy as jnp
import pytest
from jax import lax

import jaxhp
from jaxhp.engine.step import step as step_module
from tests import own, runs, spiking
from tests.own import as_users_have_it  # noqa: F401

SETTINGS = {"steps": 12, "checkpoint__every": 4, "checkpoint__keep": 2}
EXACT = SETTINGS | {"exact": True, "mesh": "data=2,fsdp=3"}
ONE_DEVICE = jaxhp.Config(mesh="1x1x1")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_a_bit_in_step(number):
    """The last bit of one weight, as the optimizer writes it."""
    update = step_module.update

    def faulty(*args):
        state, report = update(*args)
        bits = lax.bitcast_convert_type(state.params["kernel"], jnp.uint32)
        bits = bits.at[1, 2].set(bits[1, 2] ^ (state.step == number).astype(jnp.uint32))
        return state._replace(params=state.params | {"kernel": lax.bitcast_convert_type(bits, jnp.float32)}), report

    return faulty


def test_one_flipped_bit_is_found_in_its_step_on_another_mesh_and_nothing_is_written(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(step_module, "update", flip_a_bit_in_step(10))
        spiking.train(tmp_path, **EXACT)
    before = contents(tmp_path)
    found = jaxhp.replay(tmp_path, 1, config=ONE_DEVICE, **spiking.parts())
    assert (found.ok, found.tolerance, found.mismatch.step, found.mismatch.name) == (False, 0, 10, "checksum")
    assert runs.column(found.lines, "step") == list(range(1, 11))
    said = capsys.readouterr().out
    assert "MISMATCH at step 10" in said and "the likely cause is a faulty chip" in said
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("fault", "step", "name"), [("weights", 9, "loss"), ("gradient", 8, "grad_norm")])
def test_a_large_fault_in_a_saved_step_is_found_without_exact(tmp_path, monkeypatch, fault, step, name):
    update = step_module.update

    def faulty(optimizer, clip_norm, averaging, state, gradients, squares, measured):
        if fault == "gradient":
            squares = jnp.where(state.step == 7, jnp.nan, squares)
        else:
            state = state._replace(params=state.params | {"bias": state.params["bias"] + 3 * (state.step == 7)})
        return update(optimizer, clip_norm, averaging, state, gradients, squares, measured)

    with monkeypatch.context() as patch:
        patch.setattr(step_module, "update", faulty)
        spiking.train(tmp_path, **SETTINGS)
    found = jaxhp.replay(tmp_path, 5, **spiking.parts())
    assert (found.mismatch.step, found.mismatch.name) == (step, name)


def test_steps_around_a_change_of_settings_need_the_checkpoint_at_which_it_was_made(tmp_path):
    spiking.train(tmp_path, **SETTINGS, stop_after=8)
    spiking.train(tmp_path, **SETTINGS, optimizer__lr=0.5)
    assert jaxhp.replay(tmp_path, 1, **spiking.parts())
    shutil.rmtree(tmp_path / "checkpoints/8")
    with pytest.raises(jaxhp.InputError, match="after step 8, and that checkpoint is gone"):
        jaxhp.replay(tmp_path, 1, **spiking.parts())


@pytest.fixture(scope="module")
def inexact(tmp_path_factory):
    out = tmp_path_factory.mktemp("replay")
    with own.default_promotion():
        spiking.train(out, mesh="3x1x1", **SETTINGS)
    return out


def test_a_run_that_is_not_exact_is_compared_within_a_tolerance(inexact):
    found = jaxhp.replay(inexact, config=ONE_DEVICE, **spiking.parts())
    assert found and found.tolerance > 0 and runs.column(found.lines, "step") == [9, 10, 11, 12]

    other = spiking.parts() | {"loss": lambda *args: 1.01 * spiking.loss(*args)}
    found = jaxhp.replay(inexact, config=ONE_DEVICE, **other)
    assert not found and (found.mismatch.step, found.mismatch.name) == (9, "loss")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--to 13", "has steps 1 to 12"),
        ("--from 5 --to 4", "(5) comes after the last (4)"),
        ("--tolerance 0", "must be a positive number"),
        ("", "jaxhp.replay with the same parts"),
    ],
)
def test_the_command_refuses_what_it_cannot_replay(inexact, refusal, words, message):
    assert message in refusal(["replay", inexact, *words.split()])


def test_a_setting_of_the_run_is_refused(inexact):
    with pytest.raises(jaxhp.InputError, match="seed is given"):
        jaxhp.replay(inexact, config=jaxhp.Config(seed=1))
