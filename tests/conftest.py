"""Tests run on forced host devices, even where there is an accelerator, under strict dtype and rank promotion."""

import gc
import os

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import pytest

# Compiling dominates, and most of it is making machine code. XLA's passes, which tests read the result of, still run.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 11):  # its older code generator takes a third of the time
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

jax.config.update("jax_num_cpu_devices", 16)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

# Tracing makes many objects that JAX's caches keep, and by default the collector walks over them again and again.
gc.set_threshold(100_000, 20, 100)


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="with `-m gpu`: a host device stands in for the GPU")


def pytest_configure(config):
    if config.option.markexpr == "gpu" and not config.option.rehearse:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        del os.environ["XLA_FLAGS"]
        jax.config.update("jax_platforms", "cuda,cpu")  # JAX asks the default backend what cuDNN can do


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    """Keeps the user's caches out of it, and lets tests and their child processes share compiled programs.

    To keep those from one run of the tests to the next, set `JAX_COMPILATION_CACHE_DIR`.
    """
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    os.environ["XDG_CACHE_HOME"] = str(root / "cache")
    compiled = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(root / "compiled"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
    jax.config.update("jax_compilation_cache_dir", compiled)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(autouse=True)
def no_cloud_clients(monkeypatch):
    """They would look for credentials on the network. Tests run them in a namespace: see `run/buckets.py`."""
    monkeypatch.setattr(
        "jaxhp.base.files.remote._filesystem", lambda scheme, **_: pytest.fail(f"a {scheme}:// client was made")
    )


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """A text of about 80 windows of 16 bytes."""
    from tests.runs import TEXT

    path = tmp_path_factory.mktemp("data") / "squares.txt"
    path.write_text(TEXT)
    return path


@pytest.fixture
def refusal(capsys):
    """Runs a command that must exit with `status` and one line of error, and returns that line."""
    from jaxhp.cli import main

    def run(words, status=2):
        capsys.readouterr()
        assert main([str(word) for word in words]) == status
        lines = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("warning: ")]
        assert len(lines) == 1, lines
        return lines[0]

    return run
