"""A fine-tune with quantised matrices, from `--init` to its export."""

import shutil

import jax
import numpy as np
import pytest
from flax import nnx

import jaxhp
from jaxhp.core.batches import Tokens
from jaxhp.core.parameters import by_name
from jaxhp.engine.layout import reshard
from jaxhp.run.load.model_source import find_model
from jaxhp.run.load.starting import load_weights
from jaxhp.run.loop.evaluate import Snapshot, measure
from tests import chats, runs, tiny
from tests.core.test_quantisation import quantised
from tests.imported import program_of, weights_of
from tests.models.test_tuning import LORA, train

SMOL = "HuggingFaceTB/SmolLM2-135M"
PROSE = (
    "The river rises in the hills to the north of the town, and flows south for about forty miles before it reaches "
    "the sea. For most of its history the town lived on the trade that the river carried: timber and wool went down "
    "to the coast, and salt and wine came back. When the railway was built in the nineteenth century, the boats could "
    "no longer compete, and within twenty years the last of the warehouses had closed. Today they hold a museum."
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return chats.write_model(tmp_path_factory.mktemp("quantised") / "base")


@pytest.fixture(scope="module")
def run(base):
    """Its layers are stacked, and each stack is saved in several parts, as a large model's is."""
    data, out = chats.sums(base.parent / "sums.jsonl"), base.parent / "run"
    settings = "--precision.frozen nf4 --precision.compute float32 --parallel.unroll 1 --checkpoint.every 2"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reshard, "PIECE_BYTES", 5_000)
        train(out, f"--init {base} --data.train {data} --data.validation {data} {LORA} --mesh 1x1x1 {settings}")
    return out


def merged(run, weights):
    adapters = runs.saved_arrays(run / "checkpoints/4")
    layers = [name.removesuffix(".lora_a") for name in adapters if name.endswith(".lora_a")]
    return weights | {
        f"{n}.kernel": weights[f"{n}.kernel"] + 2 * adapters[f"{n}.lora_a"] @ adapters[f"{n}.lora_b"] for n in layers
    }


def test_the_export_merges_into_the_original_weights(run, base, tmp_path):
    found = weights_of(jaxhp.load(run).export(tmp_path / "tuned"))
    for name, expected in merged(run, weights_of(base)).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-6, err_msg=name)


def test_eval_and_sample_run_the_model_that_was_trained(run, base):
    data, model, by_hand = base.parent / "sums.jsonl", jaxhp.load(run), jaxhp.load(base)
    weights = weights_of(base)
    weights |= {name: quantised(array, "nf4") for name, array in weights.items() if name.endswith(".kernel")}
    weights = merged(run, weights)
    for name, (_, variable) in by_name(nnx.state(by_hand.module)).items():
        variable.set_value(weights[name])

    loss = model.evaluate(data, context=64, mesh="fsdp=2").loss
    assert loss == pytest.approx(runs.metrics(run)[-1]["val_loss"], rel=1e-5)
    assert loss == pytest.approx(by_hand.evaluate(data, context=64, mesh="1x1x1").loss, rel=1e-5)
    options = {"prompts": ["1+1", "17+17", "Once"], "tokens": 20, "temperature": 0}
    assert model.generate(**options) == by_hand.generate(**options)


def test_it_binds_the_run(run, refusal):
    for other in "int8", "compute":
        assert "another run" in refusal(["train", "--out", run, "--precision.frozen", other])


@pytest.mark.slow
def test_it_resumes_on_another_mesh_and_replays_and_a_fork_may_hold_the_originals(run, base, tmp_path):
    losses, copy = runs.column(runs.metrics(run), "loss"), shutil.copytree(run, tmp_path / "copy")
    assert jaxhp.replay(run, 1).ok
    shutil.rmtree(copy / "checkpoints/4")
    assert runs.column(train(copy, "--mesh pipe=2,tensor=2"), "loss") == pytest.approx(losses, rel=1e-5)

    train(tmp_path / "fork", f"--fork {run} --precision.frozen compute --steps 1 --optimizer.lr 1e-30")
    originals = jaxhp.load(run)
    assert originals.module  # from which it now evaluates
    expected = originals.evaluate(base.parent / "sums.jsonl", context=64, mesh="1x1x1").loss
    assert runs.metrics(tmp_path / "fork")[0]["val_loss"] == pytest.approx(expected, rel=1e-5)
    assert expected != pytest.approx(runs.metrics(run)[-1]["val_loss"], rel=1e-4)


@pytest.mark.slow
def test_a_run_from_random_weights_saves_them_as_they_were_drawn(tmp_path, text):
    runs.train(tmp_path, text, "--freeze blocks.0.mlp --model.layers 1 --steps 1 --precision.frozen int8")
    plain = tiny.program(model__layers=1, model__width=16)
    drawn, saved = tiny.logical(plain, plain.first_state().params), runs.saved_arrays(tmp_path / "frozen/part0")
    np.testing.assert_array_equal(saved["blocks.0.mlp.up.kernel"], drawn["blocks.0.mlp.up.kernel"])


@pytest.mark.slow
def test_smollm2_has_the_matrices_and_the_loss_that_bitsandbytes_gives_it():
    torch, transformers, bnb = map(pytest.importorskip, ("torch", "transformers", "bitsandbytes"))
    ids = np.array([transformers.AutoTokenizer.from_pretrained(SMOL)(PROSE).input_ids], np.int32)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).requires_grad_(False)
    for layer in theirs.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            with torch.compiler.set_stance("force_eager"):
                codes, scales = bnb.functional.quantize_4bit(layer.weight, blocksize=64, quant_type="nf4")
                layer.weight.copy_(bnb.functional.dequantize_4bit(codes, scales))
    expected = theirs(torch.tensor(ids).long(), labels=torch.tensor(ids).long()).loss.item()

    settings = {"lora.rank": 1, "precision.frozen": "nf4", "batch.size": 1, "model.context": ids.shape[1] - 1}
    program = program_of(SMOL, "1x1x1", settings)
    weights = Snapshot(*load_weights(find_model(SMOL), program))
    loss = measure(program, weights, Tokens(ids, np.ones_like(ids[:, 1:], np.float32)))["loss"].value
    assert float(loss) == pytest.approx(expected, rel=1e-4)

    packed = {key: leaf for key, leaf in program.frozen.stored.items() if leaf.packing}
    parameters = sum(one.weight.numel() for one in theirs.model.layers.modules() if isinstance(one, torch.nn.Linear))
    assert sum(weights.frozen[key].nbytes for key in packed) / parameters == 4.5 / 8
    down = packed["slots.0.mlp.down.kernel"].parameter(jax.device_get(weights.frozen["slots.0.mlp.down.kernel"])[7])
    np.testing.assert_array_equal(down.T, theirs.model.layers[7].mlp.down_proj.weight.numpy())
