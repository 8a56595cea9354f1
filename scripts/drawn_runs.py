"""Draws tiny exact runs from a seed: a model, its features, a dtype, and two layouts that must give the same bits."""

import json
import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import drawn_models
import jax
import numpy as np
import optax

import jaxhp
from jaxhp.base.arithmetic import divisors
from jaxhp.base.config.families import FAMILIES
from jaxhp.base.config.flat import Flat
from jaxhp.base.terminal import muted
from jaxhp.data.tokenizers.tokenizer import ByteTokenizer
from jaxhp.run.loop.evaluate import Snapshot, evaluate
from jaxhp.run.setup.job import set_up
from jaxhp.run.setup.own import OwnParts
from jaxhp.run.setup.program import Program

DEVICES, STEPS = 8, 3
TEMPLATE = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }};{% endfor %}{% if add_generation_prompt %}[a]{% endif %}"
)
OPTIMIZERS = {"lamb": optax.lamb, "adafactor": optax.adafactor, "lion": optax.lion}
Axes = dict[str, int]


@dataclass(frozen=True)
class Drawn:
    settings: Flat
    code: dict[str, str]  # which of the parts in `own` are whose
    own: OwnParts
    layouts: tuple[Flat, Flat]  # in the first, each replica has one microbatch

    def __str__(self) -> str:
        shown = {key: value for key, value in self.settings.items() if not key.endswith(("train", "cache", "izer"))}
        words = [
            " ".join(f"{key}={value}" for key, value in part.items()) for part in (self.code | shown, *self.layouts)
        ]
        return "{}; {} against {}".format(*words)

    def results(self, layout: Flat) -> list[Any]:
        """Each step's report, which has the checksum of the state, and then the validation's means."""
        with muted(True):
            job = set_up(self.settings | layout, self.own)
        program = Program(job.recipe, job.mesh, self.own)
        state, found = program.first_state(), []
        for step in range(STEPS):
            state, report = program.step(state, job.read_samples(step * job.recipe.layout.batch + program.own_rows))
            found.append(jax.tree.map(lambda leaf: np.asarray(leaf).tobytes(), report))
        if not int(state.updates):
            raise SystemExit(f"every step was skipped, so this compares nothing: {self}")
        assert job.corpus.validation
        return [*found, evaluate(program, Snapshot(state.params, state.frozen), job.corpus.validation, batches=2)]


def write_data(folder: Path) -> None:
    (folder / "text.txt").write_text(" ".join(str(number**2 % 9973) for number in range(9000)))
    with (folder / "chats.jsonl").open("w") as file:
        for number in range(2000):
            turns = [{"role": "user", "content": str(number)}, {"role": "assistant", "content": str(number**2 % 991)}]
            print(json.dumps({"messages": turns}), file=file)
    (folder / "tokenizer").mkdir()
    ByteTokenizer().save(folder / "tokenizer")
    (folder / "tokenizer/chat_template.jinja").write_text(TEMPLATE)


def draw(number: int, folder: Path) -> Drawn:
    """`folder` has what `write_data` wrote."""
    rng, family = random.Random(number), sorted(FAMILIES)[number % len(FAMILIES)]  # so that each comes up
    settings, code, parts, axes = _own_model(rng) if rng.random() < 0.3 else _gpt(rng, folder, family)
    if rng.random() < 0.25 and "optimizer.kind" not in settings:
        code["optimizer"] = name = rng.choice(sorted(OPTIMIZERS))
        parts["optimizer"] = OPTIMIZERS[name](1e-2)
    others = int(np.prod(list(axes.values())))
    count, micro = rng.choice([n for n in (2, 3, 4, 6, 8) if n * others <= DEVICES]), rng.choice([1, 2, 3])
    settings |= {"exact": True, "platform": "cpu", "seed": number, "batch.micro": micro}
    settings |= {"batch.size": count * micro * axes.get("expert", 1)}
    settings |= {"precision.compute": rng.choice(["float32", "float16", "bfloat16"])}
    if settings["precision.compute"] == "float16":
        settings["precision.loss_scale.initial"] = 2.0**12
    layouts = _layout(rng, count, axes), _layout(rng, rng.choice(divisors(count)[:-1]), axes)
    return Drawn(settings, code, OwnParts(**parts), layouts)


def _layout(rng: random.Random, replicas: int, axes: Axes) -> Flat:
    fsdp = rng.choice([1, *divisors(replicas)])
    mesh = ",".join(f"{axis}={size}" for axis, size in ({"data": replicas // fsdp, "fsdp": fsdp} | axes).items())
    return {"mesh": mesh} | ({"parallel.zero": rng.choice([1, 2, 3])} if fsdp > 1 else {})


def _some(rng: random.Random, features: list[tuple[float, Flat]]) -> Flat:
    """The settings of each feature, with its chance."""
    return {key: value for chance, feature in features if rng.random() < chance for key, value in feature.items()}


def _gpt(rng: random.Random, folder: Path, family: str) -> tuple[Flat, dict[str, str], dict[str, Any], Axes]:
    has_experts = "experts" in FAMILIES[family].keys or rng.random() < 0.15
    choices = [[], [], [], ["tensor"], ["pipe"], ["context"], ["pipe", "tensor"], ["expert"] if has_experts else []]
    axes = dict.fromkeys(rng.choice(choices), 2)
    settings: Flat = {
        "model.family": family,
        "model.layers": 2 if "pipe" in axes else rng.choice([1, 1, 2]),
        "model.width": rng.choice([24, 48]),
        "model.heads": rng.choice([2, 2, 4]),
        "model.context": rng.choice([24, 24, 32, 46, 64, 160, 320]),
        "data.train": [str(folder / "text.txt")],
        "data.cache": str(folder / "cache"),
        "data.validation_fraction": 0.1,
    }
    chats = {"data.train": [str(folder / "chats.jsonl")], "data.tokenizer": str(folder / "tokenizer")}
    capacity, choices_per_token = rng.choice([(0, 1), (0, 2), (1.25, 1), (1.25, 2)])  # one choice travels in rounds
    experts = {"model.experts": 4, "model.capacity_factor": capacity, "model.experts_per_token": choices_per_token}
    settings |= _some(
        rng,
        [
            (0.3, {"lora.rank": rng.choice([2, 4])}),
            (has_experts, experts),
            (0.3, chats | {"data.separate_documents": True}),
            (0.3, {"optimizer.kind": "muon"}),
            (0.3, {"model.sliding_window": rng.choice([5, 17])}),
            (0.4, {"model.dropout": 0.1}),
            (0.15, {"model.z_loss": 1e-3}),
            (0.3, {"model.tie_embeddings": False}),
            (0.4 * (family not in ("gpt2", "deepseek_v3")), {"model.kv_heads": axes.get("tensor", 1)}),
            (0.25, {"parallel.recompute": rng.choice(["selective", "full"])}),
            (0.2, {"parallel.unroll": 1}),
            (0.4 * ("tensor" in axes), {"parallel.sequence": True}),
        ],
    )
    settings |= _of_family(rng, family, settings)
    has_plain_attention = family not in ("gpt_oss", "deepseek_v3")
    is_masked = settings.keys() & {"model.sliding_window", "data.separate_documents"}
    if rng.random() < 0.1 and has_plain_attention and not is_masked:
        return (
            settings,
            {"attention": "rotary"},
            {"model": jaxhp.CustomGPT(attention=drawn_models.rotary_attention)},
            axes,
        )
    return settings, {}, {}, axes


def _of_family(rng: random.Random, family: str, settings: Flat) -> Flat:
    """Some of the settings that only it has."""
    last = settings["model.layers"] - 1
    options = {"delta_pattern": "DA", "latent_query_width": 16, "dense_layers": last, "keys_as_values": True}
    options |= {"layer_input_width": 8, "logit_cap": 5, "residual_scale": 0.22, "logit_divisor": 8}
    options |= {} if "model.sliding_window" in settings else {"shared_kv_layers": last}
    own = FAMILIES[family].settings
    return _some(rng, [(0.6, {f"model.{key}": value}) for key, value in options.items() if key in own])


def _own_model(rng: random.Random) -> tuple[Flat, dict[str, str], dict[str, Any], Axes]:
    block, dropout = rng.choice(sorted(drawn_models.BLOCKS)), rng.choice([0.0, 0.1])
    axes = dict.fromkeys(rng.choice([[], [], ["pipe"], ["tensor"] if block == "split" else []]), 2)
    layers = 2 if "pipe" in axes else rng.choice([1, 2])
    rows = np.random.default_rng(0).integers(drawn_models.VOCAB, size=(100, rng.choice([9, 17, 33])))
    model = partial(drawn_models.Sequencer, block, layers, dropout)
    parts = {"model": model, "loss": drawn_models.next_token_loss, "data": rows[:80], "validation": rows[80:]}
    settings = _some(rng, [(0.25 * (layers > 1), {"parallel.recompute": "full"})])
    return settings, {"model": f"{layers} {block} blocks with dropout {dropout}"}, parts, axes
