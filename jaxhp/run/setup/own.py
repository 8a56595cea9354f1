"""The parts of a run that a user gives in code."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jax.sharding import AbstractMesh, Mesh

from jaxhp.base.errors import InputError
from jaxhp.data.sampling.corpus import Corpus
from jaxhp.data.sampling.examples import Examples, Indexed
from jaxhp.data.sampling.token_examples import TokenExamples
from jaxhp.models.custom import CustomGPT
from jaxhp.run.settings.recipe import Recipe

if TYPE_CHECKING:  # these load Flax, which a refusal of bad input should not wait for
    import optax

    from jaxhp.core.build import Build
    from jaxhp.engine.per_example.loss import Loss
    from jaxhp.engine.step.program import Program
    from jaxhp.engine.task import Task
    from jaxhp.layers.attention.kernels import Kernel


@dataclass(frozen=True)
class OwnParts:
    """The arguments that `train`, `verify` and `plan` share. Each that is None is the built-in one."""

    model: "Build | CustomGPT | None" = None
    loss: "Loss | None" = None
    data: Indexed | None = None
    validation: Indexed | None = None
    optimizer: "optax.GradientTransformation | None" = None

    def __post_init__(self) -> None:
        if self.is_own_model:
            _check_builder(self.model)
            if not callable(self.loss):
                raise InputError("model is given, so loss must be too: a function `loss(model, example)`.")
            if self.data is None:
                raise InputError("model is given, so data must be too: a list or a data set of examples.")
        elif self.loss is not None:
            raise InputError(
                "loss is given, but no model of your own. To add to the built-in GPT's loss, pass "
                "model=jaxhp.CustomGPT(loss_terms={name: function})."
            )
        if self.validation is not None and self.data is None:
            raise InputError("validation is given, but data is not. Give both, or use the data.validation setting.")
        if self.optimizer is not None and not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise InputError(
                f"optimizer is {self.optimizer!r:.60}, but must be an optax transformation, such as optax.lion(1e-4)."
            )

    @property
    def is_own_model(self) -> bool:
        return self.model is not None and not isinstance(self.model, CustomGPT)

    @property
    def names(self) -> frozenset[str]:
        """As `Recipe.own` and a checkpoint record them."""
        given = {"model": self.is_own_model, "data": self.data is not None, "optimizer": self.optimizer is not None}
        in_gpt = self.model.replaced if isinstance(self.model, CustomGPT) else ()
        return frozenset(name for name, is_given in given.items() if is_given).union(in_gpt)

    def corpus(self, recipe: Recipe) -> Corpus:
        """Of `data` and `validation`."""

        def source(data: Indexed, name: str) -> Examples:
            arch = recipe.gpt
            return TokenExamples(data, name, arch.context, arch.vocab) if arch else Examples(data, name)

        assert self.data is not None
        train = source(self.data, "data")
        if self.validation is None:
            return Corpus.of(train, None)
        validation = source(self.validation, "validation")
        validation.require_like(train)
        return Corpus.of(train, validation)

    def program(self, recipe: Recipe, mesh: Mesh | AbstractMesh, kernel: "Kernel | None" = None) -> "Program":
        """The step of these parts. `kernel` is the GPT's; without one, one is tried on the mesh's devices."""
        from jaxhp.engine.per_example.adapter import ModuleTask
        from jaxhp.engine.step.program import Program
        from jaxhp.run.setup.program import GPTTask, kernel_for

        task: Task
        if self.model is None or isinstance(self.model, CustomGPT):
            task = GPTTask(recipe, kernel or kernel_for(recipe, mesh), self.model)
        else:
            assert self.loss and self.data is not None
            task = ModuleTask(self.model, self.loss, Examples(self.data, "data").first, recipe)
        return Program(task, recipe, mesh, self.optimizer)


def _check_builder(model: Any) -> None:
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
