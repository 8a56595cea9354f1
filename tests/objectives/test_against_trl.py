"""The losses, gradients and metrics of DPO, distillation and GRPO, against those of TRL's trainers.

Both sides start from one model and read the same records. Only the completions are given, and not drawn.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

from jaxhp.run.feeds.rollouts import Completion, feed_for
from jaxhp.run.load.model_source import find_model
from jaxhp.run.load.weights import ModelWeights
from jaxhp.run.loop.evaluate import Snapshot
from jaxhp.run.setup.job import set_up
from jaxhp.run.setup.own import OwnParts
from jaxhp.run.setup.program import Program
from jaxhp.run.setup.start import find_start
from tests import chats, tiny
from tests.chats import turns
from tests.imported import weights_of

pytestmark = pytest.mark.slow
BATCH, GROUP, TOKENS, STOP = 8, 4, 12, 256
MESHES = {"1x1x1": 1, "2x2x2": 2}  # and their microbatches
LORA = {"lora.rank": 2, "lora.alpha": 5}

PROMPTS = [{"prompt": turns("Why" + "?" * 3 * n)} for n in range(BATCH)]
PAIRS = [
    prompt | {"chosen": turns("", "So" + "!" * n)[1:], "rejected": turns("", "No way"[: 6 - n % 5])[1:]}
    for n, prompt in enumerate(PROMPTS)
]
_DRAWN = np.random.default_rng(0).integers(32, 127, (2 * BATCH, TOKENS)).tolist()
CUT_OFF = _DRAWN[:BATCH]
# One stops at once, one with its last token, and three are cut off.
COMPLETIONS = [[*ids[:n], STOP][:TOKENS] for ids, n in zip(_DRAWN, 2 * [0, 12, 5, 11, 12, 12, 3, 8], strict=True)]


def first_token(completion_ids, **_):
    return [ids[0] / 100 for ids in completion_ids]


@pytest.fixture(scope="module")
def trl():
    return pytest.importorskip("trl")


@pytest.fixture(scope="module")
def make(trl):
    return pytest.importorskip("tests.models.families.make")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(chats.write_model(tmp_path_factory.mktemp("trl") / "model"))


@pytest.fixture(scope="module")
def teacher(make, tmp_path_factory):
    """Of another family and width."""
    folder = tmp_path_factory.mktemp("teacher")
    make.random_model("qwen3", vocab_size=chats.VOCAB, hidden_size=24, max_position_embeddings=99).save_pretrained(
        folder
    )
    return str(chats.write_tokenizer(folder))


class Found(NamedTuple):
    loss: float
    metrics: dict[str, Any]
    gradients: dict[str, np.ndarray]


class Ours:
    """A run as `jaxhp train` sets it up."""

    def __init__(self, model, folder, records, mesh, settings, rewards=()):
        data = {"data.train": [str(chats.write_lines(folder / "data.jsonl", records))], "data.validation_fraction": 0}
        layout = {"mesh": mesh, "batch.size": BATCH, "batch.accumulation": MESHES[mesh], "precision.compute": "float32"}
        self.job = set_up({"init": model, "steps": 1} | data | layout | settings, OwnParts(rewards=rewards))
        self.program = Program(self.job.recipe, self.job.mesh, self.job.own)

    def fed(self, completions=None):
        """The first batch, in the order of the records."""
        corpus, feed = self.job.corpus, feed_for(self.job, self.program)
        examples = corpus.train.batch(np.arange(self.program.layout.batch) // corpus.repeats)
        if completions:
            given = [Completion(one, ids, ids[-1] != STOP, 0) for one, ids in zip(examples, completions, strict=True)]
            examples, feed._complete = 0, lambda *_: given
        return feed.fed(examples, Snapshot({}, {}))

    def first_state(self):
        return find_start(self.job, self.program, None).state

    def found(self, state, completions=None):
        fed = self.fed(completions)
        gradients, measured = self.program.gradients(state, fed.batch)
        metrics = jax.device_get(measured.metrics) | fed.metrics
        return Found(float(measured.loss), metrics, tiny.logical(self.program, gradients))


class Theirs:
    """A trainer of TRL's. `kind` is DPO, Distillation or GRPO."""

    def __init__(self, trl, kind, model, folder, records, options, lora=False, **more):
        import datasets
        import peft

        options = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": []} | options
        config = getattr(trl, f"{kind}Config")(str(folder / "trl"), **{"per_device_train_batch_size": BATCH} | options)
        adapters = peft.LoraConfig(r=LORA["lora.rank"], lora_alpha=LORA["lora.alpha"], target_modules="all-linear")
        more |= {"train_dataset": datasets.Dataset.from_list(records), "peft_config": adapters if lora else None}
        self.trainer, self.folder, self.lora = getattr(trl, f"{kind}Trainer")(model, args=config, **more), folder, lora
        self.trainer.current_gradient_accumulation_steps = 1  # as its loop sets it
        self.trainer.model.train()

    def moved(self):
        """Moves the weights that train away from the reference's, and returns them."""
        import torch

        torch.manual_seed(1)
        for parameter in self._trained().values():
            parameter.data.add_(0.05 * torch.randn_like(parameter))
        return self._by_our_names({name: parameter.data for name, parameter in self._trained().items()}, "moved")

    def inputs(self, completions=None):
        trainer, rows = self.trainer, list(self.trainer.train_dataset)
        if not completions:
            return trainer.data_collator(rows)
        drawn = (completions, None, None) if hasattr(trainer, "reward_funcs") else completions
        trainer._generate_single_turn = lambda *_: drawn
        repeats = len(completions) // len(rows)
        return trainer._generate_and_score_completions([row for row in rows for _ in range(repeats)])

    def metrics(self):
        return {name: values[-1] for name, values in self.trainer._metrics["train"].items()}

    def found(self, completions=None):
        self.trainer.model.zero_grad()
        loss = self.trainer.compute_loss(self.trainer.model, self.inputs(completions))
        loss.backward()
        gradients = {name: parameter.grad for name, parameter in self._trained().items()}
        return Found(loss.item(), self.metrics(), self._by_our_names(gradients, "gradients"))

    def _trained(self):
        return {name: one for name, one in self.trainer.model.named_parameters() if one.requires_grad}

    def _by_our_names(self, tensors, name):
        self.trainer.model.save_pretrained(folder := self.folder / name, state_dict=tensors)
        if not self.lora:
            return weights_of(folder)
        factors = ModelWeights(find_model(str(folder))).adapters(tiny.program().mesh)
        scale = LORA["lora.alpha"] / LORA["lora.rank"]  # reading multiplies the second factor by it
        return {name: factor / scale if name.endswith("lora_b") else factor for name, factor in factors.items()}


def moved_state(ours, theirs):
    return ours.first_state()._replace(params=ours.program.partition.stack(theirs.moved()))


def assert_same_metrics(found, expected, names):
    for name in names:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-6, err_msg=name)


def assert_same(found, expected, metrics):
    np.testing.assert_allclose(found.loss, expected.loss, rtol=1e-4, atol=1e-7)  # GRPO's can be 0
    tiny.assert_same_gradients(found.gradients, expected.gradients)
    assert_same_metrics(found.metrics, expected.metrics, metrics)


@pytest.mark.parametrize(
    ("loss", "beta", "mesh", "lora"),
    [
        ("sigmoid", 0.1, "1x1x1", False),
        ("sigmoid", 0.3, "2x2x2", True),
        ("ipo", 0.3, "1x1x1", False),
        ("ipo", 0.1, "2x2x2", False),
        ("hinge", 1.0, "1x1x1", False),
        ("hinge", 1.0, "2x2x2", False),
    ],
)
def test_dpo(trl, model, tmp_path, loss, beta, mesh, lora):
    ours = Ours(model, tmp_path, PAIRS, mesh, {"dpo.loss": loss, "dpo.beta": beta} | (LORA if lora else {}))
    theirs = Theirs(trl, "DPO", model, tmp_path, PAIRS, {"loss_type": [loss], "beta": beta}, lora)
    if loss == "sigmoid":
        np.testing.assert_allclose(ours.found(ours.first_state()).loss, math.log(2), rtol=1e-6)
    found, expected = ours.found(moved_state(ours, theirs)), theirs.found()
    metrics = [name for name in expected.metrics if name.startswith(("rewards/", "logps/"))]
    assert len(metrics) == 6
    assert 0 < expected.metrics["rewards/accuracies"] < 1
    assert_same(found, expected, [*metrics, "entropy"])
    if loss == "hinge":  # some pair is past the hinge, where the loss is no longer linear in the margin
        assert expected.loss > 1.01 - expected.metrics["rewards/margins"]


@pytest.mark.parametrize(
    ("beta", "temperature", "mesh"),
    [
        (0.0, 1.0, "1x1x1"),
        (0.0, 2.0, "2x2x2"),
        (0.5, 0.7, "1x1x1"),
        (0.5, 1.0, "2x2x2"),
        (1.0, 1.0, "1x1x1"),
        (1.0, 0.7, "2x2x2"),
        (0.2, 2.0, "1x1x1"),  # at 0.5, which model has which share would not show
    ],
)
def test_distillation(trl, model, teacher, tmp_path, beta, temperature, mesh):
    settings = {"teacher": teacher, "beta": beta, "temperature": temperature, "tokens": TOKENS}
    ours = Ours(model, tmp_path, PROMPTS, mesh, {f"distill.{key}": value for key, value in settings.items()})
    options = {"beta": beta, "temperature": temperature, "max_completion_length": TOKENS}
    theirs = Theirs(trl, "Distillation", model, tmp_path, PROMPTS, options, teacher_model=teacher)
    completions = COMPLETIONS[:BATCH]
    assert_same(ours.found(ours.first_state(), completions), theirs.found(completions), ["entropy"])


def grpo_on_both_sides(trl, model, folder, mesh, rewards, batch=BATCH, lora=False, **settings):
    settings = {"completions": GROUP, "tokens": TOKENS} | settings
    their_names = {"completions": "num_generations", "tokens": "max_completion_length", "loss": "loss_type"}
    their_names |= {"mask_truncated": "mask_truncated_completions", "scale": "scale_rewards"}
    their_names |= {"weights": "reward_weights"}
    options = {their_names.get(key, key): value for key, value in settings.items()}
    settings = {f"grpo.{key}": value for key, value in settings.items()} | (LORA if lora else {})
    options["per_device_train_batch_size"] = settings["batch.size"] = batch
    records = PROMPTS[: batch // GROUP]
    theirs = Theirs(trl, "GRPO", model, folder, records, options, lora, reward_funcs=rewards)
    return Ours(model, folder, records, mesh, settings, rewards), theirs


@pytest.mark.parametrize(
    ("loss", "mesh", "settings"),
    [
        ("dapo", "1x1x1", {}),
        ("dapo", "2x2x2", {"beta": 0.5, "temperature": 0.7, "mask_truncated": True}),
        ("grpo", "1x1x1", {"beta": 0.5, "lora": True}),
        ("grpo", "2x2x2", {"temperature": 1.5, "mask_truncated": True}),
        ("dr_grpo", "1x1x1", {"temperature": 0.7, "mask_truncated": True}),
        ("dr_grpo", "2x2x2", {"beta": 0.5}),
    ],
)
def test_grpo(trl, model, tmp_path, loss, mesh, settings):
    ours, theirs = grpo_on_both_sides(trl, model, tmp_path, mesh, [first_token], loss=loss, **settings)
    state, completions = moved_state(ours, theirs), COMPLETIONS[:BATCH]
    metrics = ["entropy", "completions/mean_length", "completions/max_length", "completions/clipped_ratio"]
    assert_same(ours.found(state, completions), theirs.found(completions), metrics + ["kl"] * ("beta" in settings))
    if "mask_truncated" in settings:
        for found in ours.found(state, CUT_OFF), theirs.found(CUT_OFF):
            assert found.loss == 0
            assert not any(gradient.any() for gradient in found.gradients.values())


# Of two functions, for four groups.
REWARDS = {
    "a constant group": ([0.1] * 4 + [1, 0, 0, 1, 3, 2, -1, 0.5, 0, 0, 0, 1], [0.7] * 4 + [*range(12)]),
    "all constant": ([0.1] * 16, [0.7] * 16),
    "some None": (
        [1, None, 0, None, None, 2, 2, 2, None, None, None, 3, *[None] * 4],
        [5, 1, None, None, None, 1, 1, 1, None, None, None, 1, *[None] * 4],
    ),
}


@pytest.mark.parametrize(("scale", "weights"), [("group", [2.0, -0.3]), ("batch", [0.5, 1.0]), ("none", None)])
def test_advantages_and_the_metrics_of_rewards(trl, model, tmp_path, scale, weights):
    def right(**_):
        return given[0]

    def brief(**_):
        return given[1]

    settings = {"scale": scale} | ({"weights": weights} if weights else {})
    ours, theirs = grpo_on_both_sides(trl, model, tmp_path, "1x1x1", [right, brief], len(COMPLETIONS), **settings)
    for case, given in REWARDS.items():  # noqa: B007
        fed, expected = ours.fed(COMPLETIONS), theirs.inputs(COMPLETIONS)["advantages"].numpy()
        np.testing.assert_allclose(fed.batch.examples["advantage"], expected, rtol=1e-4, atol=0, err_msg=case)
        metrics = {name: value for name, value in theirs.metrics().items() if "reward" in name}
        assert len(metrics) == 7
        if scale == "batch":  # TRL then tells only whether the whole batch is constant
            metrics["frac_reward_zero_std"] = 1 if case == "all constant" else 0.25
        assert_same_metrics(fed.metrics, metrics, metrics)
