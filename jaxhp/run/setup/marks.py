"""Marks the parameters that do not train, those that are quantised, those that do not decay, and Muon's matrices."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from flax import nnx

from jaxhp.base.config.settings import Config
from jaxhp.base.errors import InputError
from jaxhp.base.names import split_name
from jaxhp.core.parameters import Declared, is_adapter, is_factor, split_by_zero
from jaxhp.core.precision.policy import Rule, covered_paths
from jaxhp.core.precision.recognition import ELEMENTWISE, recognize
from jaxhp.core.precision.tree import Node, walk
from jaxhp.layers.dense import Dense

Declarations = dict[str, Declared]


def marked(
    declared: Declarations,
    model: nnx.Module,
    policy: dict[str, Rule],
    config: Config,
    saved: Mapping[str, Collection[str]],
    as_weights: Collection[str],
) -> Declarations:
    """As the settings say. `saved` is as in `Recipe`, and `as_weights` are given to their layers as `Weight`s."""
    nodes = list(walk(model))
    recognized = recognize(nodes)
    in_norms = {node.path for node in nodes if recognized.get(id(node.value)) in ELEMENTWISE}  # whatever their shape
    no_decay = in_norms | _covered(model, config.optimizer.no_decay, "optimizer.no_decay")
    frozen = _covered(model, config.freeze, "freeze")
    frozen |= {name for name, one in declared.items() if not one.trains or (config.lora.rank and not is_adapter(name))}
    if frozen >= declared.keys():
        raise InputError("freeze covers every parameter that could train. Narrow its patterns.")
    declared = {name: replace(one, decays=name not in no_decay) for name, one in declared.items()}
    for name in frozen & declared.keys():  # each is held in the dtype that it computes in
        declared[name] = replace(declared[name], trains=False, dtype=policy[name].compute)
    if (codec := config.precision.frozen) != "compute":
        declared = _quantised(
            declared, [node for node in nodes if node.path in frozen and node.path in as_weights], codec
        )
    if config.optimizer.kind != "muon":
        return declared
    return _with_matrices(
        declared, {node.path: node for node in nodes if node.path not in in_norms}, saved.get("mu", ())
    )


def _covered(model: nnx.Module, patterns: list[str], setting: str) -> set[str]:
    return covered_paths(model, patterns, setting) if patterns else set()


def _quantised(declared: Declarations, frozen: list[Node], codec: str) -> Declarations:
    """The kernels of the blocks' dense layers, but for routers. Only those are unpacked inside their products."""
    names = [
        node.path
        for node in frozen
        if node.path.endswith(".kernel") and split_name(node.path)[0] is not None
        if node.parent and isinstance(layer := node.parent.value, Dense) and layer.takes_adapter
    ]
    if not names:
        raise InputError(
            f"precision.frozen is {codec!r}, but can have no effect: it quantises the matrices of jaxhp.layers in the "
            "blocks of a jaxhp.Model with no loss of its own, and this run freezes none. Leave it out."
        )
    return declared | {name: replace(declared[name], codec=codec) for name in names}


def _with_matrices(declared: Declarations, nodes: dict[str, Node], with_adam: Collection[str]) -> Declarations:
    """Those of the blocks or, if there are none, of the whole model. A run that goes on keeps those `with_adam` so."""
    has_blocks = any(split_name(name)[0] is not None for name in declared)
    marks = {}
    for name, one in declared.items():
        if name not in nodes or name in with_adam:
            continue
        in_scope = split_name(name)[0] is not None or not has_blocks
        wanted = nodes[name].value.get_metadata().get("matrix")
        if wanted is False or len(one.shape) < 2 or (wanted is None and not (in_scope and _may_be_matrix(name))):
            continue
        sides = _sides(nodes[name], is_plain=bool(wanted) or (has_blocks and len(one.shape) == 2))
        if sides is None and one.trains:
            raise InputError(
                f"optimizer.kind is muon, but {name} is no kernel of a layer that jaxhp knows. Say what it is: "
                "nnx.Param(value, matrix=True) if its last two dimensions are a matrix, or matrix=False for AdamW."
            )
        marks[name] = replace(one, matrix=sides)
        if sides and sum(sides) > 2:  # so that the rows and columns of the shards are in the order of the whole
            count = len(one.shape)
            marks[name] = replace(marks[name], axes=split_by_zero(one.shape, (count - sum(sides), count - sides[1])))
    if not any(one.matrix and one.trains for one in marks.values()) and not with_adam:
        raise InputError("optimizer.kind is muon, but no matrix of the model trains. Use adamw.")
    return declared | marks


def _may_be_matrix(name: str) -> bool:
    """A bias or a scale may be shaped like one, as those of Flax's attention are. A table's rows are looked up."""
    return name.rpartition(".")[2] not in ("bias", "scale", "embedding", "lora_rows")


def _sides(node: Node, is_plain: bool) -> tuple[int, int] | None:
    """As `Declared.matrix`, from the layer that holds the parameter."""
    layer, is_kernel = node.parent and node.parent.value, node.path.rpartition(".")[2] == "kernel"
    if is_kernel and isinstance(layer, nnx.LinearGeneral):
        return len(layer.in_features), len(layer.out_features)
    if is_kernel and isinstance(layer, nnx.Conv):
        return len(layer.kernel_shape) - 1, 1
    is_linen_dense = is_kernel and node.parent and node.parent.is_linen and node.value.get_raw_value().ndim == 2
    return (
        (1, 1) if is_plain or is_linen_dense or is_factor(node.path) or isinstance(layer, Dense | nnx.Linear) else None
    )
