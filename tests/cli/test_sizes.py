"""Sizes past the limits, and models that cannot fit, are refused before anything compiles."""

import json
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

from jaxhp.base.config.chips import CHIPS, GIB
from jaxhp.base.config.flat import build
from jaxhp.base.config.layout import MeshShape, parse_mesh
from jaxhp.base.config.yaml_file import read_settings
from jaxhp.base.errors import InputError
from jaxhp.base.runtime.devices import make_mesh
from jaxhp.base.terminal import byte_size
from jaxhp.cli import main
from jaxhp.run.settings import resume
from jaxhp.run.settings.recipe import resolve
from jaxhp.run.setup import hardware
from jaxhp.run.setup.program import Program
from tests import runs, tiny

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("command", ["train", "plan", "verify", "audit"])
@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ("--model.width 1048576", "131072"),
        ("--model.layers 1000000", "2048"),
        ("--model.context 2^30", "4194304"),
        ("--model.vocab 2^30", "16777216"),
        ("--batch.size 2^30", "4194304"),
        ("--batch.micro 2^15 --batch.accumulation 2^15", "4,194,304"),
        ("--mesh 999999x999999x999999", "1,048,576"),
    ],
)
def test_a_size_past_the_limits_is_refused(refusal, command, settings, limit):
    assert refusal([command, *settings.split()]).endswith(f" {limit}.")


def test_so_is_a_sample_or_a_window_past_them(refusal, text):
    run = ROOT / "tests/released/format-1/run"
    assert "1048576 or less" in refusal(["sample", run, "--tokens", 10**12])
    assert "4194304" in refusal(["eval", run, "--data", text, "--context", 2**30])


def test_a_model_too_large_for_the_host_is_refused_with_the_figures_of_plan(
    tmp_path, text, refusal, capsys, monkeypatch
):
    monkeypatch.setattr(hardware, "host_memory", lambda: 64 * GIB)
    words = runs.arguments(tmp_path / "run", text, "--model.width 65536 --batch.micro 1 --precision.compute float32")
    message = refusal(words)
    assert main(["plan", *words[1:], "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)["memory_bytes"]
    assert f"about {byte_size(planned['total'])} on a device (masters {byte_size(planned['masters'])}" in message
    assert "the host offers 64 GiB" in message and not (tmp_path / "run").exists()


def test_a_microbatch_that_is_too_large_is_named_and_verify_refuses_it_too(tmp_path, text, refusal, monkeypatch):
    monkeypatch.setattr(hardware, "host_memory", lambda: GIB)
    words = runs.arguments(tmp_path / "run", text, "--batch.size 2^22 --batch.micro 2^22")
    assert refusal(words).endswith("Lower --batch.micro.")
    assert "smaller --batch.size" in refusal(["verify", *words[1:]])


def test_host_devices_share_the_hosts_memory(monkeypatch):
    monkeypatch.setattr(hardware, "host_memory", lambda: GIB)
    hardware.require_memory(tiny.recipe("1x1x1", model__width=512), jax.devices()[0])
    with pytest.raises(InputError, match="each of 16 host devices"):
        hardware.require_memory(tiny.recipe("16x1x1", model__width=512), jax.devices()[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"model__width": 512}, {"batch__micro": 16, "model__context": 1024}, {"model__vocab": 50_000}], ids=str
)
def test_a_step_is_accepted_by_a_host_with_just_the_memory_that_it_compiles_to(monkeypatch, settings):
    recipe = tiny.recipe("1x1x1", **settings)
    program = Program(recipe, make_mesh(MeshShape(), jax.devices()))
    used = program.step.lower(program.abstract_state(), program.abstract_batch()).compile().memory_analysis()
    monkeypatch.setattr(hardware, "host_memory", lambda: used.argument_size_in_bytes + used.temp_size_in_bytes)
    hardware.require_memory(recipe, jax.devices()[0])
    monkeypatch.setattr(hardware, "host_memory", lambda: used.argument_size_in_bytes // 2)
    with pytest.raises(InputError, match="cannot fit"):
        hardware.require_memory(recipe, jax.devices()[0])


def test_the_host_offers_its_memory_or_its_containers_and_its_swap(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(hardware, "_CONTAINER_LIMIT", tmp_path / "memory.max")
    assert hardware.host_memory() is None
    (tmp_path / "meminfo").write_text("MemTotal:    8 kB\nMemFree:    1 kB\nSwapTotal:    2 kB\n")
    for limit, expected in [("max\n", 10), ("4096\n", 6)]:
        (tmp_path / "memory.max").write_text(limit)
        assert hardware.host_memory() == expected * 1024


def accelerator(platform, kind, memory):
    return SimpleNamespace(platform=platform, device_kind=kind, memory_stats=lambda: {"bytes_limit": memory})


def test_a_model_too_large_for_a_gpu_is_refused_until_it_is_split():
    h100 = accelerator("gpu", "NVIDIA H100 80GB HBM3", CHIPS["h100"].usable_memory)
    settings = read_settings(ROOT / "configs/gpt3-6.7b.yaml")
    hardware.require_memory(resolve(build(settings), parse_mesh(settings["mesh"]), "gpu", None), h100)
    with pytest.raises(InputError, match=r"H100 80GB HBM3 offers 72 GiB.*jaxhp plan --devices"):
        hardware.require_memory(resolve(build(settings), MeshShape(data=64), "gpu", None, settings), h100)


@pytest.mark.parametrize("kind", ["TPU v5 lite", "TPU7x"])
def test_a_float16_rehearsal_that_resumes_on_tpu_keeps_its_dtype_and_is_told(capsys, kind):
    stored = resolve(build({}), MeshShape(), "cpu", 257).in_force()

    def resumed(given):
        inherited = resume.inherit(stored, given)
        recipe = resolve(build(inherited | given), MeshShape(), "tpu", 257, inherited)
        hardware.check_hardware(recipe, accelerator("tpu", kind, 16 * GIB))
        return recipe.compute, capsys.readouterr().err

    compute, warning = resumed({})
    assert compute == "float16" and warning.endswith("--precision.compute bfloat16.\n")
    assert resumed({"precision.compute": "bfloat16"}) == ("bfloat16", "")
