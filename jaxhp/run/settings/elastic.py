"""The mesh on which a run goes on with the devices that there are."""

from dataclasses import replace

from jaxhp.base.config.flat import Flat
from jaxhp.base.config.layout import MeshShape
from jaxhp.base.errors import InputError
from jaxhp.base.terminal import counted
from jaxhp.run.settings.recipe import resolve
from jaxhp.run.settings.recipes import merge_without_data


def largest_mesh(
    given: Flat,
    mesh: MeshShape,
    devices: int,
    per_process: int = 1,
    own: frozenset[str] = frozenset(),
    stored: Flat | None = None,
) -> MeshShape:
    """`mesh` with the largest `data` axis that suits the batch, on whole processes' devices.

    If another axis has the size -1, it is that one that varies. `stored` is as for `merge_settings`.
    """
    axis = next((axis for axis, size in mesh.sizes.items() if size == -1), "data")
    mesh = replace(mesh, **{axis: -1})
    merged, vocab = merge_without_data(given | {"mesh": str(mesh)}, own, stored)
    platform = "tpu" if merged.config.platform == "tpu" else "gpu"  # which decides only the default dtype here
    cause = f"Its other axes take {counted(mesh.devices, 'device')}, and each process has {per_process}."
    for size in range(devices // mesh.devices, 0, -1):
        candidate = replace(mesh, **{axis: size})
        if candidate.devices % per_process:
            continue
        try:
            resolve(merged.config, candidate, platform, vocab, merged.inherited, own)
        except InputError as error:
            cause = f"With {axis}={size}, {error}"
        else:
            return candidate
    raise InputError(f"no {axis} axis fits this run to {counted(devices, 'device')}. {cause}")
