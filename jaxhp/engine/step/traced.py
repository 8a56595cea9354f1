"""The traced step, and the sizes of its arrays."""

from collections.abc import Iterable

from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import partial_eval

from jaxhp.core.spmd.jaxprs import Atom
from jaxhp.engine.step.engine import Engine


def trace_step(engine: Engine) -> core.ClosedJaxpr:
    """The step without its dead code, of which there is much.

    MultiSteps traces a psum on every microbatch that nothing reads, and a user's model is traced whole for each part
    that is cut from it (see `per_example.stand_ins`).
    """
    traced = engine.step.trace(engine.abstract_state(), engine.abstract_batch()).jaxpr
    live, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    return core.ClosedJaxpr(live, traced.consts)


def bytes_of(atoms: Iterable[Atom]) -> int:
    return sum(atom.aval.size * atom.aval.dtype.itemsize for atom in atoms if isinstance(atom.aval, ShapedArray))
