"""Decides whether a model computes the same when its blocks are run apart from the rest of it."""

from dataclasses import replace

import jax
from flax import nnx

from jaxhp.base.errors import first_line
from jaxhp.core.metrics import Means
from jaxhp.core.parameters import declarations, parameters
from jaxhp.core.per_example.expressions import numbered
from jaxhp.core.per_example.template import Template
from jaxhp.core.protocols import Stream
from jaxhp.core.weights import Arrays
from jaxhp.engine.per_example.loss import Loss, Stepped, called, means_of
from jaxhp.engine.per_example.stand_ins import (
    BlockInputs,
    CannotCut,
    blocks_of,
    given_to_blocks,
    return_from_blocks,
    with_stand_ins,
)


def why_not_cut(model: nnx.Module, loss: Loss, example: Stepped) -> str | None:
    """None if the blocks can be run as a stack. The answer depends on no layout, so neither do the dropout masks."""
    try:
        _require_own_parameters(model)
        for training in (True, False):
            _require_chain(model, loss, example, training)
            _require_same_result(model, loss, example, training)
    except CannotCut as reason:
        return str(reason)
    except Exception as error:  # the whole model works, so it has tried something that a stand-in cannot do
        cause = f"{type(error).__name__}: {first_line(error, 120)}"
        return f"it does more with its blocks than call each on the result of the one before ({cause})"
    return None


def _require_own_parameters(model: nnx.Module) -> None:
    counts = [len(declarations(block)) for block in blocks_of(model)]
    if not any(counts):
        raise CannotCut("its blocks have no parameters")
    # The whole model lists a parameter once, however many of its parts hold it.
    if len(declarations(with_stand_ins(model))) + sum(counts) != len(declarations(model)):
        raise CannotCut("a block shares a parameter with another part of the model")


def _require_chain(model: nnx.Module, loss: Loss, example: Stepped, training: bool) -> None:
    """The loss calls each block once, on the result of the one before, and a block returns what it was given."""
    outside = with_stand_ins(model)

    def embed(params: Arrays, example: Stepped) -> BlockInputs:
        module = Template(outside).filled(params, 0, training)
        called(loss, module, example)
        return given_to_blocks(module)

    def shapes(x: Stream) -> object:
        return jax.tree.structure(x), [leaf.shape for leaf in jax.tree.leaves(x)]

    inputs = jax.eval_shape(embed, parameters(outside), example)
    templates = [Template(block) for block in blocks_of(model)]
    for number, template in enumerate(templates):
        if templates.index(template) == number:

            def run(params: Arrays, inputs: BlockInputs, template: Template = template) -> Stream:
                return inputs.pass_to(template.filled(params, 0, training))

            if shapes(jax.eval_shape(run, parameters(blocks_of(model)[number]), inputs)) != shapes(inputs.x):
                raise CannotCut(f"blocks.{number} returns other shapes than those of its first argument")


def _require_same_result(model: nnx.Module, loss: Loss, example: Stepped, training: bool) -> None:
    """The loss and metrics of the cut model are, operation for operation, those of the whole one."""

    def whole_and_cut(params: Arrays, example: Stepped) -> tuple[Means, Means]:
        whole = Template(model).filled(params, 0, training)
        embed, head, blocks = with_stand_ins(whole), with_stand_ins(whole), map(nnx.clone, blocks_of(whole))
        called(loss, embed, example)
        inputs = given_to_blocks(embed)
        for block in blocks:
            inputs = replace(inputs, x=inputs.pass_to(block))
        return_from_blocks(head, inputs.x)
        return means_of(loss, whole, example), means_of(loss, head, example)

    whole, cut = numbered(whole_and_cut, parameters(model), example)
    if whole != cut:
        raise CannotCut(
            "more than the activations passes to or from its blocks: the loss reads their parameters or what they "
            "leave behind, or sets their attributes, or they change an argument"
        )
