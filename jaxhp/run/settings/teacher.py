"""The teacher of a run that distils."""

from dataclasses import replace

from jaxhp.base.config.flat import build
from jaxhp.base.errors import InputError
from jaxhp.data.tokenizers.tokenizer import Tokenizer
from jaxhp.run.load.model_source import ModelSource, find_model
from jaxhp.run.settings.recipe import Recipe, outline_of


def find_teacher(name: str) -> ModelSource:
    try:
        teacher = find_model(name)
    except InputError as error:
        raise InputError(f"distill.teacher: {error}") from None
    if teacher.manifest:
        teacher.manifest.require_model_code((), name)
    return teacher


def with_teacher(recipe: Recipe, teacher: ModelSource) -> Recipe:
    text = recipe.model.text
    assert text
    carried = "model.", "precision.keep_fp32", "precision.allow_half"
    settings = {key: value for key, value in teacher.settings.items() if key.startswith(carried)}
    config = build(settings | {"model.context": text.context, "data.separate_documents": text.separate_documents})
    try:
        model = outline_of(config, None, ())
        model.require_fit(recipe.layout.mesh, recipe.config.parallel)
    except InputError as error:
        raise InputError(f"for the teacher, {error}") from None
    assert model.text
    if (vocab := model.text.vocab) != text.vocab:
        fix = f"If they share a tokenizer, add --model.vocab {vocab}." if vocab > text.vocab else "Use another teacher."
        raise InputError(f"the teacher has a vocabulary of {vocab:,}, but the student has {text.vocab:,}. {fix}")
    return replace(recipe, teacher=(config, model))


def require_same_tokens(teacher: ModelSource, tokenizer: Tokenizer | None) -> None:
    if tokenizer and (theirs := teacher.tokenizer(None)) and not theirs.shares_vocabulary(tokenizer):
        raise InputError(
            f"the teacher {teacher.name} has another tokenizer than {tokenizer.name}, so its probabilities are of "
            "other tokens. Use a teacher from the student's family."
        )
