"""Whole runs of DPO, distillation, GRPO and a user's loss, on a tiny chat model."""

import json
import math
import shutil
import sys

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxhp
from jaxhp.base.config.flat import build, given, values
from jaxhp.cli import main
from jaxhp.run.feeds.rollouts import feed_for
from jaxhp.run.load.starting import load_weights
from jaxhp.run.loop.evaluate import Snapshot
from jaxhp.run.settings.objective import objective_defaults
from jaxhp.run.settings.resume import inherit
from jaxhp.run.setup.job import set_up
from jaxhp.run.setup.own import OwnParts
from jaxhp.run.setup.program import Program
from tests import chats, runs, tiny
from tests.base.test_processes import ends, running

COMMON = (
    "--precision.compute bfloat16 --batch.size 12 --batch.micro 2 --optimizer.lr 0.02 --data.validation-fraction 0.1"
)
GRPO = (
    f"{COMMON} --exact --lora.rank 4 --steps 100 --batch.generate 2 --model.context 80 "
    "--grpo.completions 4 --grpo.tokens 6 --grpo.beta 0.01 --grpo.shown 3"
)
REWARDS = """
import os
def letters(completions, number):
    if os.environ.get("FAILS_AT") in map(str, number):
        raise KeyError("no")
    return [sum(map(str.isalpha, reply[0]["content"].encode("ascii", "ignore").decode())) for reply in completions]
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("post-training")
    chats.write_model(folder / "base")
    chats.sums(folder / "chats.jsonl")
    chats.write_lines(folder / "prompts.jsonl", [{"prompt": chats.turns(f"{n}?"), "number": n} for n in range(40)])
    chats.write_lines(
        folder / "pairs.jsonl", [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no"} for n in range(40)]
    )
    (folder / "judge.py").write_text(REWARDS)
    return folder


def words(files, out, data, flags, init=None):
    start = f"--init {init or files / 'base'} --data.train {files / data}.jsonl"
    return f"train --out {out} --mesh 1x1x1 {start} {flags}".split()


def train(*arguments, **more):
    assert main(words(*arguments, **more)) == 0
    return runs.metrics(arguments[1])


def completions(out):
    return [json.loads(line) for line in (out / "completions.jsonl").read_bytes().splitlines()]


@pytest.mark.slow
@pytest.mark.every_jax
def test_exact_grpo_is_the_same_run_on_any_replicas_and_after_a_reward_fails(
    files, tmp_path, refusal, monkeypatch, capsys
):
    named = f"--grpo.rewards {files}/judge.py:letters"
    expected = train(files, calm := tmp_path / "calm", "prompts", f"{GRPO} {named}")
    before = float(capsys.readouterr().out.partition("step 0: validation reward ")[2].split()[0])
    assert before < expected[-1]["val_reward"]
    rewards = runs.column(expected, "reward")
    assert (
        np.mean(rewards[-10:]) > 1.5 * np.mean(rewards[:10]) and expected[-1]["val_loss"] == -expected[-1]["val_reward"]
    )

    out, number = tmp_path / "moved", completions(calm)[24]["prompt"][0]["content"][:-1]  # that of step 3
    monkeypatch.setenv("FAILS_AT", number)
    message = refusal(words(files, out, "prompts", f"{GRPO} {named} --mesh data=3,fsdp=2"), status=1)
    assert f"function letters raised KeyError ('no') at judge.py:5, for the prompt '{number}?'" in message
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["2"]
    monkeypatch.delenv("FAILS_AT")

    with (out / "config.yaml").open("a") as file:
        file.write(f"grpo.rewards: {files}/judge.py:letters\n")
    assert "--grpo.rewards FILE.py:NAME" in refusal(["train", "--out", out])  # a run's files cannot have code run

    def code_for(coordinator, number):
        joining = f"--distributed.coordinator {coordinator} --distributed.processes 2 --distributed.process-id {number}"
        flags = f"train --out {out} {named} --mesh fsdp=2 --parallel.zero 1 --stop-after 50 {joining}"
        return f"import sys, jaxhp.cli\nsys.exit(jaxhp.cli.main({flags.split()}))"

    with running(code_for) as processes:
        ends(processes, 0)
    assert main(f"train --out {out} {named} --mesh data=3,fsdp=2 --parallel.zero 3".split()) == 0
    assert runs.timeless(runs.metrics(out)) == runs.timeless(expected)
    assert completions(out) == completions(calm) and len(completions(out)) == 1200
    runs.assert_same_checkpoint(out / "checkpoints/100", calm / "checkpoints/100")

    again = jaxhp.replay(out, 53, 53, config=jaxhp.Config(mesh="1x1x1", grpo={"rewards": named.split()[1]}))
    assert again and again.tolerance == 0
    assert again.lines[0]["completions"] == [line for line in completions(out) if line["step"] == 53]


def test_grpo_learns_nothing_from_equal_rewards_or_what_is_cut_off_and_writes_each_step_once(files, tmp_path):
    def by_step(completions, completion_ids, trainer_state):
        for (reply,), (token,) in zip(completions, completion_ids, strict=True):
            assert (reply["content"] == "") == (token == 7 or token >= 256)  # a stop token, or a special one
        return [0.1 if trainer_state.global_step == 0 else n for n in range(len(completions))]

    grpo = {"completions": 3, "tokens": 1, "mask_truncated": True, "shown": 99}
    config = jaxhp.Config(
        mesh="1x1x1", init=files / "base", out=tmp_path, steps=6, batch={"size": 96}, grpo=grpo,
        data={"train": files / "prompts.jsonl", "validation_fraction": 0}, precision={"compute": "float32"},
        checkpoint={"every": 3},
    )  # fmt: skip
    (tmp_path / "completions.jsonl").write_text("mine")
    jaxhp.train(config, rewards=[by_step])
    lines, written = runs.metrics(tmp_path), completions(tmp_path)
    ended = [sum(one["finish_reason"] == "stop" for one in written if one["step"] == step) for step in range(1, 7)]
    assert runs.column(lines, "target_tokens") == ended and 0 < sum(ended) < 96
    assert (lines[0]["grad_norm"], lines[0]["frac_reward_zero_std"]) == (0, 1) and max(runs.column(lines, "grad_norm"))
    assert max(runs.column(lines, "lr")) == pytest.approx(2e-6)
    assert (tmp_path / "completions.jsonl.old").read_text() == "mine"

    shutil.rmtree(tmp_path / "checkpoints/6")
    with pytest.raises(jaxhp.InputError, match="the rewards are len, but the run in --out had by_step"):
        jaxhp.train(config, rewards=[len])
    jaxhp.train(config, rewards=[by_step])
    assert completions(tmp_path) == written

    # Near 0 the temperature leaves one reply to each prompt.
    job = set_up(given(config) | {"out": None, "grpo.temperature": 0.001}, OwnParts(rewards=[by_step]))
    program = Program(job.recipe, job.mesh, job.own)
    drawn = feed_for(job, program).at(0, Snapshot.of(program.first_state(*load_weights(job.source, program)), 0))
    ids = drawn.batch.examples["ids"].reshape(32, 3, -1)
    assert (ids == ids[:, :1]).all() and len({one["completion"] for one in written[:3]}) > 1


def test_grpos_defaults_stay_with_grpo():
    def handed_on(stored, kind, given):
        inherited = inherit(stored, given, kind)
        config = build(inherited | given)
        settings = values(config) | objective_defaults(config, inherited, "windows")
        return settings["spikes.action"], settings["model.balance_weight"]

    usual = tiny.recipe(model__experts=2).in_force()
    grpo = usual | {"objective": "grpo", "spikes.action": "off", "model.balance_weight": 0.0}
    assert handed_on(usual, "fork", {"grpo.tokens": 4}) == handed_on(grpo, "fork", {}) == ("off", 0)
    assert handed_on(grpo, "fork", {"objective": "dpo"}) == ("warn", 0.01)
    assert "model.balance_weight" not in inherit(grpo, {}, "init")
    assert handed_on(grpo | {"spikes.action": "skip", "model.balance_weight": 0.5}, "fork", {}) == ("skip", 0.5)


def test_a_plan_counts_the_reference_and_the_cache():
    model = {"layers": 1, "width": 64, "context": 512, "vocab": 64}
    found = jaxhp.plan(jaxhp.Config(mesh="fsdp=2", model=model, batch={"micro": 1}, grpo={"beta": 0.1, "tokens": 64}))
    memory, generation = found["memory_bytes"], found["generation"]
    assert memory["reference"] == pytest.approx(memory["masters"] / 2, rel=0.05) and generation["prompts"] == 32
    assert generation["peak_bytes"] > 16 * generation["cache_bytes"] == 16 * 512 * 2 * 64 * 2
    assert found["peak_bytes"] == max(memory["total"], generation["peak_bytes"])


@pytest.mark.slow
@pytest.mark.every_jax
def test_dpo_keeps_the_model_that_it_began_with_as_its_reference(files, tmp_path, capsys):
    """That is a LoRA run's, whose adapters go on training, and which is gone by the time of the resume."""
    train(files, tuned := tmp_path / "tuned", "chats", f"{COMMON} --lora.rank 4 --steps 4")
    flags = f"{COMMON} --exact --lora.rank 4 --steps 8"
    expected = train(files, tmp_path / "calm", "pairs", flags, init=tuned)
    assert expected[0]["loss"] == np.float32(math.log(2)) and expected[-1]["val_rewards/accuracies"] == 1

    train(files, out := tmp_path / "moved", "pairs", f"{flags} --stop-after 4", init=tuned)
    shutil.rmtree(tuned)
    assert main(f"train --fork {out} --out {tmp_path}/fork --steps 8 --stop-after 1".split()) == 0
    assert runs.metrics(tmp_path / "fork")[0]["loss"] == expected[4]["loss"]
    assert main(f"train --out {out} --mesh data=3,fsdp=2".split()) == 0
    assert runs.timeless(runs.metrics(out)) == runs.timeless(expected)
    assert main(f"export {out} --adapter --out {tmp_path}/adapter".split()) == 0
    assert f"eos_token_id={chats.END}" in capsys.readouterr().err  # which the base does not stop at


@pytest.mark.slow
def test_a_student_comes_nearer_its_teacher_on_its_own_samples_and_goes_on_only_with_that_one(files, tmp_path, refusal):
    teacher = shutil.copytree(files / "base", tmp_path / "teacher")
    student = "--model.family llama --model.layers 1 --model.width 16 --model.heads 2 --model.context 32"
    flags = f"{student} {COMMON} --distill.teacher {teacher} --distill.tokens 6 --steps 40"
    out, start = tmp_path / "run", f"train --mesh 1x1x1 --data.train {files}/prompts.jsonl"
    assert "the student has 300. Use another" in refusal(f"{start} {flags} --model.vocab 300".split())
    other = chats.write_tokenizer(tmp_path / "other")
    (other / "tokenizer.json").write_text((teacher / "tokenizer.json").read_text().replace('"a":', '"aa":'))
    assert "has another tokenizer" in refusal(f"{start} {flags} --data.tokenizer {other}".split())
    assert main(f"{start} {flags} --out {out} --stop-after 30".split()) == 0
    losses = runs.column(runs.metrics(out), "loss")
    assert np.mean(losses[-5:]) < 0.8 * np.mean(losses[:5]) and len(completions(out)) == 30
    assert jaxhp.replay(out, 2, 2)

    # In bfloat16 without `exact`, the two passes of one model must still round alike.
    fork = f"train --fork {out} --out {tmp_path}/fork --objective dpo --data.train {files}/pairs.jsonl --steps 1"
    assert main(fork.split()) == 0 and runs.metrics(tmp_path / "fork")[0]["rewards/margins"] == 0

    assert "objective is 'dpo', but the run in --out has 'distill'" in refusal(["train", "--out", out, "--dpo.beta", 1])
    shutil.rmtree(teacher)
    chats.write_model(teacher, dtype="bfloat16")
    assert "has other weights than the teacher" in refusal(["train", "--out", out])


def test_a_users_loss_trains_adapters_on_examples_of_several_rows_and_exports_them(files, tmp_path):
    def ranked(scores):
        best = jax.nn.log_softmax((scores.log_probs - scores.reference).sum(-1))[scores.example["best"]]
        return -best, {"step_seen": scores.step}

    data = [{"ids": np.arange(27).reshape(3, 9) + n % 2, "best": 2} for n in range(8)]
    config = jaxhp.Config(
        mesh="1x1x1", init=files / "base", out=tmp_path / "run", steps=5, lora={"rank": 2}, model={"context": 8},
        batch={"size": 4}, optimizer={"lr": 0.02}, precision={"compute": "float32"},
    )  # fmt: skip
    jaxhp.train(config, loss=jaxhp.TokenLoss(ranked, reference=True), data=data)
    lines = runs.metrics(tmp_path / "run")
    assert lines[0]["loss"] == pytest.approx(math.log(3)) and lines[-1]["loss"] < 0.5 * lines[0]["loss"]
    assert runs.column(lines, "step_seen") == [1, 2, 3, 4, 5] and lines[0]["tokens"] == 4 * 3 * 8
    assert main(f"export {tmp_path}/run --adapter --out {tmp_path}/adapter".split()) == 0
    assert all(tensor.any() for tensor in load_file(tmp_path / "adapter/adapter_model.safetensors").values())


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        ("prompts", "--objective grpo", "needs its reward functions"),
        ("prompts", "REWARDS --batch.size 12", "must be a multiple of grpo.completions (8)"),
        ("prompts", "REWARDS --model.context 64", "grpo.tokens is 512, which leaves no room for a prompt"),
        ("prompts", "REWARDS --grpo.weights 1 2", "one for each of the 1 rewards"),
        ("prompts", "REWARDS --dpo.beta 0.2", "both dpo and grpo"),
        ("chats", "--distill.beta 0.5", "needs a teacher"),
        ("pairs", "--objective next_token --dpo.loss ipo", "can have no effect: the objective is not dpo"),
        ("pairs", "--model.z-loss 0.1", "can have no effect: the objective is dpo"),
    ],
)
def test_settings_that_cannot_work_are_refused(files, tmp_path, refusal, monkeypatch, data, flags, message):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    flags = flags.replace("REWARDS", f"--grpo.rewards {files}/judge.py:letters")
    assert message in refusal(words(files, tmp_path / "run", data, flags))
