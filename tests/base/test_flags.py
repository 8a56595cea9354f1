import os

import pytest

from jaxhp.base.runtime.flags import compiler_options, is_deterministic, user_flags
from jaxhp.base.runtime.host import starting_flags


def test_options_are_for_their_platform_alone_and_give_way_to_the_users(monkeypatch):
    ours = compiler_options("gpu")
    assert ours["xla_gpu_enable_triton_gemm"] is False and compiler_options("tpu") == {}
    assert all(name.startswith("xla_cpu_") for name in compiler_options("cpu"))
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=/tmp --xla_gpu_enable_triton_gemm")
    assert ours.keys() - compiler_options("gpu").keys() == {"xla_gpu_enable_triton_gemm"}


def test_exact_overrules_triton_whose_kernels_would_come_from_earlier_timings(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=true")
    assert compiler_options("gpu", exact=True)["xla_gpu_enable_triton_gemm"] is False


def test_flags_in_a_file_count_as_the_users(monkeypatch, tmp_path):
    (tmp_path / "flags").write_text("--xla_gpu_enable_triton_gemm=true\n--xla_gpu_deterministic_ops\n")
    monkeypatch.setenv("XLA_FLAGS", str(tmp_path / "flags"))
    assert "xla_gpu_enable_triton_gemm" not in compiler_options("gpu") and is_deterministic(exact=False)
    with starting_flags(on_cpu=True):
        assert {"xla_gpu_deterministic_ops", "xla_cpu_collective_call_terminate_timeout_seconds"} <= user_flags().keys()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--xla_gpu_deterministic_ops=true", True),
        ("--xla_gpu_autotune_level=0 --xla_gpu_exclude_nondeterministic_ops", True),
        ("--xla_gpu_deterministic_ops=1 --xla_gpu_exclude_nondeterministic_ops=false", True),
        ("--xla_gpu_deterministic_ops=true --xla_gpu_deterministic_ops=False", False),
        ("--xla_gpu_deterministic_ops=0", False),
        ("", False),
    ],
)
def test_a_request_for_determinism_is_read_as_xla_reads_it(monkeypatch, flags, expected):
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert is_deterministic(exact=False) == expected and is_deterministic(exact=True)


def test_a_blank_never_reaches_xla_on_a_gpu(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", " ")
    with starting_flags(on_cpu=False):
        assert os.environ["XLA_FLAGS"] == ""
