"""Estimates the peak memory of a traced step from the lifetimes of its arrays, whatever the model.

The operations run in the order in which they were traced, and an array lives until its last use. As in the compiler,
a cheap element-wise result takes no memory if it can be computed again, from arrays that are smaller or from just one.
"""

from collections import Counter
from dataclasses import dataclass, field

from jax.extend import core

from jaxhp.core.spmd.jaxprs import COLLECTIVES, PRODUCTS, Atom, inner_jaxprs, opened
from jaxhp.engine.step.traced import bytes_of

_CONTROL_FLOW = frozenset({"scan", "while", "cond"})
# These read their operands from memory, and write their results to it.
_UNFUSED = frozenset({*PRODUCTS, *COLLECTIVES, *_CONTROL_FLOW, "opaque_kernel", "pallas_call", "sort", "top_k", "fft"})
# These compute their operands as they go, but write their results to memory.
_FUSION_ROOTS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_window", "arg", "cum", "scatter", "dynamic_update")
_VIEWS = frozenset({"reshape", "squeeze", "transpose", "copy", "name", "pvary", "retype", "stop_gradient"})
# The compiler tends to keep the results of these element-wise operations, too.
_COSTLY = ("tanh", "exp", "logistic", "erf", "div", "integer_pow")


@dataclass(eq=False)
class _Array:
    size: int  # in bytes
    in_memory: bool = False


@dataclass
class _Operation:
    name: str
    operands: list[_Array]
    results: list[_Array]
    inner_peak: int = 0  # of a loop's body or a branch


@dataclass
class _Schedule:
    """A jaxpr's operations in order, with its calls inlined."""

    operations: list[_Operation] = field(default_factory=list)

    def add(self, jaxpr: core.Jaxpr, arguments: list[_Array]) -> list[_Array]:
        """Appends the operations of `jaxpr`, and returns its results."""
        arrays: dict[Atom, _Array] = dict(zip(jaxpr.invars, arguments, strict=False))

        def find(atom: Atom) -> _Array:
            return arrays[atom] if isinstance(atom, core.Var) and atom in arrays else _Array(0, in_memory=True)

        for equation in jaxpr.eqns:
            results = self._add_equation(equation, [find(atom) for atom in equation.invars])
            arrays.update(zip(equation.outvars, results, strict=True))
        return [find(atom) for atom in jaxpr.outvars]

    def _add_equation(self, equation: core.JaxprEqn, operands: list[_Array]) -> list[_Array]:
        name, inner = equation.primitive.name, [opened(jaxpr) for jaxpr in inner_jaxprs(equation)]
        is_fusion_root = name.startswith(_FUSION_ROOTS + _COSTLY)
        if name in _VIEWS:
            return operands[: len(equation.outvars)]
        calls_one = len(inner) == 1 and len(inner[0].outvars) == len(equation.outvars)
        if calls_one and name not in _UNFUSED and not is_fusion_root:  # such as `jit` or `checkpoint`
            return self.add(inner[0], operands)
        results = [_Array(bytes_of([var]), name in _UNFUSED or is_fusion_root) for var in equation.outvars]
        if name in _UNFUSED:
            for operand in operands:
                operand.in_memory = True
        inner_peak = max(map(_peak, inner)) if name in _CONTROL_FLOW else 0
        self.operations.append(_Operation(name, operands, results, inner_peak))
        return results


def peak_temporaries(step: core.ClosedJaxpr) -> int:
    """The most bytes that one device holds beside the state and the batch while it finds the gradients."""
    on_each_device = [equation for equation in step.jaxpr.eqns if equation.primitive.name == "shard_map"]
    return max(_peak(opened(equation.params["jaxpr"]), owns_results=True) for equation in on_each_device)


def _peak(jaxpr: core.Jaxpr, owns_results: bool = False) -> int:
    """Its arguments are in its caller's memory. Unless it owns them, so are its results: a loop updates in place."""
    schedule = _Schedule()
    results = schedule.add(jaxpr, [])
    for result in results:
        result.in_memory = True
        if not owns_results:
            result.size = 0
    reads = _reads(schedule.operations)
    last_use = {array: time for time, (operation, read) in enumerate(reads) for array in (*operation.results, *read)}
    last_use |= dict.fromkeys(results, len(reads))

    held = peak = 0
    for time, (operation, read) in enumerate(reads):
        written = [array.size for array in operation.results]
        freed = [array.size for array in read if last_use[array] == time]
        # A result takes the place of an operand of its size that nothing else needs, but a product's cannot.
        reused = 0 if operation.name in PRODUCTS else sum((Counter(written) & Counter(freed)).elements())
        peak = max(peak, held + sum(written) - reused + operation.inner_peak)
        held += sum(array.size for array in operation.results if last_use[array] > time) - sum(freed)
    return peak


def _reads(operations: list[_Operation]) -> list[tuple[_Operation, set[_Array]]]:
    """The operations that write to memory, each with the arrays in memory that it and those fused into it read."""
    sources: dict[_Array, set[_Array]] = {}  # of each result that is not in memory
    found = []
    for operation in operations:
        read = {source for operand in operation.operands for source in sources.get(operand, [operand]) if source.size}
        size = sum(result.size for result in operation.results)
        worth_keeping = len(read) > 1 and sum(array.size for array in read) >= size
        if worth_keeping or any(result.in_memory for result in operation.results):
            found.append((operation, read))
        else:
            sources |= dict.fromkeys(operation.results, read)
    return found
