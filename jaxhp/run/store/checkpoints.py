"""Orbax checkpoints that hold one array for each parameter, with no trace of the mesh."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxhp.base.errors import InputError, RunError
from jaxhp.base.files.remote import AnyPath
from jaxhp.base.runtime import cluster
from jaxhp.core.weights import Arrays
from jaxhp.engine.layout.reshard import Read, Resharder, pieces, read_stored
from jaxhp.engine.optimizers.own import OwnOptimizer
from jaxhp.engine.optimizers.rates import is_injected, saved_names
from jaxhp.engine.step.engine import NO_CEILINGS
from jaxhp.engine.step.step import State
from jaxhp.run.setup.program import Program
from jaxhp.run.store.checkpoint_folder import Guard
from jaxhp.run.store.constants import first_changed, sketch
from jaxhp.run.store.forms import Form, PlainForm, StoredForm
from jaxhp.run.store.manifest import Frozen, Manifest
from jaxhp.run.store.run_directory import RunDirectory
from jaxhp.run.store.saved_weights import SavedWeights
from jaxhp.run.store.trees import read_tree, start_writing

_SCALE_FIELDS: dict[str, type] = {"scale": np.float32, "clean": np.int32, "overflows": np.int32}


class Checkpointer:
    """Moves one program's state to and from a checkpoint."""

    def __init__(self, program: Program) -> None:
        self._program = program

    @property
    def size(self) -> int:
        """A checkpoint's bytes."""
        return sum(a.size * a.dtype.itemsize for form in self._forms.values() for a in form.saved.values())

    @property
    def frozen_size(self) -> int:
        """The fewest bytes that the frozen weights and the reference take, which a run saves once."""
        program = self._program
        once = (
            *program.frozen.declared.values(),
            *(program.second.declared.values() if program.model.has_reference else ()),
        )
        return sum(math.prod(one.shape) * one.dtype.itemsize for one in once)

    def save_frozen(
        self, directory: RunDirectory, read: Read, at_random: bool = False, is_reference: bool = False
    ) -> Frozen:
        """Writes the frozen weights as `read` gives them, a part at a time: the devices may have no room for more.

        `at_random` says how they are rounded to the dtypes in which the devices hold them.
        """
        mesh, frozen = self._program.mesh, Frozen(checksums={}, types={}, at_random=at_random)
        if cluster.leads() and not directory.owns_frozen():
            directory.make_way(directory.frozen, "old")
        stem, partition = ("reference", self._program.second) if is_reference else ("part", self._program.frozen)
        for number, piece in enumerate(pieces(partition)):
            path, arrays = directory.frozen / f"{stem}{number}", read(Resharder(piece, mesh).logical)
            like = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in arrays.items()}
            form = PlainForm(like, {name: array.sharding for name, array in arrays.items()}, mesh)  # type: ignore[misc]
            record = {"checksums": form.inspect(arrays).checksums, "types": _types(form)}
            # A start that was killed before its first checkpoint may have left it.
            if not cluster.exchange(cluster.leads() and directory.records(path, record))[0]:
                if cluster.leads():
                    directory.make_way(path, "old")
                start_writing(path, record, {"params": arrays}, {"params": form}, directory.require_claim)()
            tree = f"{path.name}/params"
            frozen["checksums"][tree], frozen["types"][tree] = record["checksums"], record["types"]  # type: ignore[assignment]
        return frozen

    def start_saving(
        self, path: AnyPath, state: State, guard: Guard = lambda: None, **facts: Any
    ) -> Callable[[], None]:
        """Copies `state` to the host, and returns a function that waits until the checkpoint is whole.

        `facts` are the manifest's fields that `state` does not hold.
        """
        trees = {"params": state.params, **self._program.optimizer.to_trees(state.optimizer)}
        trees |= {"average": state.average} if state.average else {}
        manifest = Manifest(
            batches=int(state.step),
            updates=int(state.updates),
            inherited_updates=int(state.inherited_updates),
            loss_scale={name: getattr(state.scale, name).item() for name in _SCALE_FIELDS},
            checksums=_checksums(path, trees, self._forms),
            types={name: _types(self._forms[name]) for name in trees},
            own=sorted(self._program.recipe.own),
            constants={name: sketch(array) for name, array in self._program.model.constants.items()},
            **facts,
        )
        return start_writing(path, manifest.to_json(), trees, self._forms, guard)

    def restore(self, path: AnyPath, manifest: Manifest, same_scale: bool, second: Arrays) -> State:
        """On this program's mesh. Unless `same_scale`, the loss scale starts anew."""
        own = self._program.optimizer if isinstance(self._program.optimizer, OwnOptimizer) else None
        ours = _types(self._forms["optimizer"]) if "optimizer" in self._forms else {}
        names = saved_names(ours, (manifest.types or {}).get("optimizer", {})) if own else None
        apart = {"optimizer"} if names is not None else set()
        if "average" not in self._forms.keys() & manifest.checksums:  # a run may begin or cease to keep one
            apart.add("average")
        for name in self._forms | manifest.checksums:
            if name not in apart:
                self._require_fit(path, manifest, name)
        require_same_constants(self._program.model.constants, path, manifest)
        forms = {name: form for name, form in self._forms.items() if name not in apart}
        trees = {name: read_tree(path, name, form, manifest.checksums[name]) for name, form in forms.items()}
        if own and names is not None:
            trees["optimizer"] = self._restore_own(path, manifest, own, names)
        scale = self._program.first_scale
        if same_scale:
            saved: Any = {name: dtype(manifest.loss_scale[name]) for name, dtype in _SCALE_FIELDS.items()}
            if scale.mode == "dynamic":
                saved["scale"] = saved["scale"].clip(scale.minimum, scale.maximum)
            scale = replace(scale, **saved)
        step, updates, inherited = np.array([manifest.batches, manifest.updates, manifest.inherited_updates], np.int32)
        seed: Any = np.uint32(self._program.recipe.config.seed)
        optimizer = self._program.optimizer.from_trees(trees, updates)
        frozen = self._restore_frozen(path, manifest)
        params, counts = trees["params"], (step, updates, inherited)
        average = trees.get("average") or (jax.tree.map(jnp.copy, params) if self._program.averaging else {})
        inherited_steps: Any = np.int32(manifest.batches - manifest.step)
        state = State(params, optimizer, scale, seed, *counts, frozen, NO_CEILINGS, inherited_steps, average, second)
        return self._program.place(state)

    def _restore_own(
        self, path: AnyPath, manifest: Manifest, optimizer: OwnOptimizer, names: Mapping[str, str]
    ) -> dict[str, Any]:
        """The saved arrays, which have those `names`, with the rate that `optimizer` asks for."""
        like = optimizer.to_trees(self._program.abstract_state().optimizer).get("optimizer", {})
        state: dict[str, Any] = {}
        if names:
            shardings = optimizer.to_trees(optimizer.shardings)["optimizer"]
            saved: Any = [{theirs: tree[name] for name, theirs in names.items()} for tree in (like, shardings)]
            form = PlainForm(saved[0], saved[1], self._program.mesh)
            found = read_tree(path, "optimizer", form, manifest.checksums["optimizer"])
            state = {name: found[theirs] for name, theirs in names.items()}
        is_new = manifest.code.get("optimizer") != optimizer.fingerprint  # or may be: format 2 records none
        if is_new or len(state) < len(like):
            for name, first in optimizer.first_rates.items():
                if is_injected(name):
                    state[name] = first
                elif name not in state:  # a new schedule takes over at the run's step
                    is_count = name.rpartition(".")[2] == "count" and f"{name[:-5]}plateau_count" not in like
                    state[name] = np.int32(manifest.updates - manifest.inherited_updates) if is_count else first
        return state

    def _restore_frozen(self, path: AnyPath, manifest: Manifest) -> Arrays:
        partition = self._program.frozen
        if not partition.declared and not manifest.frozen:
            return {}
        saved = SavedWeights(path, manifest, {})
        ours = {name: one.shape for name, one in partition.declared.items()}
        theirs = {name: one.shape for name, one in saved.types.items() if name not in manifest.checksums["params"]}
        if difference := _difference(ours, theirs, path):
            raise InputError(f"the frozen weights are not the ones that were saved: {difference}. Pass that model.")
        assert manifest.frozen
        return read_stored(saved.read, partition, self._program.mesh, manifest.frozen.get("at_random", False))

    @cached_property
    def _forms(self) -> dict[str, Form]:
        """For each tree, by the name of its folder."""
        program, optimizer = self._program, self._program.optimizer
        stored = StoredForm(program.partition, program.resharder, program.mesh)
        forms: dict[str, Form] = dict.fromkeys(["params", "average"] if program.averaging else ["params"], stored)
        for name, shardings in optimizer.to_trees(optimizer.shardings).items():
            if part := optimizer.partitions.get(name):
                is_whole = part.stored == program.partition.stored
                forms[name] = stored if is_whole else StoredForm(part, Resharder(part, program.mesh), program.mesh)
            else:
                like: Any = optimizer.to_trees(program.abstract_state().optimizer)[name]
                forms[name] = PlainForm(like, shardings, program.mesh)  # type: ignore[arg-type]
        return forms

    def _require_fit(self, path: AnyPath, manifest: Manifest, tree: str) -> None:
        """A model or an optimizer that is given in code can differ from the saved one, whatever the settings say."""
        ours = _types(self._forms[tree]) if tree in self._forms else {}
        if manifest.types is None:  # only the built-in GPT's, whose shapes follow from the settings
            theirs = {name: ours.get(name, "an array") for name in manifest.checksums.get(tree, ())}
        else:
            theirs = manifest.types.get(tree, {})
        found = _difference(ours, theirs, path)
        if found and tree == "params":
            raise InputError(f"the model is not the one that was saved: {found}. Pass that one, or start a new run.")
        if found:
            raise InputError(
                f"the optimizer's state is not the one that was saved: {found}. Pass that optimizer, or start a new "
                "run with this one as its `init`, which takes the weights alone."
            )


def require_same_constants(constants: Arrays, path: AnyPath, manifest: Manifest) -> None:
    if constant := first_changed(constants, manifest.constants):
        raise InputError(
            f"the model's constant {constant} is not the one that {path} was trained with. Constants are built "
            f"anew, not saved: build the model as that run did, with seed {manifest.settings['seed']}."
        )


def _difference(ours: Mapping[str, object], theirs: Mapping[str, object], path: AnyPath) -> str | None:
    name = next((name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)), None)
    return name and f"for {name} it has {ours.get(name, 'nothing')}, where {path} has {theirs.get(name, 'nothing')}"


def _types(form: Form) -> dict[str, str]:
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in form.saved.items()}


def _checksums(path: AnyPath, trees: Mapping[str, Arrays], forms: Mapping[str, Form]) -> dict[str, dict[str, int]]:
    checksums = {}
    for name, tree in trees.items():
        checksums[name], sound = forms[name].inspect(tree)
        if not sound:
            raise RunError(f"{path} is not saved: its {name} are not finite. Lower the learning rate.")
    return checksums
