"""From an audit to what is wrong, and the flags that mend it."""

import math
from dataclasses import dataclass, field, replace

import jax.numpy as jnp

from jaxhp.run.settings.recipe import Recipe
from jaxhp.tools.audit.measure import Audit, Auditor

UNDERFLOW_LIMIT = 0.05
MARGIN = 2  # a value within this factor of the dtype's largest is about to overflow


@dataclass
class Advice:
    findings: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)


def advise(auditor: Auditor, recipe: Recipe, audit: Audit) -> Advice:
    if not math.isfinite(audit.float32_loss):
        return Advice(["The loss is not finite in float32 either, so precision is not the cause: lower the rate."])
    advice = Advice()
    if recipe.compute == "float32":
        return advice
    if patterns := _too_large(recipe, audit, advice):
        # A list replaces a list, so the flags repeat the rules in force. The loss scale is judged with them applied.
        config = recipe.config.model_copy(deep=True)
        config.precision.keep_fp32 = [*config.precision.keep_fp32, *patterns]
        advice.flags += ["--precision.keep-fp32", *config.precision.keep_fp32]
        recipe = replace(recipe, config=config)
        audit = auditor.measure(recipe)
    headrooms = {name: found.headroom for name, found in audit.parameters.items() if found.headroom is not None}
    if not math.isfinite(audit.loss) or len(headrooms) < len(audit.parameters):
        advice.findings.append(f"No loss scale makes this step finite in {recipe.compute}.")
        return Advice(advice.findings, _wider(recipe))
    _judge_scale(recipe, audit, headrooms, advice)
    return advice


def _wider(recipe: Recipe) -> list[str]:
    return ["--precision.compute", "bfloat16" if recipe.compute == "float16" else "float32"]


def _too_large(recipe: Recipe, audit: Audit, advice: Advice) -> list[str]:
    """The layers whose values do not fit, and are not yet in float32."""
    limit = float(jnp.finfo(recipe.compute).max)

    def half(prefix: str) -> bool:
        rules = (found.rule for name, found in audit.parameters.items() if name.startswith(prefix))
        return any(rule.startswith(("O1", "O2", "allow-half")) for rule in rules)

    layers = {block: [f"{block}.{part}" for part in peaks if part != "output"] for block, peaks in audit.blocks.items()}
    # The residual stream is float32 as soon as any layer writes to it in float32.
    wide_stream = not all(its and all(half(f"{layer}.") for layer in its) for its in layers.values())
    patterns = []
    for block, peaks in audit.blocks.items():
        for part, peak in peaks.items():
            pattern = [block, *layers[block]][-1] if part == "output" else f"{block}.{part}"
            is_half = not wide_stream if part == "output" and layers[block] else half(f"{pattern}.")
            if peak * MARGIN > limit and is_half:
                advice.findings.append(f"{block}: {part} reaches {peak:.3g}; {recipe.compute} ends at {limit:.5g}.")
                patterns.append(pattern)
                wide_stream = True
    for name, found in audit.parameters.items():
        if found.largest * MARGIN > limit and half(name) and not name.startswith(tuple(patterns)):
            advice.findings.append(f"{name} holds {found.largest:.3g}; {recipe.compute} ends at {limit:.5g}.")
            patterns.append(name)
    return patterns


def _judge_scale(recipe: Recipe, audit: Audit, headrooms: dict[str, int], advice: Advice) -> None:
    tightest = min(reversed(headrooms), key=lambda name: headrooms[name])  # the first that the backward pass meets
    worst = max(audit.parameters, key=lambda name: audit.parameters[name].underflow)
    headroom, underflow = headrooms[tightest], audit.parameters[worst].underflow
    if headroom < 0:
        advice.findings.append(f"The gradient of {tightest} overflows at loss scale {audit.loss_scale:g}.")
    elif underflow > UNDERFLOW_LIMIT:
        advice.findings.append(f"{worst} loses {underflow:.0%} of its gradient's entries to underflow.")
        if headroom <= 2:
            advice.findings.append("The loss scale has no room to grow: the gradients span more than float16 does.")
            advice.flags += _wider(recipe)
            return
    else:
        return
    power = math.floor(math.log2(audit.loss_scale)) + headroom - 2
    settings, prefix = recipe.config.precision.loss_scale, "--precision.loss-scale."
    if recipe.scale_mode == "off":
        power += 10  # a scale that is on is counted in units of 1,024
        advice.flags += [f"{prefix}mode", "dynamic"]
    advice.flags += [f"{prefix}initial", f"2^{power}"]
    if recipe.scale_mode != "static" and not settings.minimum <= 2.0**power <= settings.maximum:
        advice.flags += [f"{prefix}{'minimum' if 2.0**power < settings.minimum else 'maximum'}", f"2^{power}"]
