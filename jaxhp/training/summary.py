"""What a run says as it opens."""

from jaxhp.config import resume
from jaxhp.parallel import cluster
from jaxhp.terminal import say, warn
from jaxhp.training.program import Program
from jaxhp.training.setup import Job


def announce(job: Job, program: Program) -> None:
    recipe = job.recipe
    layout, shape, config = recipe.layout, recipe.architecture, recipe.config
    device, count = job.mesh.devices.flat[0], layout.mesh.devices
    devices = f"{count} {'host' if device.platform == 'cpu' else device.device_kind} device{'s' * (count > 1)}"
    devices += " made on the CPU" * (device.platform == "cpu" and count > 1)
    devices += f" in {cluster.size()} processes" * (cluster.size() > 1)
    devices += f", {job.idle_devices} more idle" * (job.idle_devices > 0)
    axes = " x ".join(f"{axis} {size}" for axis, size in layout.mesh.sizes.items() if size > 1)
    options = {
        f"ZeRO {layout.zero}": layout.mesh.fsdp > 1,
        "sequence parallel": layout.sequence,
        f"{layout.interleave} chunks a stage": layout.interleave > 1,
        f"{layout.recompute} recompute": layout.recompute != "none",
    }
    kept = sum(rule.compute != recipe.compute for rule in program.policy.values())
    scale = f"{recipe.scale_mode} loss scale" if recipe.scale_mode != "off" else "no loss scale"
    corpus = job.corpus
    rows = {
        "mesh": ", ".join([f"{axes or 'no parallelism'} on {devices}", *(text for text, on in options.items() if on)]),
        "model": f"{program.partition.parameters:,} parameters: {shape.family}, {shape.layers} layers, "
        f"width {shape.width}, {shape.heads} heads, vocabulary {shape.vocab:,}"
        + f", {shape.experts} experts"
        * (shape.experts > 0),
        "batch": f"{layout.batch} sequences of {shape.context} = {layout.mesh.replicas} replicas x "
        f"{layout.accumulation} microbatches x {layout.micro}",
        "dtypes": f"{recipe.compute} products, float32 masters"
        + f", {kept} of {len(program.policy)} parameter arrays kept in float32" * (kept > 0)
        + f", {scale}",
        "kernel": f"{program.kernel.name} attention" + f" ({program.kernel.why})" * bool(program.kernel.why),
        "data": f"{', '.join(config.data.train) or 'the built-in corpus'}: {len(corpus.train):,} windows, "
        f"{len(corpus.validation or ()):,} for validation",
    }
    if job.source:
        rows["fork" if config.fork else "init"] = job.source.name
    for name, text in rows.items():
        say(f"{name:<8}{text}")
    if job.stored:
        for key, change in resume.changes(job.stored, recipe.in_force()).items():
            say(f"{'changed':<8}{key}: {change}")
    pretrained_gpt2 = job.source and not job.source.manifest and shape.family == "gpt2"
    if pretrained_gpt2 and program.model.logits.name == "bfloat16":
        warn("bfloat16 rounds a pretrained GPT-2's large logits coarsely. Add --precision.keep-fp32 Logits.")
    if config.steps > recipe.schedule.decay and recipe.schedule.kind != "constant":
        warn(
            f"the learning rate stays flat at {recipe.schedule.floor:g} after step {recipe.schedule.decay}. "
            "Set --optimizer.decay-steps to stretch the schedule."
        )
