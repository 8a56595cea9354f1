"""What a run says as it opens."""

import math

from jaxhp.base.config.flat import flag
from jaxhp.base.runtime import cluster
from jaxhp.base.terminal import counted, say, warn
from jaxhp.core.parameters import is_factor
from jaxhp.data.find.inputs import and_more
from jaxhp.engine.task import Task
from jaxhp.run.feeds.rewards import names_of
from jaxhp.run.settings import resume
from jaxhp.run.settings.objective import form_for
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.setup.job import Job
from jaxhp.run.setup.program import Program

_NAMES_SHOWN = 8


def announce(job: Job, program: Program) -> None:
    recipe, task = job.recipe, program.task
    described = program.describe()
    rows = {"mesh": _mesh(job), "model": described["model"], "batch": _batch(recipe), "dtypes": _dtypes(recipe, task)}
    rows |= described | {"data": _data(job)}
    if not recipe.is_plain:
        rows["learns"] = _objective(job, program)
    if program.frozen.declared:
        rows["trains"] = _trained(job, program)
    if recipe.config.optimizer.kind == "muon":
        declared = program.partition.declared
        matrices = sum(bool(one.matrix) for one in declared.values())
        rows["muon"] = f"for {matrices} of the {len(declared)} parameter arrays that train, with AdamW for the rest"
    if job.source:
        rows["fork" if recipe.config.fork else "init"] = job.source.name
        if recipe.config.init and (job.source.adapter or job.source.settings.get("lora.rank")):
            rows["init"] += "" if job.source.keeps_adapters else ", with its adapters merged"
    if job.source and recipe.config.init and (chosen := _chosen_for_init(job)):
        rows["chosen"] = chosen
    for name, text in rows.items():
        say(f"{name:<8}{text}")
    if job.stored:
        for key, change in resume.changes(job.stored, recipe.in_force()).items():
            say(f"{'changed':<8}{key}: {change:.1000}")

    vocab = recipe.model.text.vocab if recipe.model.text else 0
    has_grown = job.source and vocab > job.source.settings.get("model.vocab", vocab)
    if has_grown and not {"tokens.embedding", "tokens.lora_rows"} & program.partition.declared.keys():
        warn("the embedding is frozen, so the added tokens do not learn: they stay at the mean of the others.")
    if job.source and "config" in job.provenance:
        adapted = (one.shape for name, one in program.partition.declared.items() if is_factor(name))
        for limit in recipe.model.export_limits(job.provenance["config"], adapted):
            warn(limit)
    schedule = recipe.schedule
    if recipe.config.steps > schedule.decay and schedule.kind != "constant":
        warn(
            f"the learning rate stays flat at {schedule.floor:g} after step {schedule.decay}. "
            f"To stretch the schedule, stop the run and resume it with --optimizer.decay-steps {recipe.config.steps}"
        )


def _mesh(job: Job) -> str:
    layout, device = job.recipe.layout, job.mesh.devices.flat[0]
    on_cpu, count = device.platform == "cpu", layout.mesh.devices
    devices = counted(count, f"{'host' if on_cpu else device.device_kind} device")
    if on_cpu and count > 1:
        devices += " made on the CPU"
    if cluster.size() > 1:
        devices += f" in {cluster.size()} processes"
    axes = " x ".join(f"{axis} {size}" for axis, size in layout.mesh.sizes.items() if size > 1)
    options = {
        f"{job.idle_devices} more idle": job.idle_devices > 0,
        f"ZeRO {layout.zero}": layout.mesh.fsdp > 1,
        "sequence parallel": layout.sequence,
        f"{layout.interleave} chunks a stage": layout.interleave > 1,
        f"{layout.recompute} recompute": layout.recompute != "none",
        "exact": layout.exact,
    }
    return ", ".join([f"{axes or 'no parallelism'} on {devices}", *(text for text, on in options.items() if on)])


def _objective(job: Job, program: Program) -> str:
    name, draws = job.recipe.in_force()["objective"], job.recipe.draws
    parts = [f"by {name}"] if name != "next_token" else []
    parts += ["with your own loss"] if job.own.token_loss else []
    parts += [f"from {job.teacher.name}"] if job.teacher else []
    if draws:
        parts.append(f"on {counted(draws.completions, 'completion')} of up to {draws.tokens:,} tokens for each prompt")
    names, weights = names_of(job.own.rewards), job.recipe.config.grpo.weights
    terms = [f"{weight:g} x {name}" for weight, name in zip(weights, names, strict=True)] if weights else names
    parts += [f"rewarded by {' + '.join(terms)}"] if terms else []
    parts += ["against a reference"] if program.model.has_reference else []
    return ", ".join(parts)


def _trained(job: Job, program: Program) -> str:
    rank = job.recipe.config.lora.rank
    share = program.partition.parameters / program.task.partition.parameters
    adapters = f" in adapters of rank {rank}" if rank else ""
    if job.source and job.source.keeps_adapters:
        adapters += ", which go on from the model's own"
    if (tokens := job.recipe.config.lora.tokens) and job.tokenizer:
        adapters += f", and in the rows of {and_more([repr(job.tokenizer.decode([token])) for token in tokens])}"
    packed = sum(math.prod(one.shape) for one in program.frozen.declared.values() if one.codec)
    quantised = f", {packed:,} of them in {job.recipe.config.precision.frozen}" if packed else ""
    return f"{program.partition.parameters:,} parameters ({share:.2%}){adapters}; the rest are frozen{quantised}"


def _chosen_for_init(job: Job) -> str:
    """The defaults that follow from the model and the data, as the flags that would change them."""
    in_force = job.recipe.in_force()
    keys = ("steps", "batch.size", "model.context", "precision.compute", "optimizer.lr", "data.start_token")
    chosen = {key: in_force[key] for key in keys if key in job.inherited and key in in_force}
    return " ".join(flag(key) if value is True else f"{flag(key)} {value}" for key, value in chosen.items())


def _batch(recipe: Recipe) -> str:
    layout = recipe.layout
    if recipe.model.text:
        unit = "completion" if recipe.draws else {1: "sequence", 2: "pair"}.get(layout.rows, "example")
        size = f"{counted(layout.batch, unit)} of {recipe.context}"
    else:
        size = counted(layout.batch, "example")
    microbatches = counted(layout.accumulation, "microbatch", "microbatches")
    return f"{size} = {counted(layout.mesh.replicas, 'replica')} x {microbatches} x {layout.micro}"


def _dtypes(recipe: Recipe, task: Task) -> str:
    parts = [f"{recipe.compute} products", "float32 masters"]
    if kept := sum(rule.compute != recipe.compute for rule in task.policy.values()):
        parts.append(f"{kept} of {len(task.policy)} parameter arrays kept in float32")
    parts.append("no loss scale" if recipe.scale_mode == "off" else f"{recipe.scale_mode} loss scale")
    return ", ".join(parts)


def _data(job: Job) -> str:
    train, validation = len(job.corpus.train), len(job.corpus.validation or ())
    epochs = f" ({job.recipe.config.steps * job.recipe.layout.batch / job.corpus.epoch:.3g} epochs in this run)"
    if job.own.data is not None:
        return f"{counted(train, 'example')}{epochs}, {validation:,} for validation"
    names = job.recipe.config.data.train
    sources = and_more(names) if len(names) > _NAMES_SHOWN else ", ".join(names)
    parts = [
        f"{sources or 'the built-in corpus'}: {train:,} {form_for(job.recipe.config)}",
        f"{validation:,} for validation",
    ]
    if 1 < len(weights := job.recipe.config.data.weights) <= _NAMES_SHOWN:
        parts.append(f"mixed {':'.join(f'{weight:g}' for weight in weights)}")
    if job.corpus.conversations and form_for(job.recipe.config) == "windows":
        parts[0] += f" that hold {counted(job.corpus.conversations, 'conversation')}"
    parts[0] += epochs
    if job.recipe.config.data.separate_documents:
        parts.append("documents kept separate")
    return ", ".join(parts)
