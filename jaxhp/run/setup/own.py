"""The parts of a run that a user gives in code."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxhp.base.config.flat import Flat
from jaxhp.base.errors import InputError
from jaxhp.core.batches import Batch, Rows
from jaxhp.data.sampling.corpus import Corpus
from jaxhp.data.sampling.examples import Examples, Indexed
from jaxhp.data.sampling.token_examples import TokenExamples, TokenRecords
from jaxhp.models.custom import CustomGPT
from jaxhp.objectives.token_loss import TokenLoss
from jaxhp.run.settings.recipe import Recipe

if TYPE_CHECKING:  # these load Flax, which a refusal of bad input should not wait for
    import optax

    from jaxhp.core.build import Build
    from jaxhp.engine.per_example.loss import Loss


@dataclass(frozen=True)
class OwnParts:
    """The arguments that `train`, `verify` and `plan` share. Each that is None is the built-in one."""

    model: "Build | CustomGPT | None" = None
    loss: "Loss | None" = None
    data: Indexed | None = None
    validation: Indexed | None = None
    optimizer: "optax.GradientTransformation | None" = None

    rewards: Sequence[Callable[..., Any]] = ()
    token_loss: TokenLoss | None = None  # it is given as `loss`

    @classmethod
    def given(cls, model: Any = None, loss: Any = None, *others: Any, **more: Any) -> "OwnParts":
        """From the public arguments."""
        if isinstance(loss, TokenLoss):
            loss, more["token_loss"] = None, loss
        return cls(model, loss, *others, **more)

    def implied(self, given: Flat) -> Flat:
        """The settings, with the one that these parts stand for."""
        return {"objective": "grpo"} | given if self.rewards else given

    def __post_init__(self) -> None:
        if not isinstance(self.rewards, Sequence) or not all(map(callable, self.rewards)):
            raise InputError(f"rewards is {self.rewards!r:.60}, but must be a list of functions.")
        if "model" in parts_of(self.model):
            check_builder(self.model)
            if self.loss is not None and not callable(self.loss):
                raise InputError(f"loss is {self.loss!r:.60}, but must be a function `loss(model, example)`.")
        elif self.loss is not None:
            raise InputError(
                "loss is given, but no model of your own. To replace the built-in GPT's loss, pass "
                "loss=jaxhp.TokenLoss(function), and to add to it model=jaxhp.CustomGPT(loss_terms={name: function})."
            )
        if self.validation is not None and self.data is None:
            raise InputError("validation is given, but data is not. Give both, or use the data.validation setting.")
        if self.optimizer is not None and not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise InputError(
                f"optimizer is {self.optimizer!r:.60}, but must be an optax transformation, such as optax.lion(1e-4)."
            )

    @property
    def loss_terms(self) -> Mapping[str, Any]:
        """Those that are added to a built-in model's."""
        return self.model.loss_terms if "loss_terms" in parts_of(self.model) else {}  # type: ignore[union-attr]

    @property
    def names(self) -> frozenset[str]:
        """As `Recipe.own` and a checkpoint record them."""
        names = parts_of(self.model) | {name for name in ("data", "optimizer") if getattr(self, name) is not None}
        names |= {"token loss"} if self.token_loss else set()
        if "model" in names and not (self.loss and "data" in names):
            return names - {"model"} | {"language model", *(["loss"] if self.loss else [])}
        return names

    def corpus(self, recipe: Recipe) -> Corpus:
        """Of `data` and `validation`."""

        assert self.data is not None
        train = self.source(recipe, self.data, "data")
        if self.validation is None:
            return Corpus.of(train, None)
        validation = self.source(recipe, self.validation, "validation")
        validation.require_like(train)
        return Corpus.of(train, validation)

    def source(self, recipe: Recipe, data: Indexed, name: str) -> Examples:
        if not (text := recipe.model.text):
            return Examples(data, name)
        has_fields = self.token_loss and isinstance(Examples(data, name).first, dict)
        return (TokenRecords if has_fields else TokenExamples)(data, name, text.context, text.vocab)

    def example(self, recipe: Recipe) -> Batch | None:
        """A row of a batch, unless that follows from the settings."""
        source = (
            None
            if self.data is None or (recipe.model.text and not self.token_loss)
            else self.source(recipe, self.data, "data")
        )
        if source is None or isinstance(source, TokenExamples):
            return None
        return Rows(source.first, np.zeros((), bool))


def parts_of(model: Any) -> frozenset[str]:
    """What a `model` argument stands in for: the whole model, unless it names the parts of a built-in one."""
    return frozenset() if model is None else getattr(model, "replaced", frozenset({"model"}))


def check_builder(model: Any) -> None:
    from flax import nnx

    if isinstance(model, nnx.Module):
        raise InputError(
            f"model is a {type(model).__name__}, but must be a function that builds one, so that its weights can be "
            f"made sharded: `lambda rngs: {type(model).__name__}(..., rngs=rngs)`. To start from the weights that it "
            "holds, pass `lambda rngs: module`."
        )
    if not callable(model) or hasattr(model, "init_with_output"):
        raise InputError(
            f"model is a {type(model).__name__}, but must be a function from nnx.Rngs to an nnx.Module. For a Linen "
            "module, pass `lambda rngs: nnx.bridge.ToNNX(module, rngs).lazy_init(inputs)`."
        )


BUILT_IN = OwnParts()
