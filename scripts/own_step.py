"""Times jaxhp's step for a user's own model on one device, against a plain jitted step of the same model.

Both train in float32 with dropout, clipping and `optax.adamw`, and take turns. Usage: python scripts/own_step.py
"""

import argparse
import time
from collections.abc import Callable

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array

from jaxhp.base.config.layout import MeshShape
from jaxhp.base.config.settings import Config
from jaxhp.base.runtime.devices import make_mesh
from jaxhp.layers import MLP, Attention
from jaxhp.run.settings.recipe import resolve
from jaxhp.run.setup.own import OwnParts
from jaxhp.run.setup.program import Program

BATCH, LENGTH, WIDTH, LAYERS, CLASSES, DROPOUT = 32, 64, 192, 6, 10, 0.1
OPTIMIZER = optax.adamw(1e-3)
WARM_UP = 2  # rounds

Example = dict[str, np.ndarray]
Step = Callable[[], Array]  # takes a step, and returns its loss


class Block(nnx.Module):
    def __init__(self, stock: bool, rngs: nnx.Rngs) -> None:
        self.attention_norm, self.mlp_norm = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention: Callable[[Array], Array]
        self.mlp: Callable[[Array], Array]
        if stock:
            self.attention = nnx.MultiHeadAttention(6, WIDTH, decode=False, rngs=rngs)
            up, down = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
            self.mlp = nnx.Sequential(up, nnx.gelu, down)
        else:
            self.attention, self.mlp = Attention(WIDTH, 6, rngs=rngs), MLP(WIDTH, 4 * WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(DROPOUT, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Transformer(nnx.Module):
    """Takes one example or a batch."""

    def __init__(self, stock: bool, rngs: nnx.Rngs) -> None:
        self.embed, self.head = nnx.Linear(48, WIDTH, rngs=rngs), nnx.Linear(WIDTH, CLASSES, rngs=rngs)
        self.blocks = nnx.List([Block(stock, rngs) for _ in range(LAYERS)])

    def __call__(self, x: Array) -> Array:
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(-2))


class ConvNet(nnx.Module):
    """Has no `blocks`, so jaxhp runs it whole."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        sizes = [(3, 32), (32, 64), (64, 64), (64, 128)]
        self.convolutions = nnx.List(
            [nnx.Conv(*size, (3, 3), strides=1 + n % 2, rngs=rngs) for n, size in enumerate(sizes)]
        )
        self.dropout, self.head = nnx.Dropout(DROPOUT, rngs=rngs), nnx.Linear(128, CLASSES, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = x.reshape(*x.shape[:-2], 32, 32, 3)
        for convolution in self.convolutions:
            x = nnx.relu(convolution(x))
        return self.head(self.dropout(x.mean((-3, -2))))


MODELS: dict[str, Callable[[nnx.Rngs], nnx.Module]] = {
    "transformer of Flax's layers": lambda rngs: Transformer(True, rngs),
    "transformer of jaxhp's layers": lambda rngs: Transformer(False, rngs),
    "convolutional network": ConvNet,
}


def examples() -> list[Example]:
    inputs = np.random.default_rng(0).standard_normal((BATCH, LENGTH, 48), np.float32)
    return [{"x": x, "label": np.array(number % CLASSES, np.int32)} for number, x in enumerate(inputs)]


def loss(model: Callable[..., Array], example: Example) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(example["x"]), example["label"]).mean()


def plain_step(build: Callable[[nnx.Rngs], nnx.Module], data: list[Example]) -> Step:
    """On the whole batch at once, with no `vmap`."""
    graph, params, rest = nnx.split(build(nnx.Rngs(0)), nnx.Param, ...)  # type: ignore[misc]
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), OPTIMIZER)
    state, batch = (params, rest, optimizer.init(params)), jax.tree.map(lambda *rows: np.stack(rows), *data)

    def objective(params: nnx.State, rest: nnx.State, batch: Example) -> tuple[Array, nnx.State]:
        model = nnx.merge(graph, params, rest, copy=True)
        return loss(model, batch), nnx.state(model, nnx.Not(nnx.Param))  # type: ignore[arg-type]

    def update(state: tuple, batch: Example) -> tuple[tuple, Array]:
        params, rest, moments = state
        (value, rest), gradients = jax.value_and_grad(objective, has_aux=True)(params, rest, batch)
        updates, moments = optimizer.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), rest, moments), value

    jitted = jax.jit(update, donate_argnums=0)

    def step() -> Array:
        nonlocal state
        state, value = jitted(state, batch)
        return value

    return step


def jaxhp_step(build: Callable[[nnx.Rngs], nnx.Module], data: list[Example]) -> Step:
    own, mesh = OwnParts(build, loss, data, optimizer=OPTIMIZER), MeshShape()
    config = Config.model_validate({"batch": {"size": BATCH}, "precision": {"compute": "float32"}})
    recipe = resolve(config, mesh, jax.default_backend(), None, own=own.names)
    program = Program(recipe, make_mesh(mesh, jax.devices()), own)
    state, batch = program.first_state(), own.corpus(recipe).batch(0, np.arange(BATCH))

    def step() -> Array:
        nonlocal state
        state, report = program.step(state, batch)
        return report.measured.loss

    return step


def milliseconds(step: Step) -> tuple[float, float]:
    """By the clock, and of all this process's threads together."""
    clock, processor = time.perf_counter(), time.process_time()
    step().block_until_ready()
    return 1000 * (time.perf_counter() - clock), 1000 * (time.process_time() - processor)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    data = examples()
    for name, build in MODELS.items():
        steps = jaxhp_step(build, data), plain_step(build, data)
        times = [[milliseconds(step) for step in steps] for _ in range(WARM_UP + rounds)]
        ours, plain = np.median(times[WARM_UP:], axis=0).tolist()
        ratios = f"ratio {ours[0] / plain[0]:.2f}, of processor time {ours[1] / plain[1]:.2f}"
        print(f"{name}: jaxhp {ours[0]:.1f} ms, plain {plain[0]:.1f} ms, {ratios}")


if __name__ == "__main__":
    main()
