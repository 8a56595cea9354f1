"""Each private name that jaxhp uses still does its job, and all of them stand in `jaxhp/base/private.py`."""

import argparse
import ast
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxhp
from jaxhp.base import private

pytestmark = pytest.mark.every_jax
SOURCE = Path(jaxhp.__file__).parent
DOCUMENTED = {"_replace", "_asdict", "_fields", "_make", "_exit", "_getframe", "_thread"}  # Python's own
UNLISTED = ("jaxlib.",)  # no part of JAX's API, though without an underscore
FORMATS = ("orbax.checkpoint._src.handlers",)  # written into checkpoints, and never imported


def test_a_parser_lists_the_flags_of_its_groups_too():
    parser = argparse.ArgumentParser(add_help=False)
    action = parser.add_argument_group("model").add_argument("--layers")
    assert private.flags_of(parser) == {"--layers": action}


def test_the_check_of_varying_axes_can_be_turned_off():
    def varying_axes(x):
        with private.unchecked_vma():
            unchecked = jax.lax.axis_index("data")
        found.extend(jax.typeof(index).mat.varying for index in (jax.lax.axis_index("data"), unchecked))
        return x

    found = []
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    jax.eval_shape(jax.shard_map(varying_axes, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()), jnp.zeros(2))
    assert found == [{"data"}, set()]


def test_the_distributed_runtime_has_its_record():
    state = private.distributed_state()
    assert (state.client, state.num_processes, state.process_id) == (None, 1, 0)


def test_host_devices_can_be_made_beside_jaxs():
    devices = private.own_host_devices(3)
    assert [device.platform for device in devices] == ["cpu"] * 3 and not set(devices) & set(jax.devices())


@pytest.mark.parametrize("pytree", [True, False])
def test_a_modules_class_says_whether_it_is_a_pytree(pytree):
    class Module(nnx.Module, pytree=pytree):
        pass

    assert private.is_pytree_class(Module) is pytree


@pytest.mark.parametrize("renamed", [False, True])
def test_packed_attention_is_lowered_for_an_absent_gpu_with_its_backward_call_marked(renamed):
    def total(q, lengths, offsets):
        return private.packed_cudnn_attention(q, q, q, lengths, offsets, 32).sum()

    q, lengths, offsets = jnp.zeros((1, 128, 2, 64), jnp.bfloat16), jnp.zeros((1, 4), int), jnp.zeros((1, 5), int)
    with private.absent_cudnn(91200, 9, renamed), private.deterministic_cudnn():
        text = jax.jit(jax.grad(total)).trace(q, lengths, offsets).lower(lowering_platforms=("cuda",)).as_text()
    prefix = "uncompiled" if renamed else ""
    calls = re.findall(r'@"?(\w*)__cudnn\$fmhaSoftmax(\w*).*force_deterministic\S*: (\w+)', text)
    assert sorted(calls) == [(prefix, "", "false"), (prefix, "Backward", "true")]


def test_importing_the_file_imports_no_library():
    program = "import sys, jaxhp.base.private; sys.exit(bool({'jax', 'jaxlib', 'flax'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", program], check=True)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in DOCUMENTED


def defined_names(text):
    nodes = list(ast.walk(ast.parse(text)))
    assigned = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    names = {node.id for node in assigned if isinstance(node, ast.Name)}
    names |= {node.attr for node in assigned if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"}
    return names | {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def private_names(text, own=frozenset()):
    """Those that a file uses and that are not jaxhp's `own`: in an import, as an attribute, or spelled in a string."""
    paths, attributes = [], []
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Import(names):
                paths += [alias.name for alias in names]
            case ast.ImportFrom(module, names):
                paths += [f"{module}.{alias.name}" for alias in names]
            case ast.Constant(str(string)) if re.fullmatch(r"(jax|jaxlib|flax|optax|orbax)(\.\w+)+", string):
                paths += [] if string in FORMATS else [string]
            case ast.Attribute(_, name):
                attributes.append(name)
            case ast.Call(ast.Name(function) | ast.Attribute(_, function), [_, ast.Constant(str(name)), *_]):
                attributes += [name] if function in ("getattr", "hasattr", "setattr", "delattr", "object") else []
    found = {path for path in paths if path.startswith(UNLISTED) or any(map(is_private, path.split(".")))}
    return found | set(filter(is_private, attributes)) - own


@pytest.mark.parametrize(
    "line",
    [
        "from jax._src import config",
        "from jax.core import _hidden",
        "import jaxlib.xla_client",
        "importlib.import_module('flax._src.layers')",
        "jax.config._holders",
        "self._inherited",
        "getattr(module, '_pytree__state', None)",
        "mock.patch.object(library, '_table', {})",
    ],
)
def test_the_search_finds_each_way_to_reach_one(line):
    assert private_names(line)


def test_no_other_file_has_one():
    texts = {path: path.read_text() for path in SOURCE.rglob("*.py") if path != Path(private.__file__)}
    own = set().union(*map(defined_names, texts.values()))
    found = {str(path.relative_to(SOURCE)): private_names(text, own) for path, text in texts.items()}
    assert {path: names for path, names in found.items() if names} == {}
