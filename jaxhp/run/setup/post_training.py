"""Settles a run's objective, and finds its teacher or its reward functions."""

from collections.abc import Sequence
from dataclasses import replace

from jaxhp.base.errors import InputError
from jaxhp.data.formats.reading import Form
from jaxhp.run.feeds.rewards import Reward, load_rewards, names_of
from jaxhp.run.settings import resume
from jaxhp.run.settings.merge import MergedSettings
from jaxhp.run.settings.objective import named_objective, objective_defaults
from jaxhp.run.settings.teacher import find_teacher
from jaxhp.run.store.manifest import Manifest


def with_objective(merged: MergedSettings, found: Form) -> MergedSettings:
    """And its teacher. A run that has begun keeps what it had. `found` is what the data of a new one holds."""
    if not merged.own.isdisjoint({"model", "loss"}):
        return merged
    if not merged.has_begun:
        chosen = objective_defaults(merged.config, merged.inherited, found)
        merged = merged.with_defaults({key: chosen[key] for key in chosen if key == "objective" or merged.is_free(key)})
    elif named := named_objective(merged.config, merged.inherited):
        resume.refuse_another_run(merged.stored, {"objective": named})
    if merged.config.objective != "distill" or not merged.config.distill.teacher:
        return merged
    teacher = find_teacher(merged.config.distill.teacher)
    # A run directory's newest checkpoint changes, as does the commit that a name on Hugging Face stands for.
    return replace(merged.with_defaults({"distill.teacher": teacher.files or teacher.name}), teacher=teacher)


def rewards_for(
    merged: MergedSettings, functions: Sequence[Reward], names: Sequence[str], goes_on_from: Manifest | None
) -> list[Reward]:
    """Weights that are handed down go by place, so the functions are put in the order that they had."""
    if merged.config.objective != "grpo":
        if functions:
            raise InputError(f"rewards is given, but the objective is {merged.config.objective}. Leave one out.")
        return []
    rewards, weights = load_rewards(functions, names), merged.config.grpo.weights
    by_name, earlier = dict(zip(names_of(rewards), rewards, strict=True)), goes_on_from.rewards if goes_on_from else []
    are_handed_down = bool(weights and earlier) and "grpo.weights" in merged.inherited
    if by_name.keys() == set(earlier) and (are_handed_down or not weights):
        return [by_name[name] for name in earlier]
    if merged.has_begun and earlier and list(by_name) != earlier:
        raise InputError(
            f"the rewards are {', '.join(by_name)}, but the run in --out had {', '.join(earlier)}. Name those."
        )
    if are_handed_down:
        raise InputError(f"the parent's grpo.weights are for {', '.join(earlier)}. Give some for these rewards.")
    if weights and len(weights) != len(rewards):
        raise InputError(
            f"grpo.weights has {len(weights)} entries, but needs one for each of the {len(rewards)} rewards."
        )
    return rewards
