"""`jaxhp.plan` with a user's own model, parts and optimizer."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxhp
from jaxhp.base.config.flat import build
from jaxhp.cli import main
from tests import own, tiny
from tests.own import BATCH, as_users_have_it  # noqa: F401

pytestmark = pytest.mark.every_jax

ROWS, INPUTS, WIDTH, OUTPUTS = 3, 6, 16, 5
GPT_ONLY = ["model_flops", *(f"estimated_{name}" for name in ("step_seconds", "tokens_per_second", "run_seconds"))]


class Stacked(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(INPUTS, WIDTH, rngs=rngs)
        self.blocks = nnx.List([nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(2)])
        self.last = nnx.Linear(WIDTH, OUTPUTS, rngs=rngs)

    def __call__(self, x):  # [ROWS, INPUTS]
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.last(x)


STACKED = {"model": Stacked, "loss": own.squared_error, "data": own.regression()}


def planned(parts, mesh="1x1x1", **settings):
    return jaxhp.plan(build(own.flat(mesh, settings)), **parts)


def test_an_mlps_flops_count_each_product_once_though_the_model_is_traced_for_each_cut():
    # A layer has a product forward, one for its weights' gradient and, but for the first, one for its input's.
    multiplications = 2 * INPUTS * WIDTH + 3 * (2 * WIDTH * WIDTH + WIDTH * OUTPUTS)
    found = planned(STACKED, "2x1x1", batch__accumulation=2)
    assert found["executed_flops"] == 2 * multiplications * ROWS * BATCH // 2
    scalars = 8 + 3 + 2  # each array's squared norm; the loss and two counts; each block's largest output
    assert found["traffic_bytes"]["data"] == 4 * (found["parameters"] + scalars)


def test_a_convolutions_flops_allow_for_strides_and_groups():
    def model(rngs):
        first = nnx.Conv(2, 4, (3, 3), rngs=rngs)
        return nnx.Sequential(first, nnx.Conv(4, 6, (3, 3), strides=2, feature_group_count=2, rngs=rngs))

    found = planned({"model": model, "loss": lambda model, x: (model(x) ** 2).sum(), "data": np.ones((1, 8, 8, 2))})
    first, second = 8 * 8 * 4 * (9 * 2), 4 * 4 * 6 * (9 * 4 // 2)  # results x the multiplications in each
    assert found["executed_flops"] == 2 * BATCH * (2 * first + 3 * second)


@pytest.mark.parametrize(
    ("optimizer", "least", "most"),
    [(optax.lion(1e-3), 1, 1), (optax.adafactor(1e-3, min_dim_size_to_factor=2), 0.1, 0.9)],
    ids=["lion", "adafactor"],
)
def test_the_states_size_is_that_of_the_real_shards(optimizer, least, most):
    parts, mesh = STACKED | {"optimizer": optimizer}, "data=2,fsdp=2"
    memory, state = planned(parts, mesh)["memory_bytes"], own.program(parts, mesh).first_state()
    for kind, arrays in {"masters": state.params, "moments": state.optimizer}.items():
        shards = [array.addressable_shards[0].data for array in jax.tree.leaves(arrays) if array.ndim]
        assert memory[kind] == sum(shard.nbytes for shard in shards), kind
    assert least <= memory["moments"] / memory["masters"] <= most


def test_activations_are_what_the_backward_pass_keeps_and_recompute_keeps_less():
    depth, rows = 4, 4096

    class Deep(nnx.Module):
        def __init__(self, rngs):
            def block():
                inward, outward = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
                return nnx.Sequential(inward, jnp.sin, outward)

            self.blocks = nnx.List([block() for _ in range(depth)])

    def loss(model, x):
        for block in model.blocks:
            x = block(x)
        return (x**2).sum()

    parts, stream = {"model": Deep, "loss": loss, "data": np.ones((1, rows, WIDTH))}, 4 * BATCH * rows * WIDTH
    kept, recomputed = (
        planned(parts, parallel__recompute=level)["memory_bytes"]["activations"] / stream for level in ("none", "full")
    )
    block = 1 + 4 + 4  # its input, and the hidden values before and after the sine
    assert depth * block <= kept <= (depth + 1) * block
    assert depth <= recomputed <= depth + 2 * block


def test_a_model_far_too_big_for_this_machine_is_planned_and_the_process_is_left_alone(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    width, settings, environment = 2**20, dict(jax.config.values), dict(os.environ)
    parts = {"model": lambda rngs: nnx.Linear(width, width, use_bias=False, rngs=rngs), "data": np.ones((1, width))}
    found = planned(parts | {"loss": lambda model, x: model(x).sum()}, "fsdp=2048", batch__size=2048)
    assert found["memory_bytes"]["masters"] == 4 * width**2 // 2048 and not found["fits"]
    assert [found[key] for key in (*GPT_ONLY, "attention", "step_tokens")] == [None] * 6
    report = capsys.readouterr().out
    assert "does NOT fit" in report and "executed" in report
    assert not any(word in report for word in ("None", "Attention", "Speed", "for the model", "--devices"))
    assert (jax.config.values, os.environ, list(tmp_path.iterdir())) == (settings, environment, [])


def test_the_built_in_gpts_plan_is_the_commands(capsys):
    found = jaxhp.plan(jaxhp.Config(mesh="2x1x1", model={"layers": 1}), target="A100")
    assert "Speed of the whole run" in capsys.readouterr().out
    assert main(["plan", "--mesh", "2x1x1", "--model.layers", "1", "--target", "A100", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == found
    assert all(found[key] for key in GPT_ONLY)


def test_a_custom_gpt_is_planned_from_its_own_step():
    def mlp(width, rngs):
        return nnx.Linear(width, width, rngs=rngs)

    settings = tiny.TINY | {"model.layers": 1, "model.dropout": 0.0, "precision.compute": "bfloat16"}
    plain, custom = (jaxhp.plan(build(settings), model=model) for model in (None, jaxhp.CustomGPT(mlp=mlp)))
    tokens, fewer_weights = 16 * 16, 8 * 32 * 32 - 32 * 32
    assert plain["executed_flops"] - custom["executed_flops"] == 6 * tokens * fewer_weights
    assert (custom["attention"], custom["step_tokens"]) == ("cudnn", tokens)
    assert [custom[key] for key in GPT_ONLY] == [None] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": None}, "must be the name of a chip"),
        ({"target": "v5e", "compile": True}, "needs a TPU topology"),
        ({"config": jaxhp.Config(mesh="1x1x2")}, "has none of jaxhp.layers"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(jaxhp.InputError, match=message):
        jaxhp.plan(**STACKED | arguments)
