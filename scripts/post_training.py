"""Whole steps of DPO and GRPO against TRL's trainers. The sides take turns on the same batches."""

import itertools
import json
import multiprocessing
import random
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from contenders import BETAS, CLIP, EPS

from jaxhp.cli.process import keep_freed_memory, owned_by

MODEL, RANK, LR = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 1e-4
RECORDS, PAIRS, PROMPTS, COMPLETIONS, TOKENS = 64, 4, 2, 4, 32  # in the data, and then in a step

EndTurn = Callable[[float], None]  # takes a step's generated tokens, and waits for the next turn


class Work(NamedTuple):
    objective: str
    adapters: str  # a folder
    data: str  # a file
    their_dtype: str


class Step(NamedTuple):
    seconds: float
    processor_seconds: float
    generated: float


def against_trl(objective: str, rounds: int = 3) -> dict[str, float]:
    """Each round has another batch, so the figures are means. They leave out the first step, which starts up."""
    from contenders.hugging_face import write

    products = {dtype: _product_seconds(dtype) for dtype in ("float32", "bfloat16")}
    with tempfile.TemporaryDirectory() as folder:
        work = Work(objective, f"{folder}/adapters", f"{folder}/data.jsonl", min(products, key=products.__getitem__))
        write(MODEL, RANK, work.adapters)
        Path(work.data).write_text("".join(json.dumps(record) + "\n" for record in _records(objective)))
        steps = _race(work, rounds)
    ours, theirs = (Step(*map(statistics.mean, zip(*taken[1:], strict=True))) for taken in steps.values())
    figures = {"PyTorch's product: time in bfloat16 over float32": products["bfloat16"] / products["float32"]}
    for name, mean in ("jaxhp float32", ours), (f"TRL {work.their_dtype}", theirs):
        figures |= {f"{name}: seconds": mean.seconds, f"{name}: processor seconds": mean.processor_seconds}
        figures |= {f"{name}: tokens generated": mean.generated} if objective == "grpo" else {}
    return figures | {
        "speed over TRL's": theirs.seconds / ours.seconds,
        "the same by processor time": theirs.processor_seconds / ours.processor_seconds,
    }


def _product_seconds(dtype: str) -> float:
    """PyTorch's, for one of the model's MLP. It chooses TRL's dtype, as a step in the wrong one takes minutes."""
    import torch

    x, kernel = (torch.ones(rows, 576, dtype=getattr(torch, dtype)) for rows in (1024, 1536))
    return min(timeit.repeat(lambda: x @ kernel.T, number=1, repeat=5))


def _records(objective: str) -> list[dict[str, Any]]:
    """Prompts of 5 to 100 words. A pair has two replies of 5 to 60."""
    words, rng = (Path(__file__).parents[1] / "LICENSE").read_text().split(), random.Random(0)

    def turn(role: str, most: int, opening: str = "") -> list[dict[str, str]]:
        first = rng.randrange(len(words) - most)
        return [{"role": role, "content": opening + " ".join(words[first : first + rng.randint(5, most)])}]

    sides = ("chosen", "rejected") if objective == "dpo" else ()
    return [
        {"prompt": turn("user", 100, "Explain this: ")} | {side: turn("assistant", 60) for side in sides}
        for _ in range(RECORDS)
    ]


def variety(completion_ids: list[list[int]], **_: Any) -> list[float | None]:
    """The reward: the share of a completion's tokens that are different."""
    return [len(set(ids)) / len(ids) for ids in completion_ids]


def _race(work: Work, rounds: int) -> dict[str, list[Step]]:
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    steps: dict[str, list[Step]] = {}
    for side in SIDES:
        pipes[side], other_end = context.Pipe()
        processes.append(context.Process(target=_serve, args=(other_end, work, side), daemon=True))
        processes[-1].start()
        other_end.close()
        steps[side] = [pipes[side].recv()]
    for side in rounds * [*SIDES]:
        pipes[side].send(None)
        steps[side].append(step := pipes[side].recv())
        print(f"{side}: {step.seconds:.1f} s, {step.processor_seconds:.1f} on the processor", flush=True)
    for process in processes:
        process.kill()
        process.join()
    return steps


def _serve(pipe: Any, work: Work, side: str) -> None:
    """Trains, and sleeps after each step until its next turn."""
    start, used = time.perf_counter(), time.process_time()

    def end_turn(generated: float) -> None:
        nonlocal start, used
        pipe.send(Step(time.perf_counter() - start, time.process_time() - used, generated))
        pipe.recv()
        start, used = time.perf_counter(), time.process_time()

    SIDES[side](work, end_turn)


def _ours(work: Work, end_turn: EndTurn) -> None:
    """As `jaxhp train` sets it up and feeds it, but with the records in their order."""
    import jax
    import numpy as np

    from jaxhp.base.runtime import cluster
    from jaxhp.run.feeds.rollouts import feed_for
    from jaxhp.run.load.starting import load_weights
    from jaxhp.run.loop.evaluate import Snapshot
    from jaxhp.run.setup.job import Job, set_up
    from jaxhp.run.setup.lengths import cut_by
    from jaxhp.run.setup.own import OwnParts
    from jaxhp.run.setup.program import Program

    class InOrder(Job):
        def read_samples(self, samples: Any) -> Any:
            return self.corpus.train.batch(samples // self.corpus.repeats)

    settings: dict[str, Any] = {"init": work.adapters, "lora.rank": RANK, "platform": "cpu", "mesh": "1x1x1"}
    settings |= {
        "data.train": [work.data],
        "data.validation_fraction": 0,
        "precision.compute": "float32",
        "steps": 1000,
    }
    settings |= {"optimizer.lr": LR, "optimizer.schedule": "constant", "optimizer.warmup_steps": 0}
    settings |= {"optimizer.weight_decay": 0, "batch.size": PAIRS}
    if work.objective == "grpo":
        settings |= {"batch.size": PROMPTS * COMPLETIONS, "grpo.completions": COMPLETIONS, "grpo.tokens": TOKENS}
    with owned_by("train"):
        job = InOrder(**vars(set_up(settings, OwnParts(rewards=[variety] if work.objective == "grpo" else []))))
    assert job.source
    program, size = Program(job.recipe, job.mesh, job.own), job.recipe.layout.batch
    state, feed = program.first_state(*load_weights(job.source, program)), feed_for(job, program)
    blank = jax.tree.map(lambda one: np.zeros(one.shape, one.dtype), program.abstract_batch())
    for length in program.lengths:  # a run compiles each once, when it is first needed
        cluster.compiled(program.step, state, cut_by(blank, job.recipe.context - length))
    for step in itertools.count():
        fed = feed.at(step * size, Snapshot.of(state, step))
        state, report = cluster.call(program.step, state, program.place_batch(fed.batch))
        jax.block_until_ready(report)
        end_turn(size * fed.metrics.get("completions/mean_length", 0))


def _theirs(work: Work, end_turn: EndTurn) -> None:
    """With jaxhp's malloc setting, which makes it faster too."""
    keep_freed_memory(1)
    import datasets
    import peft
    import transformers
    import trl

    class Turns(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:  # type: ignore[override]
            end_turn(PROMPTS * COMPLETIONS * logs.get("completions/mean_length", 0))

    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    model = peft.AutoPeftModelForCausalLM.from_pretrained(work.adapters, is_trainable=True, dtype=work.their_dtype)
    data = datasets.Dataset.from_list([json.loads(line) for line in Path(work.data).read_text().splitlines()])
    given = {"train_dataset": data, "processing_class": transformers.AutoTokenizer.from_pretrained(MODEL)}
    options: dict[str, Any] = {"output_dir": f"{work.adapters}-run", "use_cpu": True, "bf16": False}
    options |= {"activation_checkpointing": False, "report_to": [], "disable_tqdm": True, "logging_steps": 1}
    options |= {"learning_rate": LR, "lr_scheduler_type": "constant", "max_grad_norm": CLIP, "save_strategy": "no"}
    options |= {"adam_beta1": BETAS[0], "adam_beta2": BETAS[1], "adam_epsilon": EPS}
    if work.objective == "dpo":
        options |= {"per_device_train_batch_size": PAIRS, "train_sampling_strategy": "sequential"}
        trainer: transformers.Trainer = trl.DPOTrainer(model, args=trl.DPOConfig(**options), **given)
    else:
        options |= {"per_device_train_batch_size": PROMPTS * COMPLETIONS, "shuffle_dataset": False}
        options |= {"num_generations": COMPLETIONS, "max_completion_length": TOKENS}
        trainer = trl.GRPOTrainer(model, variety, trl.GRPOConfig(**options), **given)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Turns())
    trainer.train()


SIDES = {"jaxhp": _ours, "TRL": _theirs}
